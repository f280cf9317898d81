"""Strands Agents, with a new agent for each conversation and console output disabled."""

# mypy: disable-error-code="import-not-found, import-untyped, misc, untyped-decorator"

from strands import Agent
from strands.models.openai import OpenAIModel

from ..trial import Ready, Trial
from .openai import create_client


async def set_up_stream(trial: Trial) -> Ready:
    """Yield an operation that returns the chunks of a streamed reply."""

    async def read_chunks(question: str) -> list[str]:
        events = Agent(model=model, callback_handler=None).stream_async(question)
        return [text async for event in events if (text := event.get("data"))]

    async with create_client(trial) as client:
        model = OpenAIModel(client=client, model_id=trial.model)
        yield read_chunks
