"""Finding accepted messages that are due and that no live process is running, and running them."""

import asyncio
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from ..core.cell import Host
from ..core.turn import Turn
from ..errors import ActorStopped, StoreError
from ..storage.leases import LeaseManager
from ..storage.tables import inbox
from ..util.backoff import compute_backoff
from ..util.logging import log_warning
from .cell import DurableCell

_MAX_STARTING_RECOVERIES = 256
_STARTING_PERIOD = 1.0
"""Seconds after which a recovery makes room for another, so that slow turns starve none."""
_MIN_RETRY_DELAY, _MAX_RETRY_DELAY = 0.5, 5.0
"""Seconds before an actor that this process could not run is tried again."""


class InboxRecovery:
    """Scans the inbox for actors whose first message is due, and is this worker's or nobody's."""

    def __init__(
        self, runtime: Host, leases: LeaseManager, get_cell: Callable[[Any, str], object]
    ) -> None:
        self._runtime = runtime
        self._leases = leases
        self._get_cell = get_cell
        self._recoveries: dict[tuple[str, str], asyncio.Task[None]] = {}
        self._failure_counts: Counter[tuple[str, str]] = Counter()
        self._capacity = asyncio.Semaphore(_MAX_STARTING_RECOVERIES)

    async def scan_inbox(self) -> None:
        """Start a turn on each actor that needs recovery and whose class is imported."""
        classes: dict[str, type | None] = {}
        after_id, leases = -1, self._leases
        while page := await leases.database.read(
            partial(inbox.list_runnable_actors, after_id, _MAX_STARTING_RECOVERIES)
        ):
            after_id = page[-1][0]
            for _, kind, key, holder, is_due, owner in page:
                if not is_due or (kind, key) in self._recoveries or leases.is_foreign_owner(owner):
                    continue
                if kind not in classes:
                    classes[kind] = self._runtime.directory.find_class(kind)
                if (cls := classes[kind]) is not None and leases.is_holder_dead(holder):
                    await self._capacity.acquire()
                    self._recoveries[kind, key] = asyncio.Task(self._recover_actor(cls, kind, key))

    def list_tasks(self) -> list[asyncio.Task[None]]:
        """Return the tasks that follow the recoveries in progress."""
        return list(self._recoveries.values())

    async def _recover_actor(self, cls: type, kind: str, key: str) -> None:
        try:
            turn = await self._drain_inbox(cls, key)
            if isinstance(turn, Exception) or (turn and _has_failed_to_start(turn)):
                # For example, its factory is not registered here, or its `on_start` fails.
                disown = partial(inbox.disown_messages, owner=self._leases.worker_id)
                with suppress(StoreError):
                    await self._leases.write_actor(kind, key, disown)
            elif turn is None or not isinstance(turn.error or turn.result, StoreError):
                del self._failure_counts[kind, key]
                return
            failure_count = self._failure_counts[kind, key]
            self._failure_counts[kind, key] += 1
            await asyncio.sleep(compute_backoff(failure_count, _MIN_RETRY_DELAY, _MAX_RETRY_DELAY))
        finally:
            del self._recoveries[kind, key]

    async def _drain_inbox(self, cls: type, key: str) -> Turn | Exception | None:
        """Run the actor's messages, and return the empty turn that follows them, if one starts."""
        try:
            cell = self._get_cell(cls, key)
            if self._runtime.is_closing or not isinstance(cell, DurableCell) or cell.turn:
                return None
            turn = cell.drain_inbox()
            await asyncio.wait([done := turn.create_done_future()], timeout=_STARTING_PERIOD)
        except Exception as error:
            log_warning("actor recovery failed", cls=cls.__name__, key=key, error=repr(error))
            return error
        finally:
            self._capacity.release()
        await done
        return turn


def _has_failed_to_start(turn: Turn) -> bool:
    return turn.error is not None and not isinstance(turn.error, StoreError | ActorStopped)
