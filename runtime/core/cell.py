"""A cell: a live actor's mailbox, and the order in which its turns run."""

import asyncio
import time
from collections.abc import Callable
from contextvars import Context, copy_context
from itertools import count, cycle
from threading import get_ident
from types import CoroutineType
from typing import Any, Protocol, override

from msgspec.structs import replace

from ..errors import Interrupted
from ..events import DeadLetter, Event, TurnFailed
from ..util.logging import log_warning
from ..util.type_names import stored_as
from . import lifecycle
from .deadlock import DeadlockDetector
from .directory import Directory
from .handlers import BaseActor, Handler, HandlerTable
from .lifecycle import Cancellable, OptionalState
from .mailbox import Mailbox
from .observers import OnEvent, context_observers
from .ref import Endpoint, Envelope, find_send_hook
from .stream import Stream
from .turn import Relation, Turn, current_turn, get_current_turn

_MAX_INLINE_TURNS = 32
"""Turns that may run inline between two iterations of the event loop."""
_should_yield = cycle([False] * (_MAX_INLINE_TURNS - 1) + [True]).__next__
_next_turn_id = count(1).__next__
_next_actor_id = count(1).__next__


def set_first_id(first_id: int) -> None:
    """Start turn IDs and actor addresses at `first_id`, to make them unique in a cluster."""
    global _next_turn_id, _next_actor_id
    _next_turn_id, _next_actor_id = count(first_id).__next__, count(first_id).__next__


class Host(Protocol):
    """What the core requires of a runtime."""

    loop: asyncio.AbstractEventLoop
    thread_id: int | None
    context: Context
    """The context for the runtime's own work, which belongs to no sender."""
    observers: tuple[OnEvent, ...]
    stop_timeout: float
    is_closing: bool
    root: Cell[Any]
    directory: Directory[Cell[Any]]
    detector: DeadlockDetector
    abandoned_tasks: set[object]
    """Tasks that ignored a stop, referenced here so that they are not collected mid-await."""

    def check_thread(self) -> None:
        """Raise `SennitError` unless the caller is on the runtime's event loop."""

    def check_open(self, sender: Turn | None) -> None:
        """Raise unless the runtime accepts a message from `sender`."""


