"""The cell of a stored actor: its turn interceptor and its inbox."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import copy_context
from functools import partial
from types import CoroutineType
from typing import Any, cast, override

from msgspec.structs import replace

from ..core.cell import Cell, Host
from ..core.handlers import HandlerTable, TurnHandler, internal_method
from ..core.lifecycle import Cancellable
from ..core.ref import Endpoint, Envelope, Ref
from ..core.turn import Relation, Turn, get_current_turn
from ..errors import ActorStopped, Deadlock, SennitError
from ..journal.extension import get_journal_scope
from ..storage.leases import LeaseManager
from ..storage.store import validate_identifier
from ..storage.tables import actors, inbox
from ..storage.tables.inbox import InboxRow
from ..util.type_names import stored_as
from .activation import Activation, OlderMessagePending, Predecessor, TurnBlocked
from .attempt import TurnAttempt
from .forwarding import ForwardedAsk
from .idle import IdleTracker
from .messages import LocalMessage, StoredMessage, run_stored_message, serialize_message
from .persistence import PersistentState, find_persistence
from .worker import Worker

_NOTIFICATION_RETRY_DELAY = 0.5
"""Seconds after which a timer's or watch's message tries again to get past a blocked turn."""


async def run_durable_turn(turn: Turn, call_next: TurnHandler) -> Any:
    """The outermost interceptor of a stored actor: it loads before a turn, and commits after."""

    async def call_handler() -> Any:
        result = call_next(turn)
        return await result if type(result) is CoroutineType else result

    cell = cast(DurableCell[Any], turn.cell)
    if turn.handler.is_system:  # `on_start` and `on_stop` hold no lease.
        return await call_handler()
    activation = cell.ensure_activation()
    if turn.handler.is_interleaved:
        await activation.refresh_state()
    elif turn is cell.turn:
        if cell.worker.runs_turns or cell.persistence.is_read_method(turn.handler.name):
            return await activation.run_turn(turn, call_handler, cell.told_ids)
        if turn.handler.is_droppable:
            return None
        ask = ForwardedAsk(turn, cell.leases, activation.state, cell.bypass_mailbox)
        return await ask.wait_for_result()
    elif not cell.persistence.is_read_method(turn.handler.name):
        # It bypassed the mailbox because the current turn waits for a signal.
        read = partial(actors.list_pending_signals, activation.kind, activation.key)
        pending_signals = await cell.leases.database.read(read)
        raise cell.persistence.create_suspension_error(cell.address, pending_signals)
    else:
        await activation.refresh_state()  # This does nothing if that turn runs in this process.
    return await call_handler()


@stored_as("sennit.runtime.storage.cell:StoredCell")
class DurableCell[A](Cell[A]):
    """A keyed actor whose state and accepted messages are in the store."""

    __slots__ = ("_idle_tracker", "_signal_wait_count", "activation", "told_ids", "worker")

    key: str

    def __init__(
        self,
        runtime: Host,
        handlers: HandlerTable,
        key: str,
        worker: Worker,
        idle_tracker: IdleTracker,
    ) -> None:
        validate_identifier("key", key)
        super().__init__(runtime, runtime.root, handlers, key)
        self.worker = worker
        self.told_ids: set[str] = set()
        """The IDs of the tells that are being stored, or are in this cell's mailbox."""
        self.activation: Activation | None = None
        self._idle_tracker = idle_tracker
        self._signal_wait_count = 0

    @property
    def leases(self) -> LeaseManager:
        """The runtime's leases."""
        return self.worker.leases

    @property
    def persistence(self) -> type[PersistentState[Any]]:
        """The class's implementation of persistent state."""
        return cast(type[PersistentState[Any]], find_persistence(self.handlers.cls))

    @property
    @override
    def accepts_message_ids(self) -> bool:
        return True

    @property
    def attempt(self) -> TurnAttempt | None:
        """The attempt that holds the lease, if a turn is running under it."""
        return None if self.activation is None else self.activation.attempt

    def ensure_activation(self) -> Activation:
        """Return the activation of the current instance, creating it on first use."""
        if self.activation is None or self.activation.actor is not self.actor:
            self.activation = Activation(self, self.worker, self.persistence(self.actor))
        return self.activation

    @override
    def with_id(self, id: str) -> Ref[A]:
        validate_identifier("id", id)
        return _IdentifiedRef(self, id)

    @override
    async def interrupt(self) -> bool:
        was_running = await super().interrupt()
        if self.runtime.is_closing:
            return was_running
        # The turn may be blocked before the cancellation arrives, so cancel the stored one too.
        cancel = self.leases.write_actor(self.stored_name, self.key, inbox.cancel_blocked)
        if was_blocked := await cancel:
            with suppress(ActorStopped):  # Then the next process to load it ends the turn.
                await self.drain_inbox(is_awaited=True).wait_for_result()
        return was_running or bool(was_blocked)

    @override
    async def receive_message(self, method: Callable[..., object]) -> Any:
        raise SennitError("A stored actor runs each message as a turn, and cannot `receive` one.")

    @override
    def deliver_ask(self, envelope: Envelope) -> Turn:
        # An interleaved method only reads, so it has no outcome to retain.
        if envelope.id is not None and not envelope.handler.is_interleaved:
            message = StoredMessage(serialize_message(self.handlers, envelope), is_accepted=False)
            envelope = replace(envelope, extensions=(*envelope.extensions, message))
        return super().deliver_ask(envelope)

    @override
    async def deliver_tell(self, envelope: Envelope) -> None:
        if envelope.handler.is_interleaved:
            return await super().deliver_tell(envelope)
        row = serialize_message(self.handlers, envelope)
        self.check_accepting(envelope.handler)
        turn, is_first_send = None, row.id not in self.told_ids
        self.told_ids.add(row.id)
        # Before the write, which may succeed although this call is cancelled or fails.
        messages, runs_turns = self.worker.local_messages, self.worker.runs_turns
        if is_remembered := runs_turns and messages.find_message(self.address, row.id) is None:
            messages.add_message(self.address, row.id, LocalMessage(copy_context()))
        try:
            owner = self.leases.register_owner()
            accept = partial(actors.accept_message, self.stored_name, self.key, row, owner)
            is_new, pending_signals = await self.leases.database.write_detached(accept)
            if is_remembered and not is_new:
                messages.remove_message(self.address, row.id)
            if pending_signals:
                raise self.persistence.create_suspension_error(self.address, pending_signals)
            # The message is stored, so if this process does not run it, recovery will.
            is_open = self.state in ("running", "dormant") and not self.runtime.is_closing
            if is_new and runs_turns and is_open:
                envelope = replace(envelope, extensions=(StoredMessage(row, is_accepted=True),))
                with suppress(ActorStopped, Deadlock):
                    turn = self.send_envelope(envelope, "tell")
                    turn.on_done = lambda _: self.told_ids.discard(row.id)
                    await self.wait_for_capacity(turn)
        finally:
            if turn is None and is_first_send:
                self.told_ids.discard(row.id)

    @override
    def schedule_turn(self, turn: Turn, *, at_front: bool = False) -> Turn:
        self._idle_tracker.mark_busy(self)
        if self._signal_wait_count and _has_asker(turn):
            self.run_concurrent_turn(turn)
            return turn
        return super().schedule_turn(turn, at_front=at_front)

    @override
    def finish_turn(self, turn: Turn) -> None:
        if isinstance(error := turn.error, OlderMessagePending | TurnBlocked):
            if turn.cancel_reason is None:
                turn.error, turn.task, turn.has_started, self.turn = None, None, False, None
                if isinstance(error, OlderMessagePending):
                    self._requeue_behind(turn, error.row)
                else:
                    self._requeue_later(turn)
                return
            turn.error = turn.cancel_reason
        super().finish_turn(turn)
        if self.is_idle:
            self._idle_tracker.mark_idle(self)

    @override
    def start_timer[T: Cancellable](self, create_timer: Callable[[float], T], seconds: float) -> T:
        turn, attempt = get_current_turn(), self.attempt
        scope = None if turn is None else get_journal_scope(turn)
        # A replay does not run a recorded tool again, so its timer must outlive the attempt.
        if scope and attempt and scope.journal is attempt.journal and scope.effect_path is None:
            return attempt.timers.start_timer(scope, create_timer, seconds)
        return create_timer(seconds)

    @override
    def drop_instance(self) -> None:
        self.actor = self.activation = None

    @override
    def is_lost_if_rejected(self, turn: Turn) -> bool:
        return super().is_lost_if_rejected(turn) and not turn.get_extension(StoredMessage)

    def drain_inbox(self, *, is_awaited: bool = False) -> Turn:
        """Send an empty turn, which runs only after every message in the inbox."""
        handler = replace(self.handlers[drain_inbox], is_supervised=False, is_droppable=True)
        relation: Relation = "ask" if is_awaited else "tell"
        return self.runtime.context.copy().run(self.send, handler, (), {}, relation)

    @contextmanager
    def bypass_mailbox(self) -> Iterator[None]:
        """Run asks immediately while the current turn waits for a signal, instead of queueing."""
        self._signal_wait_count += 1
        self.run_queued_concurrently(_has_asker)
        try:
            yield
        finally:
            self._signal_wait_count -= 1

    def _requeue_behind(self, turn: Turn, row: InboxRow) -> None:
        handler = replace(self.handlers[run_stored_message], name=row.method)
        local = self.worker.local_messages.find_message(self.address, row.id)
        context = self.runtime.context if local is None else local.context
        older_turn = context.copy().run(self.create_turn, handler, (row,), {}, None, "tell")
        older_turn.extensions = (StoredMessage(row, is_accepted=True),)
        turn.set_extension(Predecessor, Predecessor(row, older_turn))
        self.turn = turn  # Keeps either turn from starting before both are queued.
        super().schedule_turn(turn, at_front=True)
        super().schedule_turn(older_turn, at_front=True)
        self.turn = None
        self.start_next_turn()

    def _requeue_later(self, turn: Turn) -> None:
        def requeue_turn() -> None:
            timers.discard(handle)
            if not turn.is_done and not self.runtime.is_closing:
                self.schedule_turn(turn)

        # As a timer, so that it keeps the actor in memory and a stop cancels it.
        timers = self.ensure_optional_state().timers
        timers.add(handle := self.runtime.loop.call_later(_NOTIFICATION_RETRY_DELAY, requeue_turn))
        self.start_next_turn()


