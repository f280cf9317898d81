"""Deactivating the stored actors that are idle."""

import asyncio
from collections import OrderedDict
from typing import Any

from ..core import lifecycle
from ..core.cell import Cell
from ..storage.store import Store


class IdleTracker:
    """The idle stored actors of one runtime, least recently used first."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._get_time = asyncio.get_running_loop().time
        self._idle_since: OrderedDict[Cell[Any], float] = OrderedDict()
        self._deferred: set[Cell[Any]] = set()

    def mark_busy(self, cell: Cell[Any]) -> None:
        """Stop tracking an actor that has received a message."""
        self._idle_since.pop(cell, None)

    def mark_idle(self, cell: Cell[Any]) -> None:
        """Track an actor, and deactivate the least recently used one if there are too many."""
        self._idle_since[cell] = self._get_time()
        if len(self._idle_since) > self._store.resident:
            self.deactivate_cell(self._idle_since.popitem(last=False)[0])

    def deactivate_cell(self, cell: Cell[Any]) -> None:
        """Deactivate an idle actor now, or once it has no children, timers or watches."""
        if not cell.is_idle:
            return
        optional = cell.optional_state
        if cell.children or (
            optional and (optional.concurrent_turns or optional.timers or optional.watched)
        ):
            self._deferred.add(cell)
        else:
            lifecycle.deactivate_actor(cell)

    async def deactivate_expired(self) -> None:
        """Deactivate the actors that have been idle for the store's `idle` seconds."""
        deferred, self._deferred = self._deferred, set()
        for cell in deferred - self._idle_since.keys():
            self.deactivate_cell(cell)
        cutoff = self._get_time() - self._store.idle
        for _ in range(len(self._idle_since)):
            cell, idle_since = next(iter(self._idle_since.items()))
            if idle_since > cutoff:
                return
            del self._idle_since[cell]
            self.deactivate_cell(cell)
