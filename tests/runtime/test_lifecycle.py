"""Actor start, stop and runtime shutdown, and activation of keyed actors."""

import asyncio
import gc
import weakref

import pytest

from sennit.runtime import Actor, ActorStopped, DeadLetter, Runtime, interleaved

pytestmark = pytest.mark.virtual_clock


class Node(Actor):
    def __init__(self, log, name="root", children=()):
        self.log, self.name, self.child_names = log, name, children

    async def on_start(self):
        self.log.append(f"start {self.name}")
        self.children = [await self.spawn(Node, self.log, name) for name in self.child_names]

    async def on_stop(self):
        await asyncio.sleep(0.01)
        self.log.append(f"stop {self.name}")

    async def work(self, seconds):
        await asyncio.sleep(seconds)
        self.log.append(f"worked {seconds}")
        return seconds

    def get_first_child(self):
        return self.children[0]

    async def stop_actor(self, ref):
        await ref.stop()
        return "returned"

    async def ask_after_delay(self, seconds, other):
        await asyncio.sleep(seconds)
        return await other.ask(Node.work, 0)


async def test_children_stop_before_their_parent(rt):
    log = []
    ref = await rt.spawn(Node, log, children=["a"])
    child = await ref.ask(Node.get_first_child)
    await ref.stop()
    assert log == ["start root", "start a", "stop a", "stop root"]
    for send in (ref.ask, child.tell):
        with pytest.raises(ActorStopped) as exc_info:
            await send(Node.get_first_child)
        assert not exc_info.value.begun


async def test_stop_processes_accepted_messages(rt):
    log = []
    ref = await rt.spawn(Node, log)
    await ref.tell(Node.work, 1)
    await ref.tell(Node.work, 2)
    await asyncio.gather(ref.stop(), ref.stop())
    assert log == ["start root", "worked 1", "worked 2", "stop root"]


async def test_stop_timeout_reports_whether_each_turn_had_started(wait_all_tasks_blocked):
    log, events = [], []
    async with Runtime(on_event=events.append) as rt:
        ref = await rt.spawn(Node, log)
        asks = [asyncio.create_task(ref.ask(Node.work, 100)) for _ in range(2)]
        await wait_all_tasks_blocked()
        await ref.tell(Node.work, 7)
        await ref.stop(timeout=1)
        errors = await asyncio.gather(*asks, return_exceptions=True)
        assert rt.loop.time() < 1.1
    assert [(type(item), item.begun) for item in errors] == [
        (ActorStopped, True),
        (ActorStopped, False),
    ]
    assert [(item.method, item.args) for item in events if isinstance(item, DeadLetter)] == [
        ("work", (7,))
    ]
    assert log[-1] == "stop root"


async def test_stop_does_not_wait_for_capacity_and_rejects_blocked_senders(
    rt, wait_all_tasks_blocked
):
    class SingleSlotNode(Node):
        mailbox_size = 1

    ref = await rt.spawn(SingleSlotNode, [])
    await ref.tell(Node.work, 100)
    await ref.tell(Node.work, 100)
    blocked_tell = asyncio.create_task(ref.tell(Node.work, 100))
    await wait_all_tasks_blocked()
    await ref.stop(timeout=0)
    with pytest.raises(ActorStopped):
        await blocked_tell
    assert rt.loop.time() < 1


async def test_turn_that_ignores_cancellation_does_not_block_stop(rt, wait_all_tasks_blocked):
    release = asyncio.Event()

    class UncancellableActor(Actor):
        async def wait_for_release(self):
            while not release.is_set():
                try:
                    await release.wait()
                except asyncio.CancelledError:
                    continue

    ref = await rt.spawn(UncancellableActor)
    ask_task = asyncio.create_task(ref.ask(UncancellableActor.wait_for_release))
    await wait_all_tasks_blocked()
    await ref.stop(timeout=1)
    with pytest.raises(ActorStopped):
        await ask_task
    assert rt.loop.time() < 2.1
    release.set()


async def test_shorter_timeout_propagates_to_stopping_children(rt):
    ref = await rt.spawn(Node, [], children=["a"])
    await (await ref.ask(Node.get_first_child)).tell(Node.work, 1000)
    long_timeout_stop = asyncio.create_task(ref.stop(timeout=500))
    await asyncio.sleep(1)
    await ref.stop(timeout=0)
    await long_timeout_stop
    assert rt.loop.time() < 2


async def test_actor_can_stop_itself_or_its_parent(rt):
    log = []
    ref = await rt.spawn(Node, log, children=["a"])
    assert await (await ref.ask(Node.get_first_child)).ask(Node.stop_actor, ref) == "returned"
    other = await rt.spawn(Node, log, "other")
    assert await other.ask(Node.stop_actor, other) == "returned"
    await asyncio.sleep(1)
    assert rt.tree() == []


async def test_failed_start_raises_and_stops_spawned_children(rt):
    class FailingNode(Node):
        async def on_start(self):
            await super().on_start()
            raise OSError("no database")

    log = []
    with pytest.raises(OSError, match="no database"):
        await rt.spawn(FailingNode, log, children=["a"])
    assert log == ["start root", "start a", "stop a"]
    assert rt.tree() == []


