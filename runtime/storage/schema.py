"""The stored format, and the migrations to it. Any change to the format needs a migration."""

from ..errors import StoreError
from .store import Transaction

FORMAT = 2
RUN_KIND = ""
"""The `kind` of a keyed run's row. No class can have this name."""

# A process of format 1 checks the format only when it connects. Each of its turns starts with an
# INSERT that omits `format`, so this constraint fails that turn with a message that says why.
# That INSERT also names `tail`, which is why the checkpoint column keeps that name.
_FORMAT_GUARD = (
    'format_guard {int} CONSTRAINT "the store was migrated to a newer format: upgrade Sennit"'
    " CHECK (format IS NOT NULL)"
)

# `tail` is the last checkpoint of an unfinished turn, and `format` is that of the process that
# inserted or migrated the row. The modules of `tables/` describe the other columns.
_NEW_COLUMNS = {
    "sennit_actors": (
        "is_contested {int} NOT NULL DEFAULT 0",
        "batch_id {int}",
        "charges TEXT",
        _FORMAT_GUARD,
    ),
    "sennit_entries": ("written_by {int}",),
    "sennit_inbox": (
        *("context TEXT", "owner TEXT", "due DOUBLE PRECISION", "failing_since DOUBLE PRECISION"),
        *("is_running {int} NOT NULL DEFAULT 0", "is_dead {int} NOT NULL DEFAULT 0"),
        *("isolated_crashes {int} NOT NULL DEFAULT 0", "failures {int} NOT NULL DEFAULT 0"),
    ),
    "sennit_signals": (
        *("status TEXT NOT NULL DEFAULT 'consumed'", "error TEXT"),
        *("expires DOUBLE PRECISION", "decided DOUBLE PRECISION"),
    ),
}
_FORMAT_2_ADDITIONS = (
    *(
        f"ALTER TABLE {table} ADD COLUMN {column}"
        for table, columns in _NEW_COLUMNS.items()
        for column in columns
    ),
    "CREATE INDEX sennit_inbox_due ON sennit_inbox (due) WHERE status = 'suspended'",
    "CREATE INDEX sennit_inbox_dead ON sennit_inbox (actor, id) WHERE is_dead = 1",
    "CREATE INDEX sennit_signals_open ON sennit_signals (actor) WHERE status <> 'consumed'",
    "CREATE TABLE sennit_workers (id TEXT PRIMARY KEY, expires DOUBLE PRECISION NOT NULL)",
)
"""What both a new store and a migrated one get, so that each is defined once."""

_SCHEMA = (
    "CREATE TABLE sennit_format (version {int} NOT NULL)",
    # A stored actor or a keyed run.
    """CREATE TABLE sennit_actors (
        id {int} PRIMARY KEY, kind TEXT NOT NULL, key TEXT {bytewise} NOT NULL,
        version {int} NOT NULL DEFAULT 0, holder TEXT, expires DOUBLE PRECISION,
        log {int}, length {int} NOT NULL DEFAULT 0, state TEXT, metadata TEXT, tail TEXT,
        format {int}, UNIQUE (kind, key))""",
    # A log consists of the first `base` entries of its parent, followed by its own.
    """CREATE TABLE sennit_logs (
        id {int} PRIMARY KEY, parent {int}, base {int} NOT NULL, owned {int} NOT NULL)""",
    "CREATE INDEX sennit_logs_parent ON sennit_logs (parent) WHERE parent IS NOT NULL",
    """CREATE TABLE sennit_entries (
        log {int} NOT NULL, position {int} NOT NULL, body TEXT NOT NULL,
        PRIMARY KEY (log, position))""",
    # Accepted messages. See `tables/inbox.py` for the values of `status`.
    """CREATE TABLE sennit_inbox (
        actor {int} NOT NULL, id TEXT NOT NULL, position {int} NOT NULL, method TEXT NOT NULL,
        arguments TEXT NOT NULL, retain_result {int} NOT NULL, attempts {int} NOT NULL,
        status TEXT NOT NULL, result TEXT, error TEXT, PRIMARY KEY (actor, id))""",
    "CREATE INDEX sennit_inbox_open ON sennit_inbox (actor, position) WHERE status <> 'done'",
    "CREATE INDEX sennit_inbox_ready ON sennit_inbox (actor) WHERE status = 'ready'",
    """CREATE TABLE sennit_signals (
        actor {int} NOT NULL, id TEXT NOT NULL, position {int} NOT NULL, request TEXT NOT NULL,
        value TEXT, PRIMARY KEY (actor, id))""",
    """CREATE TABLE sennit_journal (
        actor {int} NOT NULL, path TEXT {bytewise} NOT NULL, fingerprint TEXT NOT NULL,
        kind TEXT NOT NULL, body TEXT NOT NULL, PRIMARY KEY (actor, path))""",
    "CREATE INDEX sennit_journal_effects ON sennit_journal (actor, path) WHERE kind = 'effect'",
    # The lease holders that currently wait for other holders.
    """CREATE TABLE sennit_waits (
        holder TEXT NOT NULL, awaited TEXT NOT NULL, PRIMARY KEY (holder, awaited))""",
    *_FORMAT_2_ADDITIONS,
)

