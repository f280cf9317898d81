"""An ask of a runtime that is not a worker: it stores the message, and waits for the outcome."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import count
from secrets import token_hex
from typing import Any

from ..core.ref import Envelope
from ..core.turn import Turn
from ..errors import Interrupted
from ..storage.leases import LeaseManager
from ..storage.store import Transaction
from ..storage.tables import actors, inbox, signals
from ..storage.tables.inbox import InboxRow
from ..storage.tables.signals import PendingSignals
from ..util.backoff import compute_backoff
from .messages import StoredMessage, create_blocked_error, replay_outcome, serialize_message
from .persistence import PersistentState

_MIN_POLL_INTERVAL, _MAX_POLL_INTERVAL = 0.02, 0.5
_START_TIMEOUT = 60.0
"""Seconds to wait while no worker owns the actor's first message."""

type _Progress = tuple[InboxRow, InboxRow, PendingSignals]
"""The ask's row, the first open row, and the pending signals."""


class ForwardedAsk:
    """One such ask."""

    def __init__(
        self,
        turn: Turn,
        leases: LeaseManager,
        state: PersistentState[Any],
        bypass_mailbox: Callable[[], AbstractContextManager[None]],
    ) -> None:
        assert turn.cell.key is not None
        self._turn = turn
        self._leases = leases
        self._state = state
        self._bypass_mailbox = bypass_mailbox
        self._identity = turn.cell.stored_name, turn.cell.key
        message = turn.get_extension(StoredMessage)
        self._has_own_id = message is not None
        id = inbox.FORWARDED_ID_PREFIX + token_hex(12)
        envelope = Envelope(turn.handler, turn.args, turn.kwargs, id)
        self._row = message.row if message else serialize_message(turn.cell.handlers, envelope)

    async def wait_for_result(self) -> Any:
        """Return the result that a worker stores. On a failure, withdraw an unstarted message."""
        accept = partial(actors.accept_message, *self._identity, self._row, self._leases.worker_id)
        try:
            _, pending_signals = await self._leases.database.write_detached(accept)
            if pending_signals:
                raise self._state.create_suspension_error(self._turn.address, pending_signals)
            row = await self._wait_for_outcome()
        except BaseException:
            if not self._has_own_id:  # With an ID, another sender may rely on the same row.
                withdraw = partial(inbox.withdraw_message, owner=self._leases.worker_id)
                self._write_actor(partial(withdraw, message_id=self._row.id))
            raise
        if not self._has_own_id and row.status == "done":
            await self._write_actor(partial(inbox.delete_row, row_id=row.id))
        return await replay_outcome(self._turn, row)

    async def _wait_for_outcome(self) -> InboxRow:
        turn, get_time = self._turn, self._turn.cell.runtime.loop.time
        deadline, announced_ids = get_time() + _START_TIMEOUT, set[str]()
        retried: InboxRow | None = None
        read = partial(actors.run_if_stored, *self._identity, self._read_progress)
        poll_counts = count()
        while (progress := await self._leases.database.read(read)) is not None:
            own, first, pending_signals = progress
            if own.status in ("done", "retryable"):
                return own
            if first.status == "ready" and first.is_delayed:
                if retried is not None and retried.id == first.id:
                    raise create_blocked_error(turn, first, None)
                retried = first  # The outage may be over, so do not wait for the backoff.
                await self._write_actor(partial(inbox.expedite_message, message_id=first.id))
            if pending_signals and first.id != own.id:
                raise self._state.create_suspension_error(turn.address, pending_signals)
            for id in [id for id in pending_signals if id not in announced_ids]:
                announced_ids.add(id)
                self._state.announce_request(turn, pending_signals[id])
            if first.live_owner or first.is_running or first.status == "suspended":
                deadline = get_time() + _START_TIMEOUT
            elif get_time() > deadline:
                raise TimeoutError(
                    f"No worker has started {turn} within {_START_TIMEOUT:g} s. Open a runtime "
                    "with `worker=True` on this store."
                )
            interval = compute_backoff(next(poll_counts), _MIN_POLL_INTERVAL, _MAX_POLL_INTERVAL)
            with self._bypass_mailbox() if pending_signals else nullcontext():
                await asyncio.sleep(interval)
        raise Interrupted(f"{turn} was deleted before a worker answered it.")

    def _read_progress(self, actor_id: int) -> Transaction[_Progress | None]:
        if (own := (yield from inbox.read_message(actor_id, self._row.id))) is None:
            return None
        first = yield from inbox.read_first_message(actor_id)
        return own, first or own, (yield from signals.list_pending(actor_id))

    def _write_actor(self, transaction: Callable[[int], Transaction[None]]) -> Awaitable[None]:
        return self._leases.write_actor(*self._identity, transaction)
