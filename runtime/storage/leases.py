"""Leases: one holder at a time for each stored actor and keyed run, across processes."""

import asyncio
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from itertools import count
from pathlib import Path
from secrets import token_hex
from typing import Any

from ..core.turn import Turn
from ..errors import LeaseLost, StoreError
from ..util.futures import wake_all
from .lease_waits import LeaseWaits
from .store import Database, Transaction, TransactionFactory, await_commit_shielded
from .tables import actors, logs, workers
from .tables.actors import ActorRecord
from .tables.admission import LeaseRequest, Requester, acquire_lease


class Lease:
    """The right to write one actor's rows. It is renewed until it is released."""

    def __init__(self, manager: LeaseManager, actor_id: int, holder: str, turn: Turn) -> None:
        self.database = manager.database
        self.actor_id = actor_id
        self.holder = holder
        self.turn = turn
        """The turn to cancel if the lease is lost."""
        self.renewed_at = turn.cell.runtime.loop.time()
        self.last_write: asyncio.Future[Any] | None = None
        self._batch_id: int | None = None
        self._manager = manager
        manager.held[holder] = self

    def write[T](self, transaction: TransactionFactory[T]) -> asyncio.Future[T]:
        """Run a transaction that raises `LeaseLost` unless this lease is still held."""
        seconds = self.database.store.lease
        fence = partial(actors.renew_lease, self.actor_id, self.holder, seconds)
        return self.write_unfenced(partial(_run_fenced, fence, transaction))

    def write_batch[T](self, transaction: TransactionFactory[T]) -> asyncio.Future[T]:
        """Like `write`, for transactions that are awaited in turn and must have no gap."""
        previous_id, self._batch_id = self._batch_id, logs.generate_id()
        arguments = self.actor_id, self.holder, self.database.store.lease
        fence = partial(actors.start_batch, *arguments, previous_id, self._batch_id)
        return self.write_unfenced(partial(_run_fenced, fence, transaction))

    def write_unfenced[T](self, transaction: TransactionFactory[T]) -> asyncio.Future[T]:
        """Run a transaction that checks the holder itself."""
        self.last_write = commit = self.database.write(transaction)
        return commit

    def stop_renewing(self) -> None:
        """Forget a lease that a commit has released, or that was lost."""
        self._manager.held.pop(self.holder, None)

    async def release(self) -> None:
        """Release the lease if it is still held. If the store fails, it expires instead."""
        if self.holder in self._manager.held:
            self.stop_renewing()
            with suppress(StoreError):
                release = partial(actors.release_lease, self.actor_id, self.holder)
                with self._manager.track_write(self.turn, release) as commit:
                    await commit


