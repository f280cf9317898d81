"""Waiting for a lease, and detecting cycles of such waits between processes.

Each process publishes which holders its own holders wait for. A holder name is used for one
acquisition only, so a row that an ended turn left behind cannot close a cycle.
"""

import asyncio
from collections.abc import Iterable, Iterator
from functools import partial

from ..core.turn import Turn
from ..errors import Deadlock
from ..util.backoff import compute_backoff
from ..util.futures import raise_if_cancelled
from .store import Database, Transaction

_MIN_RETRY_DELAY, _MAX_RETRY_DELAY = 0.004, 0.1
_RETRIES_PER_DOUBLING = 8
"""Slow growth, because the key is idle from one turn's end until the next waiter polls."""

type _Edges = set[tuple[str, str]]
"""Pairs of a waiting holder and the holder that it waits for."""


class LeaseWaits:
    """The turns of one runtime that wait for a lease."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._awaited_holders: dict[Turn, str] = {}
        self._published: _Edges = set()

    async def wait_before_retry(self, turn: Turn, holder: str | None, attempt: int) -> None:
        """Sleep between two requests for the lease that `holder` has."""
        raise_if_cancelled()
        self._awaited_holders[turn] = holder or ""
        try:
            doublings = attempt // _RETRIES_PER_DOUBLING
            await asyncio.sleep(
                compute_backoff(doublings, _MIN_RETRY_DELAY, _MAX_RETRY_DELAY, jitter=0.5)
            )
        finally:
            del self._awaited_holders[turn]

    async def break_cycles(self, holders: Iterable[tuple[str, Turn]]) -> None:
        """Publish what these holders wait for, and cancel a turn of each cycle with `Deadlock`."""
        blocked = {
            (holder, self._awaited_holders[turn]): (holding_turn, turn)
            for holder, holding_turn in (holders if self._awaited_holders else ())
            for turn in _iter_transitive_blockers(holding_turn)
            if turn in self._awaited_holders
        }
        if not (blocked or self._published):
            return
        removed, self._published = self._published - blocked.keys(), set(blocked)
        edges = await self._database.write(partial(_exchange_edges, removed, self._published))
        for (holder, awaited), (holding_turn, turn) in blocked.items():
            if _has_path(awaited, holder, edges) and turn.cancel_reason is None:
                turn.cancel(
                    Deadlock(
                        f"{holding_turn} and {turn.address} wait for each other's leases, "
                        "possibly across processes. Change one ask to a tell.",
                        cycle=(holding_turn.address, turn.address, holding_turn.address),
                    )
                )


def _iter_transitive_blockers(turn: Turn) -> Iterator[Turn]:
    seen, frontier = {turn}, [turn]
    while frontier:
        for blocker in set(frontier.pop().iter_blockers()) - seen:
            seen.add(blocker)
            frontier.append(blocker)
            yield blocker


def _has_path(start: str, target: str, edges: _Edges) -> bool:
    """Follow only names that sort before `target`, so that exactly one member of a cycle fails."""
    visited, frontier = set[str](), {start}
    while frontier and target not in frontier:
        visited |= frontier
        frontier = {
            end for source, end in edges if source in frontier and source < target
        } - visited
    return bool(frontier)


def _exchange_edges(removed: _Edges, current: _Edges) -> Transaction[_Edges]:
    for edge in removed:
        yield "DELETE FROM sennit_waits WHERE holder = ? AND awaited = ?", edge
    for edge in current:
        yield "INSERT INTO sennit_waits VALUES (?, ?) ON CONFLICT DO NOTHING", edge
    rows = yield "SELECT holder, awaited FROM sennit_waits", ()
    return {(holder, awaited) for holder, awaited in rows}
