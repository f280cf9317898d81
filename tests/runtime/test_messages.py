"""Delivery, ordering, errors and cancellation of `ask` and `tell`."""

import asyncio
import functools
import tracemalloc
from contextvars import ContextVar

import anyio
import pytest

from sennit.runtime import (
    Actor,
    Interrupted,
    Runtime,
    SennitError,
    TurnFailed,
    interleaved,
    observe,
)

pytestmark = pytest.mark.virtual_clock

sender_name = ContextVar("sender_name", default="nobody")


class Recorder(Actor):
    def __init__(self, *items):
        self.items = list(items)

    def append_item(self, value):
        self.items.append(value)
        return len(self.items)

    async def append_slowly(self, value, seconds=1):
        self.items.append(f"{value} began")
        try:
            await asyncio.sleep(seconds)
        except asyncio.CancelledError:
            await asyncio.sleep(1)
            self.items.append(f"{value} cleaned up")
            raise
        self.items.append(f"{value} ended")

    def raise_error(self, error):
        raise error

    async def raise_error_async(self, error):
        raise error

    def get_items(self):
        return self.items

    @interleaved
    def peek_items(self):
        return list(self.items)


class SmallMailboxRecorder(Recorder):
    mailbox_size = 2


async def test_ask_returns_result_after_earlier_tells(rt):
    ref = await rt.spawn(Recorder, "first")
    await ref.tell(Recorder.append_item, "second")
    assert await ref.ask(Recorder.append_item, value="third") == 3


async def test_turns_run_sequentially_in_send_order(rt):
    ref = await rt.spawn(Recorder)
    await asyncio.gather(
        ref.ask(Recorder.append_slowly, "a", 2),
        ref.ask(Recorder.append_item, "b"),
        ref.ask(Recorder.append_slowly, "c", 1),
    )
    assert await ref.ask(Recorder.get_items) == ["a began", "a ended", "b", "c began", "c ended"]


async def test_order_is_preserved_when_senders_exceed_mailbox_capacity(rt):
    ref = await rt.spawn(SmallMailboxRecorder)
    await ref.tell(Recorder.append_slowly, "x")
    await asyncio.gather(*(ref.tell(Recorder.append_item, index) for index in range(500)))
    assert (await ref.ask(Recorder.get_items))[2:] == list(range(500))


async def test_decorated_subclass_override_is_dispatched(rt):
    def double_argument(method):
        @functools.wraps(method)
        def wrapper(self, value):
            return method(self, value * 2)

        return wrapper

    class UppercaseRecorder(Recorder):
        @double_argument
        async def append_item(self, value):
            return value.upper()

    assert await (await rt.spawn(UppercaseRecorder)).ask(Recorder.append_item, "a") == "AA"


@pytest.mark.parametrize("method", [Recorder().append_item, "append_item", len])
async def test_message_must_be_a_method_of_the_actor_class(rt, method):
    with pytest.raises(TypeError, match="not a method of Recorder"):
        await (await rt.spawn(Recorder)).ask(method, 1)


async def test_sync_method_that_returns_a_coroutine_raises_type_error(rt):
    class CoroutineReturner(Recorder):
        def return_coroutine(self):
            return self.append_slowly("a")

    with pytest.raises(TypeError, match="async def"):
        await (await rt.spawn(CoroutineReturner)).ask(CoroutineReturner.return_coroutine)


@pytest.mark.parametrize("method", [Recorder.raise_error, Recorder.raise_error_async])
async def test_exception_propagates_unwrapped_and_actor_resumes(rt, method):
    ref, error = await rt.spawn(Recorder), KeyError("k")
    with pytest.raises(KeyError) as exc_info:
        await ref.ask(method, error)
    assert exc_info.value is error
    assert await ref.ask(Recorder.append_item, 1) == 1


@pytest.mark.parametrize("method", [Recorder.raise_error, Recorder.raise_error_async])
async def test_failed_tell_is_logged_and_emits_event(rt, method, caplog):
    ref, error, events = await rt.spawn(Recorder), KeyError("k"), []
    async with observe(events.append):
        await ref.tell(method, error)
        await ref.ask(Recorder.get_items)
    assert [event.error for event in events if isinstance(event, TurnFailed)] == [error]
    assert caplog.records[0].exc_info[1] is error


async def test_cancelled_error_raised_by_handler_becomes_interrupted(rt):
    with pytest.raises(Interrupted, match="from inside"):
        await (await rt.spawn(Recorder)).ask(Recorder.raise_error_async, asyncio.CancelledError())


async def test_interleaved_method_runs_concurrently_with_turn(rt, wait_all_tasks_blocked):
    ref = await rt.spawn(Recorder)
    await ref.tell(Recorder.append_slowly, "a")
    await wait_all_tasks_blocked()
    assert await ref.ask(Recorder.peek_items) == ["a began"]


async def test_tell_waits_for_capacity_and_is_dropped_if_cancelled(rt):
    ref = await rt.spawn(SmallMailboxRecorder)
    await ref.tell(Recorder.append_slowly, "a", 10)
    await ref.tell(Recorder.append_item, 1)
    await ref.tell(Recorder.append_item, 2)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(ref.tell(Recorder.append_item, "withdrawn"), 5)
    await ref.tell(Recorder.append_item, 3)
    assert rt.loop.time() == pytest.approx(10)
    assert await ref.ask(Recorder.get_items) == ["a began", "a ended", 1, 2, 3]


