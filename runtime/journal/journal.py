"""A journal: the records of a turn or a keyed run, each under the path of its step."""

import asyncio
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from enum import StrEnum
from functools import cached_property, partial
from hashlib import blake2b
from typing import Any, Literal
from weakref import WeakSet

from ..errors import LeaseLost
from ..storage import codec
from ..storage.leases import Lease
from ..storage.store import Commit, Transaction, TransactionFactory, await_commit_shielded
from ..storage.tables import journal as table
from ..storage.tables.journal import JournalRow
from ..util.futures import wake_all

TASK_FINGERPRINT = "task"

type WaitReason = Literal["input", "replay"]
"""A task waits for input, such as a signal, or for other forks to replay their steps."""


class Series(StrEnum):
    """A sequence of paths within a scope. The values are stored, and they decide the sort order.

    Capitals sort before the scope's steps, and the lower-case letters after them.
    """

    STEP = ""
    SIGNAL_REQUEST = "A"
    CONVERSATION = "C"
    TIMER_DEADLINE = "D"
    INITIAL_STATE = "I"
    STATE_CHANGE = "M"
    SUMMARY = "S"
    TASK_ASSIGNMENT = "T"
    FAILED_ATTEMPT_USAGE = "W"
    ASYNC_SOURCE = "s"
    COMPLETION_ORDER = "w"


def compute_fingerprint(*parts: object) -> str:
    """Return a hash of plain values that is the same in every process."""
    # Not `repr`, which depends on the interpreter's Unicode version.
    return blake2b(ascii(parts).encode(), digest_size=12).hexdigest()


