"""Delivering events so that no observer can block or fail the code that it observes."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from contextvars import Context, ContextVar
from functools import partial
from inspect import isroutine
from types import CoroutineType

from ..events import Dropped, Event
from ..util.logging import log_warning

type OnEvent = Callable[[Event], object]
"""An observer: a `def` or `async def` function that takes an event."""

MAX_EVENT_BACKLOG = 10_000
"""Events queued for a slow observer. Further events are counted and dropped."""
_FLUSH_TIMEOUT = 1.0
"""Seconds that closing waits for an observer to process its backlog."""

context_observers: ContextVar[tuple[OnEvent, ...]] = ContextVar("sennit.observers", default=())
"""The observers of the enclosing `observe` blocks."""


class Observer:
    """Calls a `def` callback immediately, and an async one in order from a separate task."""

    def __init__(self, on_event: OnEvent) -> None:
        # Bound once, since calling an object is slower than calling its method.
        self._on_event = on_event if isroutine(on_event) else on_event.__call__  # type: ignore[operator]
        self._backlog: deque[Event] = deque()
        self._dropped_count = 0
        self._worker: asyncio.Task[None] | None = None
        self._is_closed = False

    def deliver_event(self, event: Event) -> None:
        """Pass `event` to the callback, or queue it if the callback is still running."""
        if self._is_closed:
            return
        if self._worker is None:
            try:
                result = self._on_event(event)
            except Exception as error:
                log_warning("observer failed", exc_info=error)
                return
            if type(result) is CoroutineType:
                self._start_worker(result)
        elif len(self._backlog) < MAX_EVENT_BACKLOG:
            self._backlog.append(event)
        else:
            self._dropped_count += 1

    async def aclose(self, *, flush: bool = True) -> None:
        """Stop delivering events. With `flush`, first wait briefly for the backlog."""
        self._is_closed = True
        if (worker := self._worker) is None:
            return
        try:
            if flush:
                await asyncio.wait([worker], timeout=_FLUSH_TIMEOUT)
        finally:
            if worker.cancel():
                dropped_count = len(self._backlog) + self._dropped_count
                log_warning("observer cancelled", dropped_events=dropped_count)
        await asyncio.wait([worker], timeout=_FLUSH_TIMEOUT)

    def _start_worker(self, coroutine: CoroutineType[object, object, object]) -> None:
        # In an empty context, so that messages sent by the callback are not observed too.
        self._worker = asyncio.Task(self._drain_backlog(lambda: coroutine), context=Context())
        self._worker.add_done_callback(lambda _: coroutine.close())

    async def _drain_backlog(self, deliver_next: Callable[[], object]) -> None:
        try:
            while True:
                try:
                    if isinstance(result := deliver_next(), CoroutineType):
                        await result
                except Exception as error:
                    log_warning("observer failed", exc_info=error)
                if self._dropped_count and len(self._backlog) < MAX_EVENT_BACKLOG // 2:
                    self._backlog.append(Dropped("", 0, time.time(), self._dropped_count))
                    self._dropped_count = 0
                if not self._backlog:
                    return
                deliver_next = partial(self._on_event, self._backlog.popleft())
        finally:
            self._worker = None


@asynccontextmanager
async def observe(on_event: OnEvent) -> AsyncIterator[None]:
    """Report every event that results from the messages sent inside an `async with` block.

    Args:
        on_event: The callback. A `def` is called immediately and must not block. An `async def`
            runs on its own task. Its exceptions are logged and not raised.
    """
    observer = Observer(on_event)
    token = context_observers.set((*context_observers.get(), observer.deliver_event))
    is_cancelled = False
    try:
        yield
    except asyncio.CancelledError:
        is_cancelled = True
        raise
    finally:
        context_observers.reset(token)
        await observer.aclose(flush=not is_cancelled)
