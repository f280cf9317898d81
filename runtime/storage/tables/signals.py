"""Signals: values that a suspended turn has requested from outside, such as an approval.

| From             | To        | When                                       | Function           |
|------------------|-----------|--------------------------------------------|--------------------|
| any              | pending   | A turn requests it.                        | `insert_request`   |
| pending          | decided   | Its value is sent before it expires.       | `set_value`        |
| decided          | consumed  | The turn has read the value.               | `mark_consumed`    |
| decided          | pending   | A replay failed to return to the request.  | `reopen_requests`  |
| pending, decided | withdrawn | The fork that waits for it is cancelled.   | `withdraw_request` |
| any but consumed | deleted   | The turn ends.                             | `delete_unconsumed`|
"""

from typing import Literal

from msgspec import Struct

from ..store import Transaction

type PendingSignals = dict[str, str]
"""The request of each signal that has no value yet, by ID, in the order requested."""

# This condition lets SQLite use the index `sennit_signals_open`.
_WHERE_OPEN = "WHERE actor = ? AND status <> 'consumed'"
_IS_PENDING = "status = 'pending' AND (expires IS NULL OR expires > {now})"
SELECT_EXPIRY = f"SELECT MIN(expires) FROM sennit_signals {_WHERE_OPEN} AND status = 'pending'"


class SignalRow(Struct, frozen=True):
    """The state of one signal."""

    status: Literal["pending", "decided", "consumed", "withdrawn"]
    value: str | None
    error: str | None
    """Why the last value could not be delivered."""
    remaining_seconds: float | None
    """The time left until it expires: now or, if it has a value, when that was sent."""


def insert_request(
    actor_id: int, signal_id: str, position: int, request: str, timeout: float | None
) -> Transaction[None]:
    """Record that a turn waits for a signal, for at most `timeout` seconds."""
    yield (
        "INSERT INTO sennit_signals (actor, id, position, request, status, expires)"
        " VALUES (?, ?, ?, ?, 'pending', {now} + ?) ON CONFLICT (actor, id) DO UPDATE"
        " SET status = 'pending', position = excluded.position, request = excluded.request,"
        " expires = excluded.expires, value = NULL, decided = NULL, error = NULL",
        (actor_id, signal_id, position, request, timeout),
    )


def withdraw_request(actor_id: int, signal_id: str) -> Transaction[None]:
    """Stop waiting for a signal. The row stays, so that a replay knows when it expired."""
    yield (
        "UPDATE sennit_signals SET status = 'withdrawn', value = NULL, decided = NULL"
        f" {_WHERE_OPEN} AND id = ?",
        (actor_id, signal_id),
    )


def list_pending(actor_id: int) -> Transaction[PendingSignals]:
    """Return the requests that can still take a value."""
    rows = yield (
        f"SELECT id, request FROM sennit_signals {_WHERE_OPEN} AND {_IS_PENDING} ORDER BY position",
        (actor_id,),
    )
    return {row[0]: row[1] for row in rows}


def list_decided_ids(actor_id: int) -> Transaction[list[str]]:
    """Return the signals whose values the turn has not read yet."""
    rows = yield f"SELECT id FROM sennit_signals {_WHERE_OPEN} AND status = 'decided'", (actor_id,)
    return [signal_id for (signal_id,) in rows]


def read_signal(actor_id: int, signal_id: str) -> Transaction[SignalRow | None]:
    """Return the signal, or None if it is unknown."""
    rows = yield (
        "SELECT status, value, error, expires - COALESCE(decided, {now}) FROM sennit_signals"
        " WHERE actor = ? AND id = ?",
        (actor_id, signal_id),
    )
    return SignalRow(*rows[0]) if rows else None


def set_value(actor_id: int, signal_id: str, value: str) -> Transaction[bool]:
    """Set the value of a pending signal. Return whether it was pending."""
    rows = yield (
        "UPDATE sennit_signals SET status = 'decided', value = ?, decided = {now}, error = NULL"
        f" WHERE actor = ? AND id = ? AND {_IS_PENDING} RETURNING id",
        (value, actor_id, signal_id),
    )
    return bool(rows)


def mark_consumed(actor_id: int, signal_id: str) -> Transaction[None]:
    """Record that the turn has read a value, and erase the request."""
    yield (
        "UPDATE sennit_signals SET status = 'consumed', request = '' WHERE actor = ? AND id = ?",
        (actor_id, signal_id),
    )


def reopen_requests(actor_id: int, error: str) -> Transaction[PendingSignals]:
    """Take back the unread values because of `error`, and return all the pending requests."""
    yield (
        "UPDATE sennit_signals SET status = 'pending', value = NULL, decided = NULL, error = ?"
        f" {_WHERE_OPEN} AND status = 'decided'",
        (error, actor_id),
    )
    return (yield from list_pending(actor_id))


def delete_pending(actor_id: int) -> Transaction[None]:
    """Delete the requests that have no value."""
    yield f"DELETE FROM sennit_signals {_WHERE_OPEN} AND status = 'pending'", (actor_id,)


def delete_unconsumed(actor_id: int) -> Transaction[None]:
    """Delete all the signals but those whose values were read, which may be sent again."""
    yield f"DELETE FROM sennit_signals {_WHERE_OPEN}", (actor_id,)
