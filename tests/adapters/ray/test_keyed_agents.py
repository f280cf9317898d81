"""Keyed actors behave identically in one process and on a cluster. Only the fixture differs."""

import asyncio
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

import anyio
import msgspec
import pytest

from sennit.actors import (
    Agent,
    ApprovalRequested,
    BrokenReply,
    BudgetExceeded,
    L,
    Price,
    StrandError,
    ToolEnded,
    ToolStarted,
    Unavailable,
    tool,
)
from sennit.adapters import Postgres, RayRuntime, SQLite
from sennit.adapters.testing import Scripted, calls
from sennit.runtime import (
    Actor,
    ActorStopped,
    Deadlock,
    Interrupted,
    Ref,
    Runtime,
    Text,
    TurnStarted,
    interleaved,
    observe,
)

if TYPE_CHECKING:
    from asyncpg import Pool, Record

KEY_COUNT = 8
"""Large enough that each worker is likely to own some keys."""


@pytest.fixture(
    scope="module",
    params=[
        "local",
        "local-sqlite",
        pytest.param("ray", marks=pytest.mark.ray),
        pytest.param("ray-postgres", marks=pytest.mark.ray),
    ],
)
def unopened_runtime(request, tmp_path_factory):
    if request.param == "local":
        return Runtime()
    if request.param == "local-sqlite":
        return Runtime(store=SQLite(tmp_path_factory.mktemp("store") / "agents.db"))
    request.getfixturevalue("ray_cluster")
    if request.param == "ray":
        return RayRuntime(workers=2)
    dsn = request.getfixturevalue("postgres_server").create_database()
    return RayRuntime(workers=2, store=Postgres(dsn))


@pytest.fixture(scope="module")
async def rt(unopened_runtime):
    async with unopened_runtime as runtime:
        yield runtime


def generate_reply(request):
    last = request.messages[-1]
    if last.role == "tool":
        return last.text
    match last.text.split(maxsplit=1):
        case ["record_event", text]:
            return calls("record_event", text=text)
        case ["block_forever" | "issue_refund" as name]:
            return calls(name)
        case ["fail"]:
            return Unavailable("down", status=503)
        case ["truncate"]:
            return BrokenReply("truncated", text="one two")
        case ["words", count]:
            return " ".join(map(str, range(int(count))))
    return " | ".join(message.text for message in request.messages)


class Account(msgspec.Struct):
    events: list[str] = []


class OrderRejected(Exception):
    def __init__(self, order, *, reason):
        super().__init__(f"order {order}: {reason}")
        self.order = order


class Support(Agent):
    model = Scripted(generate_reply, record=False, price=Price(1, 1))
    system = "S"
    max_tokens = 10_000
    state: Account
    is_blocked = has_cleaned_up = False

    @tool
    async def record_event(self, text: str) -> str:
        self.state.events.append(text)
        return "recorded"

    @tool
    async def block_forever(self) -> None:
        self.is_blocked = True
        try:
            await asyncio.Event().wait()
        finally:
            await asyncio.sleep(0.05)
            self.has_cleaned_up = True

    @tool(approval=True)
    async def issue_refund(self) -> str:
        self.state.events.append("issue_refund")
        return "refunded"

    async def append_event(self, event: str) -> list[str]:
        self.state.events.append(event)
        return self.state.events

    async def reject_order(self):
        await self.append_event("rolled back")
        raise OrderRejected(7, reason="too late")

    async def run_function(self, function):
        return await function(self)

    async def forward_message(self, hops: list[Ref[Support]], text: str) -> str:
        if not hops:
            return await self.chat(text)
        return await hops[0].ask(Support.forward_message, hops[1:], text)

    async def ask_when_both_blocked(self, other: Ref[Support]) -> None:
        self.is_blocked = True
        await wait_until_true(other, "is_blocked")
        await other.ask(Support.append_event, "crossed")

    @interleaved
    def get_attribute(self, name):
        return getattr(self, name)


async def wait_until_true(ref, name):
    while not await ref.ask(Support.get_attribute, name):
        await asyncio.sleep(0.005)


async def get_transcript(ref):
    return [message.text for message in await ref.ask(Agent.messages)]


@pytest.fixture
def ref(rt, key):
    return rt.get(Support, key)


@pytest.fixture
def refs(rt, key):
    return [rt.get(Support, f"{key}-{n}") for n in range(KEY_COUNT)]


