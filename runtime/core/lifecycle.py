"""A cell's lifecycle: starting, restarting, deactivating and stopping.

| From     | To       | When                                                           |
|----------|----------|----------------------------------------------------------------|
| dormant  | running  | It is spawned, or a keyed actor receives a message.            |
| dormant  | stopped  | It is stopped before its first message.                        |
| running  | dormant  | A keyed actor is deactivated, or fails to start.               |
| running  | stopping | A stop begins, and there are turns, children or an `on_stop`.  |
| running  | stopped  | A stop has nothing to wait for, or a fork's turn ends.         |
| stopping | stopped  | The final turn ends, or ignores two cancellations.             |

A restart replaces the instance and leaves the state as it is. Each of these operations runs as a
system turn, so it needs no lock. A stop handles the queued messages, then stops the children, and
then runs `on_stop`, all within one deadline.
"""

import asyncio
import inspect
import math
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, Protocol

from msgspec import Struct, field

from ..errors import ActorStopped, Deadlock
from ..events import ActorEnded, ActorRestarted, ActorStarted
from ..util.futures import wait_shielded
from ..util.logging import log_warning
from ..util.type_names import stored_as
from .handlers import BaseActor, Handler
from .observers import context_observers
from .ref import Ref, SendHook
from .turn import Turn, get_current_turn, require_current_turn

if TYPE_CHECKING:
    from .cell import Cell

type State = Literal["dormant", "running", "stopping", "stopped"]

_GRACE_PERIOD = 0.5
"""Seconds for cleanup past the deadline: once after a first cancellation, once after a second."""


@stored_as("sennit.runtime.stopping:Ended")
class Ended(Struct, frozen=True):
    """The argument of the message that a watcher receives when the watched actor terminates.

    Attributes:
        ref: The actor that stopped.
        error: The failure that stopped it, or None.
    """

    ref: Ref[Any]
    error: BaseException | None


class Cancellable(Protocol):
    """What the lifecycle requires of a timer."""

    def cancel(self) -> None:
        """Stop it."""


class OptionalState(Struct):
    """The fields of a cell that most actors never need, kept apart so that idle cells are small."""

    concurrent_turns: set[Turn] = field(default_factory=set)
    timers: set[Cancellable] = field(default_factory=set)
    watchers: dict[Cell[Any], Handler] = field(default_factory=dict)
    watched: set[Cell[Any]] = field(default_factory=set)
    factory: Callable[[], Any] | None = None
    """Creates a new instance of a spawned actor, for a restart."""
    failure_count: int = 0
    restart_turn: Turn | None = None
    final_turn: Turn | None = None
    stop_deadline: float = math.inf
    stop_timer: asyncio.TimerHandle | None = None
    stop_error: BaseException | None = None


# Starting.


