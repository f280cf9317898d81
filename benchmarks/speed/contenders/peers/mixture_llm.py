"""mixture-llm, which has no HTTP client and therefore uses the baseline's."""

# mypy: disable-error-code="import-not-found, import-untyped, misc, untyped-decorator"

from typing import Any

from mixture_llm import Aggregate, Propose, Synthesize, run

from ..baseline_http import Client
from ..fixtures import LAYER_WIDTH, SYNTHESIS_PROMPT
from ..trial import Ready, Trial


def _build_steps(model: str, layer_count: int) -> list[Any]:
    models = [model] * LAYER_WIDTH
    synthesis_steps = [Synthesize(models, SYNTHESIS_PROMPT)] * (layer_count - 1)
    return [Propose(models), *synthesis_steps, Aggregate(model, SYNTHESIS_PROMPT)]


async def set_up_mixture(trial: Trial) -> Ready:
    """Yield an operation that runs a 6 + 6 + 6 + 1 mixture."""
    steps = _build_steps(trial.model, layer_count=3)

    async def call_model(*, messages: list[Any], **_: object) -> tuple[str, int, int]:
        return await http_client.fetch_reply(messages), 0, 0

    async def run_mixture(question: str) -> Any:
        return (await run(steps, question, call_model))[0]

    async with Client(trial) as http_client:
        yield run_mixture


async def set_up_tail_latency(trial: Trial) -> Ready:
    """Yield an operation that runs a 6 + 6 + 1 mixture with the job's client."""
    steps = _build_steps(trial.model, layer_count=2)

    async def run_mixture(question: str, client: Any) -> Any:
        return (await run(steps, question, client))[0]

    yield run_mixture
