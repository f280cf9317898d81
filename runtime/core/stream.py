"""Streaming a turn's text to one reader, with backpressure."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from typing import Any, Self, cast

from ..errors import Deadlock, SennitError
from ..events import Dropped, Event, Text
from ..util.futures import wake_all
from .deadlock import Wait
from .observers import MAX_EVENT_BACKLOG, context_observers
from .turn import Turn, cancel_turns, get_current_turn

MAX_BUFFERED_CHUNKS = 256
"""The number of unread chunks at which the writing turn waits."""
_HANDOVER_TIMEOUT = 5.0
"""Seconds for another task to start reading a stream, before its opener counts as the reader."""


class StreamBuffer:
    """The buffer between one writing turn and one reader."""

    unread_since: float | None
    """The loop time at which the stream was opened, or None once it has been read."""

    def __init__(self, turn: Turn) -> None:
        self.turn = turn
        self.items: deque[str | Event] = deque()
        self.register_reader()
        self.unread_since = turn.cell.runtime.loop.time()
        self.is_closed = False
        self.undelivered_length = 0
        """Characters that were written but not read, because the reader closed the stream."""
        self._dropped_count = 0
        self._reader_futures: list[asyncio.Future[None]] = []
        self._writer_futures: list[asyncio.Future[None]] = []

    # The writer's side.

    def put(self, text: str) -> bool:
        """Buffer a chunk, and return whether the writer must now call `wait_until_drained`."""
        if self.is_closed:
            self.undelivered_length += len(text)
            return True
        self.items.append(text)
        if self._reader_futures:
            wake_all(self._reader_futures)
        return len(self.items) >= MAX_BUFFERED_CHUNKS

    def put_event(self, event: Event) -> None:
        """Buffer an event. Publishing cannot wait for the reader, so an excess is dropped."""
        if self.is_closed or (type(event) is Text and event.actor == self.turn.cell.address):
            return
        if len(self.items) >= MAX_EVENT_BACKLOG:
            self._dropped_count += 1
            return
        self.items.append(event)
        self.wake_reader()

    async def wait_until_drained(self) -> None:
        """Wait until the reader has read every item and requests another."""
        # A closed stream waits for its pending cancellation, so that no more tokens are billed.
        if self.items or self.is_closed:
            self._writer_futures.append(self.turn.cell.runtime.loop.create_future())
            await self._writer_futures[-1]

    def wake_reader(self) -> None:
        """Resume a reader that waits for items."""
        wake_all(self._reader_futures)

    # The reader's side.

    def register_reader(self) -> None:
        """Record the current task as the reader, for deadlock detection."""
        self.reader_task, self._reader_turn = asyncio.current_task(), get_current_turn()
        self.unread_since = None
        if self._reader_turn is None and self.reader_task is not None:
            self.turn.cell.runtime.detector.reader_waits.setdefault(self.reader_task, set())

    async def wait_for_items(self) -> bool:
        """Wait until the buffer has an item. Return False if the turn succeeded with none left."""
        turn = self.turn
        if self._dropped_count:
            self.items.append(Dropped(turn.address, turn.id, time.time(), self._dropped_count))
            self._dropped_count = 0
        while not self.items:
            if self.is_closed:
                raise SennitError("This stream is closed and cannot be read.")
            if turn.is_done:
                turn.get_result()
                return False
            self.register_reader()
            wake_all(self._writer_futures)
            self._reader_futures.append(future := turn.cell.runtime.loop.create_future())
            try:
                await turn.wait_for_progress(future)
            except asyncio.CancelledError, Deadlock:
                await self.aclose()
                raise
        return True

    def close(self) -> None:
        """Schedule the turn's cancellation. A finalizer may call this, from any thread."""
        if not self.is_closed and not self.turn.is_done:
            self.is_closed = True
            self.undelivered_length += sum(len(i) for i in self.items if isinstance(i, str))
            self.items.clear()
            with suppress(RuntimeError):  # The loop is closed, so the turn has ended.
                self.turn.cell.runtime.loop.call_soon_threadsafe(self._cancel_turn)

    async def aclose(self) -> None:
        """Cancel the turn, and wait for its cleanup."""
        self.close()
        await cancel_turns([self.turn])

    def _cancel_turn(self) -> None:
        if self.turn.cancel_reason is None:
            self.turn.cancel()

    # Deadlock detection.

    @property
    def is_writer_blocked(self) -> bool:
        """Whether the writer waits for the reader."""
        return not self.is_closed and any(not future.done() for future in self._writer_futures)

    def get_blocking_reader(self) -> asyncio.Task[Any] | None:
        """Return the reader's task if the writer waits for it, or else None."""
        since, now = self.unread_since, self.turn.cell.runtime.loop.time()
        may_be_handed_over = since is not None and now < since + _HANDOVER_TIMEOUT
        return self.reader_task if self.is_writer_blocked and not may_be_handed_over else None

    def list_reader_waits(self) -> list[Wait[Turn]]:
        """Return the waits that block the reader, if the writer waits for the reader."""
        if (task := self.get_blocking_reader()) is None:
            return []
        reader_waits = self.turn.cell.runtime.detector.reader_waits
        waits = self._reader_turn.waits if self._reader_turn else reader_waits.get(task)
        return [wait for wait in waits or () if wait.is_blocking(task)]


