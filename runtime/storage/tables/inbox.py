"""The inbox: messages that an actor has accepted. Every write needs the actor's row lock.

| From             | To        | When                                       | Function           |
|------------------|-----------|--------------------------------------------|--------------------|
|                  | ready     | The message is accepted.                   | `insert_message`   |
| any but done     | ready     | An attempt at its turn starts.             | `start_attempt`    |
| ready            | ready     | The attempt is stopped, as by a shutdown.  | `requeue_message`  |
| ready            | ready     | The attempt fails because of an outage.    | `defer_message`    |
| ready            | suspended | The attempt ends while awaiting a signal.  | `requeue_message`  |
| suspended        | ready     | A signal is delivered, or expires.         | `deliver_signal`   |
| suspended, ready | ready     | It is interrupted, and so fails when run.  | `cancel_blocked`   |
| ready            | retryable | The attempt fails with a transient error.  | `mark_retryable`   |
| retryable, done  | ready     | It is sent again, or retried.              | `resubmit_message` |
| ready, retryable | done      | It has a final result or error to retain.  | `complete_message` |
| ready, retryable | deleted   | It has ended with nothing to retain.       | `complete_message` |

A row with the status `ticket` is no message. It keeps the position of an ask that waits for the
lease, so that processes are served in order of arrival.
"""

from collections.abc import Collection
from hashlib import sha256
from typing import Literal

from msgspec import Struct

from ...errors import IdReused, StoreError
from ..store import Rows, Transaction
from . import signals

type Status = Literal["ready", "suspended", "retryable", "done", "ticket"]

MAX_ISOLATED_CRASHES = 2
"""The crashes during a message's isolated attempts at which it fails permanently."""
TRANSPORT_ID_PREFIX = "sennit/"
"""The prefix of a message ID that a transport assigned for its retries, and no sender chose."""
FORWARDED_ID_PREFIX = TRANSPORT_ID_PREFIX + "ask/"
"""The prefix for an ask without an ID whose asker waits in a runtime that is not a worker."""
INTERRUPTED_MARKER = MAX_ISOLATED_CRASHES + 1
"""Marks a message that `interrupt` has cancelled while no attempt was running."""

_TICKET_LIFETIME = 2.0
"""Seconds for which a ticket is valid. Each request for the lease extends it."""
# `due` is when a deferred message is retried, or when a suspended one or a ticket expires.
_STATUS = "CASE WHEN status = 'suspended' AND due <= {now} THEN 'ready' ELSE status END"
_IS_DELAYED = "CASE WHEN due > {now} THEN 1 ELSE 0 END"
_LIVE_OWNER = "(SELECT id FROM sennit_workers WHERE id = owner AND expires > {now})"
_SELECT_ROWS = (
    f"SELECT id, method, arguments, retain_result, context, attempts, {_STATUS}, result, error,"
    f" owner, {_LIVE_OWNER}, is_running, isolated_crashes, failures, {_IS_DELAYED}, is_dead"
    " FROM sennit_inbox WHERE actor = ?"
)
_FROM_OPEN_ROWS = "FROM sennit_inbox WHERE actor = ? AND status <> 'done'"
_FIRST_POSITION = f"(SELECT COALESCE(MIN(position) - 1, 0) {_FROM_OPEN_ROWS})"
_LAST_POSITION = f"(SELECT COALESCE(MAX(position) + 1, 0) {_FROM_OPEN_ROWS})"
_WHERE_ROW = "WHERE actor = ? AND id = ?"
# The first condition lets SQLite use the index `sennit_inbox_open`.
_IS_SUSPENDED = "status <> 'done' AND status = 'suspended'"


class InboxRow(Struct, frozen=True):
    """A serialized message, and the state of its turn."""

    id: str
    method: str
    arguments: str
    retain_result: int
    """Whether the outcome is kept, because the message has an ID that may be sent again."""
    context: str | None = None
    """The sender's values of the class's `context_variables`."""
    attempts: int = 0
    """The attempts that crashed, plus the running one."""
    status: Status = "ready"
    result: str | None = None
    error: str | None = None
    owner: str | None = None
    """The worker that accepted it, or that last ran it."""
    live_owner: str | None = None
    """The same worker while it renews its row. Other workers then leave the message alone."""
    is_running: int = 0
    isolated_crashes: int = 0
    """The crashes that happened while this message held the isolation lock."""
    failures: int = 0
    """The attempts that were deferred."""
    is_delayed: int = 0
    is_dead: int = 0

    @property
    def is_erased(self) -> bool:
        """Whether `erase_outcomes` has replaced its arguments with their hash."""
        return self.status == "done" and self.result is None and self.error is None


