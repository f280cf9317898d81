"""A turn: one message, from the mailbox to its single outcome.

A turn extension is an extension point: a value that an upper layer attaches to a turn, and that
decides for itself whether it propagates to the turns that this one causes.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Collection, Generator, Hashable, Iterable, Iterator
from contextlib import suppress
from contextvars import Context, ContextVar
from types import CoroutineType, coroutine
from typing import TYPE_CHECKING, Any, Literal, Self

from msgspec import Struct

from ..errors import Abandoned, Deadlock, Interrupted, SennitError
from ..events import Event, Text, TurnEnded, TurnStarted
from ..util.futures import wait_shielded, wake_all
from .deadlock import Wait
from .observers import OnEvent

if TYPE_CHECKING:
    from .cell import Cell
    from .handlers import Handler
    from .stream import StreamBuffer

type Relation = Literal["ask", "tell", "spawn", "fork", "group"]
"""How one turn causes another. `spawn` is a child's `on_start`, and `group` is a `ForkGroup`."""

current_turn: ContextVar[Turn | None] = ContextVar("sennit.turn", default=None)
"""The turn that started this task. It stays set in a task that outlives the turn."""


def get_current_turn() -> Turn | None:
    """Return the running turn that this code belongs to, or None."""
    turn = current_turn.get()
    return None if turn is None or turn.is_done else turn


def require_current_turn() -> Turn:
    """Return the running turn that this code belongs to, or raise `SennitError`."""
    turn = current_turn.get()
    if turn is None or turn.is_done:
        raise SennitError("This call is valid only inside a turn of an `async def` handler.")
    return turn


class TurnExtension:
    """The base class of values that are attached to turns."""

    __slots__ = ()

    def derive_extension(self, relation: Relation, index: int | None) -> Self | None:
        """Return the extension for a turn that this one causes, or None to pass nothing on.

        Args:
            relation: How the new turn was caused.
            index: The position of a fork in its group, if the caller specified one.
        """
        return None


class Extensible(Struct, eq=False, kw_only=True):
    """A holder of extensions: a turn, or a group of forks."""

    extensions: tuple[TurnExtension, ...] = ()

    def get_extension[E](self, cls: type[E]) -> E | None:
        """Return the extension that is an instance of `cls`, or None."""
        for extension in self.extensions:
            if isinstance(extension, cls):
                return extension
        return None

    def set_extension[E: TurnExtension](self, cls: type[E], value: E | None) -> None:
        """Replace the extension that is an instance of `cls`, or remove it if `value` is None."""
        others = self.extensions and tuple([e for e in self.extensions if not isinstance(e, cls)])
        self.extensions = others if value is None else (*others, value)

    def derive_extensions(
        self, relation: Relation, index: int | None = None
    ) -> tuple[TurnExtension, ...]:
        """Return the extensions for a turn or group that this one causes."""
        derived: tuple[TurnExtension, ...] = ()
        for extension in self.extensions:
            if (child := extension.derive_extension(relation, index)) is not None:
                derived += (child,)
        return derived


