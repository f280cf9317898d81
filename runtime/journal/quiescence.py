"""Deciding from the wait-for graph, and not from a clock, that a turn cannot continue alone."""

import asyncio
from collections.abc import Container, Iterator
from typing import Any

from ..core.tree import walk_tree
from ..core.turn import Turn, current_turn
from ..util.task_graph import is_blocked_by
from .extension import get_journal_scope
from .journal import Journal, WaitReason


def is_quiescent(journal: Journal, reasons: Container[WaitReason]) -> bool:
    """Return whether each turn under the journal waits for another turn, or for one of `reasons`.

    Any other await, such as a sleep or a request, may end by itself.
    """
    waiting_tasks = {task for task, reason in journal.waiting_tasks.items() if reason in reasons}
    return all(_is_turn_blocked(turn, waiting_tasks) for turn in _iter_journaled_turns(journal))


def list_dependent_tasks(journal: Journal, target: Turn) -> list[asyncio.Task[Any]]:
    """Return the current task of `target`, and the journal's tasks that wait until it ends."""
    tasks, blocked = [asyncio.current_task()], {target}
    if is_blocked_by(target.task, tasks[0]):
        tasks.append(target.task)
    # A turn precedes those that it waits for, so the reverse order visits `target` first.
    for turn in reversed(list(_iter_journaled_turns(journal))):
        for wait in turn.waits or ():
            if wait.is_blocking(wait.task) and not blocked.isdisjoint(wait.turns):
                tasks.append(wait.task)
                if wait.is_blocking(turn.task):
                    tasks.append(turn.task)
                    blocked.add(turn)
    return [task for task in dict.fromkeys(tasks) if task is not None]


def _is_turn_blocked(turn: Turn, waiting_tasks: set[asyncio.Task[Any]]) -> bool:
    if turn.task in waiting_tasks or turn.is_blocked_by_reader():
        return True
    blocked_tasks = {wait.task for wait in turn.waits or () if wait.is_blocking(wait.task)}
    if turn.task in blocked_tasks:
        return True
    blocked_tasks |= waiting_tasks
    if not any(is_blocked_by(turn.task, task) for task in blocked_tasks):
        return False
    # It awaits several tasks, as with `asyncio.gather`, and each of those must be blocked.
    tasks = [task for task in asyncio.all_tasks() if task.get_context().get(current_turn) is turn]
    return all(
        task in blocked_tasks or any(is_blocked_by(task, other) for other in blocked_tasks)
        for task in tasks
        if is_blocked_by(turn.task, task)
    )


def _iter_journaled_turns(journal: Journal) -> Iterator[Turn]:
    root = journal.lease.turn.cell
    for cell in (root, *(cell for cell, _ in walk_tree(root))):
        for turn in cell.running_turns:
            if (scope := get_journal_scope(turn)) is not None and scope.journal is journal:
                yield turn
