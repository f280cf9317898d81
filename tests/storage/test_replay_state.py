"""A replayed turn ends with a `state` that an uninterrupted run could have produced."""

import asyncio
import dataclasses
import threading

import msgspec
import pydantic
import pytest

from sennit.actors import L, tool

from .harness import Shop, run_with_restarts, sqlite_only

pytestmark = [pytest.mark.virtual_clock, sqlite_only]


class Item(msgspec.Struct):
    name: str
    quantity: int = 0


class Cart(msgspec.Struct):
    charges: int = 0
    notes: list[str] = []
    items: list[Item] = msgspec.field(default_factory=lambda: [Item("a"), Item("b"), Item("c")])
    sold: list[Item] = []
    shelves: dict[int, list[str]] = msgspec.field(default_factory=lambda: {1: ["a"], 2: ["b"]})
    tags: set[str] = set()
    coupon: Item | None = None


@dataclasses.dataclass
class DataclassCart:
    charges: int = 0
    notes: list[str] = dataclasses.field(default_factory=list)


class PydanticCart(pydantic.BaseModel):
    charges: int = 0
    notes: list[str] = []


class CartShop(Shop):
    state: Cart


@pytest.mark.parametrize(("slow_step", "step_count"), [("model summary", 1), ("model charge a", 4)])
async def test_tool_and_concurrent_fork_each_write_once(harness, slow_step, step_count):
    resume_event = harness.block_step(slow_step)

    class ForkingShop(CartShop):
        async def research(self):
            await self.chat("charge a")
            resume_event.set()

        async def summarize(self):
            for _ in range(step_count):
                note = await self.chat("summary")
            self.state.notes.append(note)
            resume_event.set()

        async def handle(self):
            await L.all([self.research(), self.summarize()])
            await self.chat("refund b")

    state = (await run_with_restarts(harness, ForkingShop, ForkingShop.handle))["state"]
    assert (state["charges"], state["notes"]) == (1, ["re summary"])


@pytest.mark.parametrize("replay_delay", [0.02, 5])
async def test_delayed_replay_of_sibling_keeps_write_of_approved_tool(harness, replay_delay):
    delays = iter([0, replay_delay])

    class AuditedShop(CartShop):
        async def refund(self, order: str):
            self.state.notes.append(order)
            self.state.charges += 10

        async def count_audit(self):
            self.state.notes.append("audit")
            self.state.charges += 1

        async def audit(self):
            await asyncio.sleep(next(delays))
            await L.once(self.count_audit)

        async def handle(self):
            await L.all([self.chat("refund a"), self.audit()])

    state = (await run_with_restarts(harness, AuditedShop, AuditedShop.handle))["state"]
    assert (state["charges"], sorted(state["notes"])) == (11, ["a", "audit"])


@pytest.mark.parametrize("delays", [(0, 1), (1, 0)], ids=["tool last", "tool first"])
async def test_writes_to_one_value_are_merged_when_replay_reverses_their_order(harness, delays):
    tool_delays, code_delays = iter(delays[::-1]), iter(delays)

    class RacingShop(CartShop):
        async def charge(self, order: str):
            self.state.charges += 1
            self.state.notes.append("tool")

        async def call_tool(self):
            await asyncio.sleep(next(tool_delays))
            await self.chat("charge a")

        async def write_directly(self):
            await asyncio.sleep(next(code_delays))
            self.state.charges += 10
            self.state.notes.append("code")

        async def handle(self):
            await L.all([self.call_tool(), self.write_directly()])
            await self.chat("refund b")

    state = (await run_with_restarts(harness, RacingShop, RacingShop.handle))["state"]
    assert (state["charges"], sorted(state["notes"])) == (11, ["code", "tool"])


def run_in_forks(*definitions):
    return L.all(definitions)


