"""What becomes of a stored turn that fails or is cancelled. The first row that matches applies.

| Cause                           | Message                | Outcome    |
|---------------------------------|------------------------|------------|
| A `StoreError`                  | any                    | ABORT      |
| Abandoned, waiting for a signal | stored                 | SUSPEND    |
| A stop, or an unknown canceller | stored                 | REQUEUE    |
| Abandoned                       | queued before this ask | REQUEUE    |
| An outage                       | queued, or accepted    | DEFER      |
| An error                        | has an unread signal   | REOPEN     |
| any                             | an ask without an ID   | DISCARD    |
| Abandoned, or a transient error | has an ID              | RETRYABLE  |
| any                             | a tell, or has an ID   | FAIL       |
"""

from enum import Enum, auto

from msgspec import Struct

from ..errors import Abandoned, ActorStopped, StoreError


class Outcome(Enum):
    """How to end the turn in the store."""

    ABORT = auto()
    """Keep only what is already on disk, as a crash would, and retry it with backoff."""
    SUSPEND = auto()
    """Resume it when a signal arrives, with its count of attempts reset."""
    REQUEUE = auto()
    """Resume it as soon as a process can."""
    DEFER = auto()
    """Resume it with backoff, ahead of later messages, for the store's `retry_period`."""
    REOPEN = auto()
    """Suspend it again with its signals pending, and report the error to their senders."""
    DISCARD = auto()
    """Commit up to its last commit point, and keep no record of the message."""
    RETRYABLE = auto()
    """Resume it if its ID is the next to be sent. If it made no progress, discard it."""
    FAIL = auto()
    """Commit up to its last commit point, and record the error."""


class TurnFailure(Struct, frozen=True, kw_only=True):
    """The facts that decide the outcome."""

    cause: BaseException | None
    """The error, or the reason for the cancellation. None if the canceller is unknown."""
    is_cancellation: bool
    is_transient: bool
    is_outage: bool
    is_waiting_for_signal: bool
    has_unread_signal: bool
    """An earlier attempt requested a signal, and this one has not returned to that request."""
    is_stored: bool
    """The message has a row in the inbox."""
    was_queued: bool
    """The row existed before this attempt and was not retryable, so an asker cannot withdraw it."""
    was_accepted: bool
    """The message was told, or was resumed from the inbox."""
    retains_result: bool


def decide_outcome(failure: TurnFailure) -> Outcome:
    """Return the outcome according to the table above."""
    cause = failure.cause
    is_abandoned = failure.is_cancellation and isinstance(cause, Abandoned)
    is_stopped = cause is None or (failure.is_cancellation and isinstance(cause, ActorStopped))
    if isinstance(cause, StoreError):
        return Outcome.ABORT
    if failure.is_stored and is_abandoned and failure.is_waiting_for_signal:
        return Outcome.SUSPEND
    if failure.is_stored and (is_stopped or (is_abandoned and failure.was_queued)):
        return Outcome.REQUEUE
    if failure.is_outage and (failure.was_queued or failure.was_accepted):
        return Outcome.DEFER
    if failure.has_unread_signal and not failure.is_cancellation:
        return Outcome.REOPEN
    if not (failure.retains_result or failure.was_accepted):
        return Outcome.DISCARD
    if failure.retains_result and (failure.is_transient or isinstance(cause, Abandoned)):
        return Outcome.RETRYABLE
    return Outcome.FAIL
