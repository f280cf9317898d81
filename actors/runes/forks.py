"""Runes that run definitions in new strands and wait for their results."""

from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from itertools import islice
from types import GeneratorType
from typing import Any, Protocol, overload

from msgspec import Struct

from sennit.runtime import OnEvent, Runtime, observe
from sennit.runtime.lowlevel import (
    ForkGroup,
    Turn,
    start_fork,
)

from ..awaitables import Definition, Rune, discard_definition, rune
from ..content.conversation import EMPTY_CONVERSATION
from ..content.messages import Message, as_message
from ..middleware.race import Race
from ..models.model import ModelLike, as_model
from ..strands.state import StrandState
from ..strands.strand import (
    Strand,
    find_strand_turn,
    get_current_strand,
    run_definition,
    run_keyed_definition,
    wait_for_strand_idle,
)

_MAX_NOTED_FAILURES = 10

# No argument may match two overloads. A coroutine's type contains `Any`, so mypy would infer `Any`.
type _SixOrMore[T] = tuple[T, T, T, T, T, T, *tuple[T, ...]]


class _List[T](Protocol):
    def __iter__(self) -> Iterator[T]: ...
    def reverse(self) -> None: ...


class CatchResult[T](Struct, frozen=True):
    """The outcome of `L.catch`.

    Attributes:
        ok: Whether the definition succeeded.
        resolved: Its result, if it succeeded.
        rejected: Its exception, if it failed.
    """

    ok: bool
    resolved: T | None = None
    rejected: Exception | None = None


@rune
async def run[T](
    definition: Definition[T],
    *,
    model: ModelLike | None = None,
    messages: Iterable[Message | Mapping[str, Any]] = (),
    on_event: OnEvent | None = None,
    runtime: Runtime | None = None,
    key: str | None = None,
) -> T:
    """Run a definition as a new conversation.

    Args:
        definition: A coroutine, a generator, a rune, or a function that returns one.
        model: The conversation's model.
        messages: The messages that it starts with.
        on_event: An observer of this run's events.
        runtime: The runtime to use. The default is `Runtime.current()`.
        key: Records the run in the store, so that running it again with this key resumes it.

    Returns:
        The definition's result.

    Raises:
        Diverged: A resumed run does not match its journal.
        Exception: Whatever the definition raised.
    """
    try:
        conversation = EMPTY_CONVERSATION
        if messages:
            conversation = conversation.extend(map(as_message, messages))
        strand = Strand(StrandState(conversation, None if model is None else as_model(model)))
        runtime = runtime or Runtime.current()
        message = (
            (run_definition, definition) if key is None else (run_keyed_definition, definition, key)
        )
        result: T
        if on_event is None:
            result = await start_fork(runtime, strand, *message).wait_for_result()
        else:
            async with observe(on_event):
                result = await start_fork(runtime, strand, *message).wait_for_result()
    except BaseException:
        discard_definition(definition)
        raise
    return result


@overload
def all[T, T2](
    definitions: tuple[Definition[T], Definition[T2]], *, limit: int | None = None
) -> Rune[tuple[T, T2]]: ...
@overload
def all[T, T2, T3](
    definitions: tuple[Definition[T], Definition[T2], Definition[T3]], *, limit: int | None = None
) -> Rune[tuple[T, T2, T3]]: ...
@overload
def all[T, T2, T3, T4](
    definitions: tuple[Definition[T], Definition[T2], Definition[T3], Definition[T4]],
    *,
    limit: int | None = None,
) -> Rune[tuple[T, T2, T3, T4]]: ...
@overload
def all[T, T2, T3, T4, T5](
    definitions: tuple[
        Definition[T], Definition[T2], Definition[T3], Definition[T4], Definition[T5]
    ],
    *,
    limit: int | None = None,
) -> Rune[tuple[T, T2, T3, T4, T5]]: ...
@overload
def all[T](
    definitions: tuple[Definition[T]] | _SixOrMore[Definition[T]], *, limit: int | None = None
) -> Rune[tuple[T, ...]]: ...
@overload
def all[K, T](
    definitions: Mapping[K, Definition[T]], *, limit: int | None = None
) -> Rune[dict[K, T]]: ...
@overload
def all[T](
    definitions: _List[Definition[T]] | Iterator[Definition[T]], *, limit: int | None = None
) -> Rune[list[T]]: ...
@rune
async def all(definitions: Any, *, limit: int | None = None) -> Any:
    """Run each definition in a fork, concurrently.

    Args:
        definitions: A tuple, list, dict or iterator of definitions.
        limit: The maximum number of forks that run at once.

    Returns:
        The results, as a tuple for a tuple, a dict for a dict, and otherwise a list.

    Raises:
        Exception: The first failure, once the other forks have been cancelled and have ended.
    """
    definition_list = _list_definitions(definitions)
    try:
        if find_strand_turn() is None:
            results = await run(partial(_gather_results, definition_list, limit))
        else:
            results = await _gather_results(definition_list, limit)
    except BaseException:
        for definition in definition_list:
            discard_definition(definition)
        raise
    if isinstance(definitions, Mapping):
        return dict(zip(definitions, results, strict=True))
    return tuple(results) if isinstance(definitions, tuple) else results


