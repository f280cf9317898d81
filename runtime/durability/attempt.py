"""One attempt at a stored actor's turn. It holds the lease, and commits before it replies."""

import asyncio
from collections.abc import Awaitable, Callable, Collection
from contextlib import suppress
from functools import partial
from typing import Any

from msgspec.structs import replace

from ..core.ref import Envelope
from ..core.turn import Turn
from ..errors import Abandoned, Diverged, GaveUp, StoreError, VersionMismatch
from ..journal.extension import cancel_journaled_forks, get_journal_scope, set_journal_scope
from ..journal.journal import Journal
from ..journal.scope import JournalScope
from ..journal.steps import list_failed_step_paths
from ..storage import codec
from ..storage.leases import Lease
from ..storage.store import Transaction, TransactionFactory, await_commit_shielded
from ..storage.tables import actors, inbox, signals
from ..storage.tables.actors import ActorRecord, RecordUpdate, RecordVersion
from ..storage.tables.journal import delete_failures
from ..util.futures import raise_if_cancelled
from .delivery import Delivery
from .isolation import ISOLATION_THRESHOLD
from .messages import StoredMessage, get_result_hint, restore_variables, serialize_message
from .outcomes import Outcome, TurnFailure, decide_outcome
from .persistence import PersistentState
from .timers import AttemptTimers
from .worker import Worker