def find_message(actor_id: int, message: InboxRow) -> Transaction[InboxRow | None]:
    """Return the row with the message's ID, or raise `IdReused` if it is another message."""
    row = yield from read_message(actor_id, message.id)
    if row and not (
        row.method == message.method
        and (
            row.arguments == message.arguments
            or row.arguments == _hash_arguments(message.arguments)
        )
    ):
        raise IdReused(f"The ID {message.id!r} belongs to another message. Use a new ID.")
    return row


def read_message(actor_id: int, message_id: str) -> Transaction[InboxRow | None]:
    """Return the row with this ID, or None."""
    rows = yield f"{_SELECT_ROWS} AND id = ?", (actor_id, message_id)
    return InboxRow(*rows[0]) if rows else None


def has_rows(actor_id: int, message_id: str | None) -> Transaction[bool]:
    """Return whether a row is open or has this ID. Usually none is, which saves two wide reads."""
    query = f"SELECT 1 {_FROM_OPEN_ROWS}"
    if message_id is None:
        return bool((yield f"{query} LIMIT 1", (actor_id,)))
    query += f" UNION ALL SELECT 1 FROM sennit_inbox {_WHERE_ROW} LIMIT 1"
    return bool((yield query, (actor_id, actor_id, message_id)))


def find_first_open(actor_id: int, own_ticket_id: str) -> Transaction[InboxRow | None]:
    """Return the oldest row that is not done, after deleting others' expired tickets before it."""
    query = f"{_SELECT_ROWS} AND status <> 'done' ORDER BY position LIMIT 1"
    while rows := (yield query, (actor_id,)):
        row = InboxRow(*rows[0])
        if row.status != "ticket" or row.is_delayed or row.id == own_ticket_id:
            return row
        yield from delete_row(actor_id, row.id)
    return None


def read_first_message(actor_id: int) -> Transaction[InboxRow | None]:
    """Return the oldest message that is not done, without a lock."""
    query = f"{_SELECT_ROWS} AND status <> 'done' AND status <> 'ticket' ORDER BY position LIMIT 1"
    rows = yield query, (actor_id,)
    return InboxRow(*rows[0]) if rows else None


def list_messages(actor_id: int) -> Transaction[list[InboxRow]]:
    """Return all of the actor's messages in order."""
    rows = yield f"{_SELECT_ROWS} AND status <> 'ticket' ORDER BY position", (actor_id,)
    return [InboxRow(*row) for row in rows]


def list_runnable_actors(after_id: int, limit: int) -> Transaction[Rows]:
    """Return a page of the actors with a ready message.

    A row has the ID, kind, key and unexpired holder, then whether the first open row is due, and
    that row's live owner.
    """
    first = "FROM sennit_inbox WHERE actor = a.id AND status <> 'done' ORDER BY position LIMIT 1"
    return (
        yield (
            "SELECT a.id, kind, key, CASE WHEN expires > {now} THEN holder END,"
            f" (SELECT {_STATUS} <> 'suspended' AND {_IS_DELAYED} = 0 {first}),"
            f" (SELECT {_LIVE_OWNER} {first}) FROM sennit_actors AS a WHERE a.id IN ("
            "  SELECT actor FROM sennit_inbox WHERE status = 'ready' AND actor > ? UNION"
            "  SELECT actor FROM sennit_inbox WHERE status = 'suspended' AND due <= {now}"
            "  AND actor > ? ORDER BY actor LIMIT ?) ORDER BY a.id",
            (after_id, after_id, limit),
        )
    )


def list_dead_letters(kind: str | None, after: tuple[int, str], limit: int) -> Transaction[Rows]:
    """Return a page of dead letters as actor ID, kind, key, ID, method, arguments and error."""
    return (
        yield (
            "SELECT actor, kind, key, m.id, method, arguments, error"
            " FROM sennit_inbox AS m JOIN sennit_actors AS a ON a.id = actor"
            " WHERE is_dead = 1 AND (actor, m.id) > (?, ?) AND kind = COALESCE(?, kind)"
            " ORDER BY actor, m.id LIMIT ?",
            (*after, kind, limit),
        )
    )