async def test_concurrent_asks_run_in_sequence(ref):
    replies = await asyncio.gather(ref.ask(Agent.chat, "a"), ref.ask(Agent.chat, "b"))
    assert replies == ["S | a", "S | a | S | a | b"]


async def test_each_key_has_its_own_conversation_and_state(refs):
    await asyncio.gather(*(ref.ask(Agent.chat, f"record_event {ref.key}") for ref in refs))
    for ref in refs:
        assert await ref.ask(Support.get_attribute, "state") == Account([ref.key])
        assert await get_transcript(ref) == [
            "S",
            f"record_event {ref.key}",
            "",
            "recorded",
            "recorded",
        ]


async def test_messages_from_one_sender_keep_their_order(ref):
    events = [str(n) for n in range(30)]
    for event in events[:10]:
        await ref.tell(Support.append_event, event)
    *_, last = await asyncio.gather(
        *(ref.ask(Support.append_event, event) for event in events[10:])
    )
    assert last == events


async def test_error_keeps_its_type_and_turn_is_rolled_back(ref):
    with pytest.raises(OrderRejected, match="order 7: too late") as rejection_info:
        await ref.ask(Support.reject_order)
    with pytest.raises(Unavailable) as unavailable_info:
        await ref.ask(Agent.chat, "fail")
    assert (rejection_info.value.order, unavailable_info.value.status) == (7, 503)
    assert (await get_transcript(ref), await ref.ask(Support.append_event, "next")) == (
        ["S"],
        ["next"],
    )


async def test_invalid_message_or_key_raises_type_error(rt, ref):
    with pytest.raises(TypeError, match="not a method of Support"):
        await ref.ask(str.upper)
    with pytest.raises(TypeError, match="argument"):
        await ref.ask(Support.append_event)
    with pytest.raises(TypeError, match="`key` must be a string"):
        rt.get(Support, 7)


async def test_cancelled_ask_waits_for_turn_cleanup(ref):
    async with anyio.create_task_group() as group:
        group.start_soon(ref.ask, Agent.chat, "block_forever")
        await wait_until_true(ref, "is_blocked")
        group.start_soon(ref.ask, Support.append_event, "never ran")
        await asyncio.sleep(0.01)
        group.cancel_scope.cancel()
    assert await ref.ask(Support.get_attribute, "has_cleaned_up")
    assert await ref.ask(Support.append_event, "next") == ["next"]
    assert "outcome is unknown" in (await get_transcript(ref))[3]


async def test_cancellation_propagates_through_nested_asks(refs):
    ask_task = asyncio.create_task(refs[0].ask(Support.forward_message, refs[1:], "block_forever"))
    await wait_until_true(refs[-1], "is_blocked")
    ask_task.cancel()
    await asyncio.wait([ask_task])
    assert await refs[-1].ask(Support.get_attribute, "has_cleaned_up")


async def test_interrupt_raises_interrupted_in_asker(ref):
    assert not await ref.interrupt()
    chat_task = asyncio.create_task(ref.ask(Agent.chat, "block_forever"))
    await wait_until_true(ref, "is_blocked")
    assert await ref.interrupt()
    with pytest.raises(Interrupted):
        await chat_task


async def test_long_stream_delivers_every_chunk_and_result(ref):
    async with ref.stream(Agent.chat, "words 2000") as reply:
        chunks = [text async for text in reply]
        assert "".join(chunks) == await reply.result() == " ".join(map(str, range(2000)))
    assert len(chunks) == 2000


async def test_streamed_text_stays_marked_interrupted(ref):
    with pytest.raises(BrokenReply):
        await ref.stream(Agent.chat, "truncate").result()
    async with ref.stream(Agent.chat, "words 5000") as reply:
        assert await anext(reply) == "0"
    await ref.ask(Support.append_event, "next")
    messages = await ref.ask(Agent.messages)
    malformed, abandoned = [message for message in messages if message.role == "assistant"]
    assert (malformed.text, malformed.interrupted, abandoned.interrupted) == ("one two", True, True)
    assert len(abandoned.text.split()) < 1000


