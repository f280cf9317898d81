"""Messages to one key run in order of arrival, and slow turns do not delay recovery."""

import asyncio
from contextlib import AsyncExitStack

import pytest

from .harness import Shop, sqlite_only, wait_until


@pytest.mark.parametrize(
    "arrivals",
    [
        [(1, "ask"), (0, "tell"), (0, "tell"), (0, "tell")],
        [(1, "ask"), (2, "ask"), (3, "ask")],
        [(3, "ask"), (2, "tell"), (1, "ask"), (0, "tell")],
        [(0, "tell"), (1, "tell"), (0, "tell"), (2, "ask"), (1, "tell")],
    ],
    ids=["ask before tells", "asks", "mixed", "tells"],
)
async def test_messages_from_several_runtimes_run_in_order_of_arrival(
    harness, execute_sql, arrivals
):
    async def has_every_message_arrived():
        return await execute_sql("SELECT count(*) FROM sennit_inbox") == [(len(tasks),)]

    async with AsyncExitStack() as stack:
        runtimes = [await stack.enter_async_context(harness.open_runtime()) for _ in range(4)]
        refs = [rt.get(Shop, "k") for rt in runtimes]
        resume_event = harness.block_step("model first")
        tasks = [asyncio.create_task(refs[0].tell(Shop.chat, "first"))]
        await harness.wait_for_step("model first")
        for index, (sender, send_mode) in enumerate(arrivals):
            send = getattr(refs[sender], send_mode)
            tasks.append(asyncio.create_task(send(Shop.chat, str(index))))
            await wait_until(has_every_message_arrived)
        resume_event.set()
        await asyncio.gather(*tasks)
        await refs[0].ask(Shop.get_charge_count)
    assert harness.read_log()[1:] == [f"model {index}" for index in range(len(arrivals))]


@sqlite_only
@pytest.mark.virtual_clock
async def test_busy_runtimes_take_turns_on_one_key(harness):
    class SlowShop(Shop):
        async def work(self, name: str):
            harness.log_line(name)
            await asyncio.sleep(0.05)

    async def send_asks(name):
        async with harness.open_runtime(SlowShop) as rt:
            await all_open.wait()
            for _ in range(6):
                await rt.get(SlowShop, "k").ask(SlowShop.work, name)

    all_open = asyncio.Barrier(3)
    await asyncio.gather(*map(send_asks, "abc"))
    order = harness.read_log()
    assert sorted(order[:3]) == ["a", "b", "c"] and order == order[:3] * 6


@sqlite_only
@pytest.mark.virtual_clock
async def test_cancelled_waiter_does_not_delay_later_ones(harness):
    async with harness.open_runtime() as rt, harness.open_runtime() as other:
        resume_event = harness.block_step("model first")
        await rt.get(Shop, "k").tell(Shop.chat, "first")
        await harness.wait_for_step("model first")
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(other.get(Shop, "k").ask(Shop.chat, "cancelled"), 1)
        resume_event.set()
        async with asyncio.timeout(1):
            await rt.get(Shop, "k").ask(Shop.chat, "last")
    assert harness.read_log() == ["model first", "model last"]


@sqlite_only
@pytest.mark.virtual_clock
async def test_recovery_is_not_starved_by_slow_turns(harness):
    class SleepingShop(Shop):
        async def sleep_forever(self):
            await asyncio.Event().wait()

    async with harness.open_runtime(SleepingShop) as rt:
        refs = [rt.get(SleepingShop, str(index)) for index in range(300)]
        await asyncio.gather(*(ref.tell(SleepingShop.sleep_forever) for ref in refs))
        harness.block_step("model hello")
        await rt.get(SleepingShop, "k").tell(Shop.chat, "hello")
        await harness.wait_for_step("model hello")
    harness.block_step("model hello")
    async with harness.open_runtime(SleepingShop):
        await harness.wait_for_step("model hello")
