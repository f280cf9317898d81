"""The steps that call models to generate, combine, refine or rank responses."""

from collections.abc import Sequence
from itertools import cycle, islice
from typing import NamedTuple

from sennit.runtime.lowlevel import log_warning

from ..model_resolver import DEFAULT_MAX_TOKENS, DEFAULT_TEMP, ModelSpec
from ..stage import Stage
from .ranking_parser import parse_ranking

P_SYNTH = (
    "You have been provided with responses from various models to a query. "
    "Synthesize into a single, high-quality response. "
    "Critically evaluate—some may be biased or incorrect. "
    "Do not simply replicate; offer a refined, accurate reply."
)
P_REFINE = "Improve this response:\n\n{text}\n\nOriginal query: {query}"
P_VOTE = (
    "These responses answer the same question. "
    "Identify the consensus view shared by the majority. "
    "If no clear consensus, select the most accurate answer. "
    "Return only that answer, restated clearly."
)
P_RANK = (
    "Rank these responses by quality for the query: '{query}'\n\n"
    "{responses}\n\n"
    "Return the top {n} as comma-separated numbers (e.g., '3, 1, 5')."
)


class Propose(NamedTuple):
    """Generates one response to the query per agent.

    Args:
        agents: The agents to call concurrently.
        temp: The sampling temperature.
        max_tokens: The maximum number of output tokens per call.
        quorum: The number of replies after which the pending calls are cancelled.
        deadline: The seconds after which the pending calls are cancelled.
        hedge: The seconds after which each pending request is sent a second time.
    """

    agents: Sequence[ModelSpec]
    temp: float = DEFAULT_TEMP
    max_tokens: int = DEFAULT_MAX_TOKENS
    quorum: int | None = None
    deadline: float | None = None
    hedge: float | None = None

    async def apply(self, stage: Stage) -> list[str]:
        """Return the new responses, or the input responses if every call fails."""
        texts = await stage.generate_responses(self, self.agents, stage.pipeline_query.conversation)
        return _drop_failed_replies(texts) or stage.responses


class Synthesize(NamedTuple):
    """Combines all responses into one new response per agent.

    Args:
        agents: The agents to call concurrently.
        prompt: The system prompt.
        temp: The sampling temperature.
        max_tokens: The maximum number of output tokens per call.
        quorum: The number of replies after which the pending calls are cancelled.
        deadline: The seconds after which the pending calls are cancelled.
        hedge: The seconds after which each pending request is sent a second time.
    """

    agents: Sequence[ModelSpec]
    prompt: str = P_SYNTH
    temp: float = DEFAULT_TEMP
    max_tokens: int = DEFAULT_MAX_TOKENS
    quorum: int | None = None
    deadline: float | None = None
    hedge: float | None = None

    async def apply(self, stage: Stage) -> list[str]:
        """Return the combined responses, or the input responses if every call fails."""
        return await _combine_responses(stage, self, self.agents)


class Aggregate(NamedTuple):
    """Combines all responses into a single response.

    Args:
        agent: The agent to call.
        prompt: The system prompt.
        temp: The sampling temperature.
        max_tokens: The maximum number of output tokens per call.
        deadline: The seconds after which the pending calls are cancelled.
        hedge: The seconds after which each pending request is sent a second time.
    """

    agent: ModelSpec
    prompt: str = P_SYNTH
    temp: float = DEFAULT_TEMP
    max_tokens: int = DEFAULT_MAX_TOKENS
    deadline: float | None = None
    hedge: float | None = None

    async def apply(self, stage: Stage) -> list[str]:
        """Return the combined response, or the input responses if the call fails."""
        return await _combine_responses(stage, self, [self.agent])


class Vote(NamedTuple):
    """Asks one agent for the consensus of the responses.

    Args:
        agent: The agent to call.
        prompt: The system prompt.
        temp: The sampling temperature.
        max_tokens: The maximum number of output tokens per call.
        deadline: The seconds after which the pending calls are cancelled.
        hedge: The seconds after which each pending request is sent a second time.
    """

    agent: ModelSpec
    prompt: str = P_VOTE
    temp: float = DEFAULT_TEMP
    max_tokens: int = DEFAULT_MAX_TOKENS
    deadline: float | None = None
    hedge: float | None = None

    async def apply(self, stage: Stage) -> list[str]:
        """Return the consensus, or the input responses if the call fails."""
        return await _combine_responses(stage, self, [self.agent])