async def test_cancelling_queued_ask_removes_it(rt):
    ref = await rt.spawn(Recorder)
    await ref.tell(Recorder.append_slowly, "a", 10)
    with anyio.move_on_after(1):
        await ref.ask(Recorder.append_item, "never")
    assert await ref.ask(Recorder.get_items) == ["a began", "a ended"]


async def cancel_with_asyncio(awaitable):
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(1):
            await awaitable


async def cancel_with_anyio(awaitable):
    with anyio.move_on_after(1) as scope:
        await awaitable
    assert scope.cancelled_caught


@pytest.mark.parametrize("cancel", [cancel_with_asyncio, cancel_with_anyio])
async def test_cancelling_running_ask_waits_for_turn_cleanup(rt, cancel):
    ref = await rt.spawn(Recorder)
    await cancel(ref.ask(Recorder.append_slowly, "a", 10))
    assert await ref.ask(Recorder.peek_items) == ["a began", "a cleaned up"]


async def test_turn_cancelled_before_its_task_starts_releases_the_actor(rt):
    ref = await rt.spawn(Recorder)
    ask_task = asyncio.create_task(ref.ask(Recorder.append_slowly, "a"))
    await asyncio.sleep(0)
    [turn_task] = [task for task in asyncio.all_tasks() if "Turn._run" in repr(task)]
    turn_task.cancel()
    with pytest.raises(Interrupted):
        await ask_task
    assert await ref.ask(Recorder.get_items) == []


async def test_interrupt_fails_only_the_running_turn(rt, wait_all_tasks_blocked):
    ref = await rt.spawn(Recorder)
    assert not await ref.interrupt()
    ask_task = asyncio.create_task(ref.ask(Recorder.append_slowly, "a", 10))
    await wait_all_tasks_blocked()
    await ref.tell(Recorder.append_item, "b")
    assert await ref.interrupt()
    with pytest.raises(Interrupted):
        await ask_task
    assert await ref.ask(Recorder.get_items) == ["a began", "a cleaned up", "b"]


async def test_turn_runs_in_a_copy_of_the_senders_context(rt):
    class ContextReader(Actor):
        def read_context(self):
            previous_name = sender_name.get()
            sender_name.set("actor")
            return previous_name

        async def read_context_after_delay(self):
            await asyncio.sleep(1)
            return self.read_context()

    ref = await rt.spawn(ContextReader)

    async def send_as(name, method):
        sender_name.set(name)
        return await ref.ask(method), sender_name.get()

    messages = [
        ("a", ContextReader.read_context),
        ("b", ContextReader.read_context_after_delay),
        ("c", ContextReader.read_context),
        ("d", ContextReader.read_context_after_delay),
    ]
    assert await asyncio.gather(*(send_as(*message) for message in messages)) == [
        (name, name) for name, _ in messages
    ]
    assert await ref.ask(ContextReader.read_context) == "nobody"


async def test_async_turn_does_not_run_in_the_callers_task(rt):
    class TaskProbe(Actor):
        async def get_current_task(self):
            return asyncio.current_task()

    assert (
        await (await rt.spawn(TaskProbe)).ask(TaskProbe.get_current_task)
        is not asyncio.current_task()
    )


@pytest.mark.parametrize("method", [Recorder.get_items, Recorder.peek_items])
@pytest.mark.parametrize("send", ["ask", "tell"])
async def test_busy_actor_does_not_starve_event_loop(rt, method, send):
    ref, callback_results = await rt.spawn(Recorder), []
    rt.loop.call_soon(callback_results.append, True)
    for _ in range(40):
        await getattr(ref, send)(method)
    assert callback_results


async def test_receive_selects_message_by_method_out_of_order(rt):
    class SelectiveReceiver(Recorder):
        async def wait_for_item(self):
            return await self.receive(Recorder.append_item)

    ref = await rt.spawn(SelectiveReceiver)
    receive_task = asyncio.create_task(ref.ask(SelectiveReceiver.wait_for_item))
    await asyncio.sleep(1)
    await ref.tell(Recorder.append_slowly, "later")
    assert await ref.ask(Recorder.append_item, "now") == await receive_task == 1


async def test_ask_from_another_thread_is_rejected(rt):
    ref = await rt.spawn(Recorder)
    with pytest.raises(SennitError, match="another thread"):
        await asyncio.to_thread(asyncio.run, ref.ask(Recorder.append_item, 1))


async def test_idle_actor_uses_no_task_and_under_400_bytes():
    class IdleActor(Actor):
        async def on_start(self):
            self.count = 0

        async def increment_count(self):
            self.count += 1

    async with Runtime() as rt:
        task_count = len(asyncio.all_tasks())
        tracemalloc.start()
        for _ in range(2000):
            await (await rt.spawn(IdleActor)).ask(IdleActor.increment_count)
        allocated_bytes, _ = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert len(asyncio.all_tasks()) == task_count
        assert allocated_bytes / 2000 < 400