_MIGRATIONS = {
    1: (
        # `sennit_actors` comes first, which is the lock order of every other transaction.
        "ALTER TABLE sennit_actors RENAME COLUMN notes TO metadata",
        "ALTER TABLE sennit_actors ADD COLUMN format {int}",
        # Revoking the leases makes the next write of a running turn of format 1 fail.
        "UPDATE sennit_actors SET format = 2, holder = NULL",
        "ALTER TABLE sennit_inbox RENAME COLUMN place TO position",
        "ALTER TABLE sennit_inbox RENAME COLUMN keep TO retain_result",
        "UPDATE sennit_inbox SET status = 'suspended' WHERE status = 'parked'",
        "UPDATE sennit_inbox SET status = 'retryable' WHERE status = 'stalled'",
        "DROP INDEX sennit_questions_open",
        "ALTER TABLE sennit_questions RENAME TO sennit_signals",
        "ALTER TABLE sennit_signals RENAME COLUMN place TO position",
        "ALTER TABLE sennit_signals RENAME COLUMN body TO request",
        "ALTER TABLE sennit_signals RENAME COLUMN answer TO value",
        *_FORMAT_2_ADDITIONS,
        "UPDATE sennit_signals SET status = 'pending' WHERE value IS NULL",
        "UPDATE sennit_inbox SET isolated_crashes = attempts - 2"
        " WHERE attempts > 2 AND status <> 'done'",
        # A message without an ID is kept after its turn only if it was told and failed.
        "UPDATE sennit_inbox SET is_dead = 1 WHERE status = 'done' AND retain_result = 0",
    ),
}
"""For each earlier format, the statements that convert it to the next."""


def prepare_schema(table_names: set[str]) -> Transaction[None]:
    """Create the tables, or migrate them to `FORMAT`, in one transaction.

    Raises:
        StoreError: The store is in an unknown format.
    """
    if "sennit_format" not in table_names:
        for statement in _SCHEMA:
            yield statement, ()
        yield "INSERT INTO sennit_format VALUES (?)", (FORMAT,)
        return
    rows = yield "SELECT version FROM sennit_format", ()
    version = rows[0][0] if len(rows) == 1 else "unknown"
    if version != FORMAT and version not in _MIGRATIONS:
        raise StoreError(
            f"The store is in format {version}, and this version of Sennit reads formats up to "
            f"{FORMAT}. Upgrade Sennit. The store was not modified."
        )
    for source in range(int(version), FORMAT):
        for statement in _MIGRATIONS[source]:
            yield statement, ()
        yield "UPDATE sennit_format SET version = ?", (source + 1,)
