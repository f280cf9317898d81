"""Runes that return async iterators: `L.stream` over text chunks, and `L.each` over results."""

import asyncio
import warnings
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Generator, Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, ClassVar, Self, Unpack, override

from sennit.runtime import Interrupted
from sennit.runtime.lowlevel import (
    ForkGroup,
    Series,
    StreamBuffer,
    Turn,
    choose_once,
    get_journal_scope,
    require_current_turn,
    set_journal_scope,
    stored_as,
)

from ..awaitables import Definition, Rune, discard_definition
from ..errors import StrandError
from ..inference.loop import Inference
from ..strands.state import StrandState
from ..strands.strand import find_strand_turn, wait_for_strand_idle
from .forks import fork_strand, validate_limit
from .replies import ReplyOptions

_DEFAULT_LIMIT = 64
_RECORDED_ORDER_PAGE_SIZE = 256


def stream(**options: Unpack[ReplyOptions]) -> TextStream:
    """Like `L.assistant()`, but give the reply's text in chunks.

    If the reader stops early, the text that it has read stays in the conversation.

    Args:
        **options: `temp`, `max_tokens` and `max_steps`.

    Returns:
        An async iterator of text chunks. Reading it raises what `L.assistant` raises.
    """
    return TextStream(options)


def each[T](
    definitions: Iterable[Definition[T]] | AsyncIterable[Definition[T]],
    *,
    limit: int = _DEFAULT_LIMIT,
) -> ResultIterator[T]:
    """Run each definition in a fork, and give the results in the order in which they finish.

    A failure cancels the other forks and is raised. To continue, wrap definitions in `L.catch`.

    Args:
        definitions: An iterable or async iterable of any length, which is read lazily.
        limit: The maximum number of forks that are running or whose results are unread.

    Returns:
        An async iterator of the results.

    Raises:
        ValueError: `limit` is less than 1.
    """
    return ResultIterator(definitions, limit)


class StrandIterator[T](ABC):
    """An async iterator that belongs to the strand that created it.

    Use `async for` or, in a generator, `yield from iterator.read()` until that returns None.
    Leaving a loop over the iterator, or dropping the iterator, closes it.
    """

    _rune_name: ClassVar[str]
    _modifies_conversation: ClassVar[bool] = False
    _has_started = True  # If `__init__` raises, the finalizer must not warn.

    def __init__(self) -> None:
        self._owner = find_strand_turn()
        self._has_started = False

    def __del__(self) -> None:
        if self._has_started:
            self.schedule_close()
        else:
            warnings.warn(f"{self._rune_name} was never read", RuntimeWarning, stacklevel=2)

    def __await__(self) -> Generator[Any, Any, Self]:
        return self.__aenter__().__await__()

    def __iter__(self) -> Generator[Any, Any, Self]:
        return self.__await__()

    async def __aenter__(self) -> Self:
        if not self._has_started:
            self._has_started = True
            if self._owner is not None and self._owner.is_done:
                raise self._create_ended_error()
            turn, state = await wait_for_strand_idle(for_writing=self._modifies_conversation)
            if self._owner not in (None, turn):
                raise StrandError(
                    f"{self._rune_name} must be started in the strand that created it. "
                    "Await it there first."
                )
            self._owner = turn
            self._start_source(turn, state)
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    def __aiter__(self) -> AsyncIterator[T]:
        return _ClosingIterator(self)

    @abstractmethod
    async def __anext__(self) -> T: ...

    def read(self, end: Any = None) -> Rune[T | Any]:
        """Return a rune that gives the next item, or `end` when there are no more."""

        async def read() -> Any:
            return await anext(self, end)

        return Rune(read())

    def close(self) -> Rune[None]:
        """Return `aclose()` as a rune."""
        return Rune(self.aclose())

    @abstractmethod
    async def aclose(self) -> None:
        """Cancel the work in progress, and wait for its cleanup."""

    @abstractmethod
    def schedule_close(self) -> None:
        """Start closing without waiting. A finalizer may call this, from any thread."""

    @abstractmethod
    def _start_source(self, turn: Turn, state: StrandState) -> None: ...

    def _create_ended_error(self) -> StrandError:
        return StrandError(
            f"This {self._rune_name} ended with its strand. Read it inside the strand and return "
            "the result, or define an Agent and use `ref.stream(…)`."
        )


