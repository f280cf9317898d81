"""The row of a stored actor or keyed run: its lease, its snapshot and its fenced commits."""

from collections.abc import Callable, Sequence

from msgspec import Struct

from ...errors import LeaseLost
from ..schema import FORMAT, RUN_KIND
from ..store import Transaction
from . import inbox, logs, signals
from .inbox import InboxRow
from .signals import PendingSignals


class RecordVersion(Struct, frozen=True):
    """Identifies one committed version of an actor's record."""

    actor_id: int = 0
    version: int = -1
    """Unique, and not a count, because a failover can undo a commit whose number is then reused."""
    log_id: int | None = None
    length: int = 0
    entry_version: int | None = None
    """The version that appended the last entry."""


class Snapshot(Struct, frozen=True):
    """A committed version of an actor's record."""

    version: RecordVersion = RecordVersion()
    start: int = 0
    """The number of entries that the reader already has, which `entries` omits."""
    entries: Sequence[str] = ()
    state: str | None = None
    metadata: str | None = None


class RecordUpdate(Struct, frozen=True):
    """The changes that a turn commits."""

    entries: Sequence[str]
    state: str | None
    metadata: str | None
    replaces_log: bool = False
    """The entries replace the log instead of extending it."""


class ActorRecord(Struct, frozen=True):
    """What a read or a lease request found."""

    actor_id: int
    holder: str | None = None
    """For a lease request: the requester's own name if it succeeded."""
    snapshot: Snapshot | None = None
    """None if the loaded version is current."""
    checkpoint: str | None = None
    charges: str | None = None
    """What `update_charges` has stored."""
    pending_signals: PendingSignals = {}
    first_message: InboxRow | None = None
    own_message: InboxRow | None = None
    """The row of the requested message, as it was before the request."""
    has_journal: bool = False
    decided_signal_ids: Sequence[str] = ()
    """The signals that have a value which the turn has not read."""


def renew_lease(actor_id: int, holder: str, seconds: float) -> Transaction[None]:
    """Extend the lease or raise `LeaseLost`. Every write starts with this, as its fence."""
    rows = yield (
        "UPDATE sennit_actors SET expires = {now} + ?, is_contested = 0"
        " WHERE id = ? AND holder = ? RETURNING id",
        (seconds, actor_id, holder),
    )
    if not rows:
        raise _create_lease_lost_error(actor_id, holder)


def start_batch(
    actor_id: int, holder: str, seconds: float, previous_id: int | None, batch_id: int
) -> Transaction[None]:
    """Like `renew_lease`, and also raise if a failover has lost the holder's previous batch."""
    rows = yield (
        "UPDATE sennit_actors SET expires = {now} + ?, is_contested = 0, batch_id = ?"
        " WHERE id = ? AND holder = ? AND (batch_id = ? OR ? = 0) RETURNING id",
        (seconds, batch_id, actor_id, holder, previous_id, int(previous_id is not None)),
    )
    if not rows:
        raise _create_lease_lost_error(actor_id, holder)


def release_lease(actor_id: int, holder: str) -> Transaction[None]:
    """Give up the lease, and delete the row if nothing was ever stored in it."""
    rows = yield (
        "UPDATE sennit_actors SET holder = NULL WHERE id = ? AND holder = ?"
        " RETURNING kind, version",
        (actor_id, holder),
    )
    # Reading an unknown actor must not create it. A run stays, since its keys depend on its ID.
    if rows and rows[0][0] != RUN_KIND and rows[0][1] == 0:
        yield (
            "DELETE FROM sennit_actors WHERE id = ? AND tail IS NULL AND charges IS NULL"
            " AND NOT EXISTS (SELECT 1 FROM sennit_inbox WHERE actor = ?)"
            " AND NOT EXISTS (SELECT 1 FROM sennit_journal WHERE actor = ?)",
            (actor_id, actor_id, actor_id),
        )