class LeaseManager:
    """Acquires and renews the leases of one runtime. Each acquisition has a new holder name."""

    def __init__(self, database: Database, *, owns_messages: bool) -> None:
        self.database = database
        self.held: dict[str, Lease] = {}
        self.waits = LeaseWaits(database)
        self.worker_id = f"{_get_machine_id()}/{os.getpid()}/{token_hex(8)}/"
        """Identifies this runtime. Each of its holder names starts with this."""
        self._owns_messages = owns_messages
        self._is_registered = False
        self._writes: dict[asyncio.Future[Any], Turn] = {}
        self._stalled_writes: set[asyncio.Future[Any]] = set()
        self._holder_numbers = count()
        self._acquiring: set[str] = set()

    def register_owner(self) -> str:
        """Return the owner for a message, which other workers respect if `owns_messages` is set."""
        if self._owns_messages and not self._is_registered:
            self._is_registered = True
            self.database.write_detached(self._renew_worker)
        return self.worker_id

    def is_foreign_owner(self, owner: str | None) -> bool:
        """Return whether a message belongs to another worker, which may be alive."""
        return owner is not None and owner != self.worker_id and not _is_process_dead(owner)

    def write_actor[T](
        self, kind: str, key: str, transaction: Callable[[int], Transaction[T]]
    ) -> asyncio.Future[T | None]:
        """Run `transaction(actor_id)` under the row lock, without the lease and detached."""
        locked = partial(actors.run_with_row_lock, kind, key, transaction)
        return self.database.write_detached(locked)

    @contextmanager
    def track_write[T](
        self, turn: Turn, transaction: TransactionFactory[T]
    ) -> Iterator[asyncio.Future[T]]:
        """Start a transaction that acquires or releases a lease, for the block to await."""
        self._writes[commit := self.database.write(transaction)] = turn
        try:
            yield commit
        finally:
            del self._writes[commit]

    async def release_stalled_askers(self) -> None:
        """Stop cancelled askers from waiting for turns whose cleanup a silent store blocks."""
        leased = {each.last_write: each.turn for each in self.held.values() if each.last_write}
        writes = {
            commit: turn for commit, turn in (self._writes | leased).items() if not commit.done()
        }
        for commit in self._stalled_writes & writes.keys():
            turn = writes[commit]
            if turn.cancel_reason is not None and not turn.is_awaited and turn.done_futures:
                wake_all(turn.done_futures)
        self._stalled_writes = set(writes)

    async def try_acquire(
        self, request: LeaseRequest, turn: Turn
    ) -> tuple[Lease | None, ActorRecord]:
        """Request a lease once. Call `raise_if_cancelled` afterwards.

        Cancellation is deferred, because the request may have started the message.
        """
        holder, dead_holder = f"{self.worker_id}{next(self._holder_numbers)}", ""
        seconds = self.database.store.lease
        self._acquiring.add(holder)
        try:
            while True:
                requester = Requester(holder, seconds, self.is_foreign_owner, dead_holder)
                acquire = partial(acquire_lease, request, requester)
                with self.track_write(turn, acquire) as commit:
                    record = await await_commit_shielded(commit)
                if record.holder == holder:
                    return Lease(self, record.actor_id, holder, turn), record
                if dead_holder or not (record.holder and self.is_holder_dead(record.holder)):
                    return None, record
                dead_holder = record.holder
        finally:
            self._acquiring.discard(holder)

    def is_holder_dead(self, holder: str | None) -> bool:
        """Return whether a lease is certainly unused, so that it can be taken before it expires."""
        if holder is None:
            return True
        if holder.startswith(self.worker_id):  # A release of this runtime may have failed.
            return holder not in self._acquiring and holder not in self.held
        return _is_process_dead(holder)

    async def renew_leases(self) -> None:
        """Renew the leases that are due, and cancel the turns of those that were lost."""
        now, seconds = asyncio.get_running_loop().time(), self.database.store.lease
        due = [lease for lease in self.held.values() if now - lease.renewed_at > seconds / 4]
        renewals = [
            partial(actors.renew_lease, each.actor_id, each.holder, seconds) for each in due
        ]
        errors = await asyncio.gather(*map(self.database.write, renewals), return_exceptions=True)
        for lease, error in zip(due, errors, strict=True):
            if error is None:
                lease.renewed_at = now
            elif isinstance(error, LeaseLost) and lease.holder in self.held:
                lease.stop_renewing()
                lease.turn.cancel(error)

    async def renew_worker(self) -> None:
        """Keep this runtime's messages from being adopted by other workers."""
        if self._is_registered:
            await self.database.write_detached(self._renew_worker)

    async def aclose(self) -> None:
        """Release the leases, and leave this runtime's messages to other workers."""
        await asyncio.gather(*(lease.release() for lease in list(self.held.values())))
        if self._is_registered:
            with suppress(StoreError):
                await self.database.write(partial(workers.delete_worker, self.worker_id))

    async def break_deadlocks(self) -> None:
        """Fail a wait for a lease if its holder, possibly in another process, waits for ours."""
        await self.waits.break_cycles((holder, lease.turn) for holder, lease in self.held.items())

    def _renew_worker(self) -> Transaction[None]:
        return workers.renew_worker(self.worker_id, self.database.store.lease)


def _run_fenced[T](
    fence: TransactionFactory[None], transaction: TransactionFactory[T]
) -> Transaction[T]:
    yield from fence()
    return (yield from transaction())


def _is_process_dead(worker_id: str) -> bool:
    """Return whether a worker or holder belongs to a process of this machine that has ended."""
    machine_id, _, rest = worker_id.partition("/")
    if not machine_id or machine_id != _get_machine_id():
        return False
    try:
        os.kill(int(rest.partition("/")[0]), 0)
    except ProcessLookupError:
        return True
    except PermissionError:
        pass
    return False


@cache
def _get_machine_id() -> str:
    """Return an ID shared by exactly the processes of one PID namespace, or "" if unknown."""
    try:
        boot_id = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot_id[:18]}.{os.stat('/proc/self/ns/pid').st_ino}"
    except OSError:
        return ""