class _ClosingIterator[T]:
    """Only the `async for` refers to this, so `break` finalizes it immediately."""

    def __init__(self, iterator: StrandIterator[T]) -> None:
        self._iterator = iterator

    def __del__(self) -> None:
        self._iterator.schedule_close()

    def __aiter__(self) -> Self:
        return self

    def __anext__(self) -> Awaitable[T]:
        return self._iterator.__anext__()


class TextStream(StrandIterator[str]):
    """The text chunks of an inference that runs concurrently with its reader."""

    _rune_name = "L.stream"
    _modifies_conversation = True
    _buffer: StreamBuffer | None = None
    _owner_buffer: StreamBuffer | None = None
    """The buffer of the reading turn's own stream, to which each chunk is forwarded."""

    def __init__(self, options: ReplyOptions) -> None:
        super().__init__()
        self._options = options

    @override
    async def __anext__(self) -> str:
        buffer = self._buffer
        if buffer is None or not buffer.items:
            buffer = await self._wait_for_chunk()
        text = buffer.items.popleft()
        assert isinstance(text, str)
        if self._owner_buffer is not None and self._owner_buffer.put(text):
            await self._owner_buffer.wait_until_drained()
        return text

    @override
    async def aclose(self) -> None:
        self._has_started = True
        if self._buffer is not None:
            await self._buffer.aclose()

    @override
    def schedule_close(self) -> None:
        if self._buffer is not None:
            self._buffer.close()

    async def _wait_for_chunk(self) -> StreamBuffer:
        await self.__aenter__()
        if self._buffer is None or self._buffer.is_closed:
            raise StrandError("This L.stream is closed and cannot be read.")
        try:
            has_chunk = await self._buffer.wait_for_items()
        except Interrupted:
            raise self._create_ended_error() from None
        if not has_chunk:
            raise StopAsyncIteration
        return self._buffer

    @override
    def _start_source(self, turn: Turn, state: StrandState) -> None:
        Inference(turn, state)  # Without a model, this raises now and not at the first read.
        options = self._options
        writer = ForkGroup().start_concurrent_turn(
            lambda: Inference(require_current_turn(), state).run(None, **options)
        )
        self._buffer = state.stream_buffer = writer.stream_buffer = StreamBuffer(writer)
        self._owner_buffer = turn.stream_buffer


