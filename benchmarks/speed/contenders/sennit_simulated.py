"""The setup functions for Sennit in the simulation cases."""

from collections.abc import Sequence

from sennit.actors import Aggregate, Client, L, Message, Price, Propose, Synthesize, run
from sennit.adapters import Anthropic
from sennit.adapters.testing import FakeProvider

from .fixtures import ANSWER, API_KEY, LAYER_WIDTH
from .sennit_http import run_turn
from .trial import Ready, Trial

# An uncached input token costs 1. Anthropic charges 0.1 for a cache read and 1.25 for a write.
_RELATIVE_PRICE = Price(input=1e6, output=0, cached=0.1e6, cache_write=1.25e6)


async def set_up_input_cost(trial: Trial) -> Ready:
    """Yield an operation that runs branches of one prefix against a simulated prompt cache."""

    async def run_branches(prefix: str, questions: Sequence[str]) -> tuple[list[str], float]:
        branches = L.all([run_turn(question) for question in questions])
        replies = await L.run(branches, model=model, messages=[Message("user", prefix)])
        return replies, _RELATIVE_PRICE.compute_cost(provider.usage)

    async with FakeProvider(ANSWER, repeat=True, cache=True, delay=0.2) as provider:
        cache = trial.options.get("cache")
        model = Anthropic(trial.model, base_url=provider.root, api_key=API_KEY, cache=cache)
        yield run_branches


async def set_up_tail_latency(trial: Trial) -> Ready:
    """Yield an operation that runs a 6 + 6 + 1 mixture with the job's client."""
    models = [trial.model] * LAYER_WIDTH
    hedge, quorum = trial.options.get("hedge"), trial.options.get("quorum")
    steps = (
        Propose(models, hedge=hedge, quorum=quorum),
        Synthesize(models, hedge=hedge, quorum=quorum),
        Aggregate(trial.model, hedge=hedge),
    )

    async def run_mixture(question: str, client: Client) -> str:
        return (await run(steps, question, client))[0]

    yield run_mixture
