"""Restarts, supervision strategies, watchers, timers and the actor tree."""

import asyncio
from itertools import pairwise

import pytest

from sennit.runtime import Actor, ActorRestarted, ActorStopped, Runtime, Supervision

pytestmark = pytest.mark.virtual_clock


class Worker(Actor):
    supervision = Supervision("restart", max_restarts=3, backoff=1)

    def __init__(self, log, name="w"):
        self.log, self.name, self.items = log, name, []

    async def on_start(self):
        self.log.append(f"start {self.name}")

    async def on_stop(self):
        self.log.append(f"stop {self.name}")

    def raise_error(self):
        self.log.append("crash")
        raise OSError("boom")

    def append_item(self, value):
        self.items.append(value)
        return self.items


class Supervisor(Actor):
    def __init__(self, log, worker_class=Worker):
        self.log, self.worker_class = log, worker_class

    async def on_start(self):
        self.log.append("start boss")
        self.workers = [await self.spawn(self.worker_class, self.log, name) for name in "abc"]

    def get_worker(self, index):
        return self.workers[index]


async def crash_worker(ref):
    with pytest.raises(OSError, match="boom"):
        await ref.ask(Worker.raise_error)


async def test_restart_keeps_reference_and_queue_but_drops_failed_message():
    log, events = [], []
    async with Runtime(on_event=events.append) as rt:
        ref = await rt.spawn(Worker, log)
        await ref.tell(Worker.append_item, "old")
        await ref.tell(Worker.raise_error)
        await ref.tell(Worker.append_item, "queued")
        assert await ref.ask(Worker.append_item, "new") == ["queued", "new"]
        assert log == ["start w", "crash", "stop w", "start w"]
    assert [str(event.error) for event in events if isinstance(event, ActorRestarted)] == ["boom"]


async def test_restarts_use_jittered_backoff_until_max_restarts(rt):
    ref, crash_times = await rt.spawn(Worker, []), []
    for _ in range(4):
        await crash_worker(ref)
        crash_times.append(rt.loop.time())
    delays = [later - earlier for earlier, later in pairwise(crash_times)]
    assert all(
        max_delay / 2 <= delay < max_delay
        for delay, max_delay in zip(delays, (1, 2, 4), strict=True)
    )
    with pytest.raises(ActorStopped) as exc_info:
        await ref.ask(Worker.append_item, 1)
    assert str(exc_info.value.__cause__) == "boom"


async def test_only_consecutive_failures_count_toward_max_restarts(rt):
    ref = await rt.spawn(Worker, [])
    for _ in range(10):
        await crash_worker(ref)
        assert await ref.ask(Worker.append_item, 1) == [1]


async def test_cancelled_turn_does_not_trigger_restart(rt):
    class SlowWorker(Worker):
        async def run_slow_turn(self):
            await asyncio.sleep(10)

    log = []
    with pytest.raises(TimeoutError):
        await asyncio.wait_for((await rt.spawn(SlowWorker, log)).ask(SlowWorker.run_slow_turn), 1)
    await asyncio.sleep(10)
    assert log == ["start w"]


async def test_repeated_start_failure_stops_the_actor(rt):
    class FailingRestartWorker(Worker):
        async def on_start(self):
            await super().on_start()
            if "crash" in self.log:
                raise OSError("still down")

    log = []
    ref = await rt.spawn(FailingRestartWorker, log)
    await crash_worker(ref)
    with pytest.raises(ActorStopped):
        await ref.ask(Worker.append_item, 1)
    assert log == ["start w", "crash", "stop w", *["start w"] * 3]


async def test_keyed_actor_restarts_through_its_factory(rt):
    log = []
    rt.register(Worker, lambda key: Worker(log, key))
    await crash_worker(rt.get(Worker, "k"))
    assert await rt.get(Worker, "k").ask(Worker.append_item, 1) == [1]
    assert log == ["start k", "crash", "stop k", "start k"]


