"""The context variables that a stored message runs with."""

import asyncio
import uuid
from contextvars import ContextVar, copy_context

import pytest

from sennit.actors import Unavailable, tool

from .harness import (
    Shop,
    cancel_task,
    get_texts,
    sqlite_only,
    tell_until_suspended,
    wait_until,
    wait_until_inbox_drained,
)

tenant = ContextVar("tenant", default="default")
trace = ContextVar("trace", default="default")


class TenantShop(Shop):
    context_variables = (tenant,)

    @tool
    def refund(self, order: str):
        self.harness.log_line(f"context {tenant.get()} {trace.get()}")

    async def log_context(self):
        await self.harness.run_step("start")
        self.refund("")


async def run_as(name, awaitable):
    """Await `awaitable` in a context in which both variables are `name`."""
    context = copy_context()
    context.run(tenant.set, name)
    context.run(trace.set, name)
    return await asyncio.create_task(awaitable, context=context)


async def approve_as(name, rt, approval):
    await run_as(name, rt.get(TenantShop, "k").ask(Shop.approve, approval.id))
    await wait_until_inbox_drained(rt, cls=TenantShop)


@pytest.mark.parametrize("resident", [0, 1000])
@sqlite_only
async def test_approved_tool_runs_in_senders_context_while_its_runtime_lives(harness, resident):
    async with harness.open_runtime(TenantShop, resident=resident) as rt:
        send = tell_until_suspended(rt, TenantShop, Shop.chat, "refund a")
        await approve_as("approver", rt, *await run_as("acme", send))
    assert harness.read_log("context") == ["context acme acme"]


async def test_approval_from_another_runtime_runs_tool_in_senders_context(harness):
    async with harness.open_runtime(TenantShop) as rt, harness.open_runtime(TenantShop) as other:
        send = tell_until_suspended(rt, TenantShop, Shop.chat, "refund a")
        await approve_as("approver", other, *await run_as("acme", send))
    assert harness.read_log("context") == ["context acme acme"]


@pytest.mark.parametrize("send_mode", ["tell", "cancelled ask"])
async def test_only_declared_variables_survive_a_restart(harness, send_mode):
    async with harness.open_runtime(TenantShop) as rt:
        ref = rt.get(TenantShop, "k")
        if send_mode == "tell":
            send = tell_until_suspended(rt, TenantShop, Shop.chat, "refund a")
            [approval] = await run_as("acme", send)
        else:
            ask_task = asyncio.create_task(run_as("acme", ref.ask(Shop.chat, "refund a")))
            [approval] = await wait_until(lambda: ref.ask(Shop.approvals))
            await cancel_task(ask_task)
    async with harness.open_runtime(TenantShop) as rt:
        await approve_as("approver", rt, approval)
    assert harness.read_log("context") == ["context acme default"]


@sqlite_only
async def test_each_recovered_message_has_its_own_values(harness):
    async with harness.open_runtime(TenantShop) as rt:
        ref = rt.get(TenantShop, "k")
        harness.block_step("start")
        await run_as("acme", ref.tell(TenantShop.log_context))
        await ref.tell(TenantShop.log_context)
        await run_as("globex", ref.tell(TenantShop.log_context))
        await harness.wait_for_step("start")
    async with harness.open_runtime(TenantShop) as rt:
        await run_as("reader", rt.get(TenantShop, "k").ask(Shop.get_charge_count))
    tenants = [line.split()[1] for line in harness.read_log("context")]
    assert tenants == ["acme", "default", "globex"]


@sqlite_only
async def test_retry_after_outage_runs_in_senders_context(harness):
    harness.inject_failure("start", Unavailable("503"))
    async with harness.open_runtime(TenantShop) as rt:
        ref = rt.get(TenantShop, "k")
        await run_as("acme", ref.tell(TenantShop.log_context))
        await get_texts(ref)
        await run_as("asker", ref.ask(Shop.get_charge_count))
    assert harness.read_log("context") == ["context acme acme"]


@sqlite_only
async def test_retried_dead_letter_has_its_declared_variables(harness):
    harness.inject_failure("start", ValueError("bug"))
    async with harness.open_runtime(TenantShop) as rt:
        await run_as("acme", rt.get(TenantShop, "k").tell(TenantShop.log_context))
        await wait_until_inbox_drained(rt, cls=TenantShop)
        [letter] = await rt.stored.list_dead_letters()
        await run_as("operator", rt.stored.retry_dead_letter(letter))
        await rt.get(TenantShop, "k").ask(Shop.get_charge_count)
    assert [line.split()[1] for line in harness.read_log("context")] == ["acme"]


@sqlite_only
@pytest.mark.parametrize("value", [object(), uuid.UUID(int=1)], ids=["object", "uuid"])
async def test_value_is_refused_when_sent_or_restored_with_its_type(harness, value):
    restored_values = []

    class ObservingShop(TenantShop):
        async def refund(self, order: str):
            restored_values.append(tenant.get())

    async with harness.open_runtime(ObservingShop) as rt:
        try:
            send = tell_until_suspended(rt, ObservingShop, Shop.chat, "refund a")
            [approval] = await run_as(value, send)
        except TypeError as error:
            assert "tenant" in str(error) and harness.read_log() == []
            return
    async with harness.open_runtime(ObservingShop) as rt:
        await rt.get(ObservingShop, "k").ask(Shop.approve, approval.id)
        await wait_until_inbox_drained(rt, cls=ObservingShop)
    assert restored_values == [value]