class Turn(Extensible, eq=False):
    """A message and its execution. It is queued, then started, then done; or done unstarted."""

    cell: Cell[Any]
    handler: Handler
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    context: Context
    id: int
    observers: tuple[OnEvent, ...]
    is_awaited: bool
    """A caller receives its failure, so the failure need not be logged."""
    sender_id: int = 0
    origin_id: int = 0
    """The first turn of the chain of asks and forks that this one belongs to."""
    stream_buffer: StreamBuffer | None = None
    stops_actor: bool = False
    task: asyncio.Task[None] | None = None
    is_queued: bool = False
    has_started: bool = False
    is_done: bool = False
    result: Any = None
    error: BaseException | None = None
    cancel_reason: BaseException | None = None
    """Set when the turn is cancelled. It becomes `error` if the handler does not suppress that."""
    waits: set[Wait[Turn]] | None = None
    """What this turn waits for."""
    done_futures: list[asyncio.Future[None]] | None = None
    on_done: Callable[[Turn], None] | None = None

    @property
    def actor(self) -> Any:
        """The actor's current instance."""
        return self.cell.actor

    @property
    def address(self) -> str:
        """The actor's address."""
        return self.cell.address

    @property
    def method_name(self) -> str:
        """The handler's name."""
        return self.handler.name

    def __repr__(self) -> str:
        return f"{self.cell.address}.{self.handler.name}"

    def publish_event(self, event_type: type[Event], *fields: Any) -> None:
        """Send an event to the observers. Check `observers` first if the fields are costly."""
        if self.observers:
            event = event_type(self.cell.address, self.id, time.time(), *fields)
            for observer in self.observers:
                observer(event)

    async def emit_text(self, text: str) -> None:
        """Send text to the observers and to the stream, waiting if the stream's buffer is full."""
        if self.observers:
            self.publish_event(Text, text)
        if self.stream_buffer is not None and self.stream_buffer.put(text):
            await self.stream_buffer.wait_until_drained()

    # Execution.

    def start(self) -> None:
        """Run the handler on a new task."""
        run = self._run()
        # A task that is cancelled before its first step never enters its coroutine, and the turn
        # would never complete. So advance the coroutine into its `try` block first.
        run.send(None)
        # Not `create_task`: an eager task factory would run the turn on its sender's stack.
        self.task = asyncio.Task(run, loop=self.cell.runtime.loop, context=self.context)

    async def _run(self) -> None:
        try:
            await _yield_to_loop()
            current_turn.set(self)
            self.has_started = True
            if self.observers:
                self.publish_event(TurnStarted, self.handler.name, self.sender_id)
            result = self.handler.function(self.cell.actor, *self.args, **self.kwargs)
            self.result = await result if type(result) is CoroutineType else result
        except asyncio.CancelledError as cancellation:
            if self.cancel_reason is None:
                self.error = Interrupted(f"{self} was cancelled from inside its own handler.")
                self.error.__cause__ = cancellation
            else:
                self.error = self.cancel_reason
        except GeneratorExit:
            raise
        except BaseException as error:
            self.error = error
        if self.waits:
            with suppress(asyncio.CancelledError):
                await self.close_groups()
        if self.stops_actor and not self.cell.can_stop_immediately and not self.is_done:
            await self.cell.shut_down_instance()
        if self.observers and self.has_started:
            self.publish_event(TurnEnded, self.error)
        if not self.is_done:  # It is done already if a stop timed out waiting for it.
            self.cell.finish_turn(self)
        if not self.is_awaited and isinstance(self.error, KeyboardInterrupt | SystemExit):
            raise self.error

    def mark_done(self) -> None:
        """Complete the turn with its current `result` or `error`, and wake its waiters."""
        self.is_done = True
        # The context refers to this turn, and a reference cycle would delay freeing both.
        self.task = self.context = None  # type: ignore[assignment]
        if self.done_futures:
            wake_all(self.done_futures)
        if self.on_done is not None:
            self.on_done(self)
        if self.stream_buffer is not None:
            self.stream_buffer.wake_reader()

    def cancel(self, reason: BaseException | None = None) -> None:
        """Remove the turn from the mailbox, or cancel its task.

        Args:
            reason: The error for the asker. None means that no caller awaits the result.
        """
        if self.is_done:
            return
        if reason is None:
            self.is_awaited = False
        self.cancel_reason = self.cancel_reason or reason or Abandoned(f"{self} was cancelled.")
        if self.task is not None:
            self.task.cancel()
            return
        if self.is_queued:
            assert self.cell.mailbox is not None
            self.cell.mailbox.remove_message(self)
        self.error = self.cancel_reason
        self.mark_done()

    async def close_groups(self) -> None:
        """Cancel the forks and streams of this turn's groups, and wait for their cleanup."""
        await cancel_turns([t for wait in self.waits or () if wait.owns_turns for t in wait.turns])

    async def cancel_forks(self) -> None:
        """Cancel the forks that this turn started outside any group, and wait for their cleanup."""
        turns = (child.turn for child in self.cell.children or ())
        await cancel_turns([t for t in turns if t and t.stops_actor and t.sender_id == self.id])

    # Waiting for this turn.

    def get_result(self) -> Any:
        """Return the result of the completed turn, or raise its error."""
        if self.error is not None:
            raise self.error
        return self.result

    def create_done_future(self) -> asyncio.Future[None]:
        """Return a new future that completes with the turn. Cancelling it leaves the turn alone."""
        future = self.cell.runtime.loop.create_future()
        if self.is_done:
            future.set_result(None)
        elif self.done_futures is None:
            self.done_futures = [future]
        else:
            self.done_futures.append(future)
        return future

    async def wait(self) -> None:
        """Wait until the turn is done, or raise `Deadlock`."""
        future = self.create_done_future()
        try:
            await self.wait_for_progress(future, is_candidate=True)
        finally:
            if self.done_futures and future in self.done_futures:
                self.done_futures.remove(future)

    async def wait_for_result(self, *, may_finish_first: bool = False) -> Any:
        """Return the result. If the caller is cancelled, cancel the turn and await its cleanup.

        Args:
            may_finish_first: The turn's task is scheduled just before the caller's and may never
                suspend, so yielding once can save a future and a loop iteration.
        """
        if not self.is_done:
            try:
                if may_finish_first and self.task is not None:
                    await _yield_to_loop()
                if not self.is_done:
                    await self.wait_for_progress(self.create_done_future())
            except asyncio.CancelledError, Deadlock:
                await cancel_turns([self])
                raise
        return self.get_result()

    def wait_for_progress(
        self, future: asyncio.Future[None], *, is_candidate: bool = False
    ) -> Awaitable[None]:
        """Await a future that this turn completes, recording that the caller depends on this turn.

        Args:
            future: Completed when this turn has made the progress that the caller needs.
            is_candidate: Whether the deadlock detector may fail this wait even if the turn is
                running. A wait for a queued turn is always a candidate.

        Raises:
            Deadlock: The wait is part of a cycle.
        """
        if (waits := _get_caller_waits(self)) is None:
            return future
        wait = Wait((self,), asyncio.current_task(), future)
        is_candidate = is_candidate or not self.task
        return self.cell.runtime.detector.await_tracked(wait, waits, is_candidate=is_candidate)

    # What this turn waits for.

    def ensure_waits(self) -> set[Wait[Turn]]:
        """Return `waits`, creating the set on first use."""
        if self.waits is None:
            self.waits = set()
        return self.waits

    async def wait_for_any(self, future: asyncio.Future[Any], turns: Collection[Turn]) -> None:
        """Await a future that any of `turns` may complete, or raise `Deadlock` if none can."""
        wait = Wait(turns, asyncio.current_task(), future, needs_any=True)
        await self.cell.runtime.detector.await_tracked(wait, self.ensure_waits(), is_candidate=True)

    def list_dependencies(self) -> list[Hashable]:
        """Return the turns and waits that must all make progress before this turn can."""
        if self.is_done:
            return []
        if self.is_queued:
            return [self.cell.turn] if self.cell.turn else []
        waits: list[Hashable] = [wait for wait in self.waits or () if wait.is_blocking(self.task)]
        if self.stream_buffer is not None:
            waits += self.stream_buffer.list_reader_waits()
        return waits

    def iter_blockers(self) -> Iterator[Turn]:
        """Yield the turns that must each make progress before this turn can."""
        if self.is_queued and self.cell.turn:
            yield self.cell.turn
        for wait in self.waits or ():
            if wait.is_blocking(self.task) and not (wait.needs_any and len(wait.turns) > 1):
                yield from wait.turns

    def is_blocked_by_reader(self) -> bool:
        """Return whether the turn waits for the reader of its stream."""
        return bool(self.stream_buffer and self.stream_buffer.get_blocking_reader())


