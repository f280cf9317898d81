"""Running rounds concurrently, until all are complete or the budget is exhausted."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice, product

from msgspec import Struct

from sennit.actors import Budget, BudgetExceeded, L, Usage
from sennit.actors.content.usage import ZERO_USAGE
from sennit.runtime.lowlevel import stored_as

from .execution.attempts import Answer, Attempt, Runner
from .plan import CandidateSet, SelectedItem
from .reports.results import Round
from .scoring.scores import RoundScorer

_MAX_BATCH_GROWTH = 8.0


@stored_as("sennit.benchmarks.quality.contest:Progress")
class Progress(Struct, frozen=True, gc=False):
    """The argument of `on_progress`.

    Attributes:
        done: The number of completed attempts.
        total: The number of attempts: items times repeats times candidates.
        errors: The number of failed attempts.
        usage: The usage so far, including the scorer's and that of answers from the journal.
    """

    done: int
    total: int
    errors: int = 0
    usage: Usage = ZERO_USAGE


class EvaluationScheduler:
    """Runs and scores the rounds of one evaluation, and collects them in `rounds`."""

    def __init__(
        self,
        candidates: CandidateSet,
        score_round: RoundScorer,
        runner: Runner,
        on_progress: Callable[[Progress], object] | None,
    ) -> None:
        self.rounds: list[Round] = []
        self.stop_reason: str | None = None
        self._candidates = candidates
        self._score_round = score_round
        self._runner = runner
        self._on_progress = on_progress or (lambda _: None)

    async def run_rounds(
        self,
        selection: Sequence[SelectedItem],
        repeats: int,
        concurrency: int,
        budget: Budget | None = None,
    ) -> None:
        """Run `repeats` rounds for each selected item, at most `concurrency` at a time."""
        round_count = len(selection) * repeats
        self._progress = Progress(0, round_count * len(self._candidates.names))
        self._on_progress(self._progress)
        pending = product(selection, range(1, repeats + 1))
        while (batch_size := round_count - len(self.rounds)) and self.stop_reason is None:
            if budget is not None:
                batch_size = min(batch_size, self._compute_batch_limit(budget))
            worker = partial(self._run_worker, islice(pending, batch_size))
            await L.all([worker] * min(batch_size, concurrency))

    def _compute_batch_limit(self, budget: Budget) -> int:
        """Return how many rounds would use half of the remaining `budget` at the mean cost.

        A larger batch could exhaust the budget while all of its rounds are incomplete.
        """
        completed_count, usage = len(self.rounds), self._progress.usage
        limits = [_MAX_BATCH_GROWTH * completed_count]
        if budget.usd is not None and usage.usd:
            remaining_usd = budget.usd - budget.spent_usd
            limits.append(remaining_usd / usage.usd * completed_count / 2)
        if budget.tokens is not None and usage.tokens:
            remaining_tokens = budget.tokens - budget.spent_tokens
            limits.append(remaining_tokens / usage.tokens * completed_count / 2)
        return max(int(min(limits)), 1)

    async def _run_worker(self, pending: Iterator[tuple[SelectedItem, int]]) -> None:
        for selected, repeat in pending:
            if self.stop_reason is not None:
                return
            try:
                self.rounds.append(await self._run_round(selected, repeat))
            except BudgetExceeded as error:
                # Raising would cancel the other workers' calls, which are already billed.
                self.stop_reason = str(error)

    async def _run_round(self, selected: SelectedItem, repeat: int) -> Round:
        attempts = self._candidates.create_attempts(selected, repeat)
        calls = [partial(self._run_attempt, attempt) for attempt in attempts.values()]
        answers = [await calls[0]()] if len(calls) == 1 else await L.all(calls)
        scoring = await self._score_round(selected.item, list(attempts), answers)
        if scoring.usage.calls:
            self._add_progress(0, 0, scoring.usage)
        return Round(selected.number, repeat, selected.item, tuple(answers), scoring)

    async def _run_attempt(self, attempt: Attempt) -> Answer:
        answer = await self._runner(attempt)
        self._add_progress(1, answer.error is not None, answer.usage)
        return answer

    def _add_progress(self, attempt_count: int, error_count: int, usage: Usage) -> None:
        previous = self._progress
        self._progress = Progress(
            previous.done + attempt_count,
            previous.total,
            previous.errors + error_count,
            previous.usage + usage,
        )
        self._on_progress(self._progress)
