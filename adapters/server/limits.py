"""Limits on the size, duration and concurrency of requests."""

from collections.abc import Hashable

from msgspec import Struct

from sennit.runtime.lowlevel import stored_as

from .errors import ApiError

CLIENT_TIMEOUT = 60.0
"""Timeout in seconds for reading a request body, and for each write to a response stream."""


@stored_as("sennit.adapters.server.traffic:Limits")
class Limits(Struct, frozen=True, kw_only=True):
    """The resource limits of one server.

    Args:
        body: Maximum size of a request body in bytes, after decompression.
        runs: Maximum number of concurrent requests that call models. All other requests are
            counted separately, against the same maximum.
        turns_per_key: Maximum number of running and queued messages for one keyed agent.
        unstored_keys: Maximum number of keyed agents without a store, which stay in memory.
        keep_alive: Idle time in seconds after which a stream sends a keep-alive comment.
        drain: Time in seconds that a shutdown waits for active requests.

    Raises:
        ValueError: A limit is negative, or a limit other than `drain` is 0.
    """

    body: int = 32 << 20
    runs: int = 4096
    turns_per_key: int = 32
    unstored_keys: int = 100_000
    keep_alive: float = 5.0
    drain: float = 25.0

    def __post_init__(self) -> None:
        for name in self.__struct_fields__:
            if not ((value := getattr(self, name)) > 0 or (name == "drain" and value == 0)):
                bound = "at least 0" if name == "drain" else "greater than 0"
                raise ValueError(f"`{name}` must be {bound}, got {value!r}.")


class KeyedConcurrencyLimit:
    """A non-blocking semaphore for each key. `subject` names the limited resource in errors."""

    def __init__(self, limit: int, subject: str) -> None:
        self._limit = limit
        self._subject = subject
        self._active_counts: dict[Hashable, int] = {}

    def acquire_slot(self, key: Hashable) -> None:
        """Acquire a slot for `key`, or raise a 429 `ApiError` if none is free."""
        if (active_count := self._active_counts.get(key, 0)) >= self._limit:
            message = f"{self._subject} is at its limit of {self._limit:,} concurrent requests."
            raise ApiError(429, "rate_limit_exceeded", message, is_retryable=True)
        self._active_counts[key] = active_count + 1

    def release_slot(self, key: Hashable) -> None:
        """Release a slot that was acquired for `key`."""
        if (active_count := self._active_counts.pop(key)) > 1:
            self._active_counts[key] = active_count - 1
