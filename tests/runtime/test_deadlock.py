"""Deadlock detection: wait cycles raise `Deadlock`, and acyclic waits do not."""

import asyncio
from contextlib import suppress

import anyio
import pytest

from sennit.runtime import Actor, Deadlock, interleaved

pytestmark = pytest.mark.virtual_clock


class Peer(Actor):
    mailbox_size = 1

    # Deadlock messages include this method name, which a test matches.
    async def do(self, operation):
        return await operation()

    def ping(self):
        return "pong"

    @interleaved
    def get_status(self):
        return "fine"

    async def emit_words(self, word_count):
        for _ in range(word_count):
            await self.say("word")


def make_ping_call(ref, delay=0):
    async def send_ping():
        await asyncio.sleep(delay)
        return await ref.ask(Peer.ping)

    return send_ping


async def test_self_ask_raises_deadlock_that_names_the_cycle(rt):
    peer_a = rt.get(Peer, "a")
    with pytest.raises(Deadlock, match=r"Peer:a\.do -> Peer:a\.do"):
        await peer_a.ask(Peer.do, make_ping_call(peer_a))
    assert await peer_a.ask(Peer.ping) == "pong"


async def test_mutual_asks_from_independent_requests_raise_deadlock(rt):
    peer_a, peer_b = rt.get(Peer, "a"), rt.get(Peer, "b")
    first_result, second_result = await asyncio.gather(
        peer_a.ask(Peer.do, make_ping_call(peer_b, 1)),
        peer_b.ask(Peer.do, make_ping_call(peer_a, 2)),
        return_exceptions=True,
    )
    assert first_result == "pong"
    assert second_result.cycle == ("Peer:b", "Peer:a", "Peer:b")


async def test_long_cycle_is_detected(rt):
    peers = [rt.get(Peer, str(index)) for index in range(1500)]

    def make_forwarder(index):
        return lambda: peers[index % len(peers)].ask(Peer.do, make_forwarder(index + 1))

    with pytest.raises(Deadlock) as exc_info:
        await make_forwarder(0)()
    assert len(exc_info.value.cycle) == 1501


async def await_in_gather(send_ping):
    await asyncio.gather(send_ping(), asyncio.sleep(1))


async def await_in_wait_for(send_ping):
    await asyncio.wait_for(send_ping(), 1000)


async def await_task_after_delay(send_ping):
    task = asyncio.create_task(send_ping())
    await asyncio.sleep(5)
    await task


async def await_in_task_group(send_ping):
    try:
        async with asyncio.TaskGroup() as group:
            group.create_task(send_ping())
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None


async def await_in_anyio_group(send_ping):
    try:
        async with anyio.create_task_group() as group:
            group.start_soon(send_ping)
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None


async def await_in_shield(call):
    await asyncio.wait_for(asyncio.shield(call()), 1000)


async def await_in_async_generator(call):
    async def generate_results():
        yield await await_in_task_group(call)

    await anext(generate_results())


async def await_in_wait(call):
    await asyncio.wait([task := asyncio.create_task(call())])
    task.result()


@pytest.mark.parametrize(
    "await_call",
    [
        await_in_gather,
        await_in_wait_for,
        await_task_after_delay,
        await_in_task_group,
        await_in_anyio_group,
        await_in_shield,
        await_in_wait,
        await_in_async_generator,
    ],
)
async def test_cycle_through_awaited_task_is_detected(rt, await_call):
    peer_a = rt.get(Peer, "a")
    with pytest.raises(Deadlock):
        await asyncio.wait_for(peer_a.ask(Peer.do, lambda: await_call(make_ping_call(peer_a))), 10)


async def test_unawaited_task_is_not_a_deadlock(rt):
    peer_a, background_tasks = rt.get(Peer, "a"), set()

    async def start_background_task():
        background_tasks.add(task := asyncio.create_task(make_ping_call(peer_a)()))
        task.add_done_callback(background_tasks.discard)
        await asyncio.wait(
            [task, asyncio.create_task(asyncio.sleep(5))], return_when="FIRST_COMPLETED"
        )
        await asyncio.sleep(5)
        return task

    assert await (await peer_a.ask(Peer.do, start_background_task)) == "pong"


async def gather_without_awaiting(task):
    asyncio.gather(task)
    await asyncio.sleep(5)


async def time_out_shield(task):
    with suppress(TimeoutError):
        await asyncio.wait_for(asyncio.shield(task), 0.001)
    await asyncio.sleep(5)


async def take_first_completed(task):
    async for _ in asyncio.as_completed([task, asyncio.sleep(5)]):
        break


async def add_callback_that_captures_turn(task):
    turn_task = asyncio.current_task()
    task.add_done_callback(lambda _: turn_task.get_name())
    await asyncio.sleep(5)


