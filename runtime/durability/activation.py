"""An activation: one in-memory instance of a stored actor, kept in step with its record."""

import asyncio
from collections.abc import Awaitable, Callable, Container
from functools import partial
from itertools import count
from typing import Any

from ..core.cell import Cell
from ..core.turn import Turn, TurnExtension
from ..errors import StoreError
from ..storage import codec
from ..storage.store import validate_identifier
from ..storage.tables import actors, inbox
from ..storage.tables.actors import ActorRecord, RecordUpdate, RecordVersion, Snapshot
from ..storage.tables.admission import LeaseRequest
from ..storage.tables.inbox import InboxRow
from .attempt import TurnAttempt
from .messages import StoredMessage, create_blocked_error, replay_outcome
from .persistence import PersistentState
from .worker import Worker


class OlderMessagePending(Exception):
    """Raised by a turn that finds an older message in the inbox, to be requeued behind it."""

    def __init__(self, row: InboxRow) -> None:
        super().__init__(f"The stored message {row.id!r} must run before this turn.")
        self.row = row


class TurnBlocked(Exception):
    """Raised by a timer's or watch's turn that cannot run yet, to be requeued later."""


class Predecessor(TurnExtension):
    """The extension of a turn that was requeued: the last older message that ran before it."""

    __slots__ = ("row", "turn")

    def __init__(self, row: InboxRow, turn: Turn) -> None:
        self.row = row
        self.turn = turn


