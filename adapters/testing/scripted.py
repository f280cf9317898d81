"""Scripts of predefined responses, and the model that replays one."""

import asyncio
import inspect
import os
import re
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, override

import msgspec

from sennit.actors.content.messages import Message, ToolCall
from sennit.actors.content.usage import Price, Usage
from sennit.actors.errors import ModelError
from sennit.actors.models.model import Model, Reply, Request, TextSink
from sennit.runtime.lowlevel import stored_as

type ScriptedResponse = str | Message | Reply | BaseException

BYTES_PER_TOKEN = 4
split_into_chunks = re.compile(r"\s*\S+|\s+").findall
"""Split text into stream chunks of one word each. A chunk counts as one output token."""


@stored_as("sennit.adapters.testing.script:ScriptEnded")
class ScriptEnded(AssertionError):
    """A `Scripted` model or a `FakeProvider` received more requests than it has responses."""


def calls(tool: str, /, **arguments: object) -> Message:
    """Create a scripted response that calls one tool.

    Args:
        tool: The name of the tool.
        **arguments: The arguments of the call. They must be JSON-serializable.

    Returns:
        An assistant message with one tool call, which has a random ID.
    """
    call = ToolCall(f"call_{os.urandom(6).hex()}", tool, msgspec.json.encode(arguments).decode())
    return Message("assistant", tool_calls=(call,))


def parallel(*answers: Message, text: str = "") -> Message:
    """Create a scripted response that calls several tools: `parallel(calls("a"), calls("b"))`.

    Args:
        *answers: The messages whose tool calls are combined, usually created by `calls`.
        text: The text of the combined message.

    Returns:
        An assistant message with all the tool calls, in order.
    """
    tool_calls = tuple(call for message in answers for call in message.tool_calls)
    return Message("assistant", text, tool_calls)


@stored_as("sennit.adapters.testing.script:Script")
class Script:
    """A sequence of responses. A script that consists of a single function always repeats."""

    def __init__(self, responses: Sequence[object], repeat: bool) -> None:
        self._responses = responses
        self._repeat = repeat or (len(responses) == 1 and callable(responses[0]))
        self._request_count = 0

    def get_cache_key_data(self) -> dict[str, object]:
        """Return the settings that affect replies. The keys and their order are stored data."""
        return {"_answers": self._responses, "_repeat": self._repeat}

    async def get_next_response(self, request: object) -> Any:
        """Return the next response. If it is a function, return its result for `request`."""
        index, response_count = self._request_count, len(self._responses)
        self._request_count += 1
        if index >= response_count and not (self._repeat and response_count):
            raise ScriptEnded(
                f"The script has no response for request {index + 1}: its length is "
                f"{response_count}. Add a response, or pass repeat=True."
            )
        response = self._responses[index % response_count]
        if callable(response):
            response = response(request)
        return await response if inspect.isawaitable(response) else response


def convert_to_reply(response: object, input_tokens: int) -> Reply:
    """Convert a string or a `Message` to a `Reply` with simulated usage."""
    if isinstance(response, Reply):
        return response
    if isinstance(response, str):
        response = Message("assistant", response)
    if not isinstance(response, Message):
        raise TypeError(f"A scripted response must be a str, Message or Reply, got {response!r}.")
    usage = Usage(input_tokens, len(split_into_chunks(response.text)) + len(response.tool_calls))
    return Reply(response, usage, "tool" if response.tool_calls else "end")


class Scripted(Model):
    """A model that returns predefined responses in order.

    A request after the last response raises `ScriptEnded`, unless the script repeats.

    Args:
        *answers: The responses. An exception is raised; a `ModelError` streams its partial text
            first. A function, sync or async, is called with the request and returns the response.
            If it is the only item, it handles every request.
        name: The model's name in events and history.
        price: The price that is charged for the simulated usage.
        delay: Seconds to wait before each response.
        repeat: Whether to restart the script after its last response.
        record: Whether to append each request to `requests`.

    Attributes:
        requests: The recorded requests, in order of arrival.
    """

    def __init__(
        self,
        *answers: ScriptedResponse
        | Callable[[Request], ScriptedResponse | Awaitable[ScriptedResponse]],
        name: str = "scripted",
        price: Price | None = None,
        delay: float = 0.0,
        repeat: bool = False,
        record: bool = True,
    ) -> None:
        self.name = name
        self.price = price
        self.requests: list[Request] = []
        self._script = Script(answers, repeat)
        self._delay = delay
        self._record = record

    def get_cache_key_data(self) -> dict[str, object]:
        """Return the settings that affect replies. The keys and their order are stored data."""
        return {"price": self.price, "_script": self._script, "_record": self._record}

    @override
    async def complete(self, request: Request, on_text: TextSink | None = None) -> Reply:
        if self._record:
            self.requests.append(request)
        response = await self._script.get_next_response(request)
        # Yield to the event loop even if `delay` is 0, as a real model does.
        await asyncio.sleep(self._delay)
        if not isinstance(response, BaseException):
            response = convert_to_reply(response, request.size // BYTES_PER_TOKEN)
        if on_text is not None and isinstance(response, Reply | ModelError):
            for chunk in split_into_chunks(response.text):
                await on_text(chunk)
        if isinstance(response, Reply):
            return response
        raise response

    def __repr__(self) -> str:
        return f"<Scripted {self.name!r}>"
