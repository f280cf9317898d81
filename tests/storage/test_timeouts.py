"""Timeouts and timers around an approval fire once."""

import asyncio
import time
from contextlib import AsyncExitStack

import anyio
import pytest

from sennit.actors import ApprovalRequested, L, Unavailable, UnknownApproval
from sennit.runtime import observe

from .harness import (
    Shop,
    get_inbox_statuses,
    run_with_restarts,
    sqlite_only,
    tell_until_suspended,
    wait_until,
    wait_until_inbox_drained,
)

pytestmark = [pytest.mark.virtual_clock, sqlite_only]

SHORT_TIMEOUT = 0.2


class QuotingShop(Shop):
    """Each `limit_with_*` method raises `TimeoutError` unless the refund is approved in time."""

    async def limit_with_timeout(self, seconds):
        async with asyncio.timeout(seconds):
            await self.chat("refund a")

    async def limit_with_wait_for(self, seconds):
        await asyncio.wait_for(L.strand(self.chat("refund a")), seconds)

    async def limit_with_anyio(self, seconds):
        with anyio.fail_after(seconds):
            await self.chat("refund a")

    async def limit_with_timeout_in_fork(self, seconds):
        await L.all([self.limit_with_timeout(seconds), self.chat("hello")])

    async def limit_with_race(self, seconds):
        if await L.race([self.chat("refund a"), asyncio.sleep(seconds)]) is None:
            raise TimeoutError

    async def quote(self, limit: str, seconds: float, next_text: str = "bye"):
        try:
            await getattr(self, f"limit_with_{limit}")(seconds)
        except TimeoutError:
            self.state.charges += 1
        await self.chat(next_text)


each_limit = pytest.mark.parametrize(
    "limit", ["timeout", "wait_for", "anyio", "timeout_in_fork", "race"]
)


async def send_quote(rt, *args):
    """Tell the agent to quote, and return the approval that it requests."""
    events = asyncio.Queue()
    async with observe(events.put_nowait):
        await rt.get(QuotingShop, "k").tell(QuotingShop.quote, *args)
        while not isinstance(event := await events.get(), ApprovalRequested):
            pass
    return event.approval


async def advance_store_clock(seconds):
    """Wait in real time, since the store's deadlines do not follow the virtual clock."""
    await asyncio.to_thread(time.sleep, seconds)


async def wait_until_inbox_empty(rt):
    async def is_empty():
        return not await get_inbox_statuses(rt, cls=QuotingShop)

    await wait_until(is_empty)


@each_limit
@pytest.mark.parametrize("restart", [False, True])
async def test_timeout_withdraws_approval(harness, limit, restart):
    async with AsyncExitStack() as stack:
        rt = await stack.enter_async_context(harness.open_runtime(QuotingShop, resident=0))
        approval = await send_quote(rt, limit, SHORT_TIMEOUT)
        if restart:
            await stack.aclose()
            rt = await stack.enter_async_context(harness.open_runtime(QuotingShop))
        await advance_store_clock(SHORT_TIMEOUT)
        await wait_until_inbox_empty(rt)
        with pytest.raises(UnknownApproval):
            await rt.get(QuotingShop, "k").ask(Shop.approve, approval.id)
        assert await rt.get(QuotingShop, "k").ask(Shop.get_charge_count) == 1
    assert harness.read_log("refund") == []


@pytest.mark.parametrize("limit", ["timeout", "anyio"])
async def test_approval_is_refused_if_timeout_expired_while_no_worker_ran(harness, limit):
    async with harness.open_runtime(QuotingShop) as rt:
        approval = await send_quote(rt, limit, SHORT_TIMEOUT)
    await advance_store_clock(SHORT_TIMEOUT)
    async with harness.open_runtime(QuotingShop) as rt:
        with pytest.raises(UnknownApproval):
            await rt.get(QuotingShop, "k").ask(Shop.approve, approval.id)
        await wait_until_inbox_empty(rt)
    assert harness.read_log("refund") == []


@each_limit
async def test_approval_before_timeout_runs_tool_after_restart(harness, limit):
    async with harness.open_runtime(QuotingShop) as rt:
        approval = await send_quote(rt, limit, 3600)
        await asyncio.sleep(5)
    async with harness.open_runtime(QuotingShop) as rt:
        await rt.get(QuotingShop, "k").ask(Shop.approve, approval.id)
        assert await rt.get(QuotingShop, "k").ask(Shop.get_charge_count) == 0
    assert harness.read_log("refund") == ["refund a"]