class Activation:
    """Acquires the lease for each turn, loads what has changed, and decides what runs."""

    def __init__(self, cell: Cell[Any], worker: Worker, state: PersistentState[Any]) -> None:
        assert cell.key is not None
        self.actor = cell.actor
        self.kind, self.key = cell.stored_name, cell.key
        self.worker = worker
        self.leases = worker.leases
        self.state = state
        self.attempt: TurnAttempt | None = None
        """The attempt that holds the lease."""
        self._version = RecordVersion()
        self._has_uncommitted_changes = self._has_ticket = False
        self._load_lock = asyncio.Lock()

    async def refresh_state(self, *, is_final: bool = False) -> None:
        """Load the latest version and checkpoint for a read, without waiting for the lease.

        Args:
            is_final: The checkpoint's turn has failed, so its unfinished tool calls are shown.
        """
        async with self._load_lock:
            if self.attempt is not None:
                return
            read = partial(actors.read_actor, self.kind, self.key, self._version)
            record = await self.leases.database.read(read)
            self._load_snapshot(record.snapshot if record else Snapshot())
            if record and record.checkpoint:
                self._has_uncommitted_changes = True
                checkpoint = codec.decode_json(record.checkpoint, self.state.checkpoint_type)
                self.state.restore_checkpoint(checkpoint, is_final=is_final)
            if record and record.charges:
                self.state.load_charges(record.charges)

    async def run_turn(
        self, turn: Turn, call_handler: Callable[[], Awaitable[Any]], later_ids: Container[str]
    ) -> Any:
        """Run a turn under the lease, or answer it from the store.

        Args:
            turn: The cell's current turn.
            call_handler: Runs the remaining interceptors and the handler.
            later_ids: The stored messages that are queued behind this turn in the mailbox.

        Raises:
            OlderMessagePending: Another message must run first.
            TurnBlocked: The turn has no asker and no row, and must wait for a blocked one.
        """
        message = turn.get_extension(StoredMessage)
        is_accepted = message is not None and message.is_accepted
        is_read = self.state.is_read_method(turn.handler.name)
        record = ActorRecord(0)
        if self.worker.runs_turns:
            record = await self._acquire_lease(turn, message, () if is_accepted else later_ids)
        own, first = record.own_message, record.first_message
        is_done = own.status == "done" if own else is_accepted
        failure = None if first is None else _find_failure(turn, first)
        # The checkpoint of a turn that has failed or crashed is left for a write to commit.
        shows_failed_turn = (
            is_read
            and message is None
            and (first.status == "retryable" if first else bool(record.checkpoint))
        )
        if (attempt := self.attempt) is not None:
            try:
                if not is_done and first in (None, own) and not shows_failed_turn:
                    return await self._run_attempt(attempt, call_handler)
                if not is_done and first and not failure and _must_run_first(turn, first, is_read):
                    raise OlderMessagePending(first)
            finally:
                self.attempt = None
                await attempt.lease.release()
        if is_done:
            if message is not None:
                self.worker.local_messages.remove_message(turn.address, message.row.id)
            return None if own is None else await replay_outcome(turn, own)
        # An older turn is suspended or has failed, or another worker is responsible.
        if is_accepted or turn.handler.is_droppable:
            return failure  # An accepted message stays in the inbox until that turn has ended.
        if is_read:
            await self.refresh_state(is_final=shows_failed_turn)
            return await call_handler()
        if not turn.is_awaited:
            raise TurnBlocked
        if first is not None and not record.pending_signals and (failure or first.error):
            raise create_blocked_error(turn, first, failure)
        raise self.state.create_suspension_error(turn.address, record.pending_signals)

    async def create_fork(self, key: str, log_id: int, update: RecordUpdate) -> bool:
        """Store a new actor as this one plus `update`. Return False if `key` is in use.

        Args:
            key: The new actor's key.
            log_id: The ID for its log. It must be the same in every attempt at this fork.
            update: The changes since the last commit that the fork starts with.
        """
        validate_identifier("key", key)
        assert self.attempt is not None
        fork = partial(actors.create_fork, self.kind, key, log_id, self.attempt.version, update)
        return await self.attempt.lease.write(fork)

    async def _acquire_lease(
        self, turn: Turn, message: StoredMessage | None, later_ids: Container[str]
    ) -> ActorRecord:
        """Wait for the lease and set `attempt`, unless an older turn is blocked."""
        row, is_accepted = (message.row, message.is_accepted) if message else (None, False)
        is_background = turn.handler.is_droppable and not turn.is_awaited
        owner = self.leases.worker_id if row is None else self.leases.register_owner()
        ticket_id = "" if is_accepted or is_background else self.leases.worker_id
        for retry_count in count():
            async with self._load_lock:
                expedites = retry_count == 0 and turn.is_awaited
                request = LeaseRequest(
                    *(self.kind, self.key, self._version, row, is_accepted, later_ids),
                    *(owner, ticket_id, self._has_ticket, expedites),
                )
                lease, record = await self.leases.try_acquire(request, turn)
            first = record.first_message
            if lease is not None:
                self._has_ticket &= first is not None
                self.attempt = TurnAttempt(
                    turn, lease, record, self.state, self._version, self.worker
                )
                return record
            self._has_ticket |= bool(ticket_id)
            is_deferred = first and first.status == "ready" and first.is_delayed and not expedites
            if record.pending_signals or is_deferred or is_background:
                break
            try:
                await self.leases.waits.wait_before_retry(turn, record.holder, retry_count)
            except asyncio.CancelledError:
                self._delete_ticket(record.actor_id)
                raise
        self._delete_ticket(record.actor_id)
        return record

    def _delete_ticket(self, actor_id: int) -> None:
        """Delete the ticket, so that later requests need not wait for its expiry."""
        if self._has_ticket:
            self._has_ticket = False
            self.leases.database.write_detached(
                partial(inbox.delete_row, actor_id, self.leases.worker_id)
            )

    async def _run_attempt(
        self, attempt: TurnAttempt, call_handler: Callable[[], Awaitable[Any]]
    ) -> Any:
        try:
            self._load_snapshot(attempt.record.snapshot)
        except Exception as error:  # A bad deploy must not fail the message.
            await attempt.abort(error)
            raise
        self._has_uncommitted_changes = True
        try:
            result = await attempt.run(call_handler)
        finally:
            self._version = attempt.version
        self._has_uncommitted_changes = False
        return result

    def _load_snapshot(self, snapshot: Snapshot | None) -> None:
        if snapshot is not None:
            self.state.load_snapshot(snapshot)
            self._version = snapshot.version
        elif self._has_uncommitted_changes:
            self.state.discard_changes()
        self._has_uncommitted_changes = False


def _find_failure(turn: Turn, first: InboxRow) -> BaseException | None:
    """Return the error of the first message, if it ran ahead of `turn` and failed."""
    predecessor = turn.get_extension(Predecessor)
    if predecessor is None or predecessor.row.id != first.id:
        return None
    if first.status not in ("ready", predecessor.row.status):
        return None
    error = predecessor.turn.error
    was_cancelled = error is predecessor.turn.cancel_reason and not isinstance(error, StoreError)
    return None if was_cancelled else error


def _must_run_first(turn: Turn, first: InboxRow, is_read: bool) -> bool:
    if first.status == "retryable":
        return not is_read  # Running it makes its failure final, which a read must not do.
    # An asker does not wait for the backoff, since the outage may be over.
    return first.status == "ready" and (not first.is_delayed or (turn.is_awaited and not is_read))
