"""The table that shows whether a PostgreSQL transaction committed, if its reply was lost.

Each write first advances a counter that no concurrent write uses, in the same round trip as its
BEGIN. A retry tries to advance it to the same value. That waits for the row lock of the earlier
attempt, and changes no row if that attempt committed.

`pg_xact_status` cannot do this: after a crash or a failover, the server may have assigned the
transaction's ID to another. The counter is lost or kept together with the rest of the write.
"""

from dataclasses import dataclass, field
from uuid import uuid4

from sennit.runtime.lowlevel import Transaction

ALREADY_COMMITTED_STATUS = "SELECT 0"
"""The command status of `CommitCounter.format_update` if an earlier attempt committed."""

_CREATE_TABLE = """CREATE TABLE sennit_commits (
    id UUID PRIMARY KEY, value BIGINT NOT NULL, updated TIMESTAMPTZ NOT NULL DEFAULT now())"""
# The server caches the plan of a function, also behind a pooler.
_CREATE_FUNCTION = """CREATE OR REPLACE FUNCTION sennit_advance_counter(UUID, BIGINT)
    RETURNS BOOLEAN LANGUAGE plpgsql AS $$ BEGIN
        INSERT INTO sennit_commits VALUES ($1, $2) ON CONFLICT (id)
        DO UPDATE SET value = $2, updated = DEFAULT WHERE sennit_commits.value < $2;
        RETURN FOUND;
    END $$"""
_DELETE_UNUSED_COUNTERS = """DELETE FROM sennit_commits WHERE id IN (
    SELECT id FROM sennit_commits WHERE updated < now() - interval '1 day'
    FOR UPDATE SKIP LOCKED)"""


@dataclass
class CommitCounter:
    """A row of `sennit_commits`, which one write uses at a time."""

    id: str = field(default_factory=lambda: uuid4().hex)
    value: int = 0

    def format_update(self) -> str:
        """Return the statement that advances the row to `value`."""
        return f"SELECT WHERE sennit_advance_counter('{self.id}', {self.value})"


def prepare_commit_table(table_names: set[str]) -> Transaction[None]:
    """Create the table and its function, or delete the counters unused for a day."""
    if "sennit_commits" in table_names:
        yield _DELETE_UNUSED_COUNTERS, ()
    else:
        yield _CREATE_TABLE, ()
        yield _CREATE_FUNCTION, ()
