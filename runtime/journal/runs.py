"""Keyed runs: a turn that one process runs at a time, and that resumes from its journal."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial
from itertools import count

from ..core.turn import Turn
from ..errors import StoreError
from ..storage.leases import LeaseManager
from ..storage.schema import RUN_KIND
from ..storage.store import validate_identifier
from ..storage.tables.admission import LeaseRequest
from ..storage.tables.journal import delete_failures
from ..util.futures import raise_if_cancelled
from .extension import cancel_journaled_forks, set_journal_scope
from .journal import Journal
from .scope import JournalScope
from .steps import list_failed_step_paths


@asynccontextmanager
async def open_keyed_run(leases: LeaseManager, key: str, turn: Turn) -> AsyncIterator[None]:
    """Record the steps of `turn` and its forks under `key`, once no other run holds that key."""
    validate_identifier("key", key)
    for attempt in count():
        lease, record = await leases.try_acquire(LeaseRequest(RUN_KIND, key), turn)
        if lease is not None:
            break
        await leases.waits.wait_before_retry(turn, record.holder, attempt)
    assert lease is not None
    journal = Journal(
        lease,
        str(lease.actor_id),
        is_resuming=record.has_journal,
        is_durable=True,
        is_actor_turn=False,
    )
    try:
        try:
            raise_if_cancelled()
            await journal.load_task_assignments()
            set_journal_scope(turn, JournalScope(journal))
            yield
        finally:
            await cancel_journaled_forks(turn, journal)
            await journal.close()
    except Exception as error:
        # With the fatal failure still recorded, every later attempt would fail in the same way.
        with suppress(StoreError):
            fatal_paths = list_failed_step_paths(error, journal)
            await lease.write(partial(delete_failures, lease.actor_id, fatal_paths))
        raise
    finally:
        set_journal_scope(turn, None)  # The lease refers to the turn, which would form a cycle.
        await lease.release()
