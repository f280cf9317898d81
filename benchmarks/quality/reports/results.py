"""The data in a report. The summaries' field names are the keys of the JSON export."""

from collections.abc import Sequence

from msgspec import Struct

from sennit.actors import Usage

from ..datasets.items import Item
from ..execution.attempts import Answer
from ..scoring.scores import ScoringResult
from .statistics import Estimate


class Round(Struct, frozen=True, gc=False):
    """One answer from each candidate to one item, and the scores of those answers."""

    number: int
    """The item's 1-based position in the dataset."""
    repeat: int
    item: Item
    answers: Sequence[Answer]
    scoring: ScoringResult


class StepSummary(Struct, frozen=True):
    """The mean latency and total usage of one outermost pipeline step."""

    step: str
    seconds: float | None
    """The mean over the attempts that ran this step and have a latency."""
    usage: Usage


class CandidateSummary(Struct, frozen=True):
    """One candidate's statistics over its attempts, which number `items` times the repeats."""

    items: int
    attempts: int
    correct: float
    """The sum of the scores."""
    accuracy: Estimate
    errors: int
    unscored: int
    """The number of replies on which the scorer failed, including those of excluded items."""
    failed_calls: int
    """The number of failed calls in attempts that still returned a reply."""
    cut: int
    """The number of replies that were truncated at `max_tokens`."""
    usage: Usage
    p50: float | None
    p95: float | None
    steps: list[StepSummary]
    causes: dict[str, int]
    """The most frequent error messages of the candidate and the scorer, with their counts."""

    def list_warnings(self) -> list[str]:
        """Return a sentence for each condition that makes the statistics less reliable."""
        counts = {
            "Attempts failed, and count as wrong": self.errors,
            "Replies could not be scored": self.unscored,
            "Inner calls failed, and it answered without them": self.failed_calls,
            "Replies were cut short by max_tokens": self.cut,
        }
        warnings = [f"{label}: {count:,}." for label, count in counts.items() if count]
        if self.usage.estimated:
            warnings.append("Some calls reported no usage, so its tokens are not exact.")
        return warnings + [
            f"{count:,} \xd7 {cause}" if count > 1 else cause
            for cause, count in self.causes.items()
        ]


class PairComparison(Struct, frozen=True):
    """The paired comparison of the candidates named `a` and `b`."""

    a: str
    b: str
    difference: Estimate
    """The mean over items of `a`'s score minus `b`'s score."""
    only_a: int
    """The number of items on which `a` scored higher."""
    only_b: int
    win_rate: Estimate | None
    """The win rate of `a` against `b`, from a pairwise judge. A tie counts as 0.5."""

    @property
    def better(self) -> str | None:
        """The name of the better candidate, or None if the interval includes zero."""
        return self.a if self.difference.low > 0 else self.b if self.difference.high < 0 else None

    @property
    def verdict(self) -> str:
        """The conclusion as text."""
        return "cannot tell" if self.better is None else f"{self.better} is better"


class EvaluationResults(Struct, frozen=True):
    """The fields of a `Report`, which the exporters read."""

    models: dict[str, CandidateSummary]
    pairs: list[PairComparison]
    scorer: str
    scorer_usage: Usage
    items: int
    repeats: int
    stopped: str | None
    void: int
    rounds: Sequence[Round]

    @property
    def metric_name(self) -> str:
        """The meaning of `CandidateSummary.accuracy`: "accuracy" or "win rate"."""
        return "win rate" if any(pair.win_rate for pair in self.pairs) else "accuracy"
