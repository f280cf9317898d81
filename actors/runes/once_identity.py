"""What identifies a call of `L.once`, so that one item never gets another's record.

Its arguments always count. So do the data values that a lambda captures. Any other object, such as
`self` or a variable of a `def`, may be a row, or a client or counter that differs in every replay.
It counts once the same function has been called with another instance in its place.
"""

import dis
import inspect
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from datetime import date
from functools import lru_cache, partial
from types import CodeType
from typing import Any
from weakref import WeakKeyDictionary

from msgspec import Struct, field

from sennit.runtime import Actor
from sennit.runtime.lowlevel import (
    JournalScope,
    compute_fingerprint,
    create_divergence_error,
    describe_identity,
    serialize_for_fingerprint,
)

from ..awaitables import Rune

_MAX_CAPTURED_LENGTH = 64
"""A captured collection is an input up to this length: a row, not a table."""


class _CallHistory(Struct):
    """What one attempt has seen of the ambiguous objects of one function, by their index."""

    last_objects: list[object] | None = None
    row_indexes: set[int] = field(default_factory=set)
    mismatched_indexes: set[int] = field(default_factory=set)


_histories: WeakKeyDictionary[object, defaultdict[str, _CallHistory]] = WeakKeyDictionary()


class OnceIdentity:
    """The inputs of one call."""

    def __init__(self, definition: object, scope: JournalScope, agent_state: object) -> None:
        self.fingerprint = compute_fingerprint("once", *_get_call_signature(definition))
        descriptions, objects = [], []
        for value, is_argument in _iter_inputs(definition):
            # The agent's state is what the step acts on, and other forks may have changed it.
            if value is agent_state or isinstance(value, Actor):
                continue
            if is_argument and (description := describe_identity(value)) is not None:
                descriptions.append(description)
            elif not (callable(value) or isinstance(value, float | date)):
                objects.append(value)
        self.inputs = compute_fingerprint(*descriptions)
        self.object_digests = [compute_fingerprint(_describe_object(each)) for each in objects]
        histories = _histories.setdefault(scope.journal, defaultdict(_CallHistory))
        history = self._history = histories[self.fingerprint] if objects else _CallHistory()
        pairs = enumerate(zip(objects, history.last_objects or (), strict=False))
        history.row_indexes.update(index for index, (new, old) in pairs if new is not old)
        history.last_objects = objects

    @property
    def row_indexes(self) -> list[int]:
        """The indexes of `object_digests` that are known to be rows."""
        return sorted(self._history.row_indexes)

    def check_objects(self, digests: Sequence[str], row_indexes: Sequence[int]) -> None:
        """Raise `Diverged` if this call's record, or an earlier call's, belongs to another row."""
        history, pairs = self._history, enumerate(zip(digests, self.object_digests, strict=False))
        history.mismatched_indexes.update(index for index, (old, new) in pairs if old != new)
        history.row_indexes.update(row_indexes)
        if history.mismatched_indexes & history.row_indexes:
            raise create_divergence_error()


def _describe_object(value: object) -> str | None:
    if isinstance(value, Collection) and not isinstance(value, str) and not _is_id_or_row(value):
        return None
    attributes = getattr(value, "__dict__", {})
    public = {name: each for name, each in attributes.items() if not name.startswith("_")}
    return describe_identity(value) or describe_identity(public)


def _iter_inputs(definition: Any) -> Iterator[tuple[object, bool]]:
    """Yield the values that a definition refers to, and whether each is an argument."""
    if isinstance(definition, Rune):
        yield from _iter_inputs(definition.coroutine)
    elif isinstance(definition, partial):
        yield from _iter_inputs(definition.func)
        yield from ((value, True) for value in (*definition.args, *definition.keywords.values()))
    elif inspect.ismethod(definition):
        yield definition.__self__, False
    elif frame := _get_frame(definition):
        omitted = ("self", *frame.f_code.co_freevars)
        counters = _list_assigned_variables(frame.f_code)
        variables = [item for item in frame.f_locals.items() if item[0] not in counters]
        yield from ((value, name not in omitted) for name, value in variables)
    elif inspect.isfunction(definition):
        defaults = (*(definition.__defaults__ or ()), *(definition.__kwdefaults__ or {}).values())
        yield from ((value, True) for value in defaults)
        for name, value in _get_captured_values(definition).items():
            if name in _list_assigned_variables(definition.__code__):
                continue
            is_table = isinstance(value, Collection) and len(value) > _MAX_CAPTURED_LENGTH
            is_argument = name != "self" and (isinstance(value, str | bytes) or not is_table)
            yield value, is_argument and definition.__name__ == "<lambda>"


def _get_call_signature(definition: Any) -> list[str]:
    """Return a definition's name and simple arguments. Journals of every format have their hash."""
    if isinstance(definition, Rune):
        return _get_call_signature(definition.coroutine)
    if isinstance(definition, partial):
        bound = serialize_for_fingerprint(definition.args, definition.keywords)
        return [*_get_call_signature(definition.func), *bound]
    arguments: dict[str, Any] = {}
    if frame := _get_frame(definition):
        omitted = ("self", *frame.f_code.co_freevars)
        arguments = {name: value for name, value in frame.f_locals.items() if name not in omitted}
    elif inspect.isfunction(definition):
        arguments = {"": definition.__defaults__, **(definition.__kwdefaults__ or {})}
        if definition.__name__ == "<lambda>":  # In `lambda: pay(row)`, `row` is an argument.
            captured = _get_captured_values(definition)
            arguments |= {name: value for name, value in captured.items() if _is_id_or_row(value)}
    return [getattr(definition, "__name__", ""), *serialize_for_fingerprint((), arguments)]


@lru_cache(maxsize=1024)
def _list_assigned_variables(code: CodeType) -> set[str]:
    """Return the `nonlocal` variables that a function assigns, which are counters and no rows."""
    names = {each.argval for each in dis.get_instructions(code) if each.opname == "STORE_DEREF"}
    return names.intersection(code.co_freevars)


def _get_frame(definition: object) -> Any:
    return getattr(definition, "cr_frame", None) or getattr(definition, "gi_frame", None)


def _get_captured_values(function: Any) -> dict[str, Any]:
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # The variable is not assigned yet.
            values[name] = cell.cell_contents
    return values


def _is_id_or_row(value: object) -> bool:
    return isinstance(value, str | int) or (
        isinstance(value, dict | list | tuple) and len(value) <= _MAX_CAPTURED_LENGTH
    )