@pytest.mark.parametrize(
    ("strategy", "expected_restarts"), [("one", "b"), ("rest", "bc"), ("all", "abc")]
)
async def test_strategy_selects_which_children_restart(rt, strategy, expected_restarts):
    class StrategySupervisor(Supervisor):
        supervision = Supervision(children=strategy)

    log = []
    worker = await (await rt.spawn(StrategySupervisor, log)).ask(Supervisor.get_worker, 1)
    log.clear()
    await crash_worker(worker)
    await asyncio.sleep(10)
    assert [line for line in log if line.startswith("start")] == [
        f"start {name}" for name in expected_restarts
    ]


@pytest.mark.parametrize(("directive", "expected_start_count"), [("stop", 1), ("escalate", 2)])
async def test_only_escalate_propagates_failure_to_parent(rt, directive, expected_start_count):
    class NonRestartingWorker(Worker):
        supervision = Supervision(directive)

    class RestartingSupervisor(Supervisor):
        supervision = Supervision("restart")

    log = []
    worker = await (await rt.spawn(RestartingSupervisor, log, NonRestartingWorker)).ask(
        Supervisor.get_worker, 0
    )
    await crash_worker(worker)
    await asyncio.sleep(10)
    with pytest.raises(ActorStopped):
        await worker.ask(Worker.append_item, 1)
    assert log.count("start boss") == expected_start_count


def test_unknown_directive_is_rejected():
    with pytest.raises(ValueError, match=r"must be one of .*, got 'retry'"):
        Supervision("retry")


class Clock(Actor):
    def __init__(self):
        self.received = []

    def record_value(self, value):
        self.received.append(value)

    async def slow_tick(self):
        self.received.append(round(asyncio.get_running_loop().time()))
        await asyncio.sleep(2.5)

    def run_action(self, action):
        return action(self)


async def test_watcher_is_notified_even_if_actor_already_stopped(rt):
    class NonRestartingWorker(Worker):
        supervision = Supervision("stop")

    watcher, watched = await rt.spawn(Clock), await rt.spawn(NonRestartingWorker, [])
    await watcher.ask(Clock.run_action, lambda self: self.watch(watched, Clock.record_value))
    await crash_worker(watched)
    await watched.stop()
    await watcher.ask(Clock.run_action, lambda self: self.watch(watched, Clock.record_value))
    received = await watcher.ask(Clock.run_action, lambda self: self.received)
    assert [(notification.ref, str(notification.error)) for notification in received] == [
        (watched, "boom")
    ] * 2


async def test_one_shot_timer_fires_unless_cancelled_or_actor_stops(rt):
    ref = await rt.spawn(Clock)
    received = await ref.ask(Clock.run_action, lambda self: self.received)
    await ref.ask(Clock.run_action, lambda self: self.after(1, Clock.record_value, "once"))
    await ref.ask(
        Clock.run_action, lambda self: self.after(1, Clock.record_value, "cancelled").cancel()
    )
    await ref.ask(Clock.run_action, lambda self: self.after(9, Clock.record_value, "too late"))
    await asyncio.sleep(5)
    await ref.stop()
    await asyncio.sleep(10)
    assert received == ["once"]


async def test_periodic_timer_does_not_accumulate_messages(rt):
    ref = await rt.spawn(Clock)
    received = await ref.ask(
        Clock.run_action, lambda self: self.every(1, Clock.slow_tick) and self.received
    )
    await asyncio.sleep(8)
    assert received == [1, 4, 7]


async def test_tree_reports_running_methods_and_mailbox_length(rt):
    supervisor = await rt.spawn(Supervisor, [])
    clock = rt.get(Clock, "c")
    for _ in range(3):
        await clock.tell(Clock.slow_tick)
    *supervised_infos, clock_info = rt.tree()
    assert [(info.depth, info.parent) for info in supervised_infos] == [(0, None)] + [
        (1, supervisor.address)
    ] * 3
    assert (clock_info.address, clock_info.running, clock_info.mailbox) == (
        "Clock:c",
        ("slow_tick",),
        2,
    )
