"""Stored state round-trips unchanged, or the turn fails with a descriptive error."""

import dataclasses
from collections.abc import Sequence
from datetime import UTC, datetime
from functools import cached_property
from typing import TYPE_CHECKING, Any
from zoneinfo import ZoneInfo

import msgspec
import pydantic
import pytest

from sennit.actors import Agent, tool
from sennit.runtime import Ref, TurnFailed

from .harness import Shop, get_texts

if TYPE_CHECKING:
    from asyncpg import Pool


class UntypedState(msgspec.Struct):
    notes: dict[Any, Any] = {}
    peer: Ref[Shop] | None = None


class Profile(pydantic.BaseModel):
    token: pydantic.SecretStr | None = None
    flag: str = pydantic.Field("", exclude=True)
    seen: list[datetime] = []


@dataclasses.dataclass
class PlainDataclass:
    total: int = 0


def make_agent_class(initial_state):
    class StatefulShop(Shop):
        stored_name = "keeper"
        __annotations__ = {"state": type(initial_state)}
        state = initial_state

        def mutate_state(self, mutate):
            mutate(self.state)

        def get_state(self):
            return self.state

    return StatefulShop


@pytest.mark.parametrize(
    ("initial_state", "mutate", "field_path"),
    [
        (UntypedState(), lambda state: state.notes.update({7: 1}), r"notes\[7\]"),
        (UntypedState(), lambda state: state.notes.update(at={1, 2}), r"notes\['at'\]"),
        (Profile(), lambda state: setattr(state, "token", pydantic.SecretStr("a")), "token"),
        (Profile(), lambda state: setattr(state, "flag", "fraud"), "flag"),
        (PlainDataclass(), lambda state: setattr(state, "stray", 1), "stray"),
    ],
)
async def test_state_that_does_not_round_trip_is_rejected(
    harness, initial_state, mutate, field_path
):
    cls = make_agent_class(initial_state)
    async with harness.open_runtime(cls) as rt:
        assert await rt.get(cls, "k").ask(cls.get_state) == initial_state
        with pytest.raises(TypeError, match=f"`state.{field_path}` would change in a round trip"):
            await rt.get(cls, "k").ask(cls.mutate_state, mutate)
        assert await rt.get(cls, "k").ask(cls.get_state) == initial_state


async def test_pydantic_state_round_trips(harness):
    cls, now = make_agent_class(Profile()), datetime.now(UTC)
    async with harness.open_runtime(cls, resident=0) as rt:
        await rt.get(cls, "k").ask(cls.mutate_state, lambda state: state.seen.append(now))
        assert await rt.get(cls, "k").ask(cls.get_state) == Profile(seen=[now])


class NormalizingModel(pydantic.BaseModel, str_strip_whitespace=True):
    name: str = ""
    seen: Sequence[datetime] = ()

    @cached_property
    def initial(self):
        return self.name[0]


async def test_state_with_equivalent_representation_is_stored(harness):
    ambiguous_time = datetime(2026, 10, 25, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Oslo"))

    def mutate(state):
        state.name, state.seen = "Ada\n", (ambiguous_time,)
        assert state.initial == "A"

    cls = make_agent_class(NormalizingModel())
    async with harness.open_runtime(cls, resident=0) as rt:
        await rt.get(cls, "k").ask(cls.mutate_state, mutate)
    async with harness.open_runtime(cls) as rt:
        state = await rt.get(cls, "k").ask(cls.get_state)
    assert (state.name, state.seen[0].timestamp()) == ("Ada", ambiguous_time.timestamp())


async def test_state_can_contain_actor_reference(harness):
    cls = make_agent_class(UntypedState())
    async with harness.open_runtime(cls, Shop, resident=0) as rt:
        peer = rt.get(Shop, "friend")
        await rt.get(cls, "k").ask(cls.mutate_state, lambda state: setattr(state, "peer", peer))
        assert (await rt.get(cls, "k").ask(cls.get_state)).peer is peer


async def test_state_with_initial_value_needs_no_annotation(harness):
    class Counter(Agent):
        state = {"count": 0}

        def __init__(self, harness):
            pass

        def increment_count(self):
            self.state["count"] += 1
            return self.state["count"]

    async with harness.open_runtime(Counter, resident=0) as rt:
        assert [await rt.get(Counter, "k").ask(Counter.increment_count) for _ in range(2)] == [1, 2]


async def test_tool_result_is_kept_when_tool_corrupts_state(harness):
    class CorruptingShop(Shop):
        @tool
        async def charge(self, order: str):
            self.state.charges += 0.5
            return "paid"

    async with harness.open_runtime(CorruptingShop) as rt:
        ref = rt.get(CorruptingShop, "k")
        with pytest.raises(TypeError, match=r"Expected `int`, got `float` - at `\$.charges`"):
            await ref.ask(Shop.chat, "charge a")
        assert (await get_texts(ref), await ref.ask(Shop.get_charge_count)) == (
            ["charge a", "paid"],
            0,
        )


async def test_state_change_in_on_stop_is_reported_as_error(harness):
    class MutatingOnStopShop(Shop):
        async def on_stop(self):
            self.state.charges += 1

    events = []
    async with harness.open_runtime(MutatingOnStopShop, on_event=events.append) as rt:
        await rt.get(MutatingOnStopShop, "k").ask(Shop.chat, "hello")
    [failure_event] = [event for event in events if isinstance(event, TurnFailed)]
    assert "may only read `state`" in str(failure_event.error)


async def test_on_turn_override_without_super_is_still_persisted(harness):
    class CountingShop(Shop):
        async def on_turn(self, handle):
            self.state.charges += 1
            return await handle()

    async with harness.open_runtime(CountingShop, resident=0) as rt:
        ref = rt.get(CountingShop, "k")
        await ref.ask(Shop.chat, "hello")
        assert (await get_texts(ref), await ref.ask(Shop.get_charge_count)) == (
            ["hello", "re hello"],
            3,
        )


async def test_export_contains_all_stored_text(harness):
    async with harness.open_runtime() as rt:
        ref = rt.get(Shop, "k")
        await ref.with_id("x").ask(Shop.chat, "secret")
        await harness.run_until_step(ref.tell(Shop.chat, "charge a"), "charge a")
        exported = await rt.stored.export(Shop, "k")
    assert len(exported["messages"]) == 2 and exported["usage"]["calls"] == 1
    assert exported["answered"] == [
        {"id": "x", "method": "chat", "args": ["secret"], "kwargs": {}, "result": "re secret"}
    ]
    assert exported["unfinished_turn"]["messages"][0]["content"] == "charge a"
    assert [inbox_row["args"] for inbox_row in exported["mail"]] == [["charge a"]]


class Page[T](msgspec.Struct):
    items: list[T] = []


type Orders = Page[PlainDataclass]


class LazyAnnotationShop(Shop):
    pool: Pool
    state: Orders

    def add_orders(self, orders: list[PlainDataclass], pool: Pool | None = None) -> Orders:
        self.state.items += orders
        return self.state


async def test_annotations_can_use_aliases_and_type_checking_imports(harness):
    for count in 1, 2:
        async with harness.open_runtime(LazyAnnotationShop) as rt:
            ref = rt.get(LazyAnnotationShop, "k").with_id(str(count))
            assert await ref.ask(LazyAnnotationShop.add_orders, [PlainDataclass(3)]) == Page(
                [PlainDataclass(3)] * count
            )
