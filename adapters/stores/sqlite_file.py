"""Blocking access to an SQLite file, from one thread."""

import errno
import os
import shutil
import sqlite3
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache
from typing import Any

from sennit.runtime.lowlevel import Transaction, TransactionFactory

from .sqlite_versions import has_wal_reset_bug

_BUSY_RETRY_INTERVAL = 0.0005
_BUSY_CODES = (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED)


class SQLiteFile:
    """A connection to the file at `path`. Each `deadline` is a value of `time.monotonic`."""

    _database: sqlite3.Connection

    def __init__(self, path: str) -> None:
        self._path = path
        self._lock_database: sqlite3.Connection | None = None
        self._connections: list[sqlite3.Connection] = []

    def open_database(
        self, prepare: Callable[[set[str]], Transaction[None]], deadline: float
    ) -> None:
        """Open or create the file, and run `prepare(table_names)`."""

        def prepare_tables() -> Transaction[None]:
            rows = yield "SELECT name FROM sqlite_master", ()
            yield from prepare({name for (name,) in rows})

        self._database = self._connect_file(self._path)
        if has_wal_reset_bug() and self._path != ":memory:":
            self._lock_database = self._connect_file(f"{os.path.realpath(self._path)}-lock")
            _execute_statement(self._lock_database, deadline, "PRAGMA journal_mode=MEMORY")
        _execute_statement(self._database, deadline, "PRAGMA synchronous=FULL")
        _execute_statement(self._database, deadline, "PRAGMA secure_delete=ON")
        # Before the journal mode is set, so that a file in an unknown format is not modified.
        self.commit_transactions([prepare_tables], True, deadline)
        _execute_statement(self._database, deadline, "PRAGMA journal_mode=WAL")

    def close(self) -> None:
        """Close the file."""
        for connection in self._connections:
            connection.close()

    def commit_transactions(
        self, transactions: Sequence[TransactionFactory[Any]], write: bool, deadline: float
    ) -> list[Any]:
        """Run `transactions` in one commit, and return their results."""
        with self._exclude_writers(deadline, is_needed=write):
            _execute_statement(self._database, deadline, "BEGIN IMMEDIATE" if write else "BEGIN")
            try:
                results = [self._run_statements(factory(), deadline) for factory in transactions]
                _execute_statement(self._database, deadline, "COMMIT")
            except BaseException:
                with suppress(sqlite3.Error):
                    self._database.rollback()
                raise
        return results

    def try_truncate_wal(self) -> bool:
        """Empty the write-ahead log, or return False at once if another connection is using it."""
        try:
            with self._exclude_writers(0, is_needed=True):
                rows = _execute_statement(self._database, 0, "PRAGMA wal_checkpoint(TRUNCATE)")
        except sqlite3.OperationalError as error:
            if is_busy(error):
                return False
            raise
        return not rows[0][0]

    def _connect_file(self, path: str) -> sqlite3.Connection:
        if path != ":memory:":
            self._create_file(os.path.realpath(path))
            if not os.access(path, os.W_OK):
                # SQLite would open it, and leave read-only auxiliary files that block later writes.
                raise PermissionError(errno.EACCES, "The file is read-only", path)
        self._connections.append(sqlite3.connect(path, isolation_level=None, timeout=0))
        return self._connections[-1]

    def _create_file(self, path: str) -> None:
        # Closing an existing file would release this process's POSIX locks on it.
        with suppress(FileExistsError):
            # Conversations are private, and auxiliary files get the mode of the database.
            os.close(os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))
            shutil.copymode(self._path, path)

    @contextmanager
    def _exclude_writers(self, deadline: float, *, is_needed: bool) -> Iterator[None]:
        """Avoid the WAL-reset bug: let no checkpoint overlap with another process's write.

        SQLite's own write lock does not do that. COMMIT releases it before the automatic
        checkpoint, and an explicit checkpoint that cannot get it proceeds without it. So the write
        lock of a second, empty database is held around both. It is portable, unlike `flock`.
        """
        if self._lock_database is None or not is_needed:
            yield
            return
        _execute_statement(self._lock_database, deadline, "BEGIN IMMEDIATE")
        try:
            yield
        finally:
            self._lock_database.rollback()

    def _run_statements(self, transaction: Transaction[Any], deadline: float) -> Any:
        try:
            statement, parameters = next(transaction)
            while True:
                statement = _translate_dialect(statement)
                rows = _execute_statement(self._database, deadline, statement, parameters)
                statement, parameters = transaction.send(rows)
        except StopIteration as stop:
            return stop.value


def is_busy(error: Exception) -> bool:
    """Return whether `error` means that another connection holds a lock."""
    return getattr(error, "sqlite_errorcode", 0) & 0xFF in _BUSY_CODES


def _execute_statement(
    database: sqlite3.Connection, deadline: float, statement: str, parameters: tuple[Any, ...] = ()
) -> list[Any]:
    # SQLite's own busy handler backs off to 0.1 s, at which a busy process starves this one.
    while True:
        try:
            return database.execute(statement, parameters).fetchall()
        except sqlite3.OperationalError as error:
            if not is_busy(error) or time.monotonic() >= deadline:
                raise
        time.sleep(_BUSY_RETRY_INTERVAL)


@lru_cache(maxsize=256)
def _translate_dialect(statement: str) -> str:
    now = "((julianday('now') - 2440587.5) * 86400.0)"
    return statement.format(int="INTEGER", bytewise="", now=now)
