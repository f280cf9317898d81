"""Standard mixture-of-agents configurations, as lists of steps."""

from collections.abc import Sequence

from .model_resolver import ModelSpec
from .stage import Step
from .steps.generation import Aggregate, Propose, Synthesize


def moa(agents: Sequence[ModelSpec], aggregator: ModelSpec) -> list[Step]:
    """Build a Mixture-of-Agents pipeline, which makes 13 calls with six agents.

    Args:
        agents: The agents that propose responses and then synthesize them.
        aggregator: The agent that generates the final response.

    Returns:
        The steps `Propose`, `Synthesize` and `Aggregate`.
    """
    return [Propose(agents), Synthesize(agents), Aggregate(aggregator)]


def moa_lite(agents: Sequence[ModelSpec], aggregator: ModelSpec) -> list[Step]:
    """Build a Mixture-of-Agents pipeline without synthesis, which makes 7 calls with six agents.

    Args:
        agents: The agents that propose responses.
        aggregator: The agent that generates the final response.

    Returns:
        The steps `Propose` and `Aggregate`.
    """
    return [Propose(agents), Aggregate(aggregator)]


def self_moa(agent: ModelSpec, samples: int = 6) -> list[Step]:
    """Build a pipeline in which one agent aggregates its own samples.

    Args:
        agent: The agent that proposes and aggregates.
        samples: The number of proposed responses.

    Returns:
        The steps `Propose` and `Aggregate`.
    """
    return moa_lite([agent] * samples, agent)
