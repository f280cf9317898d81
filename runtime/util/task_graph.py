"""Deciding whether one asyncio task is suspended until another finishes.

`asyncio.capture_call_graph` cannot decide this. It lists every task that has created a `gather`,
a `shield` or a task group as waiting, even while that task awaits something else, and its stacks
end at an async generator. So this follows the done callbacks, through which a future wakes
whatever awaits it. A callback that is not understood ends the search, which can only hide a
deadlock, and never invent one.
"""

import asyncio
from collections.abc import Iterator
from contextlib import suppress
from typing import Any


class _CallbackProbe:
    """Collects the callbacks that `remove_done_callback` compares it with, and equals none."""

    def __init__(self) -> None:
        self.callbacks: list[object] = []

    def __call__(self, _future: object) -> None:
        pass

    def __eq__(self, callback: object) -> bool:
        self.callbacks.append(callback)
        return False


def is_blocked_by(waiter: object, task: asyncio.Task[Any] | None) -> bool:
    """Return whether the task `waiter` is `task`, or cannot continue until `task` finishes."""
    seen, frontier = set[Any](), list[Any]([task] if task else [])
    while frontier:
        if (future := frontier.pop()) is waiter:
            return True
        if future not in seen:
            seen.add(future)
            frontier += _iter_woken_futures(future)
    return False


def _iter_woken_futures(future: asyncio.Future[Any]) -> Iterator[object]:
    """Yield the task that awaits `future`, and the futures of a gather, wait, shield or group."""
    future.remove_done_callback(probe := _CallbackProbe())
    for callback in probe.callbacks:
        if isinstance(owner := getattr(callback, "__self__", None), asyncio.Task):
            yield owner
            continue
        captured = [owner, *getattr(callback, "args", ())]
        for cell in getattr(callback, "__closure__", None) or ():
            with suppress(ValueError):  # The variable is not assigned yet.
                captured.append(cell.cell_contents)
        if any(value is asyncio.FIRST_COMPLETED for value in captured):
            continue
        for group in [value for value in captured if type(value).__name__ == "TaskGroup"]:
            captured += vars(group).values()
        # A callback cannot complete a task, so one that it captures is not waiting for it.
        yield from (v for v in captured if asyncio.isfuture(v) and not isinstance(v, asyncio.Task))
