"""The rows of a journal, keyed by step path."""

from collections.abc import Sequence
from typing import Literal

from ..store import Rows, Transaction, insert_rows

type RecordKind = Literal["value", "failure", "effect"]
"""An effect is an external action that must not be repeated. A failure may be retried."""
type JournalRow = tuple[str, RecordKind, str]
"""A fingerprint, a kind and a body."""
type PathRange = tuple[str, str]

PATH_UPPER_BOUND = "~"
"""Appended to a path, this sorts after all of that path's descendants."""


def write_records(actor_id: int, rows: dict[str, JournalRow]) -> Transaction[None]:
    """Insert or replace the record at each path."""
    return insert_rows(
        "sennit_journal",
        [(actor_id, path, *row) for path, row in rows.items()],
        "ON CONFLICT (actor, path) DO UPDATE"
        " SET fingerprint = excluded.fingerprint, kind = excluded.kind, body = excluded.body",
    )


def mark_failed(actor_id: int, path: str) -> Transaction[None]:
    """Turn a recorded value into a failure."""
    yield (
        "UPDATE sennit_journal SET kind = 'failure'"
        " WHERE actor = ? AND path = ? AND kind = 'value'",
        (actor_id, path),
    )


def delete_failures(actor_id: int, fatal_paths: Sequence[str] | None = None) -> Transaction[bool]:
    """Delete all failures or, if effects may depend on some, only those at `fatal_paths`."""
    statement = "DELETE FROM sennit_journal WHERE actor = ? AND kind = 'failure'"
    if fatal_paths is None or not (yield from has_effects(actor_id, [("", PATH_UPPER_BOUND)])):
        yield statement, (actor_id,)
    else:
        for path in fatal_paths:
            yield statement + " AND path = ?", (actor_id, path)
    return True


def read_record(actor_id: int, path: str) -> Transaction[tuple[str, str] | None]:
    """Return the fingerprint and body at a path, or None."""
    rows = yield (
        "SELECT fingerprint, body FROM sennit_journal WHERE actor = ? AND path = ?",
        (actor_id, path),
    )
    return (rows[0][0], rows[0][1]) if rows else None


def read_records(actor_id: int, paths: PathRange, limit: int) -> Transaction[Rows]:
    """Return the fingerprint and body of the first records in a range."""
    return (
        yield (
            "SELECT fingerprint, body FROM sennit_journal"
            " WHERE actor = ? AND path >= ? AND path < ? ORDER BY path LIMIT ?",
            (actor_id, *paths, limit),
        )
    )


def list_by_fingerprint(actor_id: int, fingerprint: str, prefix: str) -> Transaction[Rows]:
    """Return the path and body of each record with this fingerprint and path prefix."""
    return (
        yield (
            "SELECT path, body FROM sennit_journal"
            " WHERE actor = ? AND path >= ? AND path < ? AND fingerprint = ?",
            (actor_id, prefix, prefix + PATH_UPPER_BOUND, fingerprint),
        )
    )


def has_effects(actor_id: int, ranges: list[PathRange]) -> Transaction[bool]:
    """Return whether any of the ranges holds an effect."""
    return has_records(actor_id, ranges, "AND kind = 'effect'")


def has_records(actor_id: int, ranges: list[PathRange], condition: str = "") -> Transaction[bool]:
    """Return whether any of the ranges holds a record that meets an SQL condition."""
    for paths in ranges:
        rows = yield (
            "SELECT 1 FROM sennit_journal"
            f" WHERE actor = ? {condition} AND path >= ? AND path < ? LIMIT 1",
            (actor_id, *paths),
        )
        if rows:
            return True
    return False