class Stream[R]:
    """An async iterator over a turn's text, which also gives the turn's result.

    `Ref.stream` returns one. The message is sent on the first read or on entering `async with`.
    Closing or dropping the stream before its end cancels the turn.
    """

    def __init__(self, send_message: Callable[[], Turn]) -> None:
        self._send_message = send_message
        self._buffer: StreamBuffer | None = None

    def __del__(self) -> None:
        if self._buffer is not None:
            self._buffer.close()

    async def __aenter__(self) -> Self:
        self._open_buffer()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    def __aiter__(self) -> AsyncIterator[str]:
        return self

    async def __anext__(self) -> str:
        buffer = self._buffer or self._open_buffer()
        if buffer.unread_since is not None:
            buffer.register_reader()
        while buffer.items or await buffer.wait_for_items():
            if isinstance(item := buffer.items.popleft(), str):
                return item
        raise StopAsyncIteration

    def events(self) -> AsyncIterator[Event]:
        """Read the stream as events instead of text.

        Returns:
            An iterator over `Text` events and the events of the turn's tools and children.

        Raises:
            SennitError: The turn has already started.
        """
        buffer = self._open_buffer()
        turn = buffer.turn
        if turn.has_started:
            raise SennitError("`events()` must be called before the first await after opening.")
        if not turn.is_done:
            turn.observers += (buffer.put_event,)
            observers = (*turn.context.get(context_observers, ()), buffer.put_event)
            turn.context.run(context_observers.set, observers)
        return self._iter_events(buffer)

    async def result(self) -> R:
        """Wait for the turn to end, discarding any unread text.

        Returns:
            What the handler returned.

        Raises:
            Exception: Whatever the handler raised.
        """
        buffer = self._open_buffer()
        buffer.items.clear()
        while await buffer.wait_for_items():
            buffer.items.clear()
        return cast(R, buffer.turn.result)

    async def aclose(self) -> None:
        """Cancel the turn if it is still running, and wait for its cleanup."""
        if self._buffer is not None:
            await self._buffer.aclose()

    async def _iter_events(self, buffer: StreamBuffer) -> AsyncIterator[Event]:
        turn = buffer.turn
        buffer.register_reader()
        while buffer.items or await buffer.wait_for_items():
            item = buffer.items.popleft()
            if isinstance(item, str):
                item = Text(turn.cell.address, turn.id, time.time(), item)
            yield item

    def _open_buffer(self) -> StreamBuffer:
        if self._buffer is None:
            turn = self._send_message()
            self._buffer = turn.stream_buffer = turn.stream_buffer or StreamBuffer(turn)
        return self._buffer
