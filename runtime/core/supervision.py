"""The policy that decides what happens to an actor after a handler fails."""

from typing import Literal, get_args

from msgspec import Struct

from ..util.backoff import compute_backoff
from ..util.type_names import stored_as

Directive = Literal["resume", "restart", "stop", "escalate"]
Strategy = Literal["one", "all", "rest"]


@stored_as("sennit.runtime.supervision:Supervision")
class Supervision(Struct, frozen=True):
    """An actor class's failure policy, assigned to its `supervision` attribute.

    Args:
        on_failure: Whether to continue with the next message, replace the instance, stop, or
            stop and fail the parent.
        children: Which children restart when one does: only that one, all of them, or that one
            and those started after it.
        max_restarts: The number of consecutive failures that cause a restart. The next failure
            escalates.
        backoff: Seconds before the first restart. It doubles with each consecutive failure.
        max_backoff: The longest delay before a restart, in seconds.

    Raises:
        ValueError: An argument is not one of its allowed values, or is negative.
    """

    on_failure: Directive = "resume"
    children: Strategy = "one"
    max_restarts: int = 5
    backoff: float = 0.1
    max_backoff: float = 30.0

    def __post_init__(self) -> None:
        for name, choices in (("on_failure", Directive), ("children", Strategy)):
            if (value := getattr(self, name)) not in get_args(choices):
                raise ValueError(f"`{name}` must be one of {get_args(choices)}, got {value!r}.")
        for name in ("max_restarts", "backoff", "max_backoff"):
            if (value := getattr(self, name)) < 0:
                raise ValueError(f"`{name}` must be at least 0, got {value!r}.")

    def get_directive(self, failure_count: int) -> Directive:
        """Return the action to take after this many consecutive failures."""
        # Consecutive failures, since slow model calls would never fill a time window.
        if self.on_failure == "restart" and failure_count > self.max_restarts:
            return "escalate"
        return self.on_failure

    def get_restart_delay(self, failure_count: int) -> float:
        """Return the seconds to wait before the restart that follows this many failures."""
        return compute_backoff(failure_count - 1, self.backoff, self.max_backoff, jitter=0.5)
