"""The store interface: something that runs SQL transactions.

A transaction is a generator that yields a statement with its parameters and is sent the rows.
So its logic is written once, and a database adapter only drives it. Statements use `?` for
parameters, and `{int}`, `{bytewise}` and `{now}` where the dialects differ.
"""

import asyncio
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any, Protocol, override

type Rows = Sequence[Sequence[Any]]
type Transaction[T] = Generator[tuple[str, tuple[Any, ...]], Rows, T]
type TransactionFactory[T] = Callable[[], Transaction[T]]
"""Creates the transaction. An adapter may call it again to retry after a rollback."""

_ROWS_PER_INSERT = 32
_MAX_IDENTIFIER_LENGTH = 512


class Commit[T](asyncio.Future[T]):
    """A write in progress. Cancelling a task that awaits it takes effect only once it ends."""

    @override
    def cancel(self, msg: Any = None) -> bool:
        return False


class Connection(Protocol):
    """An open database."""

    def submit[T](self, transaction: TransactionFactory[T], *, write: bool) -> asyncio.Future[T]:
        """Run a transaction atomically. A write returns a `Commit`, done once it is on disk."""

    async def erase_deleted_data(self) -> None:
        """Remove the remains of deleted rows from the database's files, where that is possible."""

    async def aclose(self) -> None:
        """Finish the submitted transactions, and close the database."""


@dataclass(frozen=True, kw_only=True)
class Store(ABC):
    """The base class of `SQLite` and `Postgres`.

    Args:
        lease: Seconds for which an unresponsive process keeps its lease on an agent or a run.
        idle: Seconds after its last turn at which an agent is deactivated.
        resident: The maximum number of idle agents in memory.
        retry_period: Seconds for which an accepted message is retried during an outage.

    Raises:
        ValueError: `lease` is not positive, or another option is negative.
    """

    lease: float = 15.0
    idle: float = 60.0
    resident: int = 1000
    retry_period: float = 3 * 86_400.0

    def __post_init__(self) -> None:
        if not self.lease > 0:
            raise ValueError(f"`lease` must be greater than 0, got {self.lease!r}.")
        for name in ("idle", "resident", "retry_period"):
            if not (value := getattr(self, name)) >= 0:
                raise ValueError(f"`{name}` must be at least 0, got {value!r}.")

    @abstractmethod
    async def connect(self, prepare: Callable[[set[str]], Transaction[None]]) -> Connection:
        """Open the database, and run `prepare(table_names)` while no other process can."""


class Database:
    """A store and its open connection."""

    def __init__(self, store: Store, connection: Connection) -> None:
        self.store = store
        self.connection = connection

    def read[T](self, transaction: TransactionFactory[T]) -> asyncio.Future[T]:
        """Run a read-only transaction."""
        return self.connection.submit(transaction, write=False)

    def write[T](self, transaction: TransactionFactory[T]) -> asyncio.Future[T]:
        """Run a transaction. A cancellation is raised only after the commit or rollback."""
        return self.connection.submit(transaction, write=True)

    def write_detached[T](self, transaction: TransactionFactory[T]) -> asyncio.Future[T]:
        """Run a transaction that continues alone if its future is cancelled or dropped."""
        # Not `asyncio.shield`, which logs an error that arrives after the cancellation.
        detached: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self.write(transaction).add_done_callback(partial(_forward_outcome, detached))
        return detached


def _forward_outcome[T](target: asyncio.Future[T], commit: asyncio.Future[T]) -> None:
    error = commit.exception()
    if target.cancelled():
        return
    if error is None:
        target.set_result(commit.result())
    else:
        target.set_exception(error)
        target.exception()  # Otherwise asyncio logs it if nothing awaits the future.


async def await_commit_shielded[T](commit: asyncio.Future[T]) -> T:
    """Return the result of a `Commit`, even if the caller is cancelled in the meantime.

    `raise_if_cancelled` raises the deferred cancellation.
    """
    try:
        return await commit
    except asyncio.CancelledError:
        return commit.result()


def insert_rows(table: str, rows: Sequence[tuple[Any, ...]], clause: str = "") -> Transaction[None]:
    """Insert several rows with each statement, since a statement costs a round trip or the GIL."""
    for start in range(0, len(rows), _ROWS_PER_INSERT):
        batch = rows[start : start + _ROWS_PER_INSERT]
        placeholders = ", ".join([f"(?{', ?' * (len(batch[0]) - 1)})"] * len(batch))
        yield f"INSERT INTO {table} VALUES {placeholders} {clause}", tuple(chain(*batch))


def validate_identifier(name: str, value: str) -> None:
    """Raise unless `value` can be stored as a key or an ID. `name` is the parameter's name."""
    if not isinstance(value, str):
        raise TypeError(f"`{name}` must be a string, got {type(value).__name__}.")
    if not 0 < len(value) <= _MAX_IDENTIFIER_LENGTH or re.search("[\0\ud800-\udfff]", value):
        raise ValueError(
            f"`{name}` must be 1 to {_MAX_IDENTIFIER_LENGTH} characters of valid Unicode "
            f"without NUL, got {value[:80]!r}."
        )
