"""Finding the timeouts that enclose a suspended task's current await.

asyncio has no call for this. A `with` block keeps its context manager on the frame's value stack,
which `gc.get_referents` lists together with the frame's variables.
"""

import asyncio
import gc
from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from types import AsyncGeneratorType, CoroutineType, GeneratorType, MethodType
from typing import Any

from msgspec import Struct

_AWAITABLE_WRAPPERS = ("coroutine_wrapper", "async_generator_asend", "anext_awaitable")
_FRAME_ATTRIBUTES = {
    CoroutineType: "cr_frame",
    GeneratorType: "gi_frame",
    AsyncGeneratorType: "ag_frame",
}


class EnclosingTimeout(Struct, frozen=True):
    """An `asyncio.Timeout`, an anyio cancel scope, or the timer of an `asyncio.wait`."""

    deadline: float
    source: Any

    @property
    def can_reschedule(self) -> bool:
        """Whether `reschedule` has an effect."""
        return not isinstance(self.source, asyncio.TimerHandle)

    def reschedule(self, deadline: float) -> None:
        """Move the deadline to a time of the event loop's clock."""
        if isinstance(self.source, asyncio.Timeout):
            self.source.reschedule(deadline)
        elif self.can_reschedule:
            self.source.deadline = deadline


def find_earliest_timeout(tasks: list[asyncio.Task[Any]]) -> EnclosingTimeout | None:
    """Return the first timeout that will cancel one of these suspended tasks, or None."""
    timeouts = []
    for value in _iter_active_objects([task.get_coro() for task in tasks]):
        if isinstance(value, asyncio.Timeout):
            deadline = None if value.expired() else value.when()
        elif isinstance(value, asyncio.TimerHandle):
            deadline = value.when()
        else:
            deadline = value.deadline if _is_cancel_scope(value) else None
        if deadline is not None and deadline != float("inf"):
            timeouts.append(EnclosingTimeout(deadline, value))
    return min(timeouts, key=lambda timeout: timeout.deadline, default=None)


def _is_cancel_scope(value: object) -> bool:
    # By name, since importing anyio would slow down programs that do not use it.
    return type(value).__name__ == "CancelScope" and type(value).__module__.startswith("anyio")


def _iter_active_objects(pending: list[Any]) -> Iterator[Any]:
    """Yield the open context managers of these coroutines and of those that they await."""
    seen: set[int] = set()
    while pending:
        if id(value := pending.pop()) in seen:
            continue
        seen.add(id(value))
        if type(value) in _FRAME_ATTRIBUTES:
            pending += _list_frame_objects(value)
        elif type(value).__name__ in _AWAITABLE_WRAPPERS:
            pending += gc.get_referents(value)
        elif isinstance(value, MethodType):
            pending.append(value.__self__)
        elif isinstance(value, AbstractContextManager | AbstractAsyncContextManager):
            yield value
            # The generator of a `@contextmanager` function, such as `anyio.fail_after`.
            pending += [getattr(value, name, None) for name in ("gen", "cancel_scope")]
        elif isinstance(value, asyncio.TimerHandle):
            yield value
        elif (coroutine := getattr(type(value), "coroutine", None)) is not None:
            pending.append(coroutine.__get__(value))  # A rune that runs as a task.


def _list_frame_objects(generator: Any) -> list[Any]:
    """Return a frame's value stack, and the variables that lead to other frames or to a timer."""
    if (frame := getattr(generator, _FRAME_ATTRIBUTES[type(generator)])) is None:
        return []
    variables = [*frame.f_locals.values()]
    variable_counts = Counter(map(id, variables))
    is_asyncio_wait = frame.f_globals.get("__name__") == "asyncio.tasks"
    objects = []
    for value in gc.get_referents(generator):
        variable_counts[id(value)] -= 1
        is_timer = isinstance(value, asyncio.TimerHandle) and is_asyncio_wait
        if variable_counts[id(value)] < 0 or type(value) in _FRAME_ATTRIBUTES or is_timer:
            objects.append(value)
    return objects
