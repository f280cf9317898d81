"""Signals: a turn requests a value, such as an approval, and waits until someone sends it."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import count
from secrets import token_hex
from time import time_ns
from typing import Any, Protocol, override

from msgspec.structs import replace

from ..core.cell import Cell
from ..core.turn import Turn, require_current_turn
from ..errors import Abandoned, Diverged, StoreError
from ..journal.extension import get_journal_scope
from ..journal.journal import Journal, Series, compute_fingerprint
from ..journal.quiescence import is_quiescent, list_dependent_tasks
from ..journal.scope import JournalScope
from ..journal.steps import Choice
from ..storage import codec
from ..storage.store import Transaction
from ..storage.tables import actors, inbox, signals
from ..storage.tables.inbox import InboxRow
from ..storage.tables.signals import PendingSignals, SignalRow
from ..util.backoff import compute_backoff
from ..util.task_timeouts import EnclosingTimeout, find_earliest_timeout
from .attempt import TurnAttempt
from .cell import DurableCell

_MARKER_FINGERPRINT = "approval"
_MAX_REMEMBERED_VALUES = 256
"""Values kept in memory so that sending one again, as a double click does, is harmless."""
_MIN_POLL_INTERVAL, _MAX_POLL_INTERVAL = 0.05, 1.0
"""Seconds between reads for a value that another process has sent."""
_CONFIRMATION_TIMEOUT = 10.0
"""Seconds that the sender of a value waits for a worker to replay the turn up to the request."""


class Signals(Protocol):
    """The signals of one actor. Requests and values are JSON text."""

    def create_id(self, *parts: str) -> str | None:
        """Return the ID for a request with this content, or None if the caller cannot wait."""

    async def wait_for_value(self, id: str, request: str, announce: Callable[[Turn], None]) -> str:
        """Publish a request and return its value. `announce` tells a turn's observers of it."""

    async def send_value(self, id: str, value: str) -> str | None:
        """Set a signal unless it has a value. Return its value, or None if `id` is unknown."""

    async def list_pending(self) -> PendingSignals:
        """Return the requests that have no value yet."""


def create_signals(cell: Cell[Any], read_method: Callable[..., object]) -> Signals:
    """Return the signals for an actor. `read_method` is answered while its turn waits."""
    return (
        _DurableSignals(cell)
        if isinstance(cell, DurableCell)
        else _MemorySignals(cell, read_method)
    )


class _MemorySignals(Signals):
    def __init__(self, cell: Cell[Any], read_method: Callable[..., object]) -> None:
        self._cell = cell
        self._read_method = read_method
        self._pending: dict[str, tuple[str, asyncio.Future[str]]] = {}
        self._values: dict[str, str] = {}

    @override
    def create_id(self, *parts: str) -> str:
        return token_hex(12)

    @override
    async def wait_for_value(self, id: str, request: str, announce: Callable[[Turn], None]) -> str:
        future: asyncio.Future[str] = self._cell.runtime.loop.create_future()
        self._pending[id] = request, future
        read_task = asyncio.ensure_future(self._answer_reads())
        try:
            announce(require_current_turn())
            return await future
        finally:
            read_task.cancel()
            del self._pending[id]

    @override
    async def send_value(self, id: str, value: str) -> str | None:
        if id in self._pending and not (future := self._pending[id][1]).done():
            future.set_result(value)
            self._values[id] = value
            if len(self._values) > _MAX_REMEMBERED_VALUES:
                del self._values[next(iter(self._values))]
        return self._values.get(id)

    @override
    async def list_pending(self) -> PendingSignals:
        return {id: request for id, (request, future) in self._pending.items() if not future.done()}

    async def _answer_reads(self) -> None:
        # The sender of the value may need to read the actor first, and would wait forever.
        while True:
            await self._cell.receive_message(self._read_method)