@pytest.mark.parametrize("run_concurrently", [run_in_forks, asyncio.gather])
async def test_concurrent_write_is_not_recorded_with_a_running_tool(harness, run_concurrently):
    resume_event = harness.block_step("charge a")

    class OverlappingShop(CartShop):
        async def write_during_tool(self):
            state = self.state
            await harness.wait_for_step("charge a")
            state.charges += 10
            state.notes.append("code")
            resume_event.set()

        async def handle(self):
            await run_concurrently(self.chat("charge a"), self.write_during_tool())
            await self.chat("refund b")

    state = (await run_with_restarts(harness, OverlappingShop, OverlappingShop.handle))["state"]
    assert (state["charges"], state["notes"]) == (11, ["code"])


@pytest.mark.parametrize("state_type", [Cart, DataclassCart, PydanticCart])
async def test_references_into_state_stay_valid(harness, state_type):
    class ReferencingShop(Shop):
        state: state_type

        async def handle(self):
            state, notes = self.state, self.state.notes
            for text in "charge a", "refund b", "charge c", "refund d":
                notes.append(await self.chat(text))
                state.charges += 10

    state = (await run_with_restarts(harness, ReferencingShop, ReferencingShop.handle))["state"]
    assert state["charges"] == 42
    assert state["notes"] == ["re charged a", "re refunded b", "re charged c", "re refunded d"]


MUTATIONS = {
    "set nested field": lambda cart: setattr(cart.items[1], "quantity", 5),
    "set optional field": lambda cart: setattr(cart, "coupon", Item("coupon")),
    "append to nested list": lambda cart: cart.shelves[1].append("tool"),
    "add key": lambda cart: cart.shelves.update({3: ["tool"]}),
    "delete key": lambda cart: cart.shelves.pop(2),
    "add to set": lambda cart: cart.tags.add("tool"),
    "insert before held item": lambda cart: cart.items.insert(0, Item("new")),
    "remove before held item": lambda cart: cart.items.pop(0),
    "remove held item": lambda cart: cart.items.pop(1),
    "reorder items": lambda cart: cart.items.append(cart.items.pop(0)),
    "filter into new list": lambda cart: setattr(cart, "items", cart.items[1:]),
    "move held item": lambda cart: cart.sold.append(cart.items.pop(1)),
    "replace held list": lambda cart: cart.shelves.update({1: ["tool"]}),
}


@pytest.mark.parametrize("mutation", MUTATIONS)
async def test_nested_references_see_replayed_mutation(harness, mutation):
    async def write_around(cart, run_tools):
        item, shelf, tags = cart.items[1], cart.shelves[1], cart.tags
        await run_tools()
        item.quantity += 1
        shelf.append("code")
        tags.add("code")

    class MutatingShop(CartShop):
        async def charge(self, order: str):
            MUTATIONS[mutation](self.state)

        async def handle(self):
            await write_around(self.state, lambda: self.chat("charge a, refund b"))

    async def mutate_expected():
        MUTATIONS[mutation](expected)

    expected = Cart()
    await write_around(expected, mutate_expected)
    state = (await run_with_restarts(harness, MutatingShop, MutatingShop.handle))["state"]
    assert msgspec.convert(state, Cart, str_keys=True) == expected


async def test_code_between_steps_reads_the_same_state_in_each_replay(harness):
    class DoublingShop(Shop):
        state: int = 1

        async def charge(self, order: str):
            self.state += 1

        async def handle(self):
            for order in "abc":
                await self.chat(f"charge {order}")
                harness.log_line(f"saw {order} {self.state}")
                self.state *= 2
                await self.chat(f"refund {order}")

    assert (await run_with_restarts(harness, DoublingShop, DoublingShop.handle))["state"] == 22
    assert set(harness.read_log("saw")) == {"saw a 2", "saw b 5", "saw c 11"}


