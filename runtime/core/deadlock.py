"""Finding cycles in the wait-for graph of turns.

Nothing is checked when a wait begins. One pass a few milliseconds later checks all the waits
that are still pending, so the many that end quickly cost nothing.
"""

import asyncio
from collections import defaultdict
from collections.abc import Collection, Hashable
from contextvars import Context
from typing import Any, Protocol, cast
from weakref import WeakKeyDictionary

from msgspec import Struct

from ..errors import Deadlock
from ..util.backoff import compute_backoff
from ..util.task_graph import is_blocked_by

_MIN_INTERVAL, _MAX_INTERVAL = 0.005, 1.0
_INTERVAL_PER_NODE = 1e-4
"""Seconds between passes for each node of the last pass, which bounds the detector's CPU use."""


class TurnNode(Protocol):
    """What the detector requires of a turn."""

    is_queued: bool

    @property
    def address(self) -> str:
        """The address of the turn's actor."""

    def list_dependencies(self) -> list[Hashable]:
        """Return the turns and waits that must all make progress before this turn can."""

    def is_blocked_by_reader(self) -> bool:
        """Return whether the turn waits for the reader of its stream."""


class Wait[T](Struct, eq=False):
    """A task's wait for some turns: an edge of the graph."""

    turns: Collection[T]
    task: asyncio.Task[Any] | None = None
    future: asyncio.Future[Any] | None = None
    """What `task` is suspended on. It is None or done while the task is not waiting."""
    needs_any: bool = False
    """The wait ends with the first of the turns, not with the last."""
    owns_turns: bool = False
    """The turns are cancelled when the waiting turn ends."""

    def is_blocking(self, task: object) -> bool:
        """Return whether `task` cannot continue until this wait, possibly of another task, ends."""
        return self.future is not None and not self.future.done() and is_blocked_by(task, self.task)


class DeadlockDetector:
    """Fails one wait of each cycle with `Deadlock`."""

    def __init__(self) -> None:
        self.reader_waits: WeakKeyDictionary[asyncio.Task[Any], set[Wait[Any]]] = (
            WeakKeyDictionary()
        )
        """The waits of each task that reads a stream from outside any actor."""
        self._candidates: dict[Wait[Any], None] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._min_interval = _MIN_INTERVAL
        self._pass_count = 0

    async def await_tracked(
        self, wait: Wait[Any], waits: set[Wait[Any]], *, is_candidate: bool
    ) -> None:
        """Await `wait.future`, with `wait` listed in the waiter's `waits`.

        Only a candidate can be failed, so every possible cycle must contain one.
        """
        assert wait.future is not None
        waits.add(wait)
        if is_candidate:
            self._candidates[wait] = None
            if self._timer is None or self._pass_count:
                self._schedule_pass(0)
        try:
            await wait.future
        finally:
            waits.discard(wait)
            self._candidates.pop(wait, None)

    def _schedule_pass(self, pass_count: int) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._pass_count = pass_count
        delay = max(compute_backoff(pass_count, _MIN_INTERVAL, _MAX_INTERVAL), self._min_interval)
        loop = asyncio.get_running_loop()
        self._timer = loop.call_later(delay, self._run_pass, context=Context())

    def _run_pass(self) -> None:
        self._timer = None
        graph = _WaitGraph(list(self._candidates))
        graph.break_cycles()
        self._min_interval = len(graph.dependencies) * _INTERVAL_PER_NODE
        if self._candidates:  # A cycle can still close, as when a turn awaits a task later.
            self._schedule_pass(self._pass_count + 1)


class _WaitGraph:
    """A node is a turn, a wait, or an int that stands for any one of several turns.

    A node is blocked unless it can be shown to progress, starting from those with no dependencies.
    """

    def __init__(self, candidates: list[Wait[Any]]) -> None:
        self.dependencies: dict[Hashable, list[Hashable]] = {}
        self._candidate_order = {wait: index for index, wait in enumerate(candidates)}
        self._blocker_counts: dict[Hashable, int] = {}
        self._dependents: defaultdict[Hashable, list[Hashable]] = defaultdict(list)
        self._alternatives: dict[int, Collection[Hashable]] = {}
        frontier: list[Hashable] = list(candidates)
        while frontier:
            if (node := frontier.pop()) not in self.dependencies:
                dependencies = self.dependencies[node] = self._list_dependencies(node)
                count = len(dependencies)
                self._blocker_counts[node] = min(count, 1) if isinstance(node, int) else count
                for dependency in dependencies:
                    self._dependents[dependency].append(node)
                frontier += dependencies
        self._unblock_dependents([node for node, n in self._blocker_counts.items() if not n])

    def break_cycles(self) -> None:
        order = self._candidate_order
        for candidate in reversed(order):
            while self._blocker_counts[candidate] > 0:
                cycle = self._find_cycle(candidate)
                waits = [node for node in cycle if isinstance(node, Wait) and node in order]
                if not waits:
                    return
                latest = max(waits, key=order.__getitem__)
                index = cycle.index(latest)
                assert latest.future is not None
                latest.future.set_exception(_create_error(cycle[index:] + cycle[:index]))
                self._blocker_counts[latest] = 0
                self._unblock_dependents([latest])

    def _list_dependencies(self, node: Hashable) -> list[Hashable]:
        if isinstance(node, int):
            return list(self._alternatives[node])
        if not isinstance(node, Wait):
            return cast(TurnNode, node).list_dependencies()
        if node.future is None or node.future.done():
            return []
        if not node.needs_any:
            return list(node.turns)
        # One node for all waits on the same collection, which keeps the graph linear in size.
        self._alternatives[id(node.turns)] = node.turns
        return [id(node.turns)]

    def _unblock_dependents(self, unblocked: list[Hashable]) -> None:
        for node in unblocked:
            for dependent in self._dependents[node]:
                self._blocker_counts[dependent] -= 1
                if not self._blocker_counts[dependent]:
                    unblocked.append(dependent)

    def _find_cycle(self, node: Hashable) -> list[Hashable]:
        path: dict[Hashable, int] = {}
        while node not in path:
            path[node] = len(path)
            dependencies = self.dependencies[node]
            while self._blocker_counts[dependencies[-1]] <= 0:
                dependencies.pop()
            node = dependencies[-1]
        return list(path)[path[node] :]


def _create_error(cycle: list[Any]) -> Deadlock:
    turns: list[TurnNode] = [
        node for node in cycle if not isinstance(node, Wait | int) and not node.is_queued
    ]
    turns.insert(0, turns[-1])
    hint = (
        "Finish reading the stream first, or read it from another task."
        if any(turn.is_blocked_by_reader() for turn in turns)
        else "Change one ask to a tell, mark a read-only method @interleaved, or put the needed "
        "data in the message."
    )
    return Deadlock(
        f"The turns {' -> '.join(map(repr, turns))} wait for each other in a cycle. {hint}",
        cycle=tuple(turn.address for turn in turns),
    )