@overload
def strand[T](definition: Definition[T]) -> Rune[T]: ...
@overload
def strand[T, T2](definition: tuple[Definition[T], Definition[T2]]) -> Rune[tuple[T, T2]]: ...
@overload
def strand[T, T2, T3](
    definition: tuple[Definition[T], Definition[T2], Definition[T3]],
) -> Rune[tuple[T, T2, T3]]: ...
@overload
def strand[K, T](definition: Mapping[K, Definition[T]]) -> Rune[dict[K, T]]: ...
@overload
def strand[T](definition: _List[Definition[T]]) -> Rune[list[T]]: ...
@rune
async def strand(definition: Any) -> Any:
    """Run a definition in a fork, which leaves this conversation unchanged.

    Args:
        definition: A definition, or a collection of them as for `L.all`.

    Returns:
        The definition's result.

    Raises:
        Exception: Whatever the definition raised.
    """
    if isinstance(definition, tuple | list | Mapping | map) or (
        isinstance(definition, GeneratorType) and definition.__name__ == "<genexpr>"
    ):
        return await all(definition)
    if find_strand_turn() is None:
        return await run(definition)
    return (await all([definition]))[0]


@rune
async def catch[T](definition: Definition[T]) -> CatchResult[T]:
    """Run a definition in a fork, and capture its exception. Cancellation is not captured.

    Args:
        definition: The definition.

    Returns:
        Its result or its exception.
    """
    get_current_strand()
    try:
        return CatchResult(True, await strand(definition))
    except Exception as error:
        return CatchResult(False, None, error)


@rune
async def race[T](definitions: Iterable[Definition[T]] | Mapping[Any, Definition[T]]) -> T:
    """Run each definition in a fork until one succeeds, and cancel the others.

    Args:
        definitions: At least one definition.

    Returns:
        The first successful result.

    Raises:
        ValueError: `definitions` is empty.
        Exception: The first failure, if all of them fail.
    """
    definition_list = _list_definitions(definitions)
    try:
        _, state = await wait_for_strand_idle()
        if not definition_list:
            raise ValueError(f"`definitions` must have at least 1 item, got {definitions!r}.")
        race, failures = Race(state, len(definition_list)), []
        indexes = await race.list_indexes_to_start()
        try:
            turns = {
                fork_strand(race.group, state, race.meter_fork(definition_list[i], i), i): i
                for i in indexes
            }
            while race.group and (turn := await race.group.wait_for_next()).error is not None:
                failures.append(turn.error)
            await race.wait_for_losers()
        finally:
            await race.group.aclose()
        if turn.error is None:
            await race.finish_race(turns[turn])
            result: T = turn.result
            return result
    finally:
        for definition in definition_list:
            discard_definition(definition)
    for failure in failures[1 : 1 + _MAX_NOTED_FAILURES]:
        failures[0].add_note(f"Another branch of the race failed with {failure!r}.")
    raise failures[0]


def fork_strand(
    group: ForkGroup, state: StrandState, definition: Definition[Any], index: int
) -> Turn:
    """Start a definition in a fork of the strand with this state."""
    state.conversation.fork_count += 1
    return group.start_fork(Strand(state.copy_for_fork()), run_definition, definition, index=index)


def validate_limit(limit: int) -> int:
    """Return `limit`, or raise `ValueError` if it is less than 1."""
    if limit < 1:
        raise ValueError(f"`limit` must be at least 1, got {limit!r}.")
    return limit


def _list_definitions(definitions: Any) -> list[Any]:
    if isinstance(definitions, Rune | str) or not isinstance(definitions, Iterable):
        discard_definition(definitions)
        raise TypeError(
            f"`definitions` must be a tuple, list or dict, got {type(definitions).__name__}. "
            "For a single definition, use `L.strand`."
        )
    items = list(definitions.values() if isinstance(definitions, Mapping) else definitions)
    if len(items) > 1 and items[0] is items[1] and not callable(items[0]):
        discard_definition(items[0])
        raise TypeError(
            "A rune or coroutine can run only once. Create one for each fork, or pass a function."
        )
    return items


async def _gather_results(definitions: list[Any], limit: int | None) -> list[Any]:
    state = (await wait_for_strand_idle())[1].copy_for_fork()
    group, unstarted = ForkGroup(), enumerate(definitions)
    indexes: dict[Turn, int] = {}
    results: list[Any] = [None] * len(definitions)
    try:
        for index, definition in islice(
            unstarted, None if limit is None else validate_limit(limit)
        ):
            indexes[fork_strand(group, state, definition, index)] = index
        while indexes:
            turn = await group.wait_for_next()
            results[indexes.pop(turn)] = turn.get_result()
            for index, definition in islice(unstarted, 1):
                indexes[fork_strand(group, state, definition, index)] = index
    finally:
        await group.aclose()
    return results
