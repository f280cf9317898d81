"""Resolving the `scorer` argument of `evaluate` to a function that scores a round."""

import inspect
from collections.abc import Awaitable, Callable, Sequence
from functools import partial

from sennit.actors.models.model import as_model
from sennit.adapters.config.errors import format_suggestion

from ..datasets.items import Item
from ..errors import EvalError
from ..execution.attempts import Answer, Runner
from .functions import FunctionScorer
from .judges import Judge, JudgeRunner, Pairwise
from .rules import RULE_FACTORIES, Rule
from .scores import CORRECT, INCORRECT, RoundScorer, ScoringResult

type Scorer = str | Judge | Pairwise | Callable[..., float | Awaitable[float]]


def create_round_scorer(scorer: Scorer, items: Sequence[Item], runner: Runner) -> RoundScorer:
    """Validate `scorer` and the targets of `items`, and return the function that scores a round."""
    unlabeled_items = [item for item in items if not all(map(str.strip, item.targets or [""]))]
    if unlabeled_items and len(unlabeled_items) < len(items):
        location = unlabeled_items[0].location
        raise EvalError(f"{location}: The target is empty. Add a value or remove the row.")
    if isinstance(scorer, Judge):
        return JudgeRunner(scorer, runner).grade_answers
    if isinstance(scorer, Pairwise):
        return JudgeRunner(scorer, runner).compare_answers
    if callable(scorer):
        return FunctionScorer(scorer).score_round
    name, colon, option = scorer.partition(":")
    if (create_rule := RULE_FACTORIES.get(name)) is None:
        raise EvalError(
            f"`scorer` must be one of {', '.join(RULE_FACTORIES)}, got {name!r:.60}."
            f"{format_suggestion(name, RULE_FACTORIES)}"
        )
    if unlabeled_items:
        raise EvalError(f"The scorer {name!r} requires targets. Select their column with --target.")
    if colon and len(inspect.signature(create_rule).parameters) == 1:
        raise EvalError(f"The scorer {name!r} takes no option, got {option!r:.60}.")
    return partial(_apply_rule, create_rule(items, option) if colon else create_rule(items))


def get_scorer_name(scorer: Scorer) -> str:
    """Return the name of `scorer` to show in a report."""
    if isinstance(scorer, Judge | Pairwise):
        return f"{type(scorer).__name__.lower()} ({as_model(scorer.model).name})"
    return scorer if isinstance(scorer, str) else getattr(scorer, "__name__", "a function")


async def _apply_rule(
    rule: Rule, item: Item, attempt_ids: Sequence[str], answers: Sequence[Answer]
) -> ScoringResult:
    def is_correct(answer: Answer) -> bool:
        return not answer.error and any(rule(answer.text, target) for target in item.targets)

    return ScoringResult(tuple(CORRECT if is_correct(answer) else INCORRECT for answer in answers))
