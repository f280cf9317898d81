"""Step indexes for a scope that several tasks share, as under `asyncio.gather`.

Timing decides in which order such tasks take their steps. So each step has a key, made of its
task's function and arguments, and a replay gives each key the index that it had before. A task
with an argument that varies, such as a trace ID, takes over from the most similar one that is gone.
"""

import asyncio
import inspect
from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from datetime import date
from typing import Any
from weakref import WeakKeyDictionary

from ..core.turn import current_turn
from ..storage.codec import describe_identity
from .journal import compute_fingerprint

_DIGEST_LENGTH = 12
_CLAIM_TIMEOUT = 30.0
"""Seconds that a new task's effect waits for the recorded tasks to appear."""


class StepAllocator:
    """Assigns the step indexes of one scope."""

    def __init__(self, recorded_indexes: dict[str, int]) -> None:
        self._recorded_indexes = recorded_indexes
        self._first_free_index = max(recorded_indexes.values(), default=-1) + 1
        self._first_recorded_index = min(recorded_indexes.values(), default=0)
        self._recorded_names = {key.rpartition("/")[0] for key in recorded_indexes}
        self._unclaimed_names = self._recorded_names - {""}
        self._all_claimed = asyncio.Event()
        self._task_names: WeakKeyDictionary[asyncio.Task[Any], str] = WeakKeyDictionary()
        self._counts: Counter[str] = Counter()
        self._live_signatures: WeakKeyDictionary[asyncio.Task[Any], str] = WeakKeyDictionary()

    def allocate_index(
        self, task: asyncio.Task[Any] | None, next_index: int
    ) -> tuple[str, int, bool] | None:
        """Return a step's key and index, and whether its task is new in a replay.

        Args:
            task: The step's task, or None for the turn's own.
            next_index: The index after the highest that this attempt has used.

        Returns:
            None for a step that precedes the first child task, which just takes `next_index`.
        """
        if task is None and next_index < self._first_recorded_index:
            return None
        name = "" if task is None else self._get_task_name(task)
        self._unclaimed_names.discard(name)
        if not self._unclaimed_names:
            self._all_claimed.set()
        key = self._append_ordinal(f"{name}/")
        index = self._recorded_indexes.get(key, max(next_index, self._first_free_index))
        return key, index, name not in self._recorded_names

    async def wait_for_claims(self) -> Collection[int]:
        """Wait for the recorded tasks, and return the indexes of those that do not appear."""
        if self._unclaimed_names:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._all_claimed.wait(), _CLAIM_TIMEOUT)
        names, items = self._unclaimed_names, self._recorded_indexes.items()
        return [index for key, index in items if key.rpartition("/")[0] in names] if names else []

    def _get_task_name(self, task: asyncio.Task[Any]) -> str:
        if task not in self._task_names:
            # Tasks with equal functions and arguments are interchangeable.
            name = self._append_ordinal(f"{_compute_signature(task)}#")
            is_recorded = name in self._recorded_names
            self._task_names[task] = name if is_recorded else self._find_predecessor(task, name)
        return self._task_names[task]

    def _find_predecessor(self, task: asyncio.Task[Any], name: str) -> str:
        """Return the most similar recorded task that is gone, or `name`."""
        function, *digests = name.partition("#")[0].split()
        candidates = [
            each
            for each in self._unclaimed_names
            # Equal arguments mean that a deploy has renamed the function.
            if (parts := each.partition("#")[0].split())[0] == function or parts[1:] == digests
        ]
        if candidates and task not in self._live_signatures:
            turn = current_turn.get()
            for other in asyncio.all_tasks():
                if other.get_context().get(current_turn) is turn:
                    self._live_signatures[other] = _compute_signature(other)
        live_signatures = set(self._live_signatures.values())

        def rank_candidate(candidate: str) -> tuple[int, int]:
            pairs = zip(candidate.partition("#")[0].split()[1:], digests, strict=False)
            first_index = self._recorded_indexes.get(f"{candidate}/1", 0)
            return sum(old != new for old, new in pairs), first_index

        gone = (each for each in candidates if each.partition("#")[0] not in live_signatures)
        return min(gone, key=rank_candidate, default=name)

    def _append_ordinal(self, prefix: str) -> str:
        self._counts[prefix] += 1
        return f"{prefix}{self._counts[prefix]}"


def _compute_signature(task: asyncio.Task[Any]) -> str:
    """Return the name of the task's function and a hash of each argument, separated by spaces."""
    coroutine = task.get_coro()
    if (frame := getattr(coroutine, "cr_frame", None)) is None:
        return "rune"  # It takes its step at once, and so in the order of creation.
    arguments = inspect.getargvalues(frame)
    names = [*arguments.args, arguments.varargs, arguments.keywords]
    values = [arguments.locals.get(name) for name in names if name]
    # Of the captured variables only the immutable ones, since tasks may share the others.
    captured = (arguments.locals.get(name) for name in frame.f_code.co_freevars)
    values += [value for value in captured if _is_immutable_data(value)]
    digests = (compute_fingerprint(describe_identity(value))[:_DIGEST_LENGTH] for value in values)
    return " ".join([frame.f_code.co_name, *digests])


def _is_immutable_data(value: object) -> bool:
    is_hashed_by_value = type(value).__hash__ not in (None, object.__hash__)
    return is_hashed_by_value and not isinstance(value, float | date) and not callable(value)
