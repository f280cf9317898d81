"""A stored message during one attempt, and how its row is left if the attempt does not end it."""

from collections.abc import Awaitable, Collection
from contextvars import copy_context
from functools import partial

from ..core.turn import Turn
from ..errors import StoreError
from ..events import DeadLetter
from ..journal.journal import Journal
from ..journal.steps import list_failed_step_paths
from ..storage import codec
from ..storage.store import Transaction, TransactionFactory, await_commit_shielded
from ..storage.tables import inbox, signals
from ..storage.tables.inbox import InboxRow
from ..storage.tables.journal import delete_failures
from ..util.backoff import compute_backoff
from ..util.logging import log_error
from .isolation import ISOLATION_THRESHOLD
from .messages import LocalMessage
from .worker import Worker

_MIN_RETRY_DELAY, _MAX_RETRY_DELAY = 1.0, 60.0
"""Seconds between the attempts at a message during an outage."""
_MAX_STORE_RETRY_DELAY = 5.0
"""Shorter, because such a retry makes no model call until the store takes writes again."""
_NEW_ROW = InboxRow("", "", "", 0)


class Delivery:
    """The inbox row of the message that an attempt runs."""

    def __init__(
        self, turn: Turn, message_id: str, row: InboxRow | None, journal: Journal, worker: Worker
    ) -> None:
        self.row = row or _NEW_ROW
        """The row as it was before this attempt."""
        self.sender_context = copy_context()
        self._turn = turn
        self._identity = journal.lease.actor_id, message_id
        self._journal = journal
        self._worker = worker

    def set_isolated(self, is_isolated: bool) -> Awaitable[None]:
        """Store whether a crash from now on is attributed to this message."""
        isolated_crashes = self.row.isolated_crashes + 1 if is_isolated else 0
        return self._write_fenced(
            partial(inbox.set_isolated_crashes, *self._identity, isolated_crashes)
        )

    async def keep_message(
        self, *transactions: TransactionFactory[None], is_counted: bool = False
    ) -> None:
        """End the attempt, and leave the message for another. `is_counted` makes it a crash."""
        attempts = self.row.attempts + is_counted
        isolated_crashes = self.row.isolated_crashes + (
            is_counted and attempts > ISOLATION_THRESHOLD
        )

        def end_attempt() -> Transaction[None]:
            yield from inbox.end_attempt(*self._identity, attempts, isolated_crashes)
            for transaction in transactions:
                yield from transaction()

        self.remember_locally()
        await self._write_fenced(end_attempt)

    def requeue_message(self, signal_ids: Collection[str], *, is_counted: bool) -> Awaitable[None]:
        """Leave the message ready or, if these signals are all pending, suspended."""
        requeue = partial(inbox.requeue_message, *self._identity, signal_ids)
        return self.keep_message(requeue, is_counted=is_counted)

    async def defer_message(
        self,
        error: BaseException,
        signal_ids: Collection[str],
        *transactions: TransactionFactory[None],
        needs_other_code: bool = False,
    ) -> None:
        """Schedule a retry or, after the store's `retry_period`, make the message a dead letter."""
        arguments, is_dead = (*self._identity, codec.encode_error(error)), False
        owner: str | None = self._worker.leases.worker_id
        max_delay = _MAX_STORE_RETRY_DELAY if isinstance(error, StoreError) else _MAX_RETRY_DELAY
        delay = compute_backoff(self.row.failures, _MIN_RETRY_DELAY, max_delay, jitter=0.25)
        if needs_other_code:
            owner, delay = None, 0.0  # Another worker may be able to run it now.

        def defer() -> Transaction[None]:
            nonlocal is_dead
            seconds = yield from inbox.defer_message(*arguments, delay, owner)
            if is_dead := seconds >= self._worker.leases.database.store.retry_period:
                yield from inbox.mark_retryable(*arguments, is_dead=True)
            else:
                yield from inbox.requeue_message(*self._identity, signal_ids)

        await self.keep_message(*transactions, defer)
        if is_dead:
            self.report_dead_letter(error)

    def reopen_signals(self, error: BaseException) -> Awaitable[None]:
        """Make the unread signals pending again with `error`, and suspend the message."""
        actor_id, fatal_paths = self._identity[0], list_failed_step_paths(error, self._journal)

        def reopen() -> Transaction[None]:
            yield from delete_failures(actor_id, fatal_paths)
            pending = yield from signals.reopen_requests(actor_id, codec.encode_error(error))
            yield from inbox.requeue_message(*self._identity, pending)

        return self.keep_message(reopen)

    def remember_locally(self) -> None:
        """Keep what the store does not have for this worker's next attempt."""
        address, id, messages = self._turn.address, self._identity[1], self._worker.local_messages
        local = messages.find_message(address, id) or LocalMessage(self.sender_context)
        local.unwritten_rows = self._journal.get_unwritten_rows()
        messages.add_message(address, id, local)

    async def write_remembered_rows(self) -> None:
        """Write what a store failure kept the last attempt from recording, such as a paid reply."""
        local = self._worker.local_messages.find_message(self._turn.address, self._identity[1])
        if local and local.unwritten_rows and self.row.owner == self._worker.leases.worker_id:
            for path, row in local.unwritten_rows.items():
                self._journal.buffer_row(path, row)
            self._journal.is_resuming = True
            await self._journal.flush()

    def report_dead_letter(self, error: BaseException) -> None:
        """Log and publish that the message has failed permanently."""
        turn, name, id = self._turn, self._turn.handler.name, self._identity[1]
        log_error("dead letter", actor=turn.address, method=name, id=id, error=repr(error))
        args, kwargs = turn.args, turn.kwargs
        if args and isinstance(args[0], InboxRow):  # It was resumed from the inbox.
            exported_args, kwargs = codec.export_arguments(args[0].arguments)
            args = tuple(exported_args)
        turn.publish_event(DeadLetter, name, args, kwargs, error)

    def _write_fenced(self, transaction: TransactionFactory[None]) -> Awaitable[None]:
        return await_commit_shielded(self._journal.lease.write(transaction))
