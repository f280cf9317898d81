"""During a rolling deploy, an old worker leaves what it does not know to a new one."""

import asyncio
import dataclasses
from contextlib import AsyncExitStack

import msgspec
import pydantic
import pytest

from sennit.actors import Agent
from sennit.runtime import StoreError

from .harness import Account, Shop, get_texts, sqlite_only, tell_until_suspended

pytestmark = [pytest.mark.virtual_clock, sqlite_only]


class OldShop(Agent):
    stored_name = "shop"
    system = Shop.system
    state: Account
    __init__ = Shop.__init__

    async def notify(self, text: str):
        raise NotImplementedError


class NewShop(Shop):
    stored_name = "shop"

    async def follow_up(self, text: str):
        await self.chat(text)

    async def notify(self, text: str, urgent: bool = False):
        await self.chat(text)


@pytest.mark.parametrize(
    ("method", "kwargs"),
    [(NewShop.follow_up, {}), (NewShop.notify, {"urgent": True})],
    ids=["method", "parameter"],
)
async def test_old_worker_leaves_message_that_it_cannot_call(harness, method, kwargs):
    async with harness.open_runtime(NewShop) as new:
        harness.block_step("model one")
        await new.get(NewShop, "k").tell(method, "one", **kwargs)
        await new.get(NewShop, "k").tell(Shop.chat, "two")
        await harness.wait_for_step("model one")
    async with harness.open_runtime(OldShop) as old:
        await asyncio.sleep(10)
        assert await get_texts(old.get(OldShop, "k")) == []
        async with harness.open_runtime(NewShop) as new:
            await new.get(NewShop, "k").ask(Shop.chat, "three")
        assert (await get_texts(old.get(OldShop, "k")))[::2] == ["one", "two", "three"]


@pytest.mark.parametrize("is_new_worker_running", [True, False])
async def test_approval_through_old_worker_runs_new_tool_once(harness, is_new_worker_running):
    async with AsyncExitStack() as stack, harness.open_runtime(OldShop) as old:
        new = await stack.enter_async_context(harness.open_runtime())
        [approval] = await tell_until_suspended(new, Shop, Shop.chat, "charge a, refund b")
        if not is_new_worker_running:
            await stack.aclose()
        await old.get(OldShop, "k").ask(Shop.approve, approval.id)
        await asyncio.sleep(10)
        if not is_new_worker_running:
            new = await stack.enter_async_context(harness.open_runtime())
        assert await new.get(Shop, "k").ask(Shop.get_charge_count) == 1
        assert (await get_texts(new.get(Shop, "k")))[-1] == "re refunded b"
    assert harness.read_log(("charge", "refund")) == ["charge a", "refund b"]


def define_struct(fields):
    return msgspec.defstruct("State", [(name, int, 0) for name in fields])


def define_dataclass(fields):
    return dataclasses.make_dataclass("State", [(name, int, 0) for name in fields])


def define_pydantic_model(fields):
    return pydantic.create_model("State", **dict.fromkeys(fields, (int, 0)))


def define_counter_class(initial_state, get_record):
    class Counter(Shop):
        stored_name = "counter"
        state: type(initial_state) = initial_state

        def increment(self, field: str):
            record = get_record(self.state)
            setattr(record, field, getattr(record, field) + 1)

    return Counter


async def increment_alternately(harness, old_class, new_class):
    """Increment "added" in the new class and "count" in the old one, and return the state."""
    async with harness.open_runtime(old_class) as old, harness.open_runtime(new_class) as new:
        for _ in range(2):
            await new.get(new_class, "k").ask(new_class.increment, "added")
            await old.get(old_class, "k").ask(old_class.increment, "count")
        return (await new.stored.export(new_class, "k"))["state"]


@pytest.mark.parametrize("define_type", [define_struct, define_dataclass, define_pydantic_model])
async def test_old_worker_keeps_unknown_state_field(harness, define_type):
    old_class, new_class = (
        define_counter_class(define_type(fields)(), lambda state: state)
        for fields in (["count"], ["count", "added"])
    )
    assert await increment_alternately(harness, old_class, new_class) == {"count": 2, "added": 2}


@pytest.mark.parametrize("container", ["field", "dict"])
async def test_old_worker_keeps_unknown_field_of_nested_value(harness, container):
    def define_class(fields):
        record_type = define_struct(fields)
        annotation, value, get_record = {
            "field": (record_type, record_type(), lambda state: state.inner),
            "dict": (dict[str, record_type], {"a": record_type()}, lambda state: state.inner["a"]),
        }[container]
        state_type = msgspec.defstruct("Outer", [("inner", annotation)])
        return define_counter_class(state_type(value), get_record)

    state = await increment_alternately(
        harness, define_class(["count"]), define_class(["count", "added"])
    )
    record = {"count": 2, "added": 2}
    assert state["inner"] == {"field": record, "dict": {"a": record}}[container]


async def test_old_worker_leaves_message_if_a_list_item_has_an_unknown_field(harness):
    def define_class(fields):
        record_type = define_struct(fields)
        state_type = msgspec.defstruct("Outer", [("items", list[record_type])])
        return define_counter_class(state_type([record_type()]), lambda state: state.items[0])

    old_class, new_class = define_class(["count"]), define_class(["count", "added"])
    async with harness.open_runtime(old_class) as old, harness.open_runtime(new_class) as new:
        await new.get(new_class, "k").ask(new_class.increment, "added")
        await old.get(old_class, "k").tell(old_class.increment, "count")
        await asyncio.wait_for(new.get(new_class, "k").ask(new_class.increment, "added"), 120)
        state = (await new.stored.export(new_class, "k"))["state"]
    assert state == {"items": [{"count": 1, "added": 2}]}


async def test_old_worker_leaves_message_to_agent_with_newer_state_version(harness):
    class MigratedShop(Shop):
        stored_name = "shop"
        state_version = 2

    async with harness.open_runtime(MigratedShop) as new:
        await new.get(MigratedShop, "k").ask(Shop.chat, "charge a")
    async with harness.open_runtime() as old:
        await old.get(Shop, "k").tell(Shop.chat, "charge b")
        await asyncio.sleep(10)
        with pytest.raises(StoreError):
            await old.get(Shop, "k").ask(Shop.chat, "charge c")
        async with harness.open_runtime(MigratedShop) as new:
            async with asyncio.timeout(120):
                assert await new.get(MigratedShop, "k").ask(Shop.get_charge_count) == 2