class _DurableSignals(Signals):
    """Any process can send a value, and a turn that has no asker is suspended while it waits."""

    def __init__(self, cell: DurableCell[Any]) -> None:
        self._cell = cell
        self._database = cell.leases.database
        self._arrival_events: dict[str, asyncio.Event] = {}

    @override
    def create_id(self, *parts: str) -> str | None:
        attempt, scope = self._cell.attempt, get_journal_scope(require_current_turn())
        if attempt is None or scope is None or scope.journal is not attempt.journal:
            return None
        # The same in a replay, and only for a request with the same content.
        return compute_fingerprint(scope.idempotency_key, *parts)

    @override
    async def wait_for_value(self, id: str, request: str, announce: Callable[[Turn], None]) -> str:
        attempt, scope = self._cell.attempt, get_journal_scope(require_current_turn())
        assert attempt is not None and scope is not None
        journal, actor_id, turn = attempt.journal, attempt.lease.actor_id, require_current_turn()
        read = partial(self._database.read, partial(signals.read_signal, actor_id, id))
        # Without the marker, a row is left from a failed turn that is retried from its start.
        signal = await read() if await was_signal_requested(turn) else None
        attempt.unread_signal_ids.discard(id)
        timeout = await _find_timeout(journal, turn)
        get_time = turn.cell.runtime.loop.time
        arrival = self._arrival_events[id] = asyncio.Event()
        try:
            if timeout and signal and signal.remaining_seconds is not None:
                # The replay has restarted the timeout, so give it the time that it had left.
                timeout.reschedule(min(get_time() + signal.remaining_seconds, timeout.deadline))
                if signal.remaining_seconds <= 0 and timeout.can_reschedule:
                    await asyncio.sleep(_MAX_POLL_INTERVAL)
            if signal is None or signal.status == "withdrawn":
                attempt.make_durable()
                # An effect, so that a replay which does not return here fails and keeps it.
                _get_request_marker(scope).record_value(id, "effect")
                seconds = (
                    timeout.deadline - get_time() if timeout and timeout.can_reschedule else None
                )
                journal.add_transaction(
                    partial(signals.insert_request, actor_id, id, time_ns(), request, seconds)
                )
                await attempt.save_progress()
                announce(turn)
            elif signal.value is None and attempt.turn.is_awaited:
                # Only the runtime's observers have been told.
                announce(
                    replace(turn, observers=turn.observers[len(turn.cell.runtime.observers) :])
                )
            if signal is None or signal.value is None:
                may_suspend = timeout is None or timeout.can_reschedule
                with self._cell.bypass_mailbox(), journal.mark_waiting("input"):
                    poll_counts = count()
                    while signal is None or signal.value is None:
                        await _wait_or_suspend(attempt, arrival, next(poll_counts), may_suspend)
                        if (signal := await read()) is None:
                            raise StoreError(f"The request {id} is no longer in the store.")
            journal.add_transaction(partial(signals.mark_consumed, actor_id, id))
            return signal.value
        except asyncio.CancelledError:
            if attempt.turn.cancel_reason is None:  # Only this fork was cancelled.
                journal.add_transaction(partial(signals.withdraw_request, actor_id, id))
            else:
                attempt.awaited_signal_ids.add(id)
            raise
        finally:
            del self._arrival_events[id]

    @override
    async def send_value(self, id: str, value: str) -> str | None:
        if not str(id).isalnum():  # No ID of ours, and possibly no text that a database accepts.
            return None
        cell, deliver = self._cell, partial(inbox.deliver_signal, signal_id=id, value=value)
        stored_value = await cell.leases.write_actor(cell.stored_name, cell.key, deliver)
        if stored_value is None:
            return None
        if id in self._arrival_events:
            self._arrival_events[id].set()
        elif cell.turn is None and cell.state == "running" and not cell.runtime.is_closing:
            cell.drain_inbox()
        return stored_value if await self._confirm_delivery(id) else None

    async def _confirm_delivery(self, id: str) -> bool:
        """Wait briefly for the turn to read the value. Return False if it never will."""

        def read_progress(actor_id: int) -> Transaction[tuple[SignalRow | None, InboxRow | None]]:
            signal = yield from signals.read_signal(actor_id, id)
            return signal, (yield from inbox.read_first_message(actor_id))

        cell, get_time = self._cell, self._cell.runtime.loop.time
        read = partial(actors.run_if_stored, cell.stored_name, cell.key, read_progress)
        start_time = get_time()
        for poll_count in count():
            await asyncio.sleep(compute_backoff(poll_count, 0.002, _MIN_POLL_INTERVAL))
            try:
                progress = await self._database.read(read)
            except StoreError:
                break  # The value is stored, which is all that the caller can learn now.
            signal, message = progress or (None, None)
            if signal is None or signal.status == "withdrawn":
                return False
            if signal.status == "pending" and signal.error is not None:
                raise Diverged(
                    "The turn could not return to the call, which waits for a decision again. "
                    f"`interrupt()` cancels the turn. {codec.describe_error(signal.error)}"
                )
            if signal.status != "decided" or message is None or message.failures:
                break
            has_worker = message.live_owner or message.is_running
            limit = _CONFIRMATION_TIMEOUT if has_worker else _MAX_POLL_INTERVAL
            if get_time() - start_time > limit or cell.runtime.is_closing:
                break
        return True

    @override
    async def list_pending(self) -> PendingSignals:
        cell = self._cell
        return await self._database.read(
            partial(actors.list_pending_signals, cell.stored_name, cell.key)
        )


