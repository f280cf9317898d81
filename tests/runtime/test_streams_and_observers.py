"""Streamed replies, backpressure and event observers."""

import asyncio
import gc

import pytest

from sennit.runtime import (
    Actor,
    ActorEnded,
    ActorStarted,
    Dropped,
    Runtime,
    SennitError,
    Text,
    TurnEnded,
    TurnStarted,
    observe,
)

pytestmark = pytest.mark.virtual_clock


class Talker(Actor):
    emitted_count = 0

    async def emit_numbers(self, count, error=None):
        for number in range(count):
            await self.say(str(number))
            self.emitted_count += 1
        if error:
            raise error
        return "done"

    async def emit_then_block(self):
        await self.say("first")
        await asyncio.sleep(1000)

    def get_emitted_count(self):
        return self.emitted_count


async def test_stream_yields_text_then_returns_result(rt):
    ref = await rt.spawn(Talker)
    async with ref.stream(Talker.emit_numbers, 600) as stream:
        assert [text async for text in stream] == [str(number) for number in range(600)]
    assert await stream.result() == await ref.ask(Talker.emit_numbers, 3) == "done"
    assert await ref.stream(Talker.get_emitted_count).result() == 603


async def test_stream_yields_text_before_raising(rt):
    chunks = []
    with pytest.raises(KeyError):
        async for text in (await rt.spawn(Talker)).stream(Talker.emit_numbers, 2, KeyError()):
            chunks.append(text)
    assert chunks == ["0", "1"]


async def test_slow_reader_applies_backpressure(rt):
    ref = await rt.spawn(Talker)
    async with ref.stream(Talker.emit_numbers, 100_000) as stream:
        await anext(stream)
        await asyncio.sleep(10)
    assert await ref.ask(Talker.get_emitted_count) <= 256


async def test_stream_can_be_closed_by_another_task_or_garbage_collected(rt):
    ref = await rt.spawn(Talker)
    stream = ref.stream(Talker.emit_then_block)
    await anext(stream)
    await asyncio.create_task(stream.aclose())
    with pytest.raises(SennitError, match="closed"):
        await anext(stream)
    stream = ref.stream(Talker.emit_then_block)
    await anext(stream)
    del stream
    gc.collect()
    assert await ref.ask(Talker.emit_numbers, 1) == "done"
    assert rt.loop.time() < 1


async def test_turn_emits_lifecycle_events_in_order():
    events = []
    async with Runtime(on_event=events.append) as rt:
        await rt.get(Talker, "t").ask(Talker.emit_numbers, 1)
    event_types = [type(event) for event in events if event.actor == "Talker:t"]
    assert event_types == [ActorStarted, TurnStarted, Text, TurnEnded, ActorEnded]
    assert {event.actor for event in events} == {"Talker:t"}


async def test_observer_receives_only_events_caused_by_its_block(rt):
    ref, events = await rt.spawn(Talker), []
    unobserved_ask = asyncio.create_task(ref.ask(Talker.emit_numbers, 5))
    async with observe(events.append):
        await asyncio.gather(ref.ask(Talker.emit_numbers, 1), unobserved_ask)
    assert [event.text for event in events if isinstance(event, Text)] == ["0"]


def raise_in_observer(event):
    raise RuntimeError("observer bug")


async def raise_in_async_observer(event):
    raise RuntimeError("observer bug")


@pytest.mark.parametrize("observer", [raise_in_observer, raise_in_async_observer])
async def test_observer_error_is_logged_and_does_not_fail_the_turn(rt, observer, caplog):
    async with observe(observer):
        assert await (await rt.spawn(Talker)).ask(Talker.emit_numbers, 1) == "done"
    assert "observer failed" in caplog.text


async def test_slow_observer_receives_count_of_dropped_events(rt):
    events = []

    async def record_event_slowly(event):
        await asyncio.sleep(0.001)
        events.append(event)

    ref = await rt.spawn(Talker)
    async with observe(record_event_slowly):
        await ref.ask(Talker.emit_numbers, 15_000)
        assert rt.loop.time() < 0.01
        await asyncio.sleep(60)
    *delivered, dropped = events
    assert isinstance(dropped, Dropped)
    assert len(delivered) <= 10_001
    assert len(delivered) + dropped.count == 15_002


async def test_blocked_observer_delays_exit_by_at_most_one_second(rt):
    async def block_on_event(event):
        await asyncio.sleep(1000)

    async with observe(block_on_event):
        await (await rt.spawn(Talker)).ask(Talker.emit_numbers, 1)
    assert rt.loop.time() <= 1.01