class Journal:
    """The writer of one attempt's records. They are committed in order, in batches."""

    # Defaults on the class, since each stored turn creates a journal.
    is_closed = False
    has_effects = False
    """This attempt has recorded an effect."""
    has_diverged = False
    running_step_count = 0
    """The steps in progress that prevent the turn from being suspended."""
    unrepeatable_step_count = 0
    """The at-most-once steps in progress, which an orderly shutdown lets finish."""
    is_draining = False
    """The runtime is shutting down, so no further at-most-once step may start."""
    on_remote_call: Callable[[], object] | None = None
    """Called before a step that only waits for another service, such as a model call."""
    is_outage: Callable[[BaseException], bool] | None = None
    """If set, a replay retries a step that recorded such an error and led to no effect."""
    save_usage: Callable[[], None] | None = None
    """Adds the actor's spending, with its reservations, to the next batch."""
    _writer: asyncio.Task[None] | None = None
    _write_error: Exception | None = None

    def __init__(
        self, lease: Lease, name: str, *, is_resuming: bool, is_durable: bool, is_actor_turn: bool
    ) -> None:
        self.lease = lease
        self.name = name
        """The same for every attempt at this turn or run, and different for any other."""
        self.is_resuming = is_resuming
        self.is_durable = is_durable
        """While this is false, records stay in memory, since no attempt would resume from them."""
        self.is_actor_turn = is_actor_turn
        """It belongs to a stored actor's turn, which always starts from the same stored state."""
        self.task_assignments: dict[str, dict[str, int]] = {}
        """By scope path: the index that each key of a `StepAllocator` had in earlier attempts."""
        self._deferred_records: list[Callable[[], None]] = []
        self._rows: dict[str, JournalRow] = {}
        self._transactions: dict[Hashable, TransactionFactory[None]] = {}
        self._flush_futures: list[asyncio.Future[None]] = []

    @cached_property
    def spawned_actors(self) -> WeakSet[object]:
        """The actors that this attempt has spawned, which a replay spawns again."""
        return WeakSet()

    @cached_property
    def lookups(self) -> set[asyncio.Future[None]]:
        """One future for each step that is being compared with its record."""
        return set()

    @cached_property
    def waiting_tasks(self) -> dict[asyncio.Task[Any], WaitReason]:
        """The tasks that are in `mark_waiting`."""
        return {}

    async def load_task_assignments(self) -> None:
        """Load what `allocate_child` needs in a replay, since it cannot wait for a read."""
        for body in (await self.load_by_fingerprint(TASK_FINGERPRINT)).values():
            path, key, index = codec.decode_json(body, tuple[str, str, int])
            self.task_assignments.setdefault(path, {})[key] = index

    async def load_by_fingerprint(self, fingerprint: str, prefix: str = "") -> dict[str, str]:
        """Return the bodies of the records with this fingerprint and path prefix, by path."""
        if not self.is_resuming:
            return {}
        rows = await self.read(table.list_by_fingerprint, fingerprint, prefix)
        return {row[0]: row[1] for row in rows}

    @contextmanager
    def mark_waiting(self, reason: WaitReason) -> Iterator[None]:
        """Record that the current task cannot continue on its own."""
        task = asyncio.current_task()
        assert task is not None
        self.waiting_tasks[task] = reason
        try:
            yield
        finally:
            del self.waiting_tasks[task]

    def buffer_row(self, path: str, row: JournalRow, *, starts_batch: bool = True) -> None:
        """Add a record to the next batch, which without `starts_batch` another write must start."""
        if self.is_closed:  # A fork has outlived its turn.
            return
        self._rows[path] = row
        self.has_effects |= row[1] == "effect"
        if self.is_durable and starts_batch:
            self._start_writer()

    def defer_record(self, buffer_record: Callable[[], None]) -> None:
        """Call a function that buffers a record: now, or once the journal becomes durable."""
        if self.is_durable:
            buffer_record()
        elif not self.is_closed:
            self._deferred_records.append(buffer_record)

    def make_durable(self) -> None:
        """Write the records from now on, including those so far."""
        self.is_durable = True
        for buffer_record in self._deferred_records:
            buffer_record()
        self._deferred_records.clear()

    def add_transaction(self, transaction: TransactionFactory[None], key: str = "") -> None:
        """Add a transaction to the next batch, replacing any that has the same `key`."""
        self._transactions[key or transaction] = transaction
        self._start_writer()

    async def flush(self) -> None:
        """Wait until everything buffered so far is on disk."""
        if self._writer is not None:
            self._flush_futures.append(future := asyncio.get_running_loop().create_future())
            await future
        if self._write_error is not None:
            raise self._write_error

    async def close(self) -> None:
        """Accept no more records, and finish the writes even if the caller is cancelled."""
        self.is_closed, self.is_resuming = True, False
        self._deferred_records.clear()  # They refer to the journal, which would form a cycle.
        if self._writer is not None:
            self._flush_futures.append(commit := Commit[None]())
            await await_commit_shielded(commit)
        if self._write_error is not None:
            raise self._write_error

    def get_unwritten_rows(self) -> dict[str, JournalRow]:
        """Return the records that a failed write has left, if they are complete in themselves."""
        # A transaction with a key, such as a checkpoint, is superseded by the next.
        is_complete = all(isinstance(key, str) for key in self._transactions)
        has_failed = self._write_error is not None and not isinstance(self._write_error, LeaseLost)
        return self._rows if has_failed and is_complete else {}

    async def read[T](self, query: Callable[..., Transaction[T]], *args: object) -> T:
        """Run `query(actor_id, *args)` on the journal's table."""
        return await self.lease.database.read(partial(query, self.lease.actor_id, *args))

    def _start_writer(self) -> None:
        if self._writer is None and self._write_error is None and not self.is_closed:
            self._writer = asyncio.Task(self._write_batches())

    async def _write_batches(self) -> None:
        futures: list[asyncio.Future[None]] = []
        try:
            while self._flush_futures or self._transactions or (self._rows and self.is_durable):
                futures, self._flush_futures = self._flush_futures, []
                transactions, self._transactions = self._transactions, {}
                rows: dict[str, JournalRow] = {}
                if self.is_durable:
                    rows, self._rows = self._rows, rows
                batch = [*transactions.values()]
                if rows:
                    batch.append(partial(table.write_records, self.lease.actor_id, rows))
                if batch:
                    await self.lease.write_batch(partial(_run_in_order, batch))
                wake_all(futures)
        except Exception as error:
            self._write_error = error  # No record may be written after one that is missing.
            self._rows, self._transactions = rows | self._rows, transactions | self._transactions
        finally:
            self._writer = None
            wake_all(futures + self._flush_futures)


def _run_in_order(transactions: list[TransactionFactory[None]]) -> Transaction[None]:
    for transaction in transactions:
        yield from transaction()
