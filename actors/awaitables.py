"""Runes: operations that support both `await rune` and `yield from rune`."""

from collections.abc import Awaitable, Callable, Coroutine, Generator
from functools import wraps
from types import AsyncGeneratorType, CoroutineType, GeneratorType, coroutine
from typing import Any, override

type Definition[T] = (
    Awaitable[T] | Generator[Any, Any, T] | Callable[[], Awaitable[T] | Generator[Any, Any, T]]
)


class Rune[T](Coroutine[Any, Any, T]):
    """An operation on a strand: a coroutine that a generator can also `yield from`.

    Args:
        coroutine: The coroutine that implements the operation.
    """

    __slots__ = ("coroutine",)

    def __init__(self, coroutine: Coroutine[Any, Any, T]) -> None:
        self.coroutine = coroutine

    def __await__(self) -> Generator[Any, Any, T]:
        return self.coroutine.__await__()

    def __iter__(self) -> Generator[Any, Any, T]:
        return self.coroutine.__await__()

    @override
    def send(self, value: Any) -> Any:
        return self.coroutine.send(value)

    @override
    def throw(self, *error: Any) -> Any:
        return self.coroutine.throw(*error)

    @override
    def close(self) -> None:
        self.coroutine.close()

    def __str__(self) -> str:
        raise TypeError("A rune must be awaited before its result can be converted to a string.")


class Setting[T](Rune[T]):
    """A rune that changes a setting: permanently if awaited, or for the scope of a `with` block.

    Args:
        name: The name shown in the "never awaited" warning.
        apply: Applies the setting. It receives whether the change is permanent, and returns the
            rune's result and a function that reverts the change.
        prepare: Awaited after a permanent change is applied.
    """

    __slots__ = ("_apply", "_revert")

    def __init__(
        self,
        name: str,
        apply: Callable[[bool], tuple[T, Callable[[], None]]],
        prepare: Callable[[], Awaitable[None]] | None = None,
    ) -> None:
        async def apply_permanently() -> T:
            value, _ = apply(True)
            if prepare is not None:
                await prepare()
            return value

        apply_permanently.__qualname__ = name
        super().__init__(apply_permanently())
        self._apply = apply

    def __enter__(self) -> T:
        self.close()
        value, self._revert = self._apply(False)
        return value

    def __exit__(self, *_: object) -> None:
        self._revert()

    async def __aenter__(self) -> T:
        return self.__enter__()

    async def __aexit__(self, *_: object) -> None:
        self._revert()


def rune[**P, T](function: Callable[P, Coroutine[Any, Any, T]]) -> Callable[P, Rune[T]]:
    """Decorate a coroutine function so that it returns a `Rune`."""
    function.__qualname__ = f"L.{function.__name__}"  # Shown in the "never awaited" warning.

    @wraps(function)
    def create_rune(*args: P.args, **kwargs: P.kwargs) -> Rune[T]:
        return Rune(function(*args, **kwargs))

    return create_rune


def to_awaitable[T](definition: Definition[T]) -> Awaitable[T]:
    """Convert `definition` to an awaitable, calling it first if it is a function."""
    result: Any = definition() if callable(definition) else definition
    if type(result) is CoroutineType:
        return result
    if type(result) is Rune:
        return result.coroutine
    if type(result) is GeneratorType:
        return _run_generator(result)
    if isinstance(result, Awaitable):
        return result
    hint = " In an `async def`, await runes instead." if type(result) is AsyncGeneratorType else ""
    raise TypeError(
        "`definition` must be a coroutine, a generator, a rune, or a function that returns one, "
        f"got {type(result).__name__}.{hint}"
    )


def discard_definition(definition: object) -> None:
    """Close `definition` if it has not started, to suppress the "never awaited" warning."""
    if isinstance(definition, Rune):
        definition = definition.coroutine
    if isinstance(definition, CoroutineType) and not (
        definition.cr_running or definition.cr_suspended
    ):
        definition.close()


@coroutine
def _run_generator[T](generator: Generator[Any, Any, T]) -> Generator[Any, Any, T]:
    """Delegate to `generator`, raising `TypeError` in it if it yields a rune without `from`."""
    resume: Callable[[Any], Any] = generator.send
    value: Any = None
    while True:
        try:
            yielded = resume(value)
        except StopIteration as stop:
            return stop.value  # type: ignore[no-any-return]
        if yielded is not None and not hasattr(yielded, "add_done_callback"):
            discard_definition(yielded)
            resume, value = generator.throw, TypeError("A rune requires `yield from`, got `yield`.")
            continue
        try:
            resume, value = generator.send, (yield yielded)
        except BaseException as error:
            resume, value = generator.throw, error
