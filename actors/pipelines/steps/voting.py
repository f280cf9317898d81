"""The steps that select a response by majority vote."""

from collections import Counter
from collections.abc import Hashable, Sequence
from itertools import cycle, islice
from typing import NamedTuple

from ..answer_extraction import EXTRACTORS, Extractor
from ..model_resolver import DEFAULT_MAX_TOKENS, DEFAULT_TEMP, ModelSpec
from ..stage import Stage
from .transforms import map_concurrently


class Majority(NamedTuple):
    """Keeps the earliest response that has the most common answer, without calling a model.

    Args:
        extract: "text", "number" (the last number), or a function that returns the answer in a
            response, or None if there is no answer.
    """

    extract: Extractor = "text"

    async def apply(self, stage: Stage) -> list[str]:
        """Return the majority response, or all responses if none has an answer."""
        answers = await _extract_answers(self.extract, stage.responses)
        return _select_majority(stage, stage.responses, answers)


class SelfConsistency(NamedTuple):
    """Takes the `Majority` of up to `n` samples, and stops sampling when the vote is decided.

    Args:
        agents: The agents to sample, in round-robin order.
        n: The maximum number of samples.
        extract: The answer extractor, as for `Majority`.
        temp: The sampling temperature.
        max_tokens: The maximum number of output tokens per call.
        deadline: The seconds after which the pending calls are cancelled.
        hedge: The seconds after which each pending request is sent a second time.
    """

    agents: Sequence[ModelSpec]
    n: int = 9
    extract: Extractor = "text"
    temp: float = DEFAULT_TEMP
    max_tokens: int = DEFAULT_MAX_TOKENS
    deadline: float | None = None
    hedge: float | None = None

    async def apply(self, stage: Stage) -> list[str]:
        """Return the majority sample, or the input responses if every call fails."""
        agents, remaining, margin = cycle(self.agents), self.n, 0
        prompt = stage.pipeline_query.conversation
        samples: list[str] = []
        answers: list[Hashable] = []
        while remaining and margin <= remaining and stage.get_remaining_time(self.deadline) != 0:
            # The smallest batch that decides the vote if every sample matches the top answer.
            batch = list(islice(agents, min((remaining - margin) // 2 + 1, remaining)))
            remaining -= len(batch)
            texts = await stage.generate_responses(self, batch, prompt, is_output=False)
            new_samples = [text for text in texts if text]
            samples += new_samples
            answers += await _extract_answers(self.extract, new_samples)
            counts = [*sorted(_count_votes(answers).values(), reverse=True), 0, 0]
            margin = counts[0] - counts[1]
        return _select_majority(stage, samples, answers) or stage.responses


async def _extract_answers(extract: Extractor, texts: list[str]) -> list[Hashable]:
    function = EXTRACTORS[extract] if isinstance(extract, str) else extract
    return await map_concurrently(function, texts)


def _count_votes(answers: list[Hashable]) -> Counter[Hashable]:
    return Counter(answer for answer in answers if answer is not None)


def _select_majority(stage: Stage, texts: list[str], answers: list[Hashable]) -> list[str]:
    votes = _count_votes(answers)
    stage.notes["votes"] = {str(answer): count for answer, count in votes.most_common()}
    if not votes:
        if texts:
            stage.notes["fallback"] = "No response has an answer to count, so all are kept."
        return texts
    [(top_answer, _)] = votes.most_common(1)  # Ties are resolved by insertion order.
    return [texts[answers.index(top_answer)]]