class TurnAttempt:
    """Runs a turn with a journal, writes its checkpoints, and commits its outcome."""

    def __init__(
        self,
        turn: Turn,
        lease: Lease,
        record: ActorRecord,
        state: PersistentState[Any],
        version: RecordVersion,
        worker: Worker,
    ) -> None:
        self.turn = turn
        self.lease = lease
        self.record = record
        self.version = record.snapshot.version if record.snapshot else version
        """The last committed version of the record."""
        self.checkpoint: Any = None
        """The most advanced checkpoint of any attempt at this turn."""
        self.awaited_signal_ids: set[str] = set()
        """The signals that the turn was waiting for when it was cancelled."""
        self.is_suspendable = False
        """When last checked, only a signal or its recorded timeout could make the turn continue."""
        self.unread_signal_ids = {*record.decided_signal_ids, *record.pending_signals}
        """The signals of earlier attempts whose requests this one has not returned to."""
        self._state = state
        self._worker = worker
        self._message = turn.get_extension(StoredMessage)
        self.turn_id = self._message.row.id if self._message else lease.holder
        self._has_started = self._has_stored_checkpoint = False
        self._timers: AttemptTimers | None = None
        self.journal = Journal(
            lease,
            # The actor's ID differs between stores, and after the actor is deleted.
            codec.encode_json((lease.actor_id, self.turn_id)),
            is_resuming=record.has_journal,
            is_durable=self._message is not None,
            is_actor_turn=True,
        )
        self.journal.is_outage = state.is_outage
        self.scope = JournalScope(self.journal)
        self._delivery = Delivery(turn, self.turn_id, record.own_message, self.journal, worker)

    @property
    def _blocking_signal_ids(self) -> Collection[str]:
        return self.awaited_signal_ids if self.is_suspendable else ()

    @property
    def _is_forwarded_ask(self) -> bool:
        return self.turn_id.startswith(inbox.FORWARDED_ID_PREFIX)

    @property
    def timers(self) -> AttemptTimers:
        """The timers that a replay of this attempt starts again."""
        if self._timers is None:
            self._timers = AttemptTimers({})
        return self._timers

    async def run(self, call_handler: Callable[[], Awaitable[Any]]) -> Any:
        """Run the handler, commit its outcome, and return its result."""
        row = self._delivery.row
        try:
            if (
                row.attempts < ISOLATION_THRESHOLD
                or row.isolated_crashes >= inbox.MAX_ISOLATED_CRASHES
            ):
                return await self._run_and_commit(call_handler)
            return await self._run_isolated(call_handler)
        except StoreError as error:
            await self.abort(error)
            raise
        except asyncio.CancelledError:
            if isinstance(self.turn.cancel_reason, StoreError):
                await self.abort(self.turn.cancel_reason)
            raise

    async def abort(self, error: BaseException) -> None:
        """End an attempt that could not be loaded or stored, so that it is retried later."""
        self.journal.is_closed = True
        if self._message is None:
            return
        self.timers.cancel_timers()
        # If the store takes nothing, this worker's next attempt still knows that it was no crash.
        with suppress(StoreError):
            if self.record.own_message is None and not self._has_started:
                actor_id = self.lease.actor_id  # Its asker gets the error, and nothing has run.
                await self._write_fenced(partial(inbox.complete_message, actor_id, self.turn_id))
            else:
                needs_other_code = isinstance(error, VersionMismatch) or not self._has_started
                await self._delivery.defer_message(
                    error, self._blocking_signal_ids, needs_other_code=needs_other_code
                )

    async def save_progress(self) -> None:
        """Write a checkpoint of the instance, with the journal's buffered records."""
        checkpoint = self._state.create_checkpoint(self.turn_id)
        # A replay passes its earlier commit points again, and must not regress to them.
        if self.checkpoint is None or not (
            self._state.is_replaying or checkpoint.is_behind(self.checkpoint)
        ):
            self.buffer_checkpoint(checkpoint)
        await self.journal.flush()

    def buffer_checkpoint(self, checkpoint: object, *, is_progress: bool = True) -> None:
        """Add a checkpoint to the journal's next batch, replacing any that is not written yet."""
        text, self._has_stored_checkpoint = codec.encode_json(checkpoint), True
        if is_progress:
            self.checkpoint = checkpoint
        write = partial(actors.set_checkpoint, self.lease.actor_id, text)
        self.journal.add_transaction(write, key="checkpoint")

    def make_durable(self) -> None:
        """Store the message of an ask without an ID, so that its turn can outlive the asker."""
        if self._message is None:
            turn, owner = self.turn, self._worker.leases.register_owner()
            envelope = Envelope(turn.handler, turn.args, turn.kwargs)
            row = serialize_message(turn.cell.handlers, envelope, self._delivery.sender_context)
            self._message = StoredMessage(row := replace(row, id=self.turn_id), is_accepted=False)
            self.journal.make_durable()
            insert = partial(inbox.insert_message, self.lease.actor_id, row, owner, is_running=True)
            self.journal.add_transaction(insert)

    async def _run_isolated(self, call_handler: Callable[[], Awaitable[Any]]) -> Any:
        isolate, delivery = self._worker.isolation.isolate_attempt, self._delivery
        try:
            async with isolate(self.journal, delivery.row.attempts, delivery.set_isolated):
                return await self._run_and_commit(call_handler)
        except asyncio.CancelledError:
            if not self._has_started:  # It was waiting for another isolated attempt.
                await delivery.keep_message()
            raise

    async def _run_and_commit(self, call_handler: Callable[[], Awaitable[Any]]) -> Any:
        turn, row = self.turn, self._delivery.row
        if self.record.checkpoint is not None:
            await self._recover_checkpoint(self.record.checkpoint)
        if self._message and self._message.is_accepted and row.status == "retryable":
            # Another message has arrived instead of a retry, so the failure is final.
            self._restore_durable_state()
            update, is_dead = self._state.get_update(), bool(row.is_dead)
            return await self._commit_turn(update, error=row.error, is_dead=is_dead)
        outer_scope, self._has_started = get_journal_scope(turn), True
        try:
            await self._prepare_handler()
            result = await call_handler()
            if self.unread_signal_ids:
                raise Diverged(
                    "The replay ended without returning to a call that awaited a decision."
                )
            update, packed_result = self._serialize_outcome(result)
        except (Exception, asyncio.CancelledError) as error:
            await self._handle_failure(error)
            raise
        finally:
            set_journal_scope(turn, outer_scope)
            self.journal.is_closed = True
        await self._commit_turn(update, result=packed_result)
        return result

    async def _prepare_handler(self) -> None:
        if self._delivery.row.isolated_crashes == inbox.INTERRUPTED_MARKER:
            raise GaveUp(f"{self.turn} was interrupted while it was suspended or being retried.")
        if self._delivery.row.isolated_crashes >= inbox.MAX_ISOLATED_CRASHES:
            raise GaveUp(
                f"{self.turn} was started {ISOLATION_THRESHOLD + inbox.MAX_ISOLATED_CRASHES} "
                "times without completing."
            )
        if self.record.own_message is not None:
            await self._delivery.write_remembered_rows()
        if self.journal.is_resuming:
            await self.journal.load_task_assignments()
            self.scope = JournalScope(self.journal)
            self._timers = AttemptTimers(await AttemptTimers.load_deadlines(self.journal))
        set_journal_scope(self.turn, self.scope)
        restore_variables(self.turn.cell.handlers.cls, self._delivery.row.context)
        if self.record.charges is not None:
            self._state.load_charges(self.record.charges)
        await self._state.begin_attempt(self.scope)
        raise_if_cancelled()

    async def _recover_checkpoint(self, text: str) -> None:
        checkpoint = codec.decode_json(text, self._state.checkpoint_type)
        if checkpoint.turn_id == self.turn_id:
            self.checkpoint = checkpoint
            return
        # It belongs to an ask without an ID whose process crashed. That turn cannot resume, so
        # commit its checkpoint before starting this one.
        self._state.restore_checkpoint(checkpoint, is_final=True)
        update = self._state.get_update()
        commit = partial(
            actors.commit_update, self.lease.holder, self.version, update, release=False
        )
        self.version = await self._write_fenced(commit)
        self._state.mark_committed(update)

    def _serialize_outcome(self, result: object) -> tuple[RecordUpdate, str | None]:
        try:
            retains_result = self._message is not None and self._message.row.retain_result
            packed_result = self._pack_result(result) if retains_result else None
            return self._state.get_update(), packed_result
        except TypeError, ValueError:
            self._restore_durable_state()
            raise

    def _pack_result(self, result: object) -> str:
        try:
            return codec.pack_value(result, get_result_hint(self.turn))
        except TypeError:
            if self.turn_id.startswith(inbox.TRANSPORT_ID_PREFIX):
                return codec.UNSTORABLE_RESULT
            raise

    async def _handle_failure(self, error: BaseException) -> None:
        turn, message, row = self.turn, self._message, self.record.own_message
        cause = turn.cancel_reason if isinstance(error, asyncio.CancelledError) else error
        # Its asker decides whether to try again, as for an ask in this process.
        is_retried = not self._is_forwarded_ask
        failure = TurnFailure(
            cause=cause,
            is_cancellation=cause is turn.cancel_reason,
            is_transient=is_retried and cause is not None and self._state.is_transient(cause),
            is_outage=is_retried and cause is not None and self._state.is_outage(cause),
            is_waiting_for_signal=bool(self.awaited_signal_ids),
            has_unread_signal=bool(self.unread_signal_ids) and not isinstance(cause, GaveUp),
            is_stored=message is not None,
            was_queued=row is not None and row.status != "retryable",
            was_accepted=message is not None and message.is_accepted,
            retains_result=message is not None and bool(message.row.retain_result),
        )
        outcome, delivery = decide_outcome(failure), self._delivery
        if outcome not in (Outcome.DISCARD, Outcome.RETRYABLE, Outcome.FAIL):
            with suppress(asyncio.CancelledError):
                await cancel_journaled_forks(turn, self.journal)
        if outcome is Outcome.ABORT:
            return
        await self.journal.close()
        if outcome in (Outcome.DISCARD, Outcome.RETRYABLE, Outcome.FAIL):
            await self._end_with_failure(error, failure, outcome)
            return
        self.timers.cancel_timers()
        if outcome is Outcome.DEFER:
            retry = self._create_retry_transaction(error)
            await delivery.defer_message(error, self._blocking_signal_ids, retry)
        elif outcome is Outcome.REOPEN:
            await delivery.reopen_signals(error)
        else:
            # Only an unknown canceller uses up an attempt, since a shutdown is not a failure.
            await delivery.requeue_message(self._blocking_signal_ids, is_counted=cause is None)

    async def _end_with_failure(
        self, error: BaseException, failure: TurnFailure, outcome: Outcome
    ) -> None:
        cause = failure.cause or error
        update, encoded_error = self._get_rolled_back_update(), codec.encode_error(cause)
        # `interrupt()` is a decision, so the message that it cancels is no dead letter.
        is_interrupted = self._delivery.row.isolated_crashes == inbox.INTERRUPTED_MARKER
        is_dead = failure.was_accepted and not (
            failure.is_cancellation or is_interrupted or self._is_forwarded_ask
        )
        if is_dead:  # Before the commit, so that a crash cannot leave it unreported.
            self._delivery.report_dead_letter(cause)
        if outcome is Outcome.RETRYABLE and self._has_progress():
            identity = self.lease.actor_id, self.turn_id
            mark = partial(inbox.mark_retryable, *identity, encoded_error, is_dead=is_dead)
            self.timers.cancel_timers()
            # A cancelled call is billed but not recorded, so cancellations count as attempts.
            is_abandoned = failure.is_cancellation and isinstance(cause, Abandoned)
            retry = self._create_retry_transaction(error)
            await self._delivery.keep_message(retry, mark, is_counted=is_abandoned)
        else:
            kept_error = encoded_error if outcome is Outcome.FAIL else None
            await self._commit_turn(update, error=kept_error, is_dead=is_dead)

    def _has_progress(self) -> bool:
        has_records = self.record.own_message or self.checkpoint or self.journal.has_effects
        return bool(has_records) or self._state.has_visible_changes()

    def _create_retry_transaction(self, error: BaseException) -> TransactionFactory[None]:
        """Return the transaction that keeps the turn's progress, and forgets what ended it."""
        actor_id, fatal_paths = self.lease.actor_id, list_failed_step_paths(error, self.journal)
        checkpoint = self._state.create_checkpoint(self.turn_id)
        if self.record.checkpoint and self.checkpoint and checkpoint.is_behind(self.checkpoint):
            checkpoint = self.checkpoint
        text = codec.encode_json(checkpoint)

        def prepare_retry() -> Transaction[None]:
            yield from actors.set_checkpoint(actor_id, text)
            yield from delete_failures(actor_id, fatal_paths)

        return prepare_retry

    def _get_rolled_back_update(self) -> RecordUpdate:
        """Return the update for the last commit point, or an earlier attempt's if that is later."""
        with suppress(TypeError, ValueError):
            resumed = self.checkpoint if self.record.checkpoint else None
            if resumed is None or not self._state.create_checkpoint(self.turn_id).is_behind(
                resumed
            ):
                return self._state.get_update()
        self._restore_durable_state()
        return self._state.get_update()

    def _restore_durable_state(self) -> None:
        if self.checkpoint is None:
            self._state.discard_changes()
        else:
            self._state.restore_checkpoint(self.checkpoint, is_final=True)

    async def _commit_turn(
        self,
        update: RecordUpdate,
        *,
        result: str | None = None,
        error: str | None = None,
        is_dead: bool = False,
    ) -> None:
        """Commit the outcome and release the lease in one transaction, ignoring cancellation."""
        lease, version = self.lease, self.version
        # An update also clears the checkpoint.
        has_checkpoint = self._has_stored_checkpoint or self.checkpoint is not None
        needs_update = has_checkpoint or self._state.has_changes(update)

        may_have_signals = self.record.has_journal or self.journal.has_effects

        def commit() -> Transaction[RecordVersion]:
            new_version = version
            if needs_update:
                new_version = yield from actors.commit_update(
                    lease.holder, version, update, release=True
                )
            else:
                yield from actors.renew_lease(lease.actor_id, lease.holder, 1)
            if self._message is not None:
                yield from inbox.complete_message(
                    lease.actor_id, self.turn_id, result, error, is_dead=is_dead
                )
                if may_have_signals:
                    yield from signals.delete_unconsumed(lease.actor_id)
            if not needs_update:
                yield from actors.release_lease(lease.actor_id, lease.holder)
            return new_version

        await self.journal.close()
        self.version = await await_commit_shielded(lease.write_unfenced(commit))
        lease.stop_renewing()
        if self._message is not None:
            self._worker.local_messages.remove_message(self.turn.address, self.turn_id)
        self._state.mark_committed(update)

    def _write_fenced[T](self, transaction: TransactionFactory[T]) -> Awaitable[T]:
        return await_commit_shielded(self.lease.write(transaction))