async def test_stream_events_include_pending_approval(ref):
    event_types = []
    async with ref.stream(Agent.chat, "issue_refund") as reply:
        async for event in reply.events():
            if isinstance(event, ApprovalRequested):
                assert await ref.ask(Agent.approvals) == [event.approval]
                await ref.ask(Agent.approve, event.approval.id)
            if isinstance(event, ApprovalRequested | ToolStarted | ToolEnded | Text):
                event_types.append(type(event))
        assert await reply.result() == "refunded"
    assert event_types == [ApprovalRequested, ToolStarted, ToolEnded, Text]


async def test_observer_receives_events_of_nested_asks(refs):
    events = []
    async with observe(events.append):
        assert await refs[0].ask(Support.forward_message, refs[1:], "hi") == "S | hi"
    turns = [
        event
        for event in events
        if isinstance(event, TurnStarted) and event.method == "forward_message"
    ]
    assert [turn.actor for turn in turns] == [ref.address for ref in refs]
    assert [turn.sender for turn in turns] == [0, *(turn.turn for turn in turns[:-1])]
    assert len({turn.turn for turn in turns}) == KEY_COUNT


async def test_cycle_of_asks_raises_deadlock(refs):
    with pytest.raises(Deadlock) as deadlock_info:
        await refs[0].ask(Support.forward_message, [*refs[1:], refs[0]], "hi")
    assert deadlock_info.value.cycle == tuple(ref.address for ref in (refs[-1], *refs))
    assert await refs[0].ask(Agent.chat, "hi") == "S | hi"


