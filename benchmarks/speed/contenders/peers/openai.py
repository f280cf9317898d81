"""The openai SDK. Peers that depend on the SDK use the same client configuration."""

# mypy: disable-error-code="import-not-found, import-untyped, misc, untyped-decorator"

import asyncio
from typing import Any

import openai

from ..fixtures import API_KEY, make_user_message
from ..trial import Ready, Trial


def create_client(trial: Trial) -> Any:
    """Return an `AsyncOpenAI` client for the fake provider."""
    # The aiohttp transport is faster for requests, but slower to import.
    http_client = None if trial.metric == "process" else openai.DefaultAioHttpClient()
    return openai.AsyncOpenAI(base_url=trial.openai_url, api_key=API_KEY, http_client=http_client)


async def fetch_reply(client: Any, model: str, messages: list[Any], **options: object) -> Any:
    """Send a non-streaming request and return the reply text."""
    # `extra_body` bypasses the SDK's slow recursive transformation of typed parameters.
    reply = await client.chat.completions.create(
        model=model, messages=[], extra_body={"messages": messages}, **options
    )
    return reply.choices[0].message.content


async def set_up_call(trial: Trial) -> Ready:
    """Yield an operation that runs the first turn of a new conversation."""
    async with create_client(trial) as client:
        yield lambda question: fetch_reply(client, trial.model, [make_user_message(question)])


async def set_up_fork(trial: Trial) -> Ready:
    """Yield an operation that runs one branch of a shared history for each question."""
    async with create_client(trial) as client:
        yield lambda history, questions: asyncio.gather(
            *(
                fetch_reply(client, trial.model, [*history, make_user_message(question)])
                for question in questions
            )
        )


async def set_up_stream(trial: Trial) -> Ready:
    """Yield an operation that returns the chunks of a streamed reply."""

    async def read_chunks(question: str) -> list[str]:
        chunks = await client.chat.completions.create(
            model=trial.model, messages=[make_user_message(question)], stream=True
        )
        return [
            text
            async for chunk in chunks
            if chunk.choices and (text := chunk.choices[0].delta.content)
        ]

    async with create_client(trial) as client:
        yield read_chunks
