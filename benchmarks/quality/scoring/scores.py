"""The interface and result types that all scorers share."""

from collections.abc import Awaitable, Callable, Sequence

from msgspec import Struct

from sennit.actors import Usage
from sennit.actors.content.usage import ZERO_USAGE

from ..datasets.items import Item
from ..execution.attempts import Answer


class Score(Struct, frozen=True, gc=False):
    """The score of one answer, from 0 to 1."""

    value: float
    error: str | None = None
    """The scorer's error, if it failed on this answer."""
    reason: str = ""
    """The judge's reasoning."""


class ScoringResult(Struct, frozen=True, gc=False):
    """The scores of all answers in one round."""

    scores: tuple[Score, ...]
    """One score for each candidate, in order."""
    usage: Usage = ZERO_USAGE
    """The usage of the scorer's model calls."""
    win_rates: tuple[float, ...] = ()
    """From a pairwise judge: for each pair of candidates, the win rate of the first."""
    judge_failed: bool = False
    """If true, the item is excluded from the statistics of every candidate."""


type RoundScorer = Callable[[Item, Sequence[str], Sequence[Answer]], Awaitable[ScoringResult]]
"""Scores a round from its item, its attempt IDs and its answers."""

INCORRECT, CORRECT = Score(0), Score(1)
