"""Walking the tree of live actors."""

from collections.abc import Iterator
from typing import Any

from msgspec import Struct

from ..util.type_names import stored_as
from .cell import Cell


@stored_as("sennit.runtime.tree:ActorInfo")
class ActorInfo(Struct, frozen=True):
    """A description of one live actor, as returned by `Runtime.tree`.

    Attributes:
        address: Its name in events, logs and errors.
        parent: Its parent's address, or None for a top-level actor.
        depth: The number of its ancestors.
        state: "running" or "stopping".
        running: The names of the methods whose turns are running.
        mailbox: The number of queued messages.
    """

    address: str
    parent: str | None
    depth: int
    state: str
    running: tuple[str, ...]
    mailbox: int


def walk_tree(root: Cell[Any]) -> Iterator[tuple[Cell[Any], int]]:
    """Yield each descendant with its depth: parents first, and siblings in start order."""
    stack = [(child, 0) for child in reversed(root.children or {})]
    while stack:
        cell, depth = stack.pop()
        yield cell, depth
        stack += [(child, depth + 1) for child in reversed(cell.children or {})]


def describe_tree(root: Cell[Any]) -> list[ActorInfo]:
    """Return a description of each descendant, in the order of `walk_tree`."""
    return [
        ActorInfo(
            cell.address,
            cell.parent.address if depth and cell.parent else None,
            depth,
            cell.state,
            tuple(turn.handler.name for turn in cell.running_turns),
            len(cell.mailbox or ()),
        )
        for cell, depth in walk_tree(root)
    ]
