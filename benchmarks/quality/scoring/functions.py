"""Scoring with a user's function."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import anyio.to_thread

from sennit.actors import BudgetExceeded, L
from sennit.runtime import StoreError
from sennit.runtime.lowlevel import get_signature

from ..datasets.items import Item
from ..errors import EvalError
from ..execution.attempts import Answer, create_journal_key, format_error
from ..execution.cache_key import compute_digest, compute_fingerprint
from .scores import INCORRECT, Score, ScoringResult


class FunctionScorer:
    """Scores answers with `function(reply, target)` or `function(reply, target, row)`."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._is_async = inspect.iscoroutinefunction(function)
        self._fingerprint = compute_fingerprint(function) if self._is_async else None
        try:
            signature = get_signature(function)
            parameters = signature.parameters.values()
            self._takes_row = sum(param.default is param.empty for param in parameters) == 3
            signature.bind(*[None] * (2 + self._takes_row))
        except (TypeError, ValueError) as error:
            raise EvalError(
                "`scorer` must take the parameters (reply, target) or (reply, target, row), "
                f"got an incompatible signature: {error}."
            ) from None

    async def score_round(
        self, item: Item, attempt_ids: Sequence[str], answers: Sequence[Answer]
    ) -> ScoringResult:
        """Score `answers` in a separate run, which measures the function's own usage."""

        async def score_answers() -> ScoringResult:
            scores = [
                INCORRECT if answer.error else await self._score_reply(item, id, answer.text)
                for id, answer in zip(attempt_ids, answers, strict=True)
            ]
            return ScoringResult(tuple(scores), await L.usage())

        return await L.run(score_answers)

    async def _score_reply(self, item: Item, attempt_id: str, reply: str) -> Score:
        """Return the highest score of `reply` over the targets of `item`."""
        best_score = INCORRECT
        for target in item.targets or [""]:
            call = partial(self._function, reply, target, *[item.row] * self._takes_row)
            try:
                if self._is_async:
                    digest = compute_digest(self._fingerprint, reply, target)
                    value = await L.run(call, key=create_journal_key("scorer", attempt_id, digest))
                else:
                    # Blocking the event loop would inflate the latency of every call in flight.
                    value = await anyio.to_thread.run_sync(call)
                    value = await value if inspect.isawaitable(value) else value
            except BudgetExceeded, StoreError:
                raise
            except Exception as error:
                return Score(0, format_error(error))
            if not (hasattr(value, "__float__") and 0 <= value <= 1):
                raise EvalError(
                    f"{item.location}: `scorer` must return True, False or a number from 0 to 1, "
                    f"got {value!r:.60}."
                )
            best_score = Score(max(best_score.value, float(value)))
        return best_score