class _IdentifiedRef[A](Endpoint[A]):
    def __init__(self, cell: DurableCell[A], message_id: str) -> None:
        self.key = cell.key
        self._cell = cell
        self._message_id = message_id

    @property
    @override
    def address(self) -> str:
        return self._cell.address

    @property
    @override
    def handlers(self) -> HandlerTable:  # type: ignore[override]
        return self._cell.handlers

    @property
    @override
    def accepts_message_ids(self) -> bool:
        return True

    @property
    @override
    def message_id(self) -> str:
        return self._message_id

    @override
    def with_id(self, id: str) -> Ref[A]:
        return self._cell.with_id(id)

    @override
    def deliver_ask(self, envelope: Envelope) -> Turn:
        return self._cell.deliver_ask(envelope)

    @override
    async def deliver_tell(self, envelope: Envelope) -> None:
        await self._cell.deliver_tell(envelope)

    @override
    async def interrupt(self) -> bool:
        return await self._cell.interrupt()

    @override
    async def stop(self, timeout: float | None = None) -> None:
        await self._cell.stop(timeout)


@internal_method
def drain_inbox(_actor: object) -> None:
    """Do nothing. Like any turn, it first lets the older stored messages run."""


def _has_asker(turn: Turn) -> bool:
    return turn.is_awaited and not turn.handler.is_system