async def test_only_one_of_two_mutual_asks_raises_deadlock(refs):
    async def ask_each_other(first, second):
        asks = (
            first.ask(Support.ask_when_both_blocked, second),
            second.ask(Support.ask_when_both_blocked, first),
        )
        return {type(outcome) for outcome in await asyncio.gather(*asks, return_exceptions=True)}

    outcomes = await asyncio.gather(*map(ask_each_other, refs[::2], refs[1::2], strict=True))
    assert outcomes == [{Deadlock, type(None)}] * (KEY_COUNT // 2)


async def test_long_wait_does_not_raise_deadlock(refs):
    first = asyncio.create_task(refs[0].ask(Support.forward_message, refs[1:], "block_forever"))
    await wait_until_true(refs[-1], "is_blocked")
    second = asyncio.create_task(refs[3].ask(Support.forward_message, [refs[0]], "hi"))
    assert not (await asyncio.wait([first, second], timeout=0.4))[0]
    await refs[-1].interrupt()
    await asyncio.wait([first, second])
    assert type(first.exception()) is Interrupted


async def test_reader_asking_blocked_stream_writer_raises_deadlock(ref):
    async with ref.stream(Agent.chat, "words 5000") as reply:
        await anext(reply)
        with pytest.raises(Deadlock):
            await ref.ask(Support.append_event, "stuck")


async def test_keyed_fork_is_independent_and_never_overwrites(rt, ref):
    await ref.ask(Agent.chat, "record_event x")
    for n in range(4):
        fork_ref = await ref.ask(Agent.fork, key=f"{ref.key}-{n}")
        assert (fork_ref.key, await get_transcript(fork_ref)) == (
            f"{ref.key}-{n}",
            await get_transcript(ref),
        )
        assert await rt.get(Support, fork_ref.key).ask(Support.append_event, "y") == ["x", "y"]
    with pytest.raises(StrandError, match="has a conversation already"):
        await ref.ask(Agent.fork, key=fork_ref.key)


async def test_keyed_fork_of_agent_with_unused_state_has_default_state(ref):
    fork_ref = await ref.ask(Agent.fork, key=f"{ref.key}-unused")
    assert await fork_ref.ask(Support.get_attribute, "state") == Account()


async def test_child_ref_works_on_every_worker_until_parent_stops(ref, refs):
    await ref.ask(Agent.chat, "a")
    fork_ref = await ref.ask(Agent.fork)
    assert await fork_ref.ask(Agent.chat, "b") == "S | a | S | a | b"
    for other in refs:
        await other.ask(
            Support.run_function, lambda self: fork_ref.ask(Support.append_event, self.key)
        )
    assert await fork_ref.ask(Support.get_attribute, "state") == Account(
        [other.key for other in refs]
    )
    await ref.stop()
    with pytest.raises(ActorStopped):
        await fork_ref.ask(Agent.chat, "c")


class Page(Actor):
    def __init__(self, title="untitled"):
        self.title, self.view_count = title, 0

    async def on_start(self):
        await asyncio.sleep(0.01)

    def record_view(self):
        self.view_count += 1
        return self.title, self.view_count


async def test_agent_can_ask_actor_spawned_by_driver(rt, ref):
    page = await rt.spawn(Page, "home")
    assert await ref.ask(Support.run_function, lambda _: page.ask(Page.record_view)) == ("home", 1)
    assert await page.ask(Page.record_view) == ("home", 2)


async def test_concurrent_first_messages_create_one_instance_from_factory(rt, key):
    class TitledPage(Page):
        pass

    rt.register(TitledPage, lambda key: TitledPage(key))
    views = await asyncio.gather(*(rt.get(TitledPage, key).ask(Page.record_view) for _ in range(5)))
    assert views == [(key, n) for n in range(1, 6)]


async def test_stop_invalidates_old_ref_and_resets_key(rt, key):
    old_ref = rt.get(Page, key)
    await old_ref.ask(Page.record_view)
    await old_ref.stop()
    with pytest.raises(ActorStopped):
        await old_ref.ask(Page.record_view)
    assert await rt.get(Page, key).ask(Page.record_view) == ("untitled", 1)


async def test_non_importable_classes_are_sent_by_value(rt, key):
    @dataclass
    class Receipt:
        total: int

    class Cart(msgspec.Struct, kw_only=True, rename="camel"):
        item_prices: list[int] = []
        owner: str = "nobody"

        def __post_init__(self):
            self.owner = self.owner.title()

    class Shop(Agent):
        model = Scripted(calls("add_item", price=3), "first", calls("add_item", price=4), "second")
        state: Cart

        @tool
        async def add_item(self, price: "int") -> str:  # noqa: UP037
            self.state.item_prices.append(price)
            return "added"

        async def create_receipt(self) -> tuple[Receipt, Cart, str]:
            text = msgspec.json.encode(self.state).decode()
            return Receipt(sum(self.state.item_prices)), self.state, text

    original_method, shop = Shop.create_receipt, rt.get(Shop, key)
    assert [await shop.ask(Agent.chat, "buy") for _ in range(2)] == ["first", "second"]
    text = '{"itemPrices":[3,4],"owner":"Nobody"}'
    assert await shop.ask(Shop.create_receipt) == (Receipt(7), Cart(item_prices=[3, 4]), text)
    assert Shop.create_receipt is original_method


async def test_non_importable_class_may_use_aliases_generics_and_type_checking_imports(rt, key):
    class Page[T](msgspec.Struct):
        items: list[T] = []

    type Size = Literal["small", "large"]
    type Many[T] = list[T]

    class SizeCollector(Agent):
        model = Scripted(
            calls("add_sizes", sizes=["huge"]), calls("add_sizes", sizes=["large"]), "added"
        )
        state: Page[Size]
        pool: Pool

        @tool
        async def add_sizes(self, sizes: Many[Size]) -> list[Record]:
            self.state.items += sizes
            return []

        def get_page(self, pool: Pool | None = None) -> Page[Size]:
            return self.state

    collector = rt.get(SizeCollector, key)
    assert await collector.ask(Agent.chat, "buy") == "added"
    assert await collector.ask(SizeCollector.get_page) == Page(["large"])


async def test_budget_and_usage_include_nested_asks(rt, key):
    class PricedAgent(Agent):
        model = Scripted("word " * 20, repeat=True, price=Price(0, 1000), delay=0.01)
        max_tokens = 100

        async def ask_other_agent(self, key: str) -> str:
            return await self.runtime.get(PricedAgent, key).ask(Agent.chat, "hi")

    async def ask_under_budget():
        budget = await L.budget(usd=0.5)
        asks = [
            rt.get(PricedAgent, f"{key}-{n}").ask(PricedAgent.ask_other_agent, f"{key}+{n}")
            for n in range(40)
        ]
        return await asyncio.gather(*asks, return_exceptions=True), budget, await L.usage()

    outcomes, budget, usage = await L.run(ask_under_budget, runtime=rt)
    replies = [outcome for outcome in outcomes if not isinstance(outcome, BudgetExceeded)]
    # Each call reserves $0.10, so calls are admitted until less than that remains.
    assert 0.4 < budget.spent_usd <= 0.5
    assert (usage.calls, usage.usd) == (len(replies), pytest.approx(budget.spent_usd))
    assert set(replies) == {"word " * 20}