class Refine(NamedTuple):
    """Improves each response independently.

    Args:
        agents: The agents, which are assigned to the responses in round-robin order.
        prompt: A format string that may use `{text}` and `{query}`.
        temp: The sampling temperature.
        max_tokens: The maximum number of output tokens per call.
        quorum: The number of replies after which the pending calls are cancelled.
        deadline: The seconds after which the pending calls are cancelled.
        hedge: The seconds after which each pending request is sent a second time.
    """

    agents: Sequence[ModelSpec]
    prompt: str = P_REFINE
    temp: float = DEFAULT_TEMP
    max_tokens: int = DEFAULT_MAX_TOKENS
    quorum: int | None = None
    deadline: float | None = None
    hedge: float | None = None

    async def apply(self, stage: Stage) -> list[str]:
        """Return the refined responses. A response whose call fails is returned unchanged."""
        prompts = [self.format_prompt(text, stage.query) for text in stage.responses]
        agents = list(islice(cycle(self.agents), len(prompts)))
        texts = await stage.generate_responses(self, agents, prompts)
        return [text or original for text, original in zip(texts, stage.responses, strict=True)]

    def format_prompt(self, text: str = "", query: str = "") -> str:
        """Return `prompt` with its placeholders substituted."""
        return self.prompt.format(text=text, query=query)


class Rank(NamedTuple):
    """Keeps the `n` responses that one agent ranks highest, in rank order.

    Args:
        agent: The agent to call.
        n: The maximum number of responses to keep.
        prompt: A format string that may use `{query}`, `{responses}` and `{n}`.
        temp: The sampling temperature.
        max_tokens: The maximum number of output tokens per call.
        deadline: The seconds after which the pending calls are cancelled.
        hedge: The seconds after which each pending request is sent a second time.
    """

    agent: ModelSpec
    n: int = 3
    prompt: str = P_RANK
    temp: float = DEFAULT_TEMP
    max_tokens: int = DEFAULT_MAX_TOKENS
    deadline: float | None = None
    hedge: float | None = None

    @property
    def is_selection_only(self) -> bool:
        """Whether the step only selects among its inputs, and so is never the final generator."""
        return True

    async def apply(self, stage: Stage) -> list[str]:
        """Return the top `n` responses, or the first `n` if there is no valid ranking."""
        if not (responses := stage.responses):
            return []
        [text] = await stage.ask(
            [self.agent],
            self.format_prompt(responses, stage.query),
            self.temp,
            self.max_tokens,
            deadline=self.deadline,
            hedge=self.hedge,
        )
        ranking = parse_ranking(text or "")
        in_range = [number for number in ranking if 1 <= number <= len(responses)]
        if not in_range:
            stage.notes["fallback"] = f"No valid ranking, so the first {self.n} responses are kept."
        elif len(in_range) < len(ranking):
            stage.notes["fallback"] = f"Only {in_range} of the ranking {ranking} are in range."
        if text and stage.notes:
            log_warning("invalid ranking", fallback=stage.notes["fallback"])
        return ([responses[number - 1] for number in in_range] or responses)[: self.n]

    def format_prompt(self, responses: Sequence[str] = (), query: str = "") -> str:
        """Return `prompt` with its placeholders substituted."""
        return self.prompt.format(query=query, responses=_format_numbered_list(responses), n=self.n)


def _format_numbered_list(responses: Sequence[str]) -> str:
    return "\n\n".join([f"{number}. {text}" for number, text in enumerate(responses, 1)])


async def _combine_responses(
    stage: Stage, step: Synthesize | Aggregate | Vote, agents: Sequence[ModelSpec]
) -> list[str]:
    if not stage.responses:
        return []
    user_text = f"Responses:\n{_format_numbered_list(stage.responses)}\n\nQuery: {stage.query}"
    prompt = stage.pipeline_query.build_prompt(user_text, system=step.prompt)
    texts = await stage.generate_responses(step, agents, prompt)
    return _drop_failed_replies(texts) or stage.responses


def _drop_failed_replies(texts: list[str | None]) -> list[str]:
    return [text for text in texts if text]
