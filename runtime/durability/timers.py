"""The timers that a stored turn starts. A replay starts them again, with the same deadlines."""

import time
from collections import Counter
from collections.abc import Callable

from ..core.lifecycle import Cancellable
from ..journal.journal import Journal, Series
from ..journal.scope import JournalScope

_FINGERPRINT = "timer"


class AttemptTimers:
    """Records the deadlines of one attempt's timers, and cancels them if it will be replayed."""

    def __init__(self, deadlines: dict[str, str]) -> None:
        self._deadlines = deadlines
        self._counts: Counter[str] = Counter()
        self._timers: list[Cancellable] = []

    @staticmethod
    async def load_deadlines(journal: Journal) -> dict[str, str]:
        """Return what earlier attempts recorded, which the constructor takes."""
        return await journal.load_by_fingerprint(_FINGERPRINT)

    def start_timer[T: Cancellable](
        self, scope: JournalScope, create_timer: Callable[[float], T], seconds: float
    ) -> T:
        """Start a timer with the time that it has left."""
        timer_scope = scope.get_child(Series.TIMER_DEADLINE, self._counts[scope.path])
        self._counts[scope.path] += 1
        if (deadline := self._deadlines.get(timer_scope.path)) is None:
            timer = create_timer(seconds)
            timer_scope.buffer_record(_FINGERPRINT, repr(time.time() + seconds))
        else:
            timer = create_timer(min(float(deadline) - time.time(), seconds))
        self._timers.append(timer)
        return timer

    def cancel_timers(self) -> None:
        """Cancel the timers, and withdraw the messages of those that have fired."""
        for timer in self._timers:
            timer.cancel()