def insert_message(
    actor_id: int, message: InboxRow, owner: str, *, is_running: bool
) -> Transaction[None]:
    """Append a message or, if its turn is already running, put it first."""
    position = _FIRST_POSITION if is_running else _LAST_POSITION
    yield (
        "INSERT INTO sennit_inbox (actor, id, position, method, arguments, retain_result, context,"
        " attempts, is_running, owner, status)"
        f" VALUES (?, ?, {position}, ?, ?, ?, ?, ?, ?, ?, 'ready')",
        (
            *(actor_id, message.id, actor_id, message.method, message.arguments),
            *(int(message.retain_result), message.context, int(is_running), int(is_running), owner),
        ),
    )


def renew_ticket(actor_id: int, ticket_id: str) -> Transaction[None]:
    """Append a ticket, or extend it if it exists."""
    yield (
        "INSERT INTO sennit_inbox (actor, id, position, method, arguments, retain_result, attempts,"
        f" status, due) VALUES (?, ?, {_LAST_POSITION}, '', '', 0, 0, 'ticket', {{now}} + ?)"
        " ON CONFLICT (actor, id) DO UPDATE SET due = excluded.due"
        " WHERE sennit_inbox.due < excluded.due - 0.5",  # Most polls then write nothing.
        (actor_id, ticket_id, actor_id, _TICKET_LIFETIME),
    )


def delete_row(actor_id: int, row_id: str) -> Transaction[None]:
    """Delete a message or a ticket."""
    yield f"DELETE FROM sennit_inbox {_WHERE_ROW}", (actor_id, row_id)


def start_attempt(actor_id: int, message_id: str, attempts: int, owner: str) -> Transaction[None]:
    """Mark a message as running, which counts as a crash unless the attempt ends in order."""
    yield (
        "UPDATE sennit_inbox SET status = 'ready', is_running = 1, due = NULL, attempts = ?,"
        f" owner = ?, is_dead = 0 {_WHERE_ROW}",
        (attempts, owner, actor_id, message_id),
    )


def set_isolated_crashes(
    actor_id: int, message_id: str, isolated_crashes: int
) -> Transaction[None]:
    """Set the count that `MAX_ISOLATED_CRASHES` limits."""
    yield (
        f"UPDATE sennit_inbox SET isolated_crashes = ? {_WHERE_ROW}",
        (isolated_crashes, actor_id, message_id),
    )


def end_attempt(
    actor_id: int, message_id: str, attempts: int, isolated_crashes: int
) -> Transaction[None]:
    """Record that an attempt has ended without a crash, and without completing the message."""
    yield (
        f"UPDATE sennit_inbox SET is_running = 0, attempts = ?, isolated_crashes = ? {_WHERE_ROW}",
        (attempts, isolated_crashes, actor_id, message_id),
    )


def requeue_message(
    actor_id: int, message_id: str, signal_ids: Collection[str]
) -> Transaction[None]:
    """Suspend a message if all the signals that it waits for are pending. Else it stays ready."""
    if signal_ids and (yield from signals.list_pending(actor_id)).keys() >= set(signal_ids):
        yield (
            "UPDATE sennit_inbox SET status = 'suspended', attempts = 0, isolated_crashes = 0,"
            " failures = 0, failing_since = NULL,"
            f" error = NULL, due = ({signals.SELECT_EXPIRY}) {_WHERE_ROW}",
            (actor_id, actor_id, message_id),
        )


def defer_message(
    actor_id: int, message_id: str, error: str, delay: float, owner: str | None
) -> Transaction[float]:
    """Schedule a retry, and return the seconds since the message first failed."""
    rows = yield (
        "UPDATE sennit_inbox SET error = ?, due = {now} + ?, owner = ?, failures = failures + 1,"
        f" failing_since = COALESCE(failing_since, {{now}}) {_WHERE_ROW}"
        " RETURNING {now} - failing_since",
        (error, delay, owner, actor_id, message_id),
    )
    if not rows:
        raise StoreError(f"The message {message_id!r} is no longer in the store.")
    return float(rows[0][0])


def expedite_message(actor_id: int, message_id: str) -> Transaction[None]:
    """Make a deferred message due now."""
    yield f"UPDATE sennit_inbox SET due = NULL {_WHERE_ROW}", (actor_id, message_id)


def disown_messages(actor_id: int, owner: str) -> Transaction[None]:
    """Leave the messages of `owner` to any worker."""
    yield (
        "UPDATE sennit_inbox SET owner = NULL WHERE actor = ? AND status <> 'done' AND owner = ?",
        (actor_id, owner),
    )