async def was_signal_requested(turn: Turn) -> bool:
    """Return whether an earlier attempt requested a signal at this point of the turn."""
    scope = get_journal_scope(turn)
    return scope is not None and await _get_request_marker(scope).load_recorded() is not None


async def withdraw_signal_requests(scope: JournalScope) -> None:
    """Withdraw what earlier attempts requested under a scope whose forks have all ended."""
    journal, cell = scope.journal, scope.journal.lease.turn.cell
    if isinstance(cell, DurableCell) and cell.attempt and cell.attempt.unread_signal_ids:
        for id in (await journal.load_by_fingerprint(_MARKER_FINGERPRINT, scope.path)).values():
            cell.attempt.unread_signal_ids.discard(id)
            journal.add_transaction(partial(signals.withdraw_request, journal.lease.actor_id, id))


def _get_request_marker(scope: JournalScope) -> Choice[str]:
    return Choice(scope.get_child(Series.SIGNAL_REQUEST), _MARKER_FINGERPRINT, str)


async def _find_timeout(journal: Journal, turn: Turn) -> EnclosingTimeout | None:
    """Return the first of the caller's own timeouts that will cancel the current task."""
    tasks, loop = list_dependent_tasks(journal, turn), turn.cell.runtime.loop
    # From a callback, because a task's frames can be inspected only while it is suspended.
    found: asyncio.Future[EnclosingTimeout | None] = loop.create_future()

    def inspect_tasks() -> None:
        if not found.cancelled():
            found.set_result(find_earliest_timeout(tasks))

    loop.call_soon(inspect_tasks)
    return await found


async def _wait_or_suspend(
    attempt: TurnAttempt, arrival: asyncio.Event, poll_count: int, may_suspend: bool
) -> None:
    journal, turn = attempt.journal, attempt.turn
    if poll_count == 0:  # An asker may leave as soon as it is told of the request.
        attempt.is_suspendable = may_suspend and is_quiescent(journal, ("input",))
    with suppress(TimeoutError):
        async with asyncio.timeout(
            compute_backoff(poll_count, _MIN_POLL_INTERVAL, _MAX_POLL_INTERVAL)
        ):
            await arrival.wait()
            arrival.clear()
            return
    is_needed = turn.is_awaited or turn.cancel_reason or journal.running_step_count
    attempt.is_suspendable = may_suspend and is_quiescent(journal, ("input",))
    if attempt.is_suspendable and not is_needed:
        turn.cancel()  # The attempt then suspends the turn, and the actor can be deactivated.
    if attempt.is_suspendable and isinstance(turn.cancel_reason, Abandoned):
        # A value that arrives before the cancellation is for the next attempt.
        await asyncio.sleep(_MAX_POLL_INTERVAL)