async def spawn_actor(
    parent: Cell[Any], cls: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Cell[Any]:
    """Create a child of `parent`, and return it once its `on_start` has run."""
    parent.runtime.check_open(sender := get_current_turn())
    cell = parent.create_child(cls(*args, **kwargs))
    if sender is not None and (hook := sender.get_extension(SendHook)) is not None:
        hook.register_child(cell)
    if cell.handlers.is_supervised or parent.handlers.cls.supervision.children != "one":
        cell.ensure_optional_state().factory = partial(cls, *args, **kwargs)
    if cell.handlers.has_on_start:
        cell.has_started = False
        try:
            await cell.send(_START, (), {}, "spawn").wait_for_result()
        except BaseException:
            begin_stop(cell, 0)
            raise
    return cell


def activate_actor(cell: Cell[Any]) -> None:
    """Create the instance of a dormant keyed actor, or enqueue the turn that does."""
    runtime, handlers = cell.runtime, cell.handlers
    assert cell.key is not None
    factory = runtime.directory.get_factory(handlers.keyed_class, cell.key)
    needs_start_turn = factory is not handlers.cls or handlers.has_on_start
    if not needs_start_turn:
        install_instance(cell, factory())
    cell.has_started = not needs_start_turn
    # Before any await, or a second sender would create a second instance.
    attach_to_parent(cell, runtime.root)
    runtime.directory.mark_active(handlers.keyed_class, cell.key, cell)
    if needs_start_turn:
        # The actor serves every sender, so it starts in none of their contexts.
        cell.schedule_turn(cell.create_detached_turn(_START), at_front=True)


def install_instance(cell: Cell[Any], actor: BaseActor) -> None:
    """Make `actor` the cell's instance."""
    cell.actor = actor
    object.__setattr__(actor, "__sennit_cell__", cell)  # The actor may be a frozen dataclass.


def attach_to_parent(cell: Cell[Any], parent: Cell[Any]) -> None:
    """Add a dormant cell to the tree of actors, which makes it running."""
    if parent.children is None:
        parent.children = {}
    parent.children[cell] = None
    cell.state, cell.is_idle = "running", True
    if cell.runtime.observers or context_observers.get():
        cell.publish_event(ActorStarted, parent.address if parent.parent else None)


async def _create_instance(cell: Cell[Any]) -> None:
    keyed_class = cell.handlers.keyed_class
    if cell.key is None:
        factory = cell.ensure_optional_state().factory
    else:
        factory = cell.runtime.directory.get_factory(keyed_class, cell.key)
    assert factory is not None
    actor = factory()
    if inspect.iscoroutine(actor):
        actor = await actor
    if not isinstance(actor, keyed_class):
        raise TypeError(
            f"The factory for {cell.address} must return a {keyed_class.__name__}, "
            f"got {type(actor).__name__}."
        )
    if type(actor) is not cell.handlers.cls:
        cell.handlers = cell.handlers.derive_for_subclass(type(actor))
        for turn in cell.mailbox or ():
            if not turn.handler.is_system:
                turn.handler = cell.handlers.rebind_handler(turn.handler)
    install_instance(cell, actor)


async def _start_instance(actor: BaseActor | None) -> None:
    cell = require_current_turn().cell
    try:
        if actor is None:
            await _create_instance(cell)
        if cell.handlers.has_on_start:
            await cell.handlers[type(cell.actor).on_start].function(cell.actor)
    except Exception, asyncio.CancelledError:
        await shut_down_instance(cell)
        raise
    cell.has_started = True


_START = Handler("on_start", _start_instance, is_system=True)


# Supervision.


def supervise_turn(cell: Cell[Any], turn: Turn) -> None:
    """Make the transition that follows a system turn or a supervised turn."""
    optional = cell.optional_state
    if optional is not None and turn is optional.restart_turn:
        optional.restart_turn = None
    if turn.handler is _DEACTIVATE:
        cell.drop_instance()
        if cell.mailbox:  # A message arrived during `on_stop`.
            cell.schedule_turn(cell.create_detached_turn(_START), at_front=True)
        else:
            _make_dormant(cell)
    elif turn.error is None:
        if turn.handler.is_system:
            cell.run_queued_concurrently(lambda queued: queued.handler.is_interleaved)
        elif optional is not None and optional.restart_turn is None:
            optional.failure_count = 0
    elif turn.handler is _START:
        _reject_queued_messages(cell, turn.error)
        if cell.key is not None and cell.state == "running":
            _make_dormant(cell)  # The next message retries the start.
        else:
            finish_stop(cell, turn.error)
    elif turn.error is not turn.cancel_reason:
        _apply_directive(cell, turn.error)


def _apply_directive(cell: Cell[Any], error: BaseException) -> None:
    while (parent := cell.parent) is not None and not cell.ensure_optional_state().restart_turn:
        optional, supervision = cell.ensure_optional_state(), cell.handlers.cls.supervision
        optional.failure_count += 1
        directive = supervision.get_directive(optional.failure_count)
        if directive == "restart":
            delay = supervision.get_restart_delay(optional.failure_count)
            for index, sibling in enumerate(_list_cells_to_restart(parent, cell)):
                _schedule_restart(sibling, error, delay + index * 1e-6)  # Keeps the start order.
            return
        if directive == "resume" and cell.has_started:
            return
        log_warning("actor stopped by a failure", actor=cell.address, error=repr(error))
        begin_stop(cell, 0, error)
        if directive == "stop":
            return
        cell = parent


def _list_cells_to_restart(parent: Cell[Any], failed: Cell[Any]) -> list[Cell[Any]]:
    strategy = parent.handlers.cls.supervision.children
    if strategy == "one":
        return [failed]
    children = [c for c in parent.children or () if c.optional_state and c.optional_state.factory]
    return children if strategy == "all" else children[children.index(failed) :]


def _schedule_restart(cell: Cell[Any], error: BaseException, delay: float) -> None:
    optional = cell.ensure_optional_state()
    # Also while it is stopping, since its accepted messages need a working instance.
    if optional.restart_turn is None and cell.state != "stopped":
        handler = Handler("on_restart", partial(_restart_instance, error, delay), is_system=True)
        optional.restart_turn = cell.schedule_turn(
            cell.create_detached_turn(handler), at_front=True
        )


async def _restart_instance(error: BaseException, delay: float, previous: BaseActor) -> None:
    turn = require_current_turn()
    await shut_down_instance(turn.cell)
    if turn.cancel_reason is not None:
        raise asyncio.CancelledError
    await asyncio.sleep(delay)
    try:
        await _create_instance(turn.cell)
        turn.actor.__sennit_restart__(previous)
        turn.actor.on_restart(previous)
        await _start_instance(turn.actor)
    except BaseException:
        turn.cell.actor = previous  # The next attempt receives the same previous instance.
        raise
    turn.publish_event(ActorRestarted, error)


# Deactivating.


def deactivate_actor(cell: Cell[Any]) -> None:
    """Drop an idle keyed actor's instance. Its reference stays valid, and creates another."""
    if cell.handlers.has_on_stop:
        cell.schedule_turn(cell.create_detached_turn(_DEACTIVATE), at_front=True)
    else:
        _make_dormant(cell)


def _make_dormant(cell: Cell[Any]) -> None:
    assert cell.key is not None
    cell.state = "dormant"
    _detach_from_parent(cell)
    cell.runtime.directory.mark_dormant(cell.handlers.keyed_class, cell.key, cell)
    cell.publish_event(ActorEnded, None)


_DEACTIVATE = Handler(
    "on_stop", lambda _actor: shut_down_instance(require_current_turn().cell), is_system=True
)


# Stopping.

_STOP = Handler("on_stop", lambda _actor: None, is_system=True)


def create_stopped_error(cell: Cell[Any], *, has_started: bool = False) -> ActorStopped:
    """Return the error for a message that a stop has rejected or cancelled."""
    when = (
        "during this turn, which may have had effects" if has_started else "before this message ran"
    )
    error = ActorStopped(f"{cell.address} stopped {when}.", begun=has_started)
    error.__cause__ = cell.optional_state.stop_error if cell.optional_state else None
    return error


def begin_stop(
    cell: Cell[Any], timeout: float | None, error: BaseException | None = None
) -> Turn | None:
    """Start stopping. Return the turn whose end completes the stop, or None if it is complete."""
    if cell.state == "stopped":
        return None
    if cell.state == "dormant" or (cell.is_idle and cell.can_stop_immediately):
        finish_stop(cell, error)
        return None
    optional = cell.ensure_optional_state()
    cell.state, cell.is_idle = "stopping", False
    optional.stop_error = optional.stop_error or error
    _cancel_timers(optional)
    if cell.is_fork:
        optional.final_turn = cell.turn
    elif optional.final_turn is None:
        turn = optional.final_turn = cell.create_turn(_STOP, (), {}, None, "ask")
        turn.stops_actor = True
        turn.observers = turn.observers if cell.parent else ()
        cell.schedule_turn(turn)
    if timeout is None:
        timeout = 0 if cell.is_fork else cell.runtime.stop_timeout
    if (deadline := cell.runtime.loop.time() + timeout) < optional.stop_deadline:
        optional.stop_deadline = deadline
        if timeout > 0:
            _set_stop_timer(cell, timeout, 0)
        else:
            _force_stop(cell, 0)
    return optional.final_turn


async def wait_unless_descendant(turn: Turn) -> None:
    """Wait for `turn` to end, unless it cannot end before the caller does."""
    caller = get_current_turn()
    ancestor = caller.cell if caller else None
    while ancestor is not None and ancestor is not turn.cell:
        ancestor = ancestor.parent
    if ancestor is None:
        with suppress(Deadlock):
            await turn.wait()


async def shut_down_instance(cell: Cell[Any]) -> None:
    """Stop concurrent turns and children, and run `on_stop`. Cancellation only expedites this."""
    optional = cell.ensure_optional_state()
    assert cell.turn is not None
    if cell.turn.stops_actor:
        cell.state = "stopping"
    _cancel_timers(optional)
    cancel_concurrent_turns = partial(_cancel_turns, cell, optional.concurrent_turns)
    if cell.turn.handler is not _STOP:
        cancel_concurrent_turns()
    await _wait_for_turns(optional.concurrent_turns, cancel_concurrent_turns)
    await _stop_children(cell)
    if cell.handlers.has_on_stop and cell.has_started:
        try:
            async with asyncio.timeout(max(_get_remaining_time(cell), _GRACE_PERIOD)):
                await cell.handlers[type(cell.actor).on_stop].function(cell.actor)
        except (Exception, asyncio.CancelledError) as error:
            cell.report_failure("on_stop", error)
        await _stop_children(cell)
    cell.has_started = False


def finish_stop(cell: Cell[Any], error: BaseException | None) -> None:
    """Make the cell stopped, reject its queued messages and notify its watchers."""
    optional = cell.optional_state
    cell.state = "stopped"
    if cell.mailbox:
        _reject_queued_messages(cell, create_stopped_error(cell))
    _detach_from_parent(cell)
    if cell.key is not None:
        cell.runtime.directory.remove_cell(cell.handlers.keyed_class, cell.key)
    if optional is not None:
        if optional.final_turn is not None and optional.final_turn.handler is _STOP:
            error = optional.stop_error
            optional.final_turn.cancel()
        optional.stop_error, optional.final_turn, optional.factory = error, None, None
        if optional.stop_timer is not None:
            optional.stop_timer.cancel()
        for watcher, handler in optional.watchers.items():
            watcher.ensure_optional_state().watched.discard(cell)
            _notify_watcher(watcher, handler, cell)
        optional.watchers.clear()
    if (cell.runtime.observers or context_observers.get()) and cell.parent:
        cell.publish_event(ActorEnded, error)


def add_watcher(cell: Cell[Any], watcher: Cell[Any], handler: Handler) -> None:
    """Send `watcher` a message when `cell` stops, or now if it has stopped."""
    if cell.state == "stopped":
        _notify_watcher(watcher, handler, cell)
    else:
        cell.ensure_optional_state().watchers[watcher] = handler
        watcher.ensure_optional_state().watched.add(cell)


def _notify_watcher(watcher: Cell[Any], handler: Handler, cell: Cell[Any]) -> None:
    ended = Ended(cell, cell.ensure_optional_state().stop_error)
    watcher.runtime.context.copy().run(watcher.send_notification, handler, (ended,), {})


def _reject_queued_messages(cell: Cell[Any], error: BaseException) -> None:
    if (mailbox := cell.mailbox) is None:
        return
    turns = [turn for turn in mailbox if not turn.stops_actor]
    for turn in turns:
        if cell.is_lost_if_rejected(turn) and mailbox.is_accepted(turn):
            cell.report_dead_letter(turn, error)
    # In reverse, so that the freed capacity admits no waiting sender.
    for turn in reversed(turns):
        turn.cancel(error)


def _detach_from_parent(cell: Cell[Any]) -> None:
    cell.is_idle = False
    cell.drop_instance()
    if cell.parent is not None and cell.parent.children:
        cell.parent.children.pop(cell, None)
    if (optional := cell.optional_state) is not None:
        _cancel_timers(optional)
        for watched in optional.watched:
            watched.ensure_optional_state().watchers.pop(cell, None)
        optional.watched.clear()
    # Children remain only if a turn was abandoned, or a detached task has just spawned one.
    for child in list(cell.children or ()):
        begin_stop(child, 0)


def _cancel_timers(optional: OptionalState) -> None:
    for timer in list(optional.timers):
        timer.cancel()


def _get_remaining_time(cell: Cell[Any]) -> float:
    deadline = cell.ensure_optional_state().stop_deadline
    return (
        cell.runtime.stop_timeout if deadline == math.inf else deadline - cell.runtime.loop.time()
    )


async def _stop_children(cell: Cell[Any]) -> None:
    def stop_all(timeout: float) -> list[Turn]:
        children = reversed(list(cell.children or ()))
        turns = [begin_stop(child, 0 if child.is_fork else timeout) for child in children]
        return [turn for turn in turns if turn is not None]

    while cell.children:
        assert cell.turn is not None
        timeout = _get_remaining_time(cell) if cell.turn.cancel_reason is None else 0
        await _wait_for_turns(stop_all(timeout), partial(stop_all, 0))


async def _wait_for_turns(turns: Iterable[Turn], on_cancel: Callable[[], object]) -> None:
    if futures := [turn.create_done_future() for turn in turns]:
        with suppress(asyncio.CancelledError):
            await wait_shielded(asyncio.gather(*futures), on_cancel)


def _cancel_turns(cell: Cell[Any], turns: Iterable[Turn]) -> None:
    for turn in list(turns):
        turn.cancel(create_stopped_error(cell, has_started=turn.has_started))


def _set_stop_timer(cell: Cell[Any], seconds: float, attempt: int) -> None:
    optional = cell.ensure_optional_state()
    if optional.stop_timer is not None:
        optional.stop_timer.cancel()
    optional.stop_timer = cell.runtime.loop.call_later(seconds, _force_stop, cell, attempt)


def _force_stop(cell: Cell[Any], attempt: int) -> None:
    """Handle a passed deadline: attempts 0 and 1 cancel the turns, and attempt 2 abandons them."""
    _reject_queued_messages(cell, create_stopped_error(cell))
    _set_stop_timer(cell, _GRACE_PERIOD, attempt + 1)
    for turn in cell.running_turns:
        if turn.handler is _STOP:
            if cell.children and attempt == 0:
                turn.cancel()  # This forwards the deadline to the children.
        elif attempt >= 2:
            log_warning("turn ignored cancellation", turn=repr(turn))
            cell.runtime.abandoned_tasks.add(turn.task)
            turn.error = turn.cancel_reason
            cell.finish_turn(turn)
        elif attempt == 1 or turn.cancel_reason is None:
            _cancel_turns(cell, [turn])
