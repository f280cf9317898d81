"""Append-only logs of entries. A fork's log shares a prefix of its parent's."""

import os
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import count
from secrets import randbits

from ...errors import StoreError
from ..store import Transaction, insert_rows

# An UPDATE locks the row in both databases, and SQLite has no SELECT FOR UPDATE.
_LOCK_LOG = "UPDATE sennit_logs SET base = base WHERE id = ? RETURNING parent, base, owned"


def generate_id() -> int:
    """Return a unique row ID. A process's IDs are consecutive, which keeps index writes local."""
    return next(_get_id_counter(os.getpid()))


@cache
def _get_id_counter(_process_id: int) -> Iterator[int]:
    return count(randbits(62))


def create_log(log_id: int, parent_id: int | None = None, base: int = 0) -> Transaction[None]:
    """Create a log that starts with the first `base` entries of its parent."""
    if parent_id is not None and not (yield _LOCK_LOG, (parent_id,)):
        raise StoreError("The conversation to fork has been deleted.")
    yield "INSERT INTO sennit_logs VALUES (?, ?, ?, 1)", (log_id, parent_id, base)


def append_entries(
    log_id: int, start: int, entries: Sequence[str], version: int
) -> Transaction[None]:
    """Insert entries at the positions from `start` on, as part of a version of their actor."""
    rows = [(log_id, position, body, version) for position, body in enumerate(entries, start)]
    return insert_rows("sennit_entries", rows)


def read_entry_version(log_id: int, position: int) -> Transaction[int | None]:
    """Return the version that appended an entry, or None if that is unknown or an ancestor's."""
    rows = yield (
        "SELECT written_by FROM sennit_entries WHERE log = ? AND position = ?",
        (log_id, position),
    )
    return rows[0][0] if rows else None


def read_entries(log_id: int | None, start: int, end: int) -> Transaction[list[str]]:
    """Return the entries from position `start` up to `end`, including those of ancestors."""
    segments, expected_count = [], end - start
    while log_id is not None and end > start:
        segment = yield (
            "SELECT body FROM sennit_entries"
            " WHERE log = ? AND position >= ? AND position < ? ORDER BY position",
            (log_id, start, end),
        )
        segments.append(segment)
        rows = yield "SELECT parent, base FROM sennit_logs WHERE id = ?", (log_id,)
        log_id, base = rows[0] if rows else (None, 0)
        end = min(end, base)
    entries = [body for segment in reversed(segments) for (body,) in segment]
    if len(entries) != expected_count:
        raise StoreError(
            f"The store is damaged: expected {expected_count} messages, found {len(entries)}."
        )
    return entries


def release_log(log_id: int | None) -> Transaction[None]:
    """Mark a log as unowned, and delete the entries of it and its ancestors that no fork reads."""
    yield "UPDATE sennit_logs SET owned = 0 WHERE id = ?", (log_id,)
    while log_id is not None:
        [(parent_id, base, is_owned)] = yield _LOCK_LOG, (log_id,)
        if is_owned:
            return
        [(shared_length,)] = yield "SELECT MAX(base) FROM sennit_logs WHERE parent = ?", (log_id,)
        yield (
            "DELETE FROM sennit_entries WHERE log = ? AND position >= ?",
            (log_id, shared_length or 0),
        )
        if shared_length is None:
            yield "DELETE FROM sennit_logs WHERE id = ?", (log_id,)
        elif shared_length < base:
            yield "UPDATE sennit_logs SET base = ? WHERE id = ?", (shared_length, log_id)
        else:
            return
        log_id = parent_id