@each_limit
async def test_expired_approval_is_not_requested_again_in_a_replay(harness, limit):
    events = []
    async with harness.open_runtime(QuotingShop, on_event=events.append) as rt:
        await send_quote(rt, limit, SHORT_TIMEOUT, "refund b")
        await advance_store_clock(SHORT_TIMEOUT)
        await harness.wait_for_step("model refund b")
        await wait_until_inbox_drained(rt, cls=QuotingShop)
    async with harness.open_runtime(QuotingShop, on_event=events.append) as rt:
        ref = rt.get(QuotingShop, "k")
        [approval] = await ref.ask(Shop.approvals)
        await ref.ask(Shop.approve, approval.id)
        assert await ref.ask(Shop.get_charge_count) == 1
    assert harness.read_log("refund") == ["refund b"]
    assert sum(isinstance(event, ApprovalRequested) for event in events) == 2


async def test_model_call_that_timed_out_times_out_in_the_replay(harness):
    harness.block_step("model slow")

    class DeadlineShop(Shop):
        async def handle(self):
            try:
                async with asyncio.timeout(1):
                    await self.chat("slow")
            except TimeoutError:
                await self.chat("charge a, refund b")

    export = await run_with_restarts(harness, DeadlineShop, DeadlineShop.handle)
    assert export["state"] == {"charges": 1}
    assert harness.read_log("refund") == ["refund b"]


class RemindingShop(Shop):
    def remind(self):
        self.state.charges += 1

    async def ship(self, order: str):
        self.after(float(order), RemindingShop.remind)

    async def remind_and_chat(self, seconds: float, *texts: str):
        self.after(seconds, RemindingShop.remind)
        for text in texts:
            await self.chat(text)


async def approve_and_count_reminders(rt):
    ref = rt.get(RemindingShop, "k")
    while approvals := await ref.ask(Shop.approvals):
        await ref.ask(Shop.approve, approvals[0].id)
        await wait_until_inbox_drained(rt, cls=RemindingShop)
    await asyncio.sleep(20)
    return await ref.ask(Shop.get_charge_count)


@pytest.mark.parametrize("seconds", [1, 10], ids=["due while suspended", "due afterwards"])
@pytest.mark.parametrize(("origin", "restart"), [("turn", False), ("turn", True), ("tool", False)])
async def test_timer_set_before_approval_fires_once(harness, origin, restart, seconds):
    message = {
        "turn": (RemindingShop.remind_and_chat, seconds, "refund a", "refund b"),
        "tool": (Shop.chat, f"ship {seconds}, refund a"),
    }[origin]
    async with AsyncExitStack() as stack:
        rt = await stack.enter_async_context(harness.open_runtime(RemindingShop))
        await tell_until_suspended(rt, RemindingShop, *message)
        await asyncio.sleep(2)
        if restart:
            await stack.aclose()
            rt = await stack.enter_async_context(harness.open_runtime(RemindingShop))
        assert await approve_and_count_reminders(rt) == 1


@pytest.mark.parametrize("send_mode", ["tell", "ask"])
async def test_timer_that_is_due_while_a_later_turn_awaits_approval_fires_once(harness, send_mode):
    async with harness.open_runtime(RemindingShop) as rt:
        ref = rt.get(RemindingShop, "k")
        await ref.ask(RemindingShop.remind_and_chat, 2)
        send_task = asyncio.create_task(getattr(ref, send_mode)(Shop.chat, "refund a"))
        await asyncio.sleep(5)
        assert await approve_and_count_reminders(rt) == 1
        await send_task


async def test_timer_of_a_turn_that_is_retried_fires_once(harness):
    harness.inject_failure("model hello", Unavailable("503"))
    async with harness.open_runtime(RemindingShop) as rt:
        ref = rt.get(RemindingShop, "k")
        await ref.tell(RemindingShop.remind_and_chat, 10, "hello")
        await ref.ask(Shop.get_charge_count)
        assert await approve_and_count_reminders(rt) == 1
    assert harness.read_log() == ["model hello"] * 2