@stored_as("sennit.actors.runes.results:Results")
class ResultIterator[T](StrandIterator[T]):
    """The results of many forks, in the order in which they finish."""

    _rune_name = "L.each"
    _group: ForkGroup | None = None

    def __init__(
        self, definitions: Iterable[Definition[T]] | AsyncIterable[Definition[T]], limit: int
    ) -> None:
        self._limit = validate_limit(limit)
        self._source: Iterator[Any] | AsyncIterator[Any] | None = (
            aiter(definitions) if isinstance(definitions, AsyncIterable) else iter(definitions)
        )
        self._eager_definitions = definitions if isinstance(definitions, list | tuple) else ()
        self._is_closed = False
        self._started_count = self._returned_count = 0
        self._expected_index = -1
        """In a replay: the fork whose result was returned next."""
        self._capacity_available = asyncio.Event()
        self._has_more_recorded = True
        self._recorded_order: deque[int] = deque()
        self._indexes: dict[Turn, int] = {}
        self._finished: dict[int, Turn] = {}
        super().__init__()

    @override
    async def __anext__(self) -> T:
        await self.__aenter__()
        if self._owner is not None and self._owner.is_done:
            raise self._create_ended_error()
        if self._is_closed or (group := self._group) is None:
            raise StrandError("This L.each is closed and cannot be read.")
        try:
            if (turn := await self._wait_for_next_fork(group)) is not None:
                result: T = turn.get_result()
                return result
        except BaseException:
            await self.aclose()
            raise
        raise StopAsyncIteration

    @override
    async def aclose(self) -> None:
        self._has_started = self._is_closed = True
        if self._group is not None:
            await self._group.aclose()
        for definition in self._list_created_definitions():
            discard_definition(definition)

    @override
    def schedule_close(self) -> None:
        is_exhausted = self._source is None and self._started_count == self._returned_count
        if self._is_closed or self._owner is None or is_exhausted:
            return
        self._is_closed = True
        cancel = partial(_cancel_forks, self._group, self._list_created_definitions())
        with suppress(RuntimeError):  # The loop is closed, so the forks have ended.
            self._owner.cell.runtime.loop.call_soon_threadsafe(cancel)

    @override
    def _start_source(self, turn: Turn, state: StrandState) -> None:
        self._fork_state = state.copy_for_fork()
        group = self._group = ForkGroup(needs_any=True)
        if (own_scope := get_journal_scope(turn)) is not None:
            own_scope.has_concurrent_children = True
        if isinstance(source := self._source, AsyncIterator):
            reader = group.start_concurrent_turn(partial(self._read_async_source, group, source))
            if (scope := get_journal_scope(group)) is not None:
                set_journal_scope(reader, scope.get_child(Series.ASYNC_SOURCE, 0))

    def _list_created_definitions(self) -> list[object]:
        """Return the coroutines that exist already, and would warn if they never started."""
        return [*self._eager_definitions, *(turn.args[0] for turn in self._indexes)]

    async def _wait_for_next_fork(self, group: ForkGroup) -> Turn | None:
        # The loop's body may depend on the order of results, so a replay reproduces it.
        choice = choose_once(group, "each", int, Series.COMPLETION_ORDER, self._returned_count)
        if self._has_more_recorded and not self._recorded_order:
            self._recorded_order.extend(await choice.load_sequence(_RECORDED_ORDER_PAGE_SIZE))
            self._has_more_recorded = len(self._recorded_order) == _RECORDED_ORDER_PAGE_SIZE
        expected = self._expected_index = (
            self._recorded_order.popleft() if self._recorded_order else -1
        )
        self._start_forks(group)
        while group and not (expected in self._finished if expected >= 0 else self._finished):
            if (turn := await group.wait_for_next()) in self._indexes:
                self._finished[self._indexes.pop(turn)] = turn
            else:
                turn.get_result()  # The async source is exhausted, or has failed.
        if not self._finished:
            return None
        index = expected if expected in self._finished else next(iter(self._finished))
        if index != expected:
            choice.record_value(index)
        self._returned_count += 1
        return self._finished.pop(index)

    def _has_capacity(self) -> bool:
        started = self._started_count
        return started - self._returned_count < self._limit or started <= self._expected_index

    def _start_forks(self, group: ForkGroup) -> None:
        self._capacity_available.set()
        while isinstance(self._source, Iterator) and self._has_capacity():
            if (definition := next(self._source, self)) is self:
                self._source = None
            else:
                self._start_fork(group, definition)

    async def _read_async_source(self, group: ForkGroup, source: AsyncIterator[Any]) -> None:
        """Run as a concurrent turn, since the source may wait for a result to be returned."""
        async for definition in source:
            self._start_fork(group, definition)
            while not self._has_capacity():
                self._capacity_available.clear()
                await self._capacity_available.wait()
        self._source = None

    def _start_fork(self, group: ForkGroup, definition: Any) -> None:
        index = self._started_count
        self._indexes[fork_strand(group, self._fork_state, definition, index)] = index
        self._started_count += 1


def _cancel_forks(group: ForkGroup | None, definitions: Iterable[object]) -> None:
    for turn in list(group.running if group else ()):
        if turn.cancel_reason is None:
            turn.cancel()
    for definition in definitions:
        discard_definition(definition)
