"""A store in memory that runs on the event loop's thread, so that tests of it are deterministic."""

import asyncio
import sqlite3
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import override

from sennit.runtime import StoreError
from sennit.runtime.lowlevel import Commit, Connection, Store, Transaction, TransactionFactory


class MemoryDatabase:
    """An in-memory SQLite database whose clock is that of the running event loop.

    Attributes:
        sqlite: The underlying connection.
        clock_offset: Seconds that are added to the loop's time. Increase it to expire leases.
    """

    def __init__(self) -> None:
        loop = asyncio.get_running_loop()
        self.clock_offset = 0.0
        self.sqlite = sqlite3.connect(":memory:", isolation_level=None)
        self.sqlite.create_function("loop_time", 0, lambda: loop.time() + self.clock_offset)

    def run_transaction[T](self, transaction: Transaction[T]) -> T:
        """Run a transaction and commit it, or roll it back if it raises."""
        self.sqlite.execute("BEGIN")
        with self.sqlite:
            try:
                statement, parameters = next(transaction)
                while True:
                    rows = self.sqlite.execute(_translate_dialect(statement), parameters).fetchall()
                    statement, parameters = transaction.send(rows)
            except StopIteration as stop:
                result: T = stop.value
                return result

    def close(self) -> None:
        """Discard the database."""
        self.sqlite.close()


class MemoryConnection(Connection):
    """One runtime's connection to a `MemoryDatabase`. Subclasses inject faults.

    Attributes:
        database: The database, which other connections may share.
        is_open: Set it to False to simulate a crash: every unfinished transaction then fails.
    """

    def __init__(self, database: MemoryDatabase) -> None:
        self.database = database
        self.is_open = True

    @override
    def submit[T](self, transaction: TransactionFactory[T], *, write: bool) -> asyncio.Future[T]:
        future: asyncio.Future[T] = Commit() if write else asyncio.Future()
        self.schedule_transaction(transaction, future, write=write)
        return future

    def schedule_transaction[T](
        self, transaction: TransactionFactory[T], future: asyncio.Future[T], *, write: bool
    ) -> None:
        """Arrange for `complete_future` to be called."""
        future.get_loop().call_soon(lambda: self.complete_future(transaction, future, write=write))

    def complete_future[T](
        self, transaction: TransactionFactory[T], future: asyncio.Future[T], *, write: bool
    ) -> None:
        """Run a transaction, and give its result or error to `future`."""
        if future.cancelled():
            return
        try:
            future.set_result(self.run_transaction(transaction, write=write))
        except sqlite3.Error as error:
            future.set_exception(StoreError(f"The store failed: {error}. Nothing was changed."))
        except Exception as error:
            future.set_exception(error)

    def run_transaction[T](self, transaction: TransactionFactory[T], *, write: bool) -> T:
        """Run a transaction now, or raise `StoreError` if the connection is closed."""
        if not self.is_open:
            raise StoreError("The connection to the store is closed.")
        return self.database.run_transaction(transaction())

    @override
    async def erase_deleted_data(self) -> None:
        pass

    @override
    async def aclose(self) -> None:
        await asyncio.sleep(0)  # The submitted transactions run first.
        self.is_open = False


@dataclass(frozen=True)
class MemoryStore(Store):
    """The store of one runtime.

    Args:
        connection: The connection that the runtime uses.
    """

    connection: MemoryConnection

    @override
    async def connect(self, prepare: Callable[[set[str]], Transaction[None]]) -> Connection:
        database = self.connection.database
        rows = database.sqlite.execute("SELECT name FROM sqlite_master").fetchall()
        database.run_transaction(prepare({name for (name,) in rows}))
        return self.connection


@cache
def _translate_dialect(statement: str) -> str:
    return statement.format(int="INTEGER", bytewise="", now="loop_time()")
