"""The SQLite store: one file, one thread, and many transactions in each commit."""

import asyncio
import os
import sqlite3
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, override

from sennit.runtime import StoreError
from sennit.runtime.lowlevel import Commit, Connection, Transaction, TransactionFactory

from .sqlite_file import SQLiteFile, is_busy
from .sqlite_versions import check_sqlite_version
from .timeouts import StoreWithTimeout

type _Outcome = tuple[Any, Exception | None]

_MAX_BATCH_SIZE = 512
_TRUNCATE_RETRY_INTERVAL = 0.002


@dataclass(frozen=True)
class SQLite(StoreWithTimeout):
    """A store in a file on a local disk, which the processes of one machine can share.

    Args:
        path: The database file. It is created if it does not exist.
        timeout: Seconds after which an operation raises `StoreError`, if another connection
            still holds a lock.
        lease: Seconds for which an unresponsive process keeps its lease on an agent or a run.
        idle: Seconds after its last turn at which an agent is deactivated.
        resident: The maximum number of idle agents in memory.
        retry_period: Seconds for which an accepted message is retried during an outage.

    Raises:
        ValueError: `timeout` or `lease` is not positive, or another option is negative.
    """

    path: str | os.PathLike[str]

    @override
    async def connect(self, prepare: Callable[[set[str]], Transaction[None]]) -> Connection:
        check_sqlite_version()
        connection = _SQLiteConnection(os.path.expanduser(self.path), self.timeout)
        try:
            await connection.open_database(prepare)
        except BaseException:
            await connection.aclose()
            raise
        return connection


class _Request(NamedTuple):
    transaction: TransactionFactory[Any]
    write: bool
    deadline: float
    future: asyncio.Future[Any]


class _SQLiteConnection(Connection):
    """While one batch of transactions is being committed, the next accumulates."""

    def __init__(self, path: str, timeout: float) -> None:
        self._path = path
        self._timeout = timeout
        self._loop = asyncio.get_running_loop()
        self._executor = ThreadPoolExecutor(1, "sennit-sqlite")
        self._file = SQLiteFile(path)
        self._pending: list[_Request] = []
        self._idle_event = asyncio.Event()
        self._idle_event.set()
        self._is_closed = False
        self._close_deadline = float("inf")

    async def open_database(self, prepare: Callable[[set[str]], Transaction[None]]) -> None:
        deadline = time.monotonic() + self._timeout
        await self._run_in_thread(partial(self._file.open_database, prepare, deadline))

    @override
    def submit[T](self, transaction: TransactionFactory[T], *, write: bool) -> asyncio.Future[T]:
        now = time.monotonic()
        self._check_open(now)
        future: asyncio.Future[T] = (Commit if write else asyncio.Future)(loop=self._loop)
        deadline = min(now + self._timeout, self._close_deadline)
        self._pending.append(_Request(transaction, write, deadline, future))
        if self._idle_event.is_set():
            self._idle_event.clear()
            self._loop.call_soon(self._start_batch)
        return future

    @override
    async def erase_deleted_data(self) -> None:
        """`secure_delete` has zeroed the pages, but the write-ahead log has their old content."""
        deadline = time.monotonic() + self._timeout
        while True:
            self._check_open(time.monotonic())
            if await self._run_in_thread(self._file.try_truncate_wal):
                return
            if time.monotonic() > deadline:
                raise StoreError(
                    f"The rows are deleted, but {self._path}-wal keeps their content while another "
                    "program has a transaction open. Close that transaction, and delete again."
                )
            await asyncio.sleep(_TRUNCATE_RETRY_INTERVAL)  # The thread is free for other work.

    @override
    async def aclose(self) -> None:
        self._close_deadline = time.monotonic() + self._timeout
        while not self._idle_event.is_set():
            await self._idle_event.wait()
        if not self._is_closed:
            self._is_closed = True
            await self._run_in_thread(self._file.close)
            self._executor.shutdown()

    def _check_open(self, now: float) -> None:
        if self._is_closed or now > self._close_deadline:
            raise StoreError(f"The store {self._path} is closed.")

    async def _run_in_thread[T](self, function: Callable[[], T]) -> T:
        try:
            return await self._loop.run_in_executor(self._executor, function)
        except (sqlite3.Error, OSError) as error:
            raise self._translate_error(error) from error

    def _start_batch(self) -> None:
        batch, self._pending = self._pending[:_MAX_BATCH_SIZE], self._pending[_MAX_BATCH_SIZE:]
        if not batch:
            self._idle_event.set()
            return
        # The first request is the oldest, so it has the earliest deadline.
        outcomes = self._loop.run_in_executor(
            self._executor, self._run_batch, batch, batch[0].deadline
        )
        outcomes.add_done_callback(partial(self._complete_batch, batch))

    def _complete_batch(
        self, batch: list[_Request], outcomes: asyncio.Future[list[_Outcome]]
    ) -> None:
        now, unexpired = time.monotonic(), []
        for request, (result, error) in zip(batch, outcomes.result(), strict=True):
            if request.future.cancelled():
                continue
            if error is None:
                request.future.set_result(result)
            elif is_busy(error) and now < request.deadline:
                unexpired.append(request)
            else:
                request.future.set_exception(self._translate_error(error))
        self._pending[:0] = unexpired
        batch.clear()  # The thread references its arguments until it next gets the GIL.
        self._loop.call_soon(self._start_batch)

    def _run_batch(self, batch: list[_Request], deadline: float) -> list[_Outcome]:
        """Commit `batch`. This method runs in the executor's thread."""
        transactions = [request.transaction for request in batch]
        has_write = any(request.write for request in batch)
        try:
            results = self._file.commit_transactions(transactions, has_write, deadline)
        except Exception as error:
            if len(batch) > 1 and not is_busy(error):
                # Retried separately, so that one transaction's failure does not fail the others.
                return [self._run_batch([request], deadline)[0] for request in batch]
            return [(None, error)] * len(batch)
        return [(result, None) for result in results]

    def _translate_error(self, error: Exception) -> Exception:
        if not isinstance(error, sqlite3.Error | OSError):
            return error
        store_error = StoreError(f"The store {self._path} failed: {error}. Nothing was changed.")
        store_error.__cause__ = error
        return store_error
