"""The storage service of a runtime: `rt.stored`, and the maintenance tasks behind it."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any

from ..core.cell import Host
from ..core.handlers import BaseActor, HandlerTable
from ..journal.extension import get_journal_scope
from ..storage import codec
from ..storage.leases import LeaseManager
from ..storage.schema import RUN_KIND
from ..storage.store import Transaction, validate_identifier
from ..storage.tables import actors, inbox
from ..storage.tables.actors import ActorRecord, RecordVersion
from ..storage.tables.inbox import InboxRow
from ..storage.tables.journal import delete_failures
from ..util.logging import log_warning
from .cell import DurableCell, run_durable_turn
from .dead_letters import (
    Page,
    StoredDeadLetter,
    parse_page_arguments,
    read_page,
    resubmit_dead_letter,
)
from .idle import IdleTracker
from .persistence import find_persistence
from .recovery import InboxRecovery
from .worker import Worker

_KEYS_PER_PAGE = 1000
_SCAN_INTERVAL = 0.5
"""Seconds between scans for messages to recover, and for deadlocks between processes."""
_STALL_INTERVAL = 0.15
"""Seconds that a cancelled asker waits for each write of its turn, at the least."""
_DRAIN_TIMEOUT, _DRAIN_POLL_INTERVAL = 600.0, 0.02
"""Seconds that a shutdown waits for running tools, and between its checks of them."""
_EXPORTED_STATUSES = {
    "ready": "ready",
    "suspended": "parked",
    "retryable": "failed",
    "done": "failed",
}


class StorageService:
    """Lists, exports and deletes what is in a runtime's store."""

    def __init__(
        self,
        runtime: Host,
        leases: LeaseManager,
        get_cell: Callable[[Any, str], object],
        *,
        is_worker: bool,
    ) -> None:
        """Start the maintenance tasks. `get_cell` returns None for another process's key."""
        self.database = database = leases.database
        self.leases = leases
        self._worker = Worker(leases, is_worker)
        self._recovery = InboxRecovery(runtime, leases, get_cell)
        self._runtime = runtime
        self._get_cell = get_cell
        self._idle_tracker = IdleTracker(database.store)
        self._handler_tables: dict[type, HandlerTable] = {}
        intervals = {
            self.leases.renew_leases: database.store.lease / 8,
            self.leases.renew_worker: database.store.lease / 4,
            self.leases.release_stalled_askers: _STALL_INTERVAL,
            self.leases.break_deadlocks: _SCAN_INTERVAL,
            self._idle_tracker.deactivate_expired: max(database.store.idle / 4, 0.01),
        }
        if is_worker:
            intervals[self._recovery.scan_inbox] = _SCAN_INTERVAL
        self._maintenance_tasks = [
            asyncio.Task(_run_periodically(function, seconds), context=runtime.context.copy())
            for function, seconds in intervals.items()
        ]

    async def keys(self, cls: type | None = None) -> AsyncIterator[str]:
        """Iterate over stored keys in order.

        Args:
            cls: The agent class, or None for the keys of runs.

        Yields:
            Each key.
        """
        kind, after = self._get_kind(cls), None
        while page := await self.database.read(
            partial(actors.list_keys, kind, after, _KEYS_PER_PAGE)
        ):
            for key in page:
                yield key
            after = page[-1]

    async def export(self, cls: type, key: str) -> dict[str, Any]:
        """Read everything that is stored of an agent, even if its state does not match its class.

        Args:
            cls: The agent class.
            key: The agent's key.

        Returns:
            Plain JSON values.

        Raises:
            TypeError: `cls` is not an agent class.
            LookupError: No such agent is stored.
        """
        if (persistence := find_persistence(cls)) is None:
            raise TypeError(f"`cls` must be an agent class, got {cls!r}.")
        kind = self._get_kind(cls)
        record, rows = await self.database.read(partial(_read_actor_with_inbox, kind, key))
        if record is None:
            raise LookupError(f"No {kind} is stored under the key {key!r}.")
        return {
            "name": kind,
            "key": key,
            **persistence.export_record(record),
            "mail": [_export_message(r) for r in rows if r.result is None and not r.is_erased],
            "answered": [_export_message(row) for row in rows if row.result is not None],
        }

    async def delete(self, cls: type, key: str) -> bool:
        """Erase an agent, except for messages that a fork shares. A running turn fails.

        Args:
            cls: The agent class.
            key: The agent's key.

        Returns:
            Whether the agent was stored.
        """
        cell = self._get_cell(cls, key)
        was_stored = await self._erase_record(self._get_kind(cls), key)
        if isinstance(cell, DurableCell):
            self._idle_tracker.deactivate_cell(cell)
        return was_stored

    async def delete_run(self, key: str) -> bool:
        """Erase a run's journal, so that the next run with this key starts from the beginning.

        Args:
            key: The run's key.

        Returns:
            Whether the run was stored.
        """
        return await self._erase_record(RUN_KIND, key)

    async def retry_failures(self, key: str) -> bool:
        """Delete a run's recorded failures, so that the next run repeats only those steps.

        Args:
            key: The run's key.

        Returns:
            Whether the run was stored.
        """
        return bool(await self.leases.write_actor(RUN_KIND, key, delete_failures))

    async def list_dead_letters(
        self, cls: type | None = None, *, limit: int = 100, cursor: str | None = None
    ) -> Page[StoredDeadLetter]:
        """List the accepted messages that have failed permanently.

        Args:
            cls: The agent class, or None for all classes.
            limit: The maximum size of the page, from 1 to 10,000.
            cursor: The `cursor` of the previous page.

        Returns:
            A page of dead letters.

        Raises:
            ValueError: `limit` or `cursor` is invalid.
        """
        kind = None if cls is None else self._get_kind(cls)
        after = parse_page_arguments(limit, cursor)
        return await self.database.read(partial(read_page, kind, after, limit))

    async def retry_dead_letter(
        self, target: StoredDeadLetter | type, key: str = "", id: str = ""
    ) -> bool:
        """Queue a dead letter again, with its stored arguments and context variables.

        Args:
            target: The dead letter, or else its agent's class.
            key: With a class: the agent's key.
            id: With a class: the message's ID.

        Returns:
            False if there is no such dead letter, for example because it was already retried.
        """
        if isinstance(target, StoredDeadLetter):
            kind, key, id = target.agent, target.key, target.id
        else:
            kind = self._get_kind(target)
        validate_identifier("key", key)
        validate_identifier("id", id)
        resubmit = partial(resubmit_dead_letter, message_id=id, owner="")
        return bool(await self.leases.write_actor(kind, key, resubmit))

    async def wait_for_unrepeatable_steps(self) -> None:
        """Let the running tools finish, and keep stored turns from starting further ones."""
        scopes = (get_journal_scope(lease.turn) for lease in self.leases.held.values())
        journals = [scope.journal for scope in scopes if scope is not None]
        for journal in journals:
            journal.is_draining = True
        with suppress(TimeoutError):
            async with asyncio.timeout(_DRAIN_TIMEOUT):
                while any(journal.unrepeatable_step_count for journal in journals):
                    await asyncio.sleep(_DRAIN_POLL_INTERVAL)

    def create_cell(self, cls: type[BaseActor], key: str) -> DurableCell[Any]:
        """Return a dormant cell whose turns run under `run_durable_turn`."""
        self._get_kind(cls)
        if cls not in self._handler_tables:
            self._handler_tables[cls] = HandlerTable(cls, (run_durable_turn,))
        return DurableCell(
            self._runtime, self._handler_tables[cls], key, self._worker, self._idle_tracker
        )

    async def aclose(self) -> None:
        """Stop the maintenance tasks, release the leases and close the connection."""
        for task in (tasks := self._maintenance_tasks + self._recovery.list_tasks()):
            task.cancel()
        await asyncio.wait(tasks)
        await self.leases.aclose()
        await self.database.connection.aclose()

    def _get_kind(self, cls: type | None) -> str:
        return RUN_KIND if cls is None else self._runtime.directory.claim_stored_name(cls)

    async def _erase_record(self, kind: str, key: str) -> bool:
        was_stored = await self.leases.write_actor(kind, key, actors.delete_actor)
        await self.database.connection.erase_deleted_data()
        return bool(was_stored)


def _read_actor_with_inbox(
    kind: str, key: str
) -> Transaction[tuple[ActorRecord | None, list[InboxRow]]]:
    record = yield from actors.read_actor(kind, key, RecordVersion())
    return record, (yield from inbox.list_messages(record.actor_id)) if record else []


def _export_message(row: InboxRow) -> dict[str, Any]:
    args, kwargs = codec.export_arguments(row.arguments)
    message = {"id": row.id, "method": row.method, "args": args, "kwargs": kwargs}
    if row.result is not None:
        return message | {"result": (codec.decode_json(row.result, Any) or {}).get("value")}
    error = row.error and str(codec.decode_error(row.error))
    return message | {"status": _EXPORTED_STATUSES[row.status], "error": error}


async def _run_periodically(function: Callable[[], Awaitable[None]], seconds: float) -> None:
    while True:
        await asyncio.sleep(seconds)
        try:
            await function()
        except Exception as error:
            log_warning("store maintenance failed", error=repr(error))