async def test_parallel_tools_are_replayed_in_the_order_of_their_writes(harness):
    second_has_written, first_has_finished = asyncio.Event(), asyncio.Event()

    class ParallelShop(CartShop):
        async def charge(self, order: str):
            if order == "a":
                await second_has_written.wait()
                self.state.notes.append("a")
                self.state.coupon = Item("a")
                first_has_finished.set()
            else:
                self.state.notes.append("b")
                self.state.coupon = Item("b")
                second_has_written.set()
                await first_has_finished.wait()
                await asyncio.sleep(1)

        async def handle(self):
            await self.chat("charge a, charge b")
            await self.chat("refund c")

    state = (await run_with_restarts(harness, ParallelShop, ParallelShop.handle))["state"]
    assert (state["notes"], state["coupon"]["name"]) == (["b", "a"], "a")


async def test_overlapping_sync_tools_each_write_once(harness):
    barrier = threading.Barrier(2, timeout=10)

    class ThreadedShop(CartShop):
        @tool
        def charge(self, order: str):
            barrier.wait()
            self.state.notes.append(order)
            barrier.wait()

        async def handle(self):
            notes = self.state.notes
            await self.chat("charge a, charge b")
            notes.append("code")
            await self.chat("refund c")

    state = (await run_with_restarts(harness, ThreadedShop, ThreadedShop.handle))["state"]
    assert sorted(state["notes"]) == ["a", "b", "code"]


@pytest.mark.parametrize("writer", ["raise_after_write", "write_in_once", "write_in_tasks"])
async def test_indirect_write_of_a_tool_is_replayed_once(harness, writer):
    class IndirectShop(CartShop):
        async def write(self):
            self.state.charges += 1
            self.state.notes.append("tool")

        async def raise_after_write(self):
            await self.write()
            raise ValueError("declined")

        async def write_in_once(self):
            await L.once(self.write)

        async def write_in_tasks(self):
            await asyncio.gather(self.write(), asyncio.sleep(1))

        async def charge(self, order: str):
            await getattr(self, writer)()

    export = await run_with_restarts(harness, IndirectShop, Shop.chat, "charge a, refund b")
    assert (export["state"]["charges"], export["state"]["notes"]) == (1, ["tool"])


@pytest.mark.parametrize("writer", ["tool", "code"])
async def test_write_of_race_loser_survives_replay(harness, writer):
    harness.block_step("model slow")

    class HedgingShop(CartShop):
        async def lose(self):
            if writer == "tool":
                await self.chat("charge a")
            else:
                self.state.charges += 1
            await self.chat("slow")

        async def win(self):
            await harness.wait_for_step("model slow")

        async def handle(self):
            await L.race([self.lose(), self.win()])
            await self.chat("refund b")

    export = await run_with_restarts(harness, HedgingShop, HedgingShop.handle)
    assert export["state"]["charges"] == 1


async def test_state_of_spawned_agent_is_replayed_separately(harness):
    class DelegatingShop(CartShop):
        async def handle(self):
            child = await self.spawn(Shop, harness)
            await child.ask(Shop.chat, "charge a, charge b")
            await self.chat("charge c, refund d")
            self.state.notes.append(f"child {await child.ask(Shop.get_charge_count)}")

    state = (await run_with_restarts(harness, DelegatingShop, DelegatingShop.handle))["state"]
    assert (state["charges"], state["notes"]) == (1, ["child 2"])
    assert len(harness.read_log("charge")) == 3


async def test_tool_that_writes_through_a_captured_reference_is_replayed(harness):
    class ClosureShop(CartShop):
        async def handle(self):
            notes = self.state.notes

            def ship(order: str):
                notes.append(order)

            await L.tool(ship)
            await self.chat("ship a")
            notes.append("code")
            await self.chat("refund b")

    state = (await run_with_restarts(harness, ClosureShop, ClosureShop.handle))["state"]
    assert state["notes"] == ["a", "code"]


async def test_sync_tool_can_be_the_first_to_access_state(harness):
    class ThreadedShop(Shop):
        @tool
        def charge(self, order: str):
            self.state.charges += 1
            return "charged"

    async with harness.open_runtime(ThreadedShop) as rt:
        ref = rt.get(ThreadedShop, "k")
        assert await ref.with_id("x").ask(Shop.chat, "charge a") == "re charged"
        assert await ref.ask(Shop.get_charge_count) == 1