def read_actor(
    kind: str, key: str, loaded_version: RecordVersion
) -> Transaction[ActorRecord | None]:
    """Read an actor without a lease, or return None if it is not stored."""
    rows = yield (
        "SELECT id, version, tail, charges FROM sennit_actors WHERE kind = ? AND key = ?",
        (kind, key),
    )
    if not rows:
        return None
    [(actor_id, version, checkpoint, charges)] = rows
    snapshot = yield from read_snapshot(actor_id, version, loaded_version)
    pending = yield from signals.list_pending(actor_id)
    return ActorRecord(actor_id, None, snapshot, checkpoint, charges, pending)


def run_if_stored[T](
    kind: str, key: str, transaction: Callable[[int], Transaction[T]]
) -> Transaction[T | None]:
    """Run the read `transaction(actor_id)`, or return None if the actor is not stored."""
    rows = yield "SELECT id FROM sennit_actors WHERE kind = ? AND key = ?", (kind, key)
    return (yield from transaction(rows[0][0])) if rows else None


def list_pending_signals(kind: str, key: str) -> Transaction[PendingSignals]:
    """Return the signals that an actor's turn waits for."""
    return (yield from run_if_stored(kind, key, signals.list_pending)) or {}


def list_keys(kind: str, after: str | None, limit: int) -> Transaction[list[str]]:
    """Return a page of the keys of one kind, in order."""
    rows = yield (
        f"SELECT key FROM sennit_actors WHERE kind = ? AND key {'>=' if after is None else '>'} ?"
        " ORDER BY key LIMIT ?",
        (kind, after or "", limit),
    )
    return [key for (key,) in rows]


def run_with_row_lock[T](
    kind: str, key: str, transaction: Callable[[int], Transaction[T]]
) -> Transaction[T | None]:
    """Run `transaction(actor_id)` with the actor's row locked, or return None if there is none."""
    rows = yield (
        "UPDATE sennit_actors SET version = version WHERE kind = ? AND key = ? RETURNING id",
        (kind, key),
    )
    return (yield from transaction(rows[0][0])) if rows else None


def accept_message(
    kind: str, key: str, message: InboxRow, owner: str
) -> Transaction[tuple[bool, PendingSignals]]:
    """Append a message. Return whether it was added, and any pending signals that prevented it."""
    actor_id = yield from _lock_or_create(kind, key)
    if row := (yield from inbox.find_message(actor_id, message)):
        if is_retryable := row.status == "retryable":
            yield from inbox.resubmit_message(actor_id, row, owner)
        return is_retryable, {}
    if pending := (yield from signals.list_pending(actor_id)):
        return False, pending
    yield from inbox.insert_message(actor_id, message, owner, is_running=False)
    return True, {}


def update_charges(kind: str, key: str, update: Callable[[str | None], str]) -> Transaction[str]:
    """Replace an actor's charges, which unlike its other columns need no lease, and return them."""
    actor_id = yield from _lock_or_create(kind, key)
    [(charges,)] = yield "SELECT charges FROM sennit_actors WHERE id = ?", (actor_id,)
    yield "UPDATE sennit_actors SET charges = ? WHERE id = ?", (new := update(charges), actor_id)
    return new


def set_checkpoint(actor_id: int, checkpoint: str) -> Transaction[None]:
    """Store the progress of the running turn."""
    yield "UPDATE sennit_actors SET tail = ? WHERE id = ?", (checkpoint, actor_id)


