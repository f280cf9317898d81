"""The PostgreSQL store, which several machines can share."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, override

from sennit.runtime import StoreError
from sennit.runtime.lowlevel import Commit, Connection, Transaction, TransactionFactory

from .postgres_commits import prepare_commit_table
from .postgres_pool import open_pool
from .postgres_transaction import Server, TransactionRunner
from .timeouts import StoreWithTimeout

_MIGRATION_TIMEOUT = 3600.0
"""Seconds to prepare the tables, since a migration may update every row."""
_SCHEMA_LOCK_ID = 0x73656E6E6974  # "sennit"


@dataclass(frozen=True)
class Postgres(StoreWithTimeout):
    """A store in the current schema of a PostgreSQL database. It needs the extra `postgres`.

    Args:
        dsn: A libpq connection string, of the server or of a pooler such as PgBouncer. It is
            omitted from `repr`, since it may contain a password.
        connections: The maximum size of the connection pool.
        timeout: Seconds after which an operation raises `StoreError`. It includes the wait for a
            connection, and retries.
        lease: Seconds for which an unresponsive process keeps its lease on an agent or a run.
        idle: Seconds after its last turn at which an agent is deactivated.
        resident: The maximum number of idle agents in memory.
        retry_period: Seconds for which an accepted message is retried during an outage.

    Raises:
        ValueError: `timeout` or `lease` is not positive, or another option is negative.
    """

    dsn: str = field(repr=False)
    connections: int = field(default=10, kw_only=True)

    @override
    async def connect(self, prepare: Callable[[set[str]], Transaction[None]]) -> Connection:
        def lock_and_prepare() -> Transaction[None]:
            yield f"SET LOCAL lock_timeout = '{_MIGRATION_TIMEOUT:g}s'", ()
            yield "SELECT pg_advisory_xact_lock(?)", (_SCHEMA_LOCK_ID,)
            rows = yield "SELECT tablename FROM pg_tables WHERE schemaname = current_schema()", ()
            table_names = {name for (name,) in rows}
            yield from prepare(table_names)
            yield from prepare_commit_table(table_names)

        pool, local_settings = await open_pool(self.dsn, self.connections, self.timeout)
        server = Server(pool, local_settings, self.timeout)
        try:
            await TransactionRunner(
                server, lock_and_prepare, write=True, timeout=_MIGRATION_TIMEOUT, is_idempotent=True
            ).run_transaction()
        except BaseException:
            pool.terminate()
            raise
        return _PostgresConnection(server)


class _PostgresConnection(Connection):
    """Runs each transaction on its own task. The server groups concurrent commits itself."""

    def __init__(self, server: Server) -> None:
        self._server = server
        self._tasks: set[asyncio.Future[Any]] = set()

    @override
    def submit[T](self, transaction: TransactionFactory[T], *, write: bool) -> asyncio.Future[T]:
        server = self._server
        runner = TransactionRunner(
            server, transaction, write=write, timeout=server.timeout, is_idempotent=not write
        )
        task = asyncio.Task(runner.run_transaction())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        # A cancelled read keeps running, since cancelling a query costs more than finishing it.
        future = Commit[T]() if write else asyncio.Future[T]()
        task.add_done_callback(partial(_complete_future, future))
        return future

    @override
    async def erase_deleted_data(self) -> None:
        """Do nothing, since only the server's vacuum removes dead rows."""

    @override
    async def aclose(self) -> None:
        try:
            with suppress(Exception):  # Closing an unresponsive connection is not a failure.
                async with asyncio.timeout(self._server.timeout):
                    while self._tasks:
                        await asyncio.wait(self._tasks)
                    await self._server.pool.close()
        finally:
            self._server.pool.terminate()
            for task in self._tasks:
                task.cancel()


def _complete_future[T](future: asyncio.Future[T], task: asyncio.Task[T]) -> None:
    error = (
        StoreError("A PostgreSQL transaction was cancelled, and its outcome is unknown.")
        if task.cancelled()
        else task.exception()
    )
    if future.cancelled():
        return
    if error is None:
        future.set_result(task.result())
    else:
        future.set_exception(error)
