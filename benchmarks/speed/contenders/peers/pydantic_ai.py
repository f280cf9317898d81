"""Pydantic AI, with one agent shared by all runs."""

# mypy: disable-error-code="import-not-found, import-untyped, misc, untyped-decorator"

from typing import Any

from pydantic_ai import Agent
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from ..fixtures import order_status
from ..trial import Ready, Trial
from .openai import create_client


async def set_up_call(trial: Trial) -> Ready:
    """Yield an operation that runs the first turn of a new conversation."""

    async def run_turn(question: str) -> Any:
        return (await agent.run(question)).output

    async with create_client(trial) as client:
        model = OpenAIChatModel(trial.model, provider=OpenAIProvider(openai_client=client))
        agent = Agent(model, tools=[order_status] if trial.model == "tool" else [])
        yield run_turn
