"""Inactivity timeouts for many requests, multiplexed on one event loop timer."""

import asyncio
import contextvars
import math
from collections.abc import Callable

from msgspec import Struct

# The minimum seconds between scans, so that one scan handles timeouts with similar deadlines.
_MIN_SCAN_INTERVAL = 0.02


class DeadlineTimer:
    """Runs a callback at the earliest of the deadlines scheduled since it last ran."""

    def __init__(self, loop: asyncio.AbstractEventLoop, callback: Callable[[], None]) -> None:
        self._loop = loop
        self._callback = callback
        self._deadline = math.inf
        self._handle: asyncio.TimerHandle | None = None

    def schedule_callback(self, deadline: float) -> None:
        """Run the callback no later than the loop time `deadline`."""
        if deadline < self._deadline:
            self.cancel()
            self._deadline = deadline
            # Use an empty context, so that the handle does not keep the caller's turn alive.
            context = contextvars.Context()
            self._handle = self._loop.call_at(deadline, self._run_callback, context=context)

    def cancel(self) -> None:
        """Cancel the scheduled callback, if any."""
        self._deadline = math.inf
        if self._handle is not None:
            self._handle.cancel()

    def _run_callback(self) -> None:
        self._deadline, self._handle = math.inf, None
        self._callback()


class InactivityTimeout(Struct, eq=False):
    """The timeout of one task, which restarts it by assigning `last_activity`.

    Rescheduling an event loop timer for each chunk would cost more than processing the chunk.
    """

    task: asyncio.Task[object]
    seconds: float
    last_activity: float | None
    """The loop time of the last progress, or None while the timeout is suspended."""
    initial_cancel_count: int
    expired: bool = False

    def consume_cancellation(self) -> bool:
        """Undo this timeout's cancellation, and return whether it was the only one. Call once."""
        return self.expired and self.task.uncancel() <= self.initial_cancel_count


class Watchdog:
    """Cancels the task of each timeout that expires while it is in `timeouts`."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.timeouts: set[InactivityTimeout] = set()
        self.timer = DeadlineTimer(loop, self._cancel_expired_tasks)
        self._loop = loop

    def start_timeout(self, seconds: float) -> InactivityTimeout:
        """Start a timeout for the current task, which must later remove it from `timeouts`."""
        task = asyncio.current_task(self._loop)
        assert task is not None
        now = self._loop.time()
        timeout = InactivityTimeout(task, seconds, now, task.cancelling())
        self.timeouts.add(timeout)
        self.timer.schedule_callback(now + seconds)
        return timeout

    def _cancel_expired_tasks(self) -> None:
        now = self._loop.time()
        for timeout in self.timeouts:
            last_activity = timeout.last_activity
            deadline = (now if last_activity is None else last_activity) + timeout.seconds
            if deadline > now:
                self.timer.schedule_callback(max(deadline, now + _MIN_SCAN_INTERVAL))
            elif not timeout.expired:
                timeout.expired = True
                timeout.task.cancel()