def deliver_signal(actor_id: int, signal_id: str, value: str) -> Transaction[str | None]:
    """Set a signal unless it has a value. Return its value, or None if it takes none."""
    if (yield from signals.set_value(actor_id, signal_id, value)):
        yield (
            "UPDATE sennit_inbox SET status = 'ready', due = NULL"
            f" WHERE actor = ? AND {_IS_SUSPENDED}",
            (actor_id,),
        )
    signal = yield from signals.read_signal(actor_id, signal_id)
    return None if signal is None else signal.value


def cancel_blocked(actor_id: int) -> Transaction[bool]:
    """Use up the attempts of a suspended or deferred turn. Return whether there was one."""
    rows = yield (
        "UPDATE sennit_inbox SET status = 'ready', isolated_crashes = ?, due = NULL, owner = NULL"
        " WHERE actor = ? AND status <> 'done' AND isolated_crashes < ?"
        " AND (status = 'suspended'"
        " OR (status = 'ready' AND failures > 0 AND is_running = 0)) RETURNING id",
        (INTERRUPTED_MARKER, actor_id, MAX_ISOLATED_CRASHES),
    )
    if rows:
        yield from signals.delete_unconsumed(actor_id)
    return bool(rows)


def mark_retryable(
    actor_id: int, message_id: str, error: str, *, is_dead: bool
) -> Transaction[None]:
    """Record a failure that is final unless this message is the next one to be sent."""
    yield (
        "UPDATE sennit_inbox SET status = 'retryable', error = ?, is_dead = ?, due = NULL"
        f" {_WHERE_ROW}",
        (error, int(is_dead), actor_id, message_id),
    )
    yield from signals.delete_pending(actor_id)


def resubmit_message(actor_id: int, row: InboxRow, owner: str) -> Transaction[None]:
    """Make a retryable message ready to resume, or append a failed one as a new turn."""
    if row.status == "done":
        yield from delete_row(actor_id, row.id)
        yield from insert_message(actor_id, row, owner, is_running=False)
    else:
        yield (
            "UPDATE sennit_inbox SET status = 'ready', is_dead = 0, owner = ?, failures = 0,"
            f" failing_since = NULL, due = NULL {_WHERE_ROW}",
            (owner, actor_id, row.id),
        )


def complete_message(
    actor_id: int,
    message_id: str,
    result: str | None = None,
    error: str | None = None,
    *,
    is_dead: bool = False,
) -> Transaction[None]:
    """End a turn and delete its journal. With neither a result nor an error, delete its row."""
    if result is None and error is None:
        yield from delete_row(actor_id, message_id)
    else:
        yield (
            "UPDATE sennit_inbox SET status = 'done', result = ?, error = ?, is_dead = ?,"
            f" owner = NULL, context = CASE WHEN ? = 1 THEN context END {_WHERE_ROW}",
            (result, error, int(is_dead), int(is_dead), actor_id, message_id),
        )
    yield "DELETE FROM sennit_journal WHERE actor = ?", (actor_id,)


def delete_outcome(actor_id: int, message_id: str, *, keep_error: bool) -> Transaction[bool]:
    """Delete the row of a message that will not be sent again. Return True if it is not done."""
    row = yield from read_message(actor_id, message_id)
    if row is None or row.status != "done":
        return row is not None
    if row.error is None or not keep_error:
        yield from delete_row(actor_id, message_id)
    return False


def withdraw_message(actor_id: int, message_id: str, owner: str) -> Transaction[None]:
    """Delete a message that `owner` has accepted, unless a worker has taken it."""
    yield f"DELETE FROM sennit_inbox {_WHERE_ROW} AND owner = ?", (actor_id, message_id, owner)


def erase_outcomes(actor_id: int) -> Transaction[None]:
    """Erase the text of the completed messages, except for dead letters. Their IDs stay used."""
    rows = yield (
        "SELECT id, arguments FROM sennit_inbox WHERE actor = ? AND status = 'done'"
        " AND is_dead = 0 AND (result IS NOT NULL OR error IS NOT NULL)",
        (actor_id,),
    )
    for message_id, arguments in rows:
        yield (
            f"UPDATE sennit_inbox SET arguments = ?, result = NULL, error = NULL {_WHERE_ROW}",
            (_hash_arguments(arguments), actor_id, message_id),
        )


def _hash_arguments(arguments: str) -> str:
    return sha256(arguments.encode()).hexdigest()[:16]