@stored_as("sennit.runtime.cell:Cell")
class Cell[A](Endpoint[A]):
    """An actor in this process, and the reference to it. An idle cell has no task and no queue."""

    __slots__ = (
        "__weakref__",
        "_address",
        "actor",
        "children",
        "handlers",
        "has_started",
        "is_idle",
        "key",
        "mailbox",
        "optional_state",
        "parent",
        "runtime",
        "state",
        "turn",
    )

    def __init__(
        self,
        runtime: Host,
        parent: Cell[Any] | None,
        handlers: HandlerTable,
        key: str | None = None,
    ) -> None:
        self.runtime = runtime
        self.parent = parent
        self.handlers = handlers
        self.key = key
        self._address = ""
        self.actor: Any = None
        self.state: lifecycle.State = "dormant"
        self.has_started = True
        """False until the instance's `on_start` has finished, and after its `on_stop` has run."""
        self.is_idle = False
        """The cell is running, and has no turn and no queued message."""
        self.turn: Turn | None = None
        self.mailbox: Mailbox[Turn] | None = None
        self.children: dict[Cell[Any], None] | None = None
        self.optional_state: OptionalState | None = None

    @property
    @override
    def address(self) -> str:
        if not self._address:
            suffix = f"#{_next_actor_id()}" if self.key is None else f":{self.key}"
            self._address = self.handlers.keyed_class.__name__ + suffix
        return self._address

    @property
    def running_turns(self) -> list[Turn]:
        """The current turn, and the turns that run concurrently with it."""
        concurrent = self.optional_state.concurrent_turns if self.optional_state else ()
        return [*concurrent] if self.turn is None else [self.turn, *concurrent]

    @property
    def is_fork(self) -> bool:
        """Whether the actor ends with the turn that it is running."""
        return self.turn is not None and self.turn.stops_actor and not self.turn.handler.is_system

    @property
    def can_stop_immediately(self) -> bool:
        """Whether stopping needs to wait for nothing but the current turn."""
        optional = self.optional_state
        return not (
            self.children or self.handlers.has_on_stop or (optional and optional.concurrent_turns)
        )

    def ensure_optional_state(self) -> OptionalState:
        """Return `optional_state`, creating it on first use."""
        if self.optional_state is None:
            self.optional_state = OptionalState()
        return self.optional_state

    # The reference. `ask` and `tell` avoid an `Envelope` and, for a `def` handler, a `Turn`.

    @override
    async def ask(self, method: Any, /, *args: Any, **kwargs: Any) -> Any:
        handler = self.handlers[method]
        if current_turn.get() is not None and (hook := find_send_hook()) is not None:
            return await hook.intercept_ask(self, Envelope(handler, args, kwargs))
        try:
            if self.is_idle and handler.is_inline and get_ident() == self.runtime.thread_id:
                result = self._call_inline(copy_context(), handler, args, kwargs)
            else:
                turn = self.send(handler, args, kwargs, "ask")
                result = await turn.wait_for_result(may_finish_first=not self.handlers.interceptors)
        except Exception:
            if _should_yield():
                await asyncio.sleep(0)
            raise
        if _should_yield():
            await asyncio.sleep(0)
        return result

    @override
    async def tell(self, method: Any, /, *args: Any, **kwargs: Any) -> None:
        handler = self.handlers[method]
        if current_turn.get() is not None and (hook := find_send_hook()) is not None:
            await hook.intercept_tell(self, Envelope(handler, args, kwargs))
        elif self.is_idle and handler.is_inline and get_ident() == self.runtime.thread_id:
            try:
                self._call_inline(copy_context(), handler, args, kwargs)
            except Exception as error:
                self.report_failure(handler.name, error)
        else:
            await self.deliver_tell(Envelope(handler, args, kwargs))
        if _should_yield():
            await asyncio.sleep(0)

    @override
    async def interrupt(self) -> bool:
        self.runtime.check_thread()
        if (turn := self.turn) is None or turn.handler.is_system:
            return False
        if turn.cancel_reason is None:
            turn.cancel(Interrupted(f"{turn} was interrupted."))
        await lifecycle.wait_unless_descendant(turn)
        return True

    @override
    async def stop(self, timeout: float | None = None) -> None:
        self.runtime.check_thread()
        if (final_turn := lifecycle.begin_stop(self, timeout)) is not None:
            await lifecycle.wait_unless_descendant(final_turn)

    @override
    def deliver_ask(self, envelope: Envelope) -> Turn:
        return self.send_envelope(envelope, "ask")

    @override
    async def deliver_tell(self, envelope: Envelope) -> None:
        await self.wait_for_capacity(self.send_envelope(envelope, "tell"))

    @override
    def open_stream(self, envelope: Envelope) -> Stream[Any]:
        # The turn must not finish before the stream has attached its buffer.
        handler = replace(envelope.handler, is_inline=False)
        return super().open_stream(replace(envelope, handler=handler))

    # Delivery.

    def send(
        self, handler: Handler, args: tuple[Any, ...], kwargs: dict[str, Any], relation: Relation
    ) -> Turn:
        """Deliver a message from the current turn, activating a dormant actor first."""
        sender = self.check_accepting(handler)
        if self.state == "dormant":
            lifecycle.activate_actor(self)
        return self.schedule_turn(self.create_turn(handler, args, kwargs, sender, relation))

    def send_envelope(self, envelope: Envelope, relation: Relation) -> Turn:
        """Like `send`, and attach the envelope's extensions to the turn."""
        handler = envelope.handler
        if self.handlers.cls is not self.handlers.keyed_class:
            # The envelope may have been created before the factory returned a subclass.
            handler = self.handlers.rebind_handler(handler)
        turn = self.send(handler, envelope.args, envelope.kwargs, relation)
        for extension in envelope.extensions:
            turn.set_extension(type(extension), extension)
        return turn

    def send_notification(
        self, handler: Handler, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Turn | None:
        """Deliver a message that has no sender and never waits for capacity, if it is running."""
        if self.state != "running":
            return None
        turn = self.create_turn(handler, args, kwargs, None, "tell")
        return self.schedule_turn(turn, at_front=handler.is_system)

    def check_accepting(self, handler: Handler) -> Turn | None:
        """Raise if the actor would reject the message. Return the sending turn, if any."""
        sender = get_current_turn()
        self.runtime.check_open(sender)
        if self.state == "stopped" or (self.state == "stopping" and not handler.is_interleaved):
            raise lifecycle.create_stopped_error(self)
        return sender

    def create_turn(
        self,
        handler: Handler,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        sender: Turn | None,
        relation: Relation,
    ) -> Turn:
        """Create a turn in a copy of the current context."""
        id, is_awaited = _next_turn_id(), relation != "tell"
        observers = self.runtime.observers + context_observers.get()
        turn = Turn(self, handler, args, kwargs, copy_context(), id, observers, is_awaited, 0, id)
        if sender is not None:
            turn.sender_id = sender.id
            if is_awaited:
                turn.origin_id = sender.origin_id
            # A fork in a group derives its extensions from the group.
            if sender.extensions and relation != "group":
                turn.extensions = sender.derive_extensions(relation)
        return turn

    def create_detached_turn(self, handler: Handler, *args: Any) -> Turn:
        """Create a turn that has no sender, in the runtime's own context."""
        return self.runtime.context.copy().run(self.create_turn, handler, args, {}, None, "tell")

    async def wait_for_capacity(self, turn: Turn) -> None:
        """Wait until the mailbox accepts a told turn. If cancelled first, withdraw the turn."""
        if not turn.is_queued:
            optional = self.optional_state
            if optional and len(optional.concurrent_turns) > self.handlers.cls.mailbox_size:
                await turn.wait()
        elif (capacity := self._ensure_mailbox().create_capacity_future(turn)) is not None:
            try:
                await turn.wait_for_progress(capacity)
            except BaseException:
                if turn.is_queued:
                    turn.cancel()
                raise
            if turn.error is not None and not turn.has_started:
                raise turn.error

    # Scheduling.

    def schedule_turn(self, turn: Turn, *, at_front: bool = False) -> Turn:
        """Start the turn now if the actor is free, or else enqueue it."""
        # An interleaved method must not see an instance that is starting or stopping.
        if turn.handler.is_interleaved and not (self.turn and self.turn.handler.is_system):
            self.run_concurrent_turn(turn)
        elif self.turn is None and not self.mailbox:
            self.is_idle = False
            self.turn = turn
            turn.start()
        else:
            self._ensure_mailbox().put(turn, at_front=at_front)
        return turn

    def run_concurrent_turn(self, turn: Turn) -> None:
        """Start a turn without waiting for the current one."""
        if turn.handler.is_inline:
            self._run_inline_turn(turn)
        else:
            self.ensure_optional_state().concurrent_turns.add(turn)
            turn.start()

    def run_queued_concurrently(self, predicate: Callable[[Turn], bool]) -> None:
        """Dequeue each turn that matches `predicate`, and start it concurrently."""
        if (mailbox := self.mailbox) is not None:
            for turn in list(filter(predicate, mailbox)):
                mailbox.remove_message(turn)
                self.run_concurrent_turn(turn)

    async def receive_message(self, method: Callable[..., object]) -> Any:
        """Run the next message for `method` concurrently with the current turn, for its result."""
        turn = await self._ensure_mailbox().take_message(self.handlers[method].name)
        self.run_concurrent_turn(turn)
        await turn.wait()
        return turn.get_result()

    def finish_turn(self, turn: Turn) -> None:
        """Complete a turn whose handler has ended, and start the next."""
        if turn is not self.turn:
            self.ensure_optional_state().concurrent_turns.discard(turn)
            self._complete_turn(turn)
            return
        self.turn = None
        self._complete_turn(turn)
        if turn.stops_actor:
            lifecycle.finish_stop(self, turn.error)
            return
        if turn.handler.is_supervised or turn.handler.is_system:
            lifecycle.supervise_turn(self, turn)
        self.start_next_turn()

    def start_next_turn(self) -> None:
        """Run queued turns until one suspends or the mailbox is empty."""
        inline_count = 0
        while self.turn is None and self.mailbox:
            if inline_count == _MAX_INLINE_TURNS:
                self.runtime.loop.call_soon(self.start_next_turn)
                return
            turn = self.mailbox.pop_first()
            if turn.handler.is_inline:
                inline_count += 1
                self._run_inline_turn(turn)
            else:
                self.turn = turn
                turn.start()
        if self.turn is None:
            self.mailbox = None
            self.is_idle = self.state == "running"

    # Children and lifecycle.

    def create_child(self, actor: BaseActor) -> Cell[Any]:
        """Create a running child cell for an instance."""
        if self.state == "stopped":
            raise lifecycle.create_stopped_error(self)
        if not isinstance(actor, BaseActor):
            raise TypeError(f"`cls` must be a subclass of Actor, got {type(actor).__name__}.")
        child: Cell[Any] = Cell(self.runtime, self, actor.__sennit_handlers__)
        lifecycle.install_instance(child, actor)
        lifecycle.attach_to_parent(child, self)
        return child

    def start_timer[T: Cancellable](self, create_timer: Callable[[float], T], seconds: float) -> T:
        """Return `create_timer(seconds)`. A subclass may shorten the first delay."""
        return create_timer(seconds)

    def drop_instance(self) -> None:
        """Release the instance, and whatever a subclass keeps for it."""
        self.actor = None

    async def shut_down_instance(self) -> None:
        """Stop the instance's concurrent turns and children, and run `on_stop`."""
        await lifecycle.shut_down_instance(self)

    # Reporting.

    def publish_event(self, event_type: type[Event], *fields: Any) -> None:
        """Send an event that belongs to no turn to the observers."""
        if observers := self.runtime.observers + context_observers.get():
            event = event_type(self.address, 0, time.time(), *fields)
            for observer in observers:
                observer(event)

    def report_failure(self, method_name: str, error: BaseException) -> None:
        """Log and publish an error that no asker receives."""
        log_warning("turn failed", actor=self.address, method=method_name, exc_info=error)
        self.publish_event(TurnFailed, method_name, error)

    def report_dead_letter(self, turn: Turn, error: BaseException) -> None:
        """Log and publish that an accepted message will never be handled."""
        log_warning("dead letter", actor=self.address, method=turn.handler.name)
        turn.publish_event(DeadLetter, turn.handler.name, turn.args, turn.kwargs, error)

    def is_lost_if_rejected(self, turn: Turn) -> bool:
        """Return whether rejecting this queued turn loses a message with no error to its sender."""
        return not (turn.is_awaited or turn.handler.is_system or turn.handler.is_droppable)

    def _call_inline(
        self, context: Context, handler: Handler, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if context.get(current_turn) is not None:
            context.run(current_turn.set, None)
        # An eager task that the handler creates runs immediately, and must find the actor busy.
        was_idle, self.is_idle = self.is_idle, False
        try:
            result = context.run(handler.function, self.actor, *args, **kwargs)
        finally:
            self.is_idle = was_idle and self.turn is None and self.state == "running"
        if type(result) is CoroutineType:
            result.close()
            raise TypeError(f"{handler.name} returned a coroutine. Declare it with `async def`.")
        return result

    def _run_inline_turn(self, turn: Turn) -> None:
        turn.has_started = True
        try:
            turn.result = self._call_inline(turn.context, turn.handler, turn.args, turn.kwargs)
        except Exception as error:
            turn.error = error
        self._complete_turn(turn)

    def _complete_turn(self, turn: Turn) -> None:
        if turn.error is not None and not turn.is_awaited and turn.error is not turn.cancel_reason:
            # In the turn's context, so that its sender's observers and log fields apply.
            turn.context.copy().run(self.report_failure, turn.handler.name, turn.error)
        turn.mark_done()

    def _ensure_mailbox(self) -> Mailbox[Turn]:
        if self.mailbox is None:
            self.mailbox = Mailbox(self.handlers.cls.mailbox_size)
        return self.mailbox
