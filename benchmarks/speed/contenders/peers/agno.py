"""Agno, with one agent shared by all runs."""

# mypy: disable-error-code="import-not-found, import-untyped, misc, untyped-decorator"

import asyncio
from contextlib import asynccontextmanager
from typing import Any

from agno.agent import Agent
from agno.models.message import Message
from agno.models.openai import OpenAIChat

from ..fixtures import make_user_message, order_status
from ..trial import Ready, Trial
from .openai import create_client


async def set_up_call(trial: Trial) -> Ready:
    """Yield an operation that runs the first turn of a new conversation."""

    async def run_turn(prompt: object) -> Any:
        return (await agent.arun(prompt)).content

    async with create_client(trial) as client:
        model = OpenAIChat(id=trial.model, async_client=client)
        tools = [order_status] if trial.model == "tool" else None
        agent = Agent(model=model, tools=tools, telemetry=False)
        yield run_turn


async def set_up_fork(trial: Trial) -> Ready:
    """Yield an operation that runs one branch of a shared history for each question."""

    async def fan_out(history: list[dict[str, str]], questions: list[str]) -> list[str]:
        prefix = [Message(**message) for message in history]
        return await asyncio.gather(
            *(run_turn([*prefix, Message(**make_user_message(text))]) for text in questions)
        )

    async with asynccontextmanager(set_up_call)(trial) as run_turn:
        yield fan_out