async def test_cancelled_spawn_leaves_no_actor(rt):
    class SlowStartActor(Actor):
        async def on_start(self):
            await asyncio.sleep(10)

    with pytest.raises(TimeoutError):
        await asyncio.wait_for(rt.spawn(SlowStartActor), 1)
    assert rt.tree() == []


async def test_shutdown_allows_asks_between_running_actors():
    log = []
    async with Runtime() as rt:
        first, second = await rt.spawn(Node, log, "a"), await rt.spawn(Node, log, "b")
        await first.tell(Node.ask_after_delay, 2, second)
    assert log[2] == "worked 0"
    assert sorted(log[3:]) == ["stop a", "stop b"]
    with pytest.raises(ActorStopped):
        await rt.get(Node, "late").ask(Node.get_first_child)


async def test_shutdown_respects_stop_timeout():
    log = []
    async with Runtime(stop_timeout=3) as rt:
        await (await rt.spawn(Node, log)).tell(Node.work, 1000)
    assert rt.loop.time() == pytest.approx(3.01)
    assert log == ["start root", "stop root"]


async def test_cancelled_runtime_block_stops_immediately_and_runs_on_stop():
    log = []
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(1), Runtime() as rt:
            await (await rt.spawn(Node, log)).tell(Node.work, 1000)
            await asyncio.sleep(1000)
    assert rt.loop.time() < 1.1
    assert log[-1] == "stop root"


async def test_deep_actor_tree_stops(rt):
    class ChainNode(Actor):
        async def spawn_child(self):
            return await self.spawn(ChainNode)

    ref = root = await rt.spawn(ChainNode)
    for _ in range(3000):
        ref = await ref.ask(ChainNode.spawn_child)
    assert rt.tree()[-1].depth == 3000
    await root.stop()
    assert rt.tree() == []


class PageCounter(Actor):
    instance_count = 0

    def __init__(self, increment=1):
        PageCounter.instance_count += 1
        self.request_count, self.increment = 0, increment

    async def on_start(self):
        await asyncio.sleep(1)
        self.ready = True

    def record_request(self):
        self.request_count += self.increment
        return self.key, self.request_count

    @interleaved
    def is_ready(self):
        return self.ready


async def test_concurrent_first_messages_create_one_instance(rt):
    initial_count = PageCounter.instance_count
    results = await asyncio.gather(
        *(rt.get(PageCounter, "p").ask(PageCounter.record_request) for _ in range(5))
    )
    assert results == [("p", count) for count in range(1, 6)]
    assert PageCounter.instance_count == initial_count + 1


async def test_interleaved_first_message_waits_for_on_start(rt):
    assert await rt.get(PageCounter, "p").ask(PageCounter.is_ready)


async def create_counter_slowly(key):
    await asyncio.sleep(1)
    return PageCounter(int(key))


@pytest.mark.parametrize(
    "factory", [lambda: PageCounter(7), lambda key: PageCounter(int(key)), create_counter_slowly]
)
async def test_factory_injects_dependencies_into_keyed_actors(rt, factory):
    rt.register(PageCounter, factory)
    asks = [rt.get(PageCounter, "7").ask(PageCounter.record_request) for _ in range(2)]
    assert await asyncio.gather(*asks) == [("7", 7), ("7", 14)]


async def test_factory_can_return_a_subclass(rt):
    class FakePageCounter(PageCounter):
        async def record_request(self):
            return "fake"

    rt.register(PageCounter, FakePageCounter)
    assert [await rt.get(PageCounter, "p").ask(PageCounter.record_request) for _ in range(2)] == [
        "fake",
        "fake",
    ]


async def test_keyed_actor_retries_after_failed_start(rt):
    outcomes = [OSError("down"), None]

    def create_counter():
        if error := outcomes.pop(0):
            raise error
        return PageCounter()

    rt.register(PageCounter, create_counter)
    ref = rt.get(PageCounter, "p")
    with pytest.raises(OSError, match="down"):
        await ref.ask(PageCounter.record_request)
    assert await ref.ask(PageCounter.record_request) == ("p", 1)


async def test_stopped_key_rejects_stale_reference_and_creates_new_instance(rt):
    stale_ref = rt.get(PageCounter, "p")
    await stale_ref.ask(PageCounter.record_request)
    await stale_ref.stop()
    with pytest.raises(ActorStopped):
        await stale_ref.ask(PageCounter.record_request)
    assert await rt.get(PageCounter, "p").ask(PageCounter.record_request) == ("p", 1)


async def test_keyed_actor_is_retained_only_after_first_message(rt):
    unused_ref = weakref.ref(rt.get(PageCounter, "unused"))
    await rt.get(PageCounter, "used").ask(PageCounter.record_request)
    gc.collect()
    assert unused_ref() is None
    assert await rt.get(PageCounter, "used").ask(PageCounter.record_request) == ("used", 2)
    with pytest.raises(TypeError, match="`key` must be a string"):
        rt.get(PageCounter, 7)
