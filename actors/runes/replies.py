"""Runes that request a reply from the strand's model."""

from collections.abc import Iterable
from enum import Enum
from typing import Any, Literal, TypedDict, Unpack, overload

from ..awaitables import Rune, rune
from ..inference.loop import Inference
from ..models.output_schema import get_output_schema
from ..strands.strand import get_strand_if_idle, wait_for_strand_idle


class ReplyOptions(TypedDict, total=False):
    """The keyword arguments of every rune that requests a reply.

    Attributes:
        temp: The sampling temperature.
        max_tokens: The maximum number of output tokens for each call.
        max_steps: The maximum number of rounds of tool calls.
        retries: How often the model is told why its reply does not match the output type.
    """

    temp: float | None
    max_tokens: int | None
    max_steps: int
    retries: int


@overload
def assistant(type_: None = None, /, **options: Unpack[ReplyOptions]) -> Rune[str]: ...
@overload
def assistant[T](type_: type[T], /, **options: Unpack[ReplyOptions]) -> Rune[T]: ...
@overload
def assistant(type_: object, /, **options: Unpack[ReplyOptions]) -> Rune[Any]: ...
@rune
async def assistant(type_: Any = None, /, **options: Unpack[ReplyOptions]) -> Any:
    """Call the model, run the tools that it requests, and append its reply.

    Args:
        type_: The type that the reply must match, or None for text.
        **options: `temp`, `max_tokens`, `max_steps` and `retries`.

    Returns:
        The reply's text, or its validated value.

    Raises:
        ModelError: The call failed, or the reply was truncated, refused or invalid.
        BudgetExceeded: A call could cost more than a budget has left.
        StrandError: There is no strand or no model, or another inference is in progress.
    """
    inference = Inference(*(get_strand_if_idle() or await wait_for_strand_idle(for_writing=True)))
    return await inference.run(None if type_ is None else get_output_schema(type_), **options)


@overload
def infer(type_: None = None, /, **options: Unpack[ReplyOptions]) -> Rune[str]: ...
@overload
def infer[T](type_: type[T], /, **options: Unpack[ReplyOptions]) -> Rune[T]: ...
@overload
def infer(type_: object, /, **options: Unpack[ReplyOptions]) -> Rune[Any]: ...
@rune
async def infer(type_: Any = None, /, **options: Unpack[ReplyOptions]) -> Any:
    """Like `L.assistant`, but leave the conversation unchanged.

    Args:
        type_: The type that the reply must match, or None for text.
        **options: `temp`, `max_tokens`, `max_steps` and `retries`.

    Returns:
        The reply's text, or its validated value.

    Raises:
        SennitError: As for `L.assistant`.
    """
    inference = Inference(*await wait_for_strand_idle(for_writing=True), appends=False)
    return await inference.run(None if type_ is None else get_output_schema(type_), **options)


def boolean(**options: Unpack[ReplyOptions]) -> Rune[bool]:
    """Request a reply that is a boolean. This is `L.assistant(bool)`.

    Args:
        **options: `temp`, `max_tokens`, `max_steps` and `retries`.

    Returns:
        A rune that gives the value, and raises what `L.assistant` raises.
    """
    return assistant(bool, **options)


def integer(**options: Unpack[ReplyOptions]) -> Rune[int]:
    """Request a reply that is an integer. This is `L.assistant(int)`.

    Args:
        **options: `temp`, `max_tokens`, `max_steps` and `retries`.

    Returns:
        A rune that gives the value, and raises what `L.assistant` raises.
    """
    return assistant(int, **options)


def number(**options: Unpack[ReplyOptions]) -> Rune[float]:
    """Request a reply that is a number. This is `L.assistant(float)`.

    Args:
        **options: `temp`, `max_tokens`, `max_steps` and `retries`.

    Returns:
        A rune that gives the value, and raises what `L.assistant` raises.
    """
    return assistant(float, **options)


def string(**options: Unpack[ReplyOptions]) -> Rune[str]:
    """Request a reply that is a JSON string. This is `L.assistant(str)`.

    Args:
        **options: `temp`, `max_tokens`, `max_steps` and `retries`.

    Returns:
        A rune that gives the value, and raises what `L.assistant` raises.
    """
    return assistant(str, **options)


@overload
def enum[E: Enum](choices: type[E], /, **options: Unpack[ReplyOptions]) -> Rune[E]: ...
@overload
def enum(choice: str, /, *choices: str, **options: Unpack[ReplyOptions]) -> Rune[str]: ...
@overload
def enum[T](choices: Iterable[T], /, **options: Unpack[ReplyOptions]) -> Rune[T]: ...
def enum(first: Any, /, *rest: Any, **options: Unpack[ReplyOptions]) -> Rune[Any]:
    """Like `L.assistant`, for a reply that is one of several values.

    Args:
        first: An `Enum` class, an iterable of values, or the first value.
        *rest: The other values.
        **options: `temp`, `max_tokens`, `max_steps` and `retries`.

    Returns:
        A rune that gives the chosen value or member.

    Raises:
        ValueError: There are no values.
    """
    if isinstance(first, type):
        return assistant(first, **options)
    choices = (first, *rest) if isinstance(first, str | int) else tuple(first)
    if not choices:
        raise ValueError(f"`choices` must have at least 1 value, got {first!r}.")
    return assistant(Literal[choices], **options)
