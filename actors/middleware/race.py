"""Recording the winner of `L.race`, and what the losers did, since a replay does not start them."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from sennit.runtime.lowlevel import (
    ForkGroup,
    Series,
    choose_once,
    get_journal_scope,
    withdraw_signal_requests,
)

from ..accounting.meter import get_current_meter
from ..awaitables import Definition, to_awaitable
from ..content.usage import ZERO_USAGE, Usage
from ..strands.state import StrandState


class Race:
    """The forks of one race. Without a journal, nothing is recorded."""

    def __init__(self, state: StrandState, fork_count: int) -> None:
        self.group = group = ForkGroup(needs_any=True)
        self._fork_count = fork_count
        self._scope = get_journal_scope(group)
        if self._scope is not None:
            self._scope.race_path = self._scope.path
        self._recorder = state.transaction.recorder if state.transaction else None
        self._winner = choose_once(group, f"race of {fork_count}", int, Series.COMPLETION_ORDER, 0)
        self._loser_usage = choose_once(group, "losers", Usage, Series.COMPLETION_ORDER, 1)
        self._usage_by_index: dict[int, Usage] = {}
        self._is_replayed = False

    async def list_indexes_to_start(self) -> Sequence[int]:
        """Return the recorded winner's index, or else all."""
        winner_index = await self._winner.load_recorded()
        self._is_replayed = winner_index is not None
        return range(self._fork_count) if winner_index is None else [winner_index]

    def meter_fork(self, definition: Definition[Any], index: int) -> Definition[Any]:
        """Return the definition, which in a stored turn also notes what it spends."""
        is_stored_turn = self._scope is not None and self._scope.journal.is_actor_turn
        return partial(self._run_metered, definition, index) if is_stored_turn else definition

    async def wait_for_losers(self) -> None:
        """Let the other forks come as far as in an earlier attempt, which recorded no winner."""
        if self._scope is not None and self._recorder is not None and not self._is_replayed:
            await self._recorder.wait_for_forks(self._scope.path)

    async def finish_race(self, winner_index: int) -> None:
        """Record the outcome in one batch, or restore it, once all the forks have ended."""
        if self._scope is None:
            return
        # A loser may have come further in an earlier attempt.
        await withdraw_signal_requests(self._scope)
        if self._recorder is not None:
            await self._recorder.replay_changes(self._scope.path)
        if self._is_replayed:
            get_current_meter().carry_over(await self._loser_usage.load_recorded() or ZERO_USAGE)
            return
        self._winner.record_value(winner_index)
        self._usage_by_index.pop(winner_index, None)
        if (usage := sum(self._usage_by_index.values(), ZERO_USAGE)).calls:
            self._loser_usage.record_value(usage)
        for index in range(self._fork_count):
            if self._recorder is not None and index != winner_index:
                fork_path = self._scope.get_child(Series.STEP, index).path
                self._recorder.record_loser_changes(fork_path)

    async def _run_metered(self, definition: Definition[Any], index: int) -> Any:
        try:
            return await to_awaitable(definition)
        finally:
            self._usage_by_index[index] = get_current_meter().get_total()