def commit_update(
    holder: str, current: RecordVersion, update: RecordUpdate, *, release: bool
) -> Transaction[RecordVersion]:
    """Write the next version and clear the checkpoint, or raise `LeaseLost`."""
    log_id, start = (None, 0) if update.replaces_log else (current.log_id, current.length)
    if log_id is None and update.entries:
        yield from logs.create_log(log_id := logs.generate_id())
    version, length = logs.generate_id(), start + len(update.entries)
    rows = yield (
        "UPDATE sennit_actors SET version = ?, log = ?, length = ?, state = ?, metadata = ?,"
        " tail = NULL, holder = ? WHERE id = ? AND holder = ? AND version = ? RETURNING id",
        (
            *(version, log_id, length, update.state, update.metadata),
            *(None if release else holder, current.actor_id, holder, current.version),
        ),
    )
    if not rows:
        raise _create_lease_lost_error(current.actor_id, holder)
    if update.replaces_log:
        yield from logs.release_log(current.log_id)
        yield from inbox.erase_outcomes(current.actor_id)
    if log_id is not None:
        yield from logs.append_entries(log_id, start, update.entries, version)
    entry_version = version if update.entries else current.entry_version
    return RecordVersion(current.actor_id, version, log_id, length, entry_version)


def create_fork(
    kind: str, key: str, log_id: int, source: RecordVersion, update: RecordUpdate
) -> Transaction[bool]:
    """Create an actor as `source` with `update` applied. Return False if the key is in use."""
    actor_id = yield from _lock_or_create(kind, key)
    if (yield "SELECT 1 FROM sennit_logs WHERE id = ?", (log_id,)):
        return True  # An earlier attempt created it.
    unused_rows = yield (
        "SELECT version FROM sennit_actors WHERE id = ? AND length = 0 AND state IS NULL"
        " AND tail IS NULL AND (holder IS NULL OR expires < {now})",
        (actor_id,),
    )
    if not unused_rows:
        return False
    base = 0 if update.replaces_log else source.length
    yield from logs.create_log(log_id, source.log_id if base else None, base)
    yield "UPDATE sennit_actors SET holder = 'fork' WHERE id = ?", (actor_id,)
    shared_prefix = RecordVersion(actor_id, unused_rows[0][0], log_id, base)
    appended = RecordUpdate(update.entries, update.state, update.metadata)
    yield from commit_update("fork", shared_prefix, appended, release=True)
    return True


def delete_actor(actor_id: int) -> Transaction[bool]:
    """Delete an actor's rows in every table, except for entries that a fork shares."""
    [(log_id,)] = yield "DELETE FROM sennit_actors WHERE id = ? RETURNING log", (actor_id,)
    for table in ("sennit_inbox", "sennit_signals", "sennit_journal"):
        yield f"DELETE FROM {table} WHERE actor = ?", (actor_id,)
    yield from logs.release_log(log_id)
    return True


def _lock_or_create(kind: str, key: str) -> Transaction[int]:
    [(actor_id,)] = yield (
        "INSERT INTO sennit_actors (id, kind, key, format) VALUES (?, ?, ?, ?)"
        " ON CONFLICT (kind, key) DO UPDATE SET version = sennit_actors.version RETURNING id",
        (logs.generate_id(), kind, key, FORMAT),
    )
    return int(actor_id)


def read_snapshot(
    actor_id: int, version: int, loaded: RecordVersion
) -> Transaction[Snapshot | None]:
    """Return the actor's current version, or None if that is `loaded`."""
    if actor_id == loaded.actor_id and version == loaded.version:
        return None
    [(log_id, length, state, metadata)] = yield (
        "SELECT log, length, state, metadata FROM sennit_actors WHERE id = ?",
        (actor_id,),
    )
    is_prefix = (
        log_id == loaded.log_id
        and 0 < loaded.length <= length
        and (yield from logs.read_entry_version(log_id, loaded.length - 1)) == loaded.entry_version
    )
    start = loaded.length if is_prefix else 0
    entries = yield from logs.read_entries(log_id, start, length)
    entry_version = (yield from logs.read_entry_version(log_id, length - 1)) if length else None
    new_version = RecordVersion(actor_id, version, log_id, length, entry_version)
    return Snapshot(new_version, start, entries, state, metadata)


def _create_lease_lost_error(actor_id: int, holder: str) -> LeaseLost:
    return LeaseLost(
        f"The lease on actor_id={actor_id} is no longer held by holder={holder!r}: another "
        "process acquired it, or the actor was deleted. The transaction was rolled back."
    )
