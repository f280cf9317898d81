"""The baseline HTTP client, on aiohttp and msgspec: no retries, limits, usage or error types."""

import asyncio
from collections.abc import AsyncIterator
from functools import partial
from typing import Self

import aiohttp
from msgspec.json import encode
from yarl import URL

from .baseline_protocols import CODECS, Messages
from .fixtures import (
    API_KEY,
    LAYER_WIDTH,
    SYSTEM_PROMPT,
    make_history,
    make_synthesis_messages,
    make_user_message,
)
from .trial import Ready, Trial

_HEADERS = {"Content-Type": "application/json", "Authorization": f"Bearer {API_KEY}"}


class Client:
    """A minimal client for the protocol that the trial's `protocol` option selects."""

    def __init__(self, trial: Trial) -> None:
        self._model = trial.model
        self._codec = codec = CODECS[trial.options.get("protocol", "OpenAIChat")]
        self._url = URL(trial.root_url + codec.path.format(model=trial.model))
        self._stream_url = URL(trial.root_url + codec.stream_path.format(model=trial.model))
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(total=None),
            cookie_jar=aiohttp.DummyCookieJar(),
        )

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    async def fetch_reply(self, messages: Messages) -> str:
        """Send a non-streaming request and return the reply text."""
        body = encode(self._codec.build_body(self._model, messages, False))
        async with self._session.post(self._url, data=body, headers=_HEADERS) as response:
            return self._codec.decode_body(await response.read()) or ""

    async def run_turn(self, messages: Messages, text: str) -> str:
        """Append `text` and the model's reply to `messages`, and return the reply."""
        messages.append(make_user_message(text))
        reply = await self.fetch_reply(messages)
        messages.append({"role": "assistant", "content": reply})
        return reply

    async def stream_reply(self, messages: Messages) -> AsyncIterator[str]:
        """Send a streaming request and yield the text chunks."""
        body = encode(self._codec.build_body(self._model, messages, True))
        decode_event, partial_line = self._codec.decode_event, b""
        async with self._session.post(self._stream_url, data=body, headers=_HEADERS) as response:
            async for chunk in response.content.iter_any():
                *lines, partial_line = (partial_line + chunk).split(b"\n")
                for line in lines:
                    if line.startswith(b"data: ") and (text := decode_event(line[6:])):
                        yield text


async def set_up_call(trial: Trial) -> Ready:
    """Yield an operation that runs the first turn of a new conversation."""
    async with Client(trial) as client:
        yield lambda question: client.fetch_reply([make_user_message(question)])


async def set_up_two_calls(trial: Trial) -> Ready:
    """Yield an operation that sends two requests, as a turn with one tool call does."""

    async def run_turn(question: str) -> str:
        await client.fetch_reply([make_user_message(question)])
        return await client.fetch_reply([make_user_message(question)])

    async with Client(trial) as client:
        yield run_turn


async def set_up_keyed_chat(trial: Trial) -> Ready:
    """Yield an operation that runs one turn of a keyed conversation."""
    system_message = {"role": "system", "content": SYSTEM_PROMPT}
    conversations: dict[str, Messages] = {}
    async with Client(trial) as client:
        yield lambda key, text: client.run_turn(
            conversations.setdefault(key, [system_message]), text
        )


async def set_up_history_turn(trial: Trial) -> Ready:
    """Yield an operation that runs a turn after `history_length` messages."""
    async with Client(trial) as client:
        yield partial(client.run_turn, make_history(trial.options["history_length"]))


async def set_up_fork(trial: Trial) -> Ready:
    """Yield an operation that runs one branch of a shared history for each question."""
    async with Client(trial) as client:
        yield lambda history, questions: asyncio.gather(
            *(client.fetch_reply([*history, make_user_message(question)]) for question in questions)
        )


async def set_up_mixture(trial: Trial) -> Ready:
    """Yield an operation that runs a 6 + 6 + 6 + 1 mixture."""

    async def run_mixture(question: str) -> str:
        messages = [make_user_message(question)]
        for _ in range(3):
            layer = [client.fetch_reply(messages) for _ in range(LAYER_WIDTH)]
            messages = make_synthesis_messages(await asyncio.gather(*layer))
        return await client.fetch_reply(messages)

    async with Client(trial) as client:
        yield run_mixture


async def set_up_stream(trial: Trial) -> Ready:
    """Yield an operation that returns the chunks of a streamed reply."""

    async def read_chunks(question: str) -> list[str]:
        return [text async for text in client.stream_reply([make_user_message(question)])]

    async with Client(trial) as client:
        yield read_chunks
