"""Runs a transaction on PostgreSQL at most once and within a timeout, retrying failed attempts."""

import asyncio
import re
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import count
from typing import TYPE_CHECKING, Any

from sennit.runtime import StoreError
from sennit.runtime.lowlevel import TransactionFactory, compute_backoff

from .postgres_commits import ALREADY_COMMITTED_STATUS, CommitCounter
from .postgres_pool import describe_error

if TYPE_CHECKING:
    import asyncpg

_MIN_RETRY_DELAY = 0.005
_MAX_RETRY_DELAY = 0.5
# A write locks its actor's row first. A read takes no lock, so it needs a snapshot.
_BEGIN_WRITE = "BEGIN ISOLATION LEVEL READ COMMITTED"
_BEGIN_READ = "BEGIN ISOLATION LEVEL REPEATABLE READ"
_TRANSIENT_SQLSTATES = (
    "08",  # The connection failed.
    "25P03",  # The transaction was idle for too long.
    "40",  # A deadlock or a serialization failure.
    "57P",  # The session was terminated.
)


@dataclass
class Server:
    """What the transactions of one store share.

    Attributes:
        pool: The connections.
        local_settings: SQL to append to each BEGIN.
        timeout: The store's `timeout`.
        free_counters: The commit counters that no write is using.
    """

    pool: asyncpg.Pool[Any]
    local_settings: str
    timeout: float
    free_counters: list[CommitCounter] = field(default_factory=list)


class _TransactionError(Exception):
    """Wraps an exception of the transaction's own code, to distinguish it from the driver's."""

    def __init__(self, error: Exception) -> None:
        self.error = error


class TransactionRunner[T]:
    """The attempts at one transaction.

    Args:
        server: The server to run it on.
        transaction: Is called once for each attempt.
        write: Whether the transaction writes.
        timeout: Seconds for all attempts, including the waits for a connection.
        is_idempotent: Whether it may run again after a commit. If so, it needs no commit counter.
    """

    _result: T

    def __init__(
        self,
        server: Server,
        transaction: TransactionFactory[T],
        *,
        write: bool,
        timeout: float,
        is_idempotent: bool,
    ) -> None:
        self._server = server
        self._transaction = transaction
        self._timeout = timeout
        self._is_idempotent = is_idempotent
        self._begin = (_BEGIN_WRITE if write else _BEGIN_READ) + server.local_settings
        # The limit for BEGIN, COMMIT and ROLLBACK leaves time to replace a silent connection.
        self._reply_timeout = server.timeout / 4
        self._counter: CommitCounter | None = None
        self._may_have_committed = False
        self._last_error: Exception | None = None

    async def run_transaction(self) -> T:
        """Return the result of the attempt that committed, or raise the transaction's exception.

        Raises:
            StoreError: The server or the driver failed, or the timeout expired.
        """
        try:
            async with asyncio.timeout(self._timeout):
                await self._retry_attempts()
        except TimeoutError:
            self._counter = None  # An abandoned session may still hold its row lock.
            raise self._make_timeout_error() from self._last_error
        except _TransactionError as wrapper:
            error = wrapper.error
        else:
            return self._result
        finally:
            if self._counter is not None:
                self._server.free_counters.append(self._counter)
        raise error

    async def _retry_attempts(self) -> None:
        for retry_count in count():
            has_connected = False
            try:
                async with self._server.pool.acquire() as connection:
                    has_connected = True
                    await self._run_attempt(connection)
                    return
            except _TransactionError:
                raise
            except Exception as error:
                self._last_error = error
                if not (self._may_have_committed or (has_connected and _is_transient(error))):
                    raise StoreError(f"PostgreSQL failed: {describe_error(error)}") from error
            await asyncio.sleep(compute_backoff(retry_count, _MIN_RETRY_DELAY, _MAX_RETRY_DELAY))

    async def _run_attempt(self, connection: Any) -> None:
        """Leave `connection` idle or closed, so that releasing it does not wait for the server."""
        try:
            status = await connection.execute(self._format_start(), timeout=self._reply_timeout)
            if status == ALREADY_COMMITTED_STATUS:
                await self._roll_back(connection)
                return
            self._may_have_committed = False
            self._result = await _run_statements(connection, self._transaction)
            await self._commit_transaction(connection)
        except _TransactionError:
            await self._roll_back(connection)
            raise
        except BaseException:
            _terminate_connection(connection)
            raise

    def _format_start(self) -> str:
        if self._is_idempotent:
            return self._begin
        if self._counter is None:
            counters = self._server.free_counters
            self._counter = counters.pop() if counters else CommitCounter()
            self._counter.value += 1
        return f"{self._begin}; {self._counter.format_update()}"

    async def _commit_transaction(self, connection: Any) -> None:
        self._may_have_committed = not self._is_idempotent
        try:
            await connection.execute("COMMIT", timeout=self._reply_timeout)
        except Exception as error:
            if getattr(error, "severity_en", None) == "ERROR" and not _is_transient(error):
                self._may_have_committed = False
            raise

    async def _roll_back(self, connection: Any) -> None:
        try:
            await connection.execute("ROLLBACK", timeout=self._reply_timeout)
        except Exception:
            _terminate_connection(connection)
        except BaseException:
            _terminate_connection(connection)
            raise

    def _make_timeout_error(self) -> StoreError:
        message = f"PostgreSQL did not finish a transaction within `timeout` ({self._timeout:g} s)."
        if self._may_have_committed:
            message += " COMMIT was sent, so its outcome is unknown."
        else:
            message += " Nothing was changed."
        if self._last_error is not None:
            message += f" The last error was: {describe_error(self._last_error)}"
        return StoreError(message)


async def _run_statements[T](connection: Any, factory: TransactionFactory[T]) -> T:
    transaction = None
    rows: Any = None
    while True:
        try:
            transaction = transaction or factory()
            statement, parameters = transaction.send(rows)
        except StopIteration as stop:
            result: T = stop.value
            return result
        except Exception as error:
            raise _TransactionError(error) from None
        rows = await connection.fetch(_translate_dialect(statement), *parameters)


def _terminate_connection(connection: Any) -> None:
    import asyncpg

    with suppress(asyncpg.InterfaceError):  # The pool has already reclaimed a lost connection.
        connection.terminate()


def _is_transient(error: Exception) -> bool:
    """Return whether an attempt on a new connection may succeed."""
    import asyncpg

    if isinstance(error, asyncpg.InvalidCachedStatementError):
        return True
    if isinstance(error, asyncpg.PostgresError):
        return getattr(error, "sqlstate", "").startswith(_TRANSIENT_SQLSTATES)
    connection_errors = OSError, asyncpg.InterfaceError, asyncpg.InternalClientError
    return isinstance(error, connection_errors) and not isinstance(error, ValueError)


@lru_cache(maxsize=256)
def _translate_dialect(statement: str) -> str:
    now = "extract(epoch FROM clock_timestamp())::float8"
    parameter_numbers = count(1)
    statement = statement.format(int="BIGINT", bytewise='COLLATE "C"', now=now)
    return re.sub(r"\?", lambda _: f"${next(parameter_numbers)}", statement)
