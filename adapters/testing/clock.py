"""An event loop with a virtual clock, on which timers expire without a real delay."""

import asyncio
import selectors
from collections.abc import Callable
from concurrent.futures import Executor
from typing import Any, override

import anyio


class VirtualClockLoop(asyncio.SelectorEventLoop):
    """An event loop that advances its clock to the next timer whenever all tasks are blocked.

    While an asyncio or anyio worker thread is busy, the loop waits for the timer in real time.
    It cannot detect work in other threads or processes, so a timeout around such work expires
    immediately.
    """

    def __init__(self) -> None:
        self._executor_futures: set[asyncio.Future[Any]] = set()
        self._virtual_selector = _VirtualClockSelector(self._has_busy_threads)
        super().__init__(self._virtual_selector)
        self._anyio_thread_limiter = self.run_until_complete(_get_thread_limiter())

    @override
    def time(self) -> float:
        return self._virtual_selector.current_time

    @override
    def run_in_executor[*Ts, T](
        self, executor: Executor | None, func: Callable[[*Ts], T], *args: *Ts
    ) -> asyncio.Future[T]:
        future = super().run_in_executor(executor, func, *args)
        self._executor_futures.add(future)
        future.add_done_callback(self._executor_futures.discard)
        return future

    @override
    async def shutdown_default_executor(self, timeout: float | None = None) -> None:
        # `timeout` is ignored because it would expire immediately on the virtual clock.
        await super().shutdown_default_executor()

    def _has_busy_threads(self) -> bool:
        return bool(self._executor_futures or self._anyio_thread_limiter.borrowed_tokens)


async def _get_thread_limiter() -> anyio.CapacityLimiter:
    """Return anyio's default thread limiter, which is accessible only from a task."""
    return anyio.to_thread.current_default_thread_limiter()


class _VirtualClockSelector(selectors.DefaultSelector):
    """A selector that adds its timeout to `current_time` instead of blocking."""

    def __init__(self, has_busy_threads: Callable[[], bool]) -> None:
        super().__init__()
        self.current_time = 0.0
        self._has_busy_threads = has_busy_threads

    @override
    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        if not timeout:
            return super().select(timeout)
        events = super().select(timeout if self._has_busy_threads() else 0)
        if not events:
            self.current_time += timeout
        return events