async def cancel_turns(turns: Iterable[Turn]) -> None:
    """Cancel each turn once and wait for its cleanup. A further cancellation is forwarded."""
    turns = list(turns)
    for turn in turns:
        if turn.cancel_reason is None:
            turn.cancel()
    if not (running := [turn for turn in turns if not turn.is_done]):
        return

    def cancel_again() -> None:
        for turn in running:
            turn.cancel()

    all_done = asyncio.gather(*(turn.create_done_future() for turn in running))
    # The detector must see this wait, because the cleanup may ask the caller's actor.
    wait = Wait(running, asyncio.current_task(), all_done)
    waits = _get_caller_waits(running[0])
    waits = set() if waits is None else waits
    waits.add(wait)
    try:
        await wait_shielded(all_done, cancel_again)
    finally:
        waits.discard(wait)


def _get_caller_waits(awaited: Turn) -> set[Wait[Turn]] | None:
    """Return the waits of the current turn or stream reader. Other tasks cannot be in a cycle."""
    if (caller := current_turn.get()) is not None and not caller.is_done:
        return caller.ensure_waits()
    reader_waits = awaited.cell.runtime.detector.reader_waits
    task = asyncio.current_task() if reader_waits else None
    return None if task is None else reader_waits.get(task)


@coroutine
def _yield_to_loop() -> Generator[None]:
    yield
