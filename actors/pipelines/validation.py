"""Validation of a pipeline's steps, which runs before the first billed model call."""

from collections.abc import Callable, Sequence
from typing import Any

from .answer_extraction import EXTRACTORS
from .model_resolver import ModelResolver
from .steps.generation import Aggregate, Propose, Rank, Refine, Synthesize, Vote
from .steps.transforms import Dropout, Filter, Map, Repeat, Sample, Take
from .steps.voting import Majority, SelfConsistency

MAX_NESTING = 32

_STEP_TYPES_WITH_FIELDS = (
    *(Propose, Synthesize, Aggregate, Vote, Refine, Rank),
    *(Dropout, Sample, Take, Filter, Map, Majority, SelfConsistency, Repeat),
)


def _is_integer(value: object) -> bool:
    return isinstance(value, int) and not isinstance(value, bool)


def _is_number(value: object) -> bool:
    return _is_integer(value) or isinstance(value, float)


def _is_positive_integer(value: Any) -> bool:
    return _is_integer(value) and value >= 1


def _is_none_or_non_negative(value: Any) -> bool:
    return value is None or (_is_number(value) and value >= 0)


def _is_non_empty_list(value: Any) -> bool:
    return type(value) in (list, tuple) and len(value) > 0


# Maps each field name to its predicate and to the description of a valid value.
_FIELD_RULES: dict[str, tuple[Callable[[Any], bool], str]] = {
    "agents": (_is_non_empty_list, "a list of at least one agent"),
    "agent": (lambda value: not isinstance(value, list | tuple), "one agent, not a list"),
    "steps": (_is_non_empty_list, "a list of at least one step"),
    "prompt": (lambda value: isinstance(value, str), "a string"),
    "temp": (_is_none_or_non_negative, "a number of at least 0"),
    "max_tokens": (_is_positive_integer, "a positive integer"),
    "n": (lambda value: _is_integer(value) and value >= 0, "an integer of at least 0"),
    "limit": (_is_positive_integer, "a positive integer"),
    "rate": (lambda value: _is_number(value) and 0 <= value <= 1, "a probability from 0 to 1"),
    "fn": (callable, "a function"),
    "until": (lambda value: value is None or callable(value), "a function"),
    "extract": (
        lambda value: callable(value) or value in [*EXTRACTORS],
        f"a function or one of {[*EXTRACTORS]}",
    ),
    "quorum": (lambda value: value is None or _is_positive_integer(value), "a positive integer"),
    "deadline": (
        lambda value: value is None or (_is_number(value) and value > 0),
        "a positive number of seconds",
    ),
    "hedge": (_is_none_or_non_negative, "a non-negative number of seconds"),
}


def validate_steps(steps: Sequence[Any], resolver: ModelResolver, depth: int = 0) -> None:
    """Raise `TypeError` or `ValueError` for the first invalid step, and resolve all model names."""
    if type(steps) not in (list, tuple):
        raise TypeError(f"A pipeline must be a list of steps, got {type(steps).__name__}.")
    if depth > MAX_NESTING:
        raise ValueError(f"The nesting depth of steps must be at most {MAX_NESTING}, got {depth}.")
    for number, step in enumerate(steps, 1):
        if isinstance(step, type) or not hasattr(step, "apply"):
            hint = (
                "Call it to create an instance"
                if isinstance(step, type)
                else "A step must have an `apply(stage)` method"
            )
            raise TypeError(f"Step {number}, {step!r}, is not a step. {hint}.")
        if isinstance(step, _STEP_TYPES_WITH_FIELDS):
            _validate_fields(step, f"Step {number}, {type(step).__name__}", resolver, depth)
        if hasattr(step, "check"):
            step.check(resolver)


def _validate_fields(step: Any, location: str, resolver: ModelResolver, depth: int) -> None:
    for name, value in zip(step._fields, step, strict=True):
        is_valid, expected = _FIELD_RULES[name]
        if not is_valid(value):
            has_wrong_type = name in ("agents", "agent") and value not in ([], ())
            error_type = TypeError if has_wrong_type else ValueError
            raise error_type(f"{location}: `{name}` must be {expected}, got {value!r}.")
        if name == "steps":
            validate_steps(value, resolver, depth + 1)
        elif name in ("agents", "agent"):
            for agent in value if name == "agents" else [value]:
                resolver.get_model(agent)
    if isinstance(step, Refine | Rank):
        try:
            step.format_prompt()
        except (LookupError, ValueError, AttributeError, TypeError) as error:
            fields = "{text}, {query}" if isinstance(step, Refine) else "{query}, {responses}, {n}"
            raise ValueError(
                f"{location}: `prompt` is not a valid format string ({error!r}). "
                f"It may use {fields}; double any other brace."
            ) from None