@pytest.mark.parametrize(
    "refer_to_task",
    [
        gather_without_awaiting,
        time_out_shield,
        take_first_completed,
        add_callback_that_captures_turn,
    ],
)
async def test_task_that_the_turn_only_refers_to_is_not_a_deadlock(rt, refer_to_task):
    peer_a = rt.get(Peer, "a")

    async def start_background_task():
        await refer_to_task(task := asyncio.create_task(make_ping_call(peer_a)()))
        return task

    assert await (await peer_a.ask(Peer.do, start_background_task)) == "pong"


async def test_task_group_body_that_awaits_other_tasks_is_not_a_deadlock(rt):
    peer_a = rt.get(Peer, "a")

    async def cancel_ping_later():
        async with asyncio.TaskGroup() as group:
            ping_task = group.create_task(make_ping_call(peer_a)())
            await asyncio.gather(asyncio.sleep(5))
            return ping_task.cancel()

    assert await peer_a.ask(Peer.do, cancel_ping_later)


async def test_queued_asks_and_interleaved_calls_are_not_deadlocks(rt):
    peer_a, peer_b, shared_peer = (rt.get(Peer, key) for key in "abc")
    await shared_peer.tell(Peer.do, lambda: asyncio.sleep(5))
    asks = [ref.ask(Peer.do, make_ping_call(shared_peer)) for ref in (peer_a, peer_b)]
    assert await asyncio.gather(*asks) == ["pong", "pong"]
    assert await peer_a.ask(Peer.do, lambda: peer_a.ask(Peer.get_status)) == "fine"


async def test_tell_to_own_full_mailbox_raises_deadlock(rt):
    peer_a = rt.get(Peer, "a")

    async def overfill_mailbox():
        await peer_a.tell(Peer.ping)
        await peer_a.tell(Peer.ping)

    with pytest.raises(Deadlock):
        await peer_a.ask(Peer.do, overfill_mailbox)


async def test_stream_that_asks_its_reader_raises_deadlock(rt):
    peer_a, peer_b = rt.get(Peer, "a"), rt.get(Peer, "b")
    with pytest.raises(Deadlock):
        await peer_a.ask(Peer.do, lambda: peer_b.stream(Peer.do, make_ping_call(peer_a)).result())


async def test_cycle_formed_during_cleanup_is_detected(rt):
    peer_a, peer_b = rt.get(Peer, "a"), rt.get(Peer, "b")

    async def ask_caller_in_cleanup():
        try:
            await asyncio.sleep(100)
        finally:
            with pytest.raises(Deadlock):
                await peer_a.ask(Peer.ping)

    with pytest.raises(TimeoutError):
        await peer_a.ask(
            Peer.do, lambda: asyncio.wait_for(peer_b.ask(Peer.do, ask_caller_in_cleanup), 1)
        )
    assert rt.loop.time() < 2


async def test_abandoned_or_transferred_stream_is_not_a_deadlock(rt):
    async def count_chunks_after_delay(stream):
        await asyncio.sleep(1)
        return len([text async for text in stream])

    peer_a = rt.get(Peer, "a")
    async for _ in peer_a.stream(Peer.emit_words, 10_000):
        break
    assert await peer_a.ask(Peer.ping) == "pong"
    async with peer_a.stream(Peer.emit_words, 1000) as stream:
        reader_task = asyncio.create_task(count_chunks_after_delay(stream))
        assert (await peer_a.ask(Peer.ping), await reader_task) == ("pong", 1000)


async def test_indirect_ask_from_stream_reader_to_writer_raises_deadlock(rt):
    peer_a, peer_b = rt.get(Peer, "a"), rt.get(Peer, "b")
    async with peer_a.stream(Peer.emit_words, 10_000) as stream:
        await anext(stream)
        with pytest.raises(Deadlock, match="Finish reading the stream"):
            await peer_b.ask(Peer.do, make_ping_call(peer_a))


async def test_ask_matched_by_pending_receive_is_not_a_deadlock(rt):
    class Receiver(Peer):
        async def receive_and_ask(self):
            return await asyncio.gather(self.receive(Peer.ping), self.ref.ask(Peer.ping))

    assert await (await rt.spawn(Receiver)).ask(Receiver.receive_and_ask) == ["pong", "pong"]


async def test_ask_to_actor_blocked_on_unread_stream_raises_deadlock(rt):
    peer_a = rt.get(Peer, "a")
    async with peer_a.stream(Peer.emit_words, 10):
        assert await peer_a.ask(Peer.ping) == "pong"
    async with peer_a.stream(Peer.emit_words, 10_000):
        with pytest.raises(Deadlock):
            await peer_a.ask(Peer.ping)
