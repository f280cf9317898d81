"""Admission control for the requests to one endpoint: concurrency and per-minute limits."""

import asyncio
import os
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable

from msgspec import Struct

from sennit.runtime.lowlevel import compute_backoff

from .timeouts import DeadlineTimer

INITIAL_CONCURRENCY = 64
MAX_CONCURRENCY = 4096
# Servers reject requests quickly, so one that is pending for this many seconds counts as accepted.
_ACCEPTANCE_DELAY = 0.5
_MAX_PROBE_BACKOFF = 256
_MINUTE = 60.0


class RateLimits(Struct, frozen=True):
    """The limits configured on an adapter. None means that the limit is not set."""

    concurrency: int | None = None
    requests_per_minute: int | None = None
    tokens_per_minute: int | None = None


class TokenReservation(Struct):
    """The tokens that one request counts against the sliding one-minute window."""

    tokens: int
    admitted_at: float = 0.0


type _Waiter = tuple[asyncio.Future[None], TokenReservation]


class RateLimiter:
    """Discovers the server's concurrency limit, and shares the slots fairly among callers.

    A rejection lowers the limit to the number of requests that are still in flight. While requests
    are queued and none is rejected, the limiter probes: it increases the limit by a step that
    doubles. Each rejected probe doubles the number of rounds before the next probe. A round is
    either as many accepted requests as the limit, or `_ACCEPTANCE_DELAY` without a rejection.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.progress_count = 0
        """Incremented whenever the server is observed or assumed to have accepted a request."""
        self.timer = DeadlineTimer(loop, self._admit_waiters)
        self._loop = loop
        self._configured_limits = RateLimits()

        self._active_count = 0
        self._limit = INITIAL_CONCURRENCY
        self._max_limit = _get_max_socket_count()
        self._limit_before_rejections = 0
        self._rejected_at: float | None = None
        self._paused_until = 0.0

        self._is_probing = False
        self._probe_step = INITIAL_CONCURRENCY
        self._probe_backoff = 1.0
        self._accepted_count = 0
        self._stable_since = 0.0

        self._has_minute_limits = False
        self._window: deque[TokenReservation] = deque()
        self._window_tokens = 0

        self._queues: OrderedDict[Hashable, deque[_Waiter]] = OrderedDict()
        self._serve_newest = False

    def apply_limits(self, limits: RateLimits) -> None:
        """Merge an adapter's `limits` into the configured limits, keeping the minimum of each."""
        if limits == self._configured_limits:
            return
        current = self._configured_limits
        self._configured_limits = limits = RateLimits(
            _get_min_limit(current.concurrency, limits.concurrency),
            _get_min_limit(current.requests_per_minute, limits.requests_per_minute),
            _get_min_limit(current.tokens_per_minute, limits.tokens_per_minute),
        )
        self._has_minute_limits = bool(limits.requests_per_minute or limits.tokens_per_minute)
        if limits.concurrency:
            self._max_limit = limits.concurrency
            never_rejected = self._rejected_at is None
            self._limit = self._max_limit if never_rejected else min(self._limit, self._max_limit)

    def try_acquire_slot(self) -> bool:
        """Acquire a slot if that requires neither queueing nor a token reservation."""
        if (
            self._active_count >= self._limit
            or self._queues
            or self._paused_until
            or self._has_minute_limits
        ):
            return False
        self._active_count += 1
        return True

    async def acquire_slot(self, origin: Hashable, reservation: TokenReservation) -> None:
        """Wait for a slot. Origins are served round-robin, so a batch cannot starve a chat."""
        if not self._queues:
            self._stable_since = now = self._loop.time()
            if now - (self._rejected_at or 0) > _MINUTE:
                self._probe_backoff = 1
        admission = self._loop.create_future()
        self._queues.setdefault(origin, deque()).append((admission, reservation))
        self._admit_waiters()
        try:
            await admission
        except asyncio.CancelledError:
            if admission.done() and not admission.cancelled():
                self.release_slot()
            else:
                self._admit_waiters()
            raise

    def release_slot(self) -> None:
        """Release an acquired slot, and admit queued requests."""
        self._active_count -= 1
        if self._queues:
            self._admit_waiters()

    def record_acceptance(self) -> None:
        """Record that the server has started a successful response."""
        self.progress_count += 1
        self._limit_before_rejections = 0
        if self._queues:
            self._accepted_count += 1
            if self._accepted_count >= self._limit * self._rounds_before_increase:
                self._increase_limit()
                self._admit_waiters()

    def record_rejection(self, progress_at_send: int, retry_after: float | None) -> None:
        """Record that the server was overloaded. Call this before `release_slot`.

        Args:
            progress_at_send: The value of `progress_count` when the request was sent.
            retry_after: The number of seconds for which to pause all requests.
        """
        self._rejected_at = self._stable_since = now = self._loop.time()
        if self._is_probing:
            self._probe_backoff = compute_backoff(1, self._probe_backoff, _MAX_PROBE_BACKOFF)
        self._is_probing, self._probe_step, self._accepted_count = False, 1, 0
        self._limit_before_rejections = self._limit_before_rejections or self._limit
        if self._active_count == 1 and self.progress_count == progress_at_send:
            # The server accepted no request, which indicates an outage and not a concurrency limit.
            self._limit = min(self._limit_before_rejections, self._max_limit)
        else:
            self._limit = max(min(self._limit, self._active_count - 1), 1)
        if retry_after:
            self._paused_until = max(self._paused_until, now + retry_after)

    def record_usage(self, reservation: TokenReservation, tokens: int) -> None:
        """Replace the estimate in `reservation` with the reported token count."""
        if self._window and reservation.admitted_at >= self._window[0].admitted_at:
            self._window_tokens += tokens - reservation.tokens
            reservation.tokens = tokens

    def _admit_waiters(self) -> None:
        while self._queues:
            # Alternate between the oldest and the newest origin. A batch of separate runs has many
            # origins, and a new origin would otherwise wait for all of them.
            origin = next(reversed(self._queues) if self._serve_newest else iter(self._queues))
            queue = self._queues[origin]
            admission, reservation = queue[0]
            if not admission.cancelled():
                if not self._try_reserve_capacity(reservation):
                    return
                self._active_count += 1
                admission.set_result(None)
                self._serve_newest = not self._serve_newest
                self._queues.move_to_end(origin)
            queue.popleft()
            if not queue:
                del self._queues[origin]

    def _try_reserve_capacity(self, reservation: TokenReservation) -> bool:
        """After a False result, `timer` or `release_slot` runs `_admit_waiters` again."""
        now = self._loop.time()
        if now < self._paused_until:
            self.timer.schedule_callback(self._paused_until)
            return False
        if self._paused_until:
            self._paused_until, self._stable_since = 0.0, now
        while self._active_count >= self._limit:
            if self._limit >= self._max_limit:
                return False
            probe_time = self._stable_since + _ACCEPTANCE_DELAY * self._rounds_before_increase
            if now < probe_time:
                self.timer.schedule_callback(probe_time)
                return False
            self.progress_count += 1
            self._increase_limit()
        return not self._has_minute_limits or self._try_add_to_window(reservation, now)

    def _try_add_to_window(self, reservation: TokenReservation, now: float) -> bool:
        window, limits = self._window, self._configured_limits
        while window and window[0].admitted_at + _MINUTE <= now:
            self._window_tokens -= window.popleft().tokens
        request_count, token_count = len(window) + 1, self._window_tokens + reservation.tokens
        # An empty window admits any request, including one that exceeds `tokens_per_minute`.
        if window and (
            request_count > (limits.requests_per_minute or request_count)
            or token_count > (limits.tokens_per_minute or token_count)
        ):
            self.timer.schedule_callback(window[0].admitted_at + _MINUTE)
            return False
        reservation.admitted_at, self._window_tokens = now, token_count
        window.append(reservation)
        return True

    @property
    def _rounds_before_increase(self) -> float:
        # One round confirms a probe. Over more rounds, sporadic rejections would fail every probe.
        return 1 if self._is_probing else self._probe_backoff

    def _increase_limit(self) -> None:
        if self._is_probing:
            self._probe_backoff, self._probe_step = 1, min(self._probe_step * 2, MAX_CONCURRENCY)
        self._is_probing, self._accepted_count, self._stable_since = True, 0, self._loop.time()
        self._limit = min(self._limit + self._probe_step, self._max_limit)


class RateLimiterRegistry(dict[str, RateLimiter]):
    """The rate limiters of one runtime by account ID, each created on first access."""

    def __init__(self) -> None:
        self.factory: Callable[[str], RateLimiter] = lambda _: RateLimiter(
            asyncio.get_running_loop()
        )
        """The factory, called with the account ID. A cluster worker replaces it."""

    def __missing__(self, account_id: str) -> RateLimiter:
        limiter = self[account_id] = self.factory(account_id)
        return limiter

    async def aclose(self) -> None:
        """Cancel the timer of each limiter."""
        for limiter in self.values():
            limiter.timer.cancel()


def _get_min_limit(*limits: int | None) -> int | None:
    return min(filter(None, limits), default=None)


def _get_max_socket_count() -> int:
    """Reserve half of the process's file descriptors for the host application."""
    descriptor_limit = os.sysconf("SC_OPEN_MAX") if hasattr(os, "sysconf") else -1
    if descriptor_limit < 0:
        return MAX_CONCURRENCY
    return min(max(descriptor_limit // 2, INITIAL_CONCURRENCY), MAX_CONCURRENCY)
