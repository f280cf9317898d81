"""Finding the message that kills its process, among the others that were running with it.

A message that was running in two crashes is isolated. Isolated attempts share a lock, and a crash
is attributed only to its holder. The holder releases it when it starts a model call, so that the
other messages recover concurrently. A reply is recorded before any code reads it, so a crash in
that code is attributed in the next attempt.
"""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress

from ..errors import StoreError
from ..journal.journal import Journal
from ..util.backoff import compute_backoff

ISOLATION_THRESHOLD = 2
_MODEL_CALL_CRASH_COUNT = 5
"""From this many crashes on, an attempt holds the lock during its model calls too."""
_MIN_WINDOW, _MAX_WINDOW = 4.0, 3600.0
"""Seconds for which an attempt can delay the others. This doubles with each crash."""


class CrashIsolation:
    """The isolated attempts of one runtime."""

    def __init__(self) -> None:
        self._lock = asyncio.Lock()
        self._attempt_count = 0
        self._has_several_attempts = asyncio.Event()

    @asynccontextmanager
    async def isolate_attempt(
        self, journal: Journal, crash_count: int, set_isolated: Callable[[bool], Awaitable[None]]
    ) -> AsyncIterator[None]:
        """Run an attempt. `set_isolated` stores whether a crash is attributed to its message."""
        self._update_attempt_count(1)
        try:
            await self._lock.acquire()
            is_isolated = asyncio.Event()
            task = asyncio.Task(
                self._release_when_safe(journal, crash_count, set_isolated, is_isolated)
            )
            task.add_done_callback(lambda _: self._lock.release())
            try:
                await set_isolated(True)
                is_isolated.set()
                yield
            finally:
                task.cancel()
        finally:
            self._update_attempt_count(-1)

    async def _release_when_safe(
        self,
        journal: Journal,
        crash_count: int,
        set_isolated: Callable[[bool], Awaitable[None]],
        is_isolated: asyncio.Event,
    ) -> None:
        has_called_model = asyncio.Event()
        if crash_count < _MODEL_CALL_CRASH_COUNT:
            journal.on_remote_call = has_called_model.set
        window = compute_backoff(crash_count - ISOLATION_THRESHOLD, _MIN_WINDOW, _MAX_WINDOW)
        await is_isolated.wait()
        with suppress(TimeoutError):
            await asyncio.wait_for(has_called_model.wait(), window)
        await self._has_several_attempts.wait()
        with suppress(StoreError):
            await set_isolated(False)

    def _update_attempt_count(self, change: int) -> None:
        self._attempt_count += change
        if self._attempt_count > 1:
            self._has_several_attempts.set()
        else:
            self._has_several_attempts.clear()
