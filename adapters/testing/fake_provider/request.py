"""A request that a `FakeProvider` has received."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import msgspec

from sennit.actors.content.messages import Message

from .protocols import JsonObject, ServerProtocol


class _RoutingFields(msgspec.Struct):
    model: str = ""
    stream: bool | None = None


_decode_routing_fields = msgspec.json.Decoder(_RoutingFields).decode


class Received:
    """A request that a `FakeProvider` has received.

    `json` and `messages` are parsed lazily, to keep the overhead of large requests low.

    Attributes:
        protocol: "openai-chat", "openai-responses", "anthropic" or "gemini".
        path: The URL path, including the query string.
        headers: The request headers.
        body: The unparsed request body.
        time: The arrival time on the event loop's clock.
        model: The requested model name.
        stream: Whether a streaming response was requested.
    """

    def __init__(
        self,
        protocol: ServerProtocol,
        path: str,
        headers: Mapping[str, str],
        body: bytes,
        time: float,
    ) -> None:
        self._server_protocol = protocol
        self.protocol = protocol.name
        self.path = path
        self.headers = headers
        self.body = body
        self.time = time
        fields = _decode_routing_fields(body)
        # Gemini specifies both values in the path.
        self.model = fields.model or path.partition("/models/")[2].rpartition(":")[0]
        self.stream = fields.stream or ":streamGenerateContent" in path

    @cached_property
    def json(self) -> JsonObject:
        """The body, parsed as JSON."""
        return msgspec.json.decode(self.body, type=dict[str, Any])

    @cached_property
    def messages(self) -> list[Message]:
        """The conversation's text, tool calls and tool results, independent of the protocol."""
        return list(self._server_protocol.decode_messages(self.json))

    def find_tool_pairing_error(self) -> str | None:
        """Return an error message if the tool calls and tool results do not match, else None."""
        if not any(marker in self.body for marker in self._server_protocol.tool_markers):
            return None
        pending_ids: list[str | None] = []
        for message in self.messages:
            if message.role == "tool":
                if message.tool_call_id not in pending_ids:
                    return f"The tool result {message.tool_call_id!r} matches no pending call."
                pending_ids.remove(message.tool_call_id)
            elif pending_ids:
                break
            else:
                pending_ids = [call.id for call in message.tool_calls]
        if pending_ids:
            return f"The tool calls {pending_ids} are not followed by their results."
        return None

    def __repr__(self) -> str:
        return f"<Received {self.protocol} request for {self.model!r}>"
