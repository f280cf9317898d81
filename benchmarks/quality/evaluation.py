"""`evaluate`, the entry point of an evaluation."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import chain, product, starmap
from os import PathLike

from sennit.actors import BudgetExceeded, L, ModelLike
from sennit.adapters.util.extras import import_extra

from .datasets.items import Item
from .datasets.loader import read_items
from .errors import EvalError
from .execution.attempts import Runner, create_journal_key, delete_journal_records, run_attempt
from .execution.cache_key import compute_digest
from .plan import CandidateSet, select_items
from .reports.report import Report, create_report
from .scheduler import EvaluationScheduler, Progress
from .scoring.judges import Pairwise
from .scoring.registry import Scorer, create_round_scorer, get_scorer_name

DEFAULT_CONCURRENCY = 64


async def evaluate(
    models: Mapping[str, ModelLike],
    items: Sequence[Item] | str | PathLike[str],
    scorer: Scorer = "exact",
    *,
    system: str | None = None,
    temp: float | None = None,
    max_tokens: int | None = None,
    limit: int | None = None,
    repeats: int = 1,
    seed: int | None = None,
    concurrency: int = DEFAULT_CONCURRENCY,
    budget_usd: float | None = None,
    budget_tokens: int | None = None,
    fresh: bool = False,
    on_progress: Callable[[Progress], object] | None = None,
    runner: Runner = run_attempt,
) -> Report:
    """Compare models, pipelines and agents on `items`.

    If the current runtime has a store, answers are written to it and reused by later calls.

    Args:
        models: The candidates, by name.
        items: The items, or the path of a file for `read_items`.
        scorer: The name of a rule, a `Judge`, a `Pairwise`, or a function of reply and target.
        system: A system prompt for every candidate.
        temp: The sampling temperature for every candidate.
        max_tokens: The maximum number of output tokens in each answer.
        limit: The maximum number of items to evaluate.
        repeats: The number of attempts for each item and candidate.
        seed: Makes `limit` select a random sample, and seeds a pipeline's randomized steps.
        concurrency: The maximum number of items in flight.
        budget_usd: A spending limit in US dollars. It includes the judge and earlier runs of the
            same evaluation.
        budget_tokens: The same limit in tokens.
        fresh: Whether to delete the journal's records of these attempts first.
        on_progress: Called at the start and after each attempt.
        runner: Runs each attempt. `cluster.runner_on` returns one that uses Ray.

    Returns:
        The report on the items that every candidate completed.

    Raises:
        EvalError: An argument or an item is invalid, or the judge failed on every item.
        BudgetExceeded: The budget was exhausted before any item was complete.
        MissingExtra: The extra `eval` is not installed.
    """
    import_extra("scipy", "eval")  # Report a missing extra before any model call is billed.
    if isinstance(items, str | PathLike):
        items = read_items(items)
    _validate_arguments(
        models, items, scorer, limit=limit, repeats=repeats, concurrency=concurrency
    )
    selection = select_items(items, limit, seed)
    candidates = CandidateSet(models, system, temp, max_tokens, seed)
    score_round = create_round_scorer(scorer, items, runner)
    scheduler = EvaluationScheduler(candidates, score_round, runner, on_progress)
    # A budget in a keyed run is stored, so it includes this evaluation's spending before a restart.
    budget_id = compute_digest(candidates.digest, [selected.key for selected in selection], repeats)
    if fresh:
        # Delete all records first, so that an interrupted run cannot resume with stale answers.
        attempt_ids = starmap(candidates.get_attempt_ids, product(selection, range(1, repeats + 1)))
        await delete_journal_records(chain([budget_id], chain.from_iterable(attempt_ids)))
    run_rounds = partial(scheduler.run_rounds, selection, repeats, concurrency)

    async def run_with_budget() -> None:
        await run_rounds(await L.budget(usd=budget_usd, tokens=budget_tokens))

    if budget_usd is None and budget_tokens is None:
        await L.run(run_rounds)
    else:
        await L.run(run_with_budget, key=create_journal_key("budget", budget_id))
    repeat_counts = Counter(round.number for round in scheduler.rounds)
    rounds = [round for round in scheduler.rounds if repeat_counts[round.number] == repeats]
    if not rounds:
        raise BudgetExceeded(f"No item was finished within the budget. {scheduler.stop_reason}")
    rounds.sort(key=lambda round: (round.number, round.repeat))
    return create_report(
        candidates.names, rounds, repeats, get_scorer_name(scorer), scheduler.stop_reason
    )


def _validate_arguments(
    models: Mapping[str, ModelLike], items: Sequence[Item], scorer: Scorer, **counts: int | None
) -> None:
    if not isinstance(models, Mapping) or not models:
        raise EvalError(
            f'`models` must be a non-empty mapping such as {{"small": model}}, got {models!r:.60}.'
        )
    if isinstance(scorer, Pairwise) and len(models) < 2:
        raise EvalError(f"A pairwise judge requires at least two candidates, got {list(models)}.")
    if not items:
        raise EvalError(f"`items` must contain at least one `Item`, got {items!r}.")
    for number, item in enumerate(items, 1):
        if not isinstance(item, Item):
            raise EvalError(
                f"`items` must contain only `Item` objects, got {type(item).__name__} as item "
                f"{number}. Use `read_items` to convert dictionaries."
            )
        if not all(isinstance(text, str) for text in (item.prompt, *item.targets)):
            raise EvalError(
                f"Item {number} needs a string as `prompt` and as each `target`, "
                f"got prompt={item.prompt!r:.60}, target={item.target!r:.60}."
            )
    for name, count in counts.items():
        if count is not None and count < 1:
            raise EvalError(f"`{name}` must be at least 1, got {count!r}.")
