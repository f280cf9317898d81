"""`Report`, and the aggregation of rounds into one."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import batched, combinations
from math import fsum
from os import PathLike
from statistics import fmean

from sennit.actors.content.usage import ZERO_USAGE
from sennit.adapters.util.atomic_write import save_file

from ..errors import EvalError
from ..execution.attempts import Answer
from ..execution.timing import StepCost
from .export import encode_csv_lines, encode_json_lines, encode_summary
from .html import render_html
from .results import CandidateSummary, EvaluationResults, PairComparison, Round, StepSummary
from .statistics import Estimate, compute_percentile, estimate_accuracy, estimate_difference

MAX_CAUSES = 3


class Report(EvaluationResults, frozen=True):
    """The result of `evaluate`.

    Attributes:
        models: Each candidate's statistics, by name.
        pairs: The comparison of each pair of candidates.
        scorer: The name of the scorer.
        scorer_usage: The usage of the judge or scorer function, which no candidate's includes.
        items: The number of items in the statistics.
        repeats: The number of attempts for each item and candidate.
        stopped: The reason that the evaluation ended early, or None. The report covers only the
            items that every candidate completed.
        void: The number of items that were excluded because the judge failed on them.
        rounds: All answers and scores, ordered by item and repeat.
    """

    def save_json(self, path: str | PathLike[str]) -> None:
        """Write the statistics as JSON.

        Args:
            path: The file to create or replace.

        Raises:
            OSError: The file cannot be written.
        """
        save_file(path, [encode_summary(self)])

    def save_items(self, path: str | PathLike[str]) -> None:
        """Write one row for each attempt.

        Args:
            path: The file to create or replace: CSV if it ends in `.csv`, otherwise JSON Lines.

        Raises:
            OSError: The file cannot be written.
        """
        is_csv = str(path).lower().endswith(".csv")
        save_file(path, encode_csv_lines(self) if is_csv else encode_json_lines(self))

    def save_html(self, path: str | PathLike[str], title: str = "Evaluation") -> None:
        """Write the report as a self-contained HTML page.

        Args:
            path: The file to create or replace.
            title: The page's heading.

        Raises:
            MissingExtra: The extra `eval` is not installed.
            OSError: The file cannot be written.
        """
        save_file(path, [render_html(self, title).encode()])

    def __repr__(self) -> str:
        accuracies = (f"{name} {model.accuracy.value:.1%}" for name, model in self.models.items())
        return f"<Report on {self.items:,} items: {', '.join(accuracies)}>"


def create_report(
    names: Sequence[str],
    all_rounds: Sequence[Round],
    repeats: int,
    scorer_name: str,
    stop_reason: str | None,
) -> Report:
    """Aggregate `all_rounds`, which must be sorted and contain every repeat of each item."""
    excluded_numbers = {round.number for round in all_rounds if round.scoring.judge_failed}
    rounds = [round for round in all_rounds if round.number not in excluded_numbers]
    if not rounds:
        errors = (score.error for round in all_rounds for score in round.scoring.scores)
        raise EvalError(f"The judge failed on every item. {next(filter(None, errors))}")
    item_scores = [
        _average_repeats((round.scoring.scores[index].value for round in rounds), repeats)
        for index in range(len(names))
    ]
    return Report(
        models={
            name: _summarize_candidate(all_rounds, rounds, index, item_scores[index])
            for index, name in enumerate(names)
        },
        pairs=list(_compare_pairs(names, rounds, item_scores, repeats)),
        scorer=scorer_name,
        scorer_usage=sum((round.scoring.usage for round in all_rounds), ZERO_USAGE),
        items=len(rounds) // repeats,
        repeats=repeats,
        stopped=stop_reason,
        void=len(excluded_numbers),
        rounds=all_rounds,
    )


def _compare_pairs(
    names: Sequence[str], rounds: Sequence[Round], item_scores: list[list[float]], repeats: int
) -> Iterator[PairComparison]:
    pairs, is_pairwise = list(combinations(range(len(names)), 2)), bool(rounds[0].scoring.win_rates)
    for pair_index, (a, b) in enumerate(pairs):
        if is_pairwise:
            win_margins = (2 * round.scoring.win_rates[pair_index] - 1 for round in rounds)
            differences = _average_repeats(win_margins, repeats)
        else:
            differences = [x - y for x, y in zip(item_scores[a], item_scores[b], strict=True)]
        mean = estimate_difference(differences, len(pairs))
        win_rate = Estimate((1 + mean.value) / 2, (1 + mean.low) / 2, (1 + mean.high) / 2)
        yield PairComparison(
            names[a],
            names[b],
            difference=mean,
            only_a=sum(difference > 0 for difference in differences),
            only_b=sum(difference < 0 for difference in differences),
            win_rate=win_rate if is_pairwise else None,
        )


def _average_repeats(values: Iterable[float], repeats: int) -> list[float]:
    """Return one mean for each item, because an item's repeats are not independent samples."""
    return [fsum(batch) / repeats for batch in batched(values, repeats, strict=True)]


def _summarize_candidate(
    all_rounds: Sequence[Round], rounds: Sequence[Round], index: int, item_scores: Sequence[float]
) -> CandidateSummary:
    answers = [round.answers[index] for round in rounds]
    successful_answers = [answer for answer in answers if not answer.error]
    errors = [answer.error for answer in answers if answer.error]
    scorer_errors = [
        f"The scorer: {error}"
        for round in all_rounds
        if (error := round.scoring.scores[index].error)
    ]
    hints = [f"An inner call: {answer.inner_error}" for answer in answers if answer.inner_error]
    # Failed attempts are excluded, because a fast failure would lower the latency percentiles.
    latencies = [answer.seconds for answer in successful_answers if answer.seconds is not None]
    score_sum = fsum(round.scoring.scores[index].value for round in rounds)
    if not (score_sum or errors or scorer_errors) and (target := rounds[0].item.target):
        # An accuracy of zero usually means that the scorer does not fit the data.
        hints.append(f"Nothing was right. It said {answers[0].text!r:.80} for {target!r:.80}")
    return CandidateSummary(
        items=len(item_scores),
        attempts=len(answers),
        correct=int(score_sum) if score_sum.is_integer() else score_sum,
        accuracy=estimate_accuracy(item_scores),
        errors=len(errors),
        unscored=len(scorer_errors),
        failed_calls=sum(answer.failed_calls for answer in successful_answers),
        cut=sum(answer.truncated for answer in successful_answers),
        usage=sum((answer.usage for answer in answers), ZERO_USAGE),
        p50=compute_percentile(latencies, 50),
        p95=compute_percentile(latencies, 95),
        steps=_summarize_steps(answers),
        causes=dict(Counter(errors + scorer_errors + hints).most_common(MAX_CAUSES)),
    )


def _summarize_steps(answers: Sequence[Answer]) -> list[StepSummary]:
    costs_by_step: dict[tuple[int, str], list[tuple[StepCost, bool]]] = defaultdict(list)
    for answer in answers:
        for index, cost in enumerate(answer.steps):
            costs_by_step[index, cost.step].append((cost, answer.seconds is not None))
    summaries = []
    for (_, step_name), costs in sorted(costs_by_step.items()):
        latencies = [cost.seconds for cost, has_latency in costs if has_latency]
        usage = sum((cost.usage for cost, _ in costs), ZERO_USAGE)
        summaries.append(StepSummary(step_name, fmean(latencies) if latencies else None, usage))
    return summaries
