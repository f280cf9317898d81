"""The interface of a protocol: a request encoder and a response decoder."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import lru_cache, partial
from typing import ClassVar

import msgspec
from msgspec import Struct

from sennit.actors.content.conversation import Conversation
from sennit.actors.content.messages import Message, ProviderData, ToolCall
from sennit.actors.content.usage import UNREPORTED_USAGE, Usage
from sennit.actors.errors import BrokenReply
from sennit.actors.models.model import Request, Stop

from ..catalog.credentials import ServerAddress
from ..errors import AttemptError
from .json_encoding import JsonObject, encode_json
from .message_encoding import clear_group_cache
from .quirks import Quirks

_MAX_TOKEN_COUNT = 2**40


class CacheBreakpoint(Struct, frozen=True):
    """The end of a prefix that other requests are expected to send too."""

    prefix: Conversation
    key: int
    """A hash of the model, the schemas and the encoded prefix."""
    size: int
    """The size in bytes, including the schemas."""
    shared: bool
    """Whether sibling forks are sending the prefix concurrently."""


class CachePlan(Struct, frozen=True):
    """The prompt cache hints for one request."""

    breakpoints: list[CacheBreakpoint]
    """At most four, from the shortest prefix to the longest."""
    routing_key: str
    """A key that is equal for a conversation, its later turns and its forks."""


class RequestEncoder(ABC):
    """Builds the path, headers and body of the requests to one model.

    Each message is encoded separately, as a fragment of the body. The conversation caches the
    fragments, so a request encodes only its new messages.
    """

    protocol: ClassVar[str]
    decoder_class: ClassVar[type[ResponseDecoder]]

    quirks: Quirks = frozenset()
    """The quirks that the server is known to require."""
    cache_by_default = True
    """Whether the provider is known to discount cached tokens."""
    min_cache_tokens = 1024
    """The length of the shortest prefix that the provider caches."""

    def __init__(self, model: str, address: ServerAddress, extra: JsonObject) -> None:
        self.model = model
        self.extra = extra
        self.origin = f"{self.protocol}:{model}@{address.base_url.host}"
        """Stored in `ProviderData`, because signed reasoning is valid only at its origin."""

    @abstractmethod
    def get_path(self, stream: bool) -> str:
        """Return the request path and query, relative to the base URL."""

    def build_headers(self, address: ServerAddress) -> dict[str, str]:
        """Return the authentication and version headers."""
        return {"Authorization": f"Bearer {address.api_key}"} if address.api_key else {}

    @staticmethod
    @abstractmethod
    def encode_message(origin: str, quirks: Quirks, prefix: Conversation) -> bytes:
        """Encode `prefix.last` as a JSON fragment that starts with any required separator."""

    def encode_messages(self, conversation: Conversation, quirks: Quirks) -> list[bytes]:
        """Return the fragment of each message, reusing cached fragments."""
        encode_message = _get_message_encoder(type(self), self.origin, quirks)
        try:
            return conversation.encode_messages(encode_message)
        finally:
            clear_group_cache()

    @abstractmethod
    def encode_request(
        self,
        request: Request,
        fragments: list[bytes],
        stream: bool,
        quirks: Quirks,
        cache_plan: CachePlan | None,
    ) -> bytes:
        """Return the request body. This may modify `fragments`, the result of `encode_messages`."""

    def _build_body(self, fields: JsonObject, fragments: list[bytes]) -> bytes:
        """Encode `fields` and `extra`, and append `fragments`, which must close the JSON object."""
        clear_group_cache()
        encoded_fields = encode_json(_merge_fields(fields, self.extra) if self.extra else fields)
        return b"".join([encoded_fields[:-1], *fragments])


@lru_cache(maxsize=256)
def _get_message_encoder(
    encoder_class: type[RequestEncoder], origin: str, quirks: Quirks
) -> Callable[[Conversation], bytes]:
    """Return one object for equal arguments, because fragments are cached by its identity."""
    return partial(encoder_class.encode_message, origin, quirks)


def _merge_fields(fields: JsonObject, extra: JsonObject) -> JsonObject:
    merged = dict(fields)
    for key, value in extra.items():
        existing = merged.get(key)
        if value is None:
            merged.pop(key, None)
        elif isinstance(existing, dict) and isinstance(value, dict):
            merged[key] = _merge_fields(existing, value)
        elif isinstance(existing, list) and isinstance(value, list):
            merged[key] = existing + [item for item in value if item not in existing]
        else:
            merged[key] = value
    return merged


class ResponseDecoder(ABC):
    """Builds one reply from a non-streaming body or from the events of a stream."""

    usage: Usage = UNREPORTED_USAGE
    done = False
    """Whether the final event of the stream has been decoded."""
    _stop_reason: str | None = None
    """The provider's own value, before `map_stop_reason`."""

    def __init__(self, origin: str, request: Request) -> None:
        self.origin = origin
        self.request = request
        self.text_chunks: list[str] = []
        self._tool_calls: dict[str, ToolCall] = {}

    @abstractmethod
    def decode_body(self, body: bytes) -> None:
        """Decode a non-streaming response."""

    @abstractmethod
    def decode_event(self, event: bytes) -> str | None:
        """Decode one event, append any answer text to `text_chunks`, and return that text."""

    @abstractmethod
    def finish_reply(self) -> tuple[Message, Stop]:
        """Return the message and stop reason, or raise `AttemptError` if they are incomplete."""

    def _add_tool_call(self, call_id: object, name: object, arguments: object) -> ToolCall:
        # Some servers omit the ID, or use the same ID for every call.
        if not call_id or call_id in self._tool_calls:
            call_id = f"call_{os.urandom(8).hex()}"
        fields = {"id": call_id, "name": name, "arguments": arguments or "{}"}
        call = msgspec.convert(fields, ToolCall)
        self._tool_calls[call.id] = call
        return call

    def _build_reply(self, stop: Stop, provider_data: object = None) -> tuple[Message, Stop]:
        native = None
        if provider_data:
            native = ProviderData(self.origin, encode_json(provider_data).decode())
        tool_calls = tuple(self._tool_calls.values())
        message = Message("assistant", "".join(self.text_chunks), tool_calls, native=native)
        return message, "tool" if tool_calls and stop == "end" else stop


def require_string(value: object) -> str:
    """Return a value from untyped JSON if it is a string, or raise `msgspec.ValidationError`."""
    return value if type(value) is str else msgspec.convert(value, str)


def validate_usage(usage: Usage) -> Usage:
    """Return `usage`, or `UNREPORTED_USAGE` if a token count is out of range.

    A negative count would credit a budget, and a very large count would overflow the cost.
    """
    count_bits = usage.in_tokens | usage.out_tokens | usage.reasoning_tokens
    count_bits |= usage.cached_tokens | usage.cache_write_tokens
    return usage if 0 <= count_bits < _MAX_TOKEN_COUNT else UNREPORTED_USAGE


def map_stop_reason(reason: str | None, stop_by_reason: dict[str, Stop]) -> Stop:
    """Convert a provider's stop reason. A missing or unknown reason raises `AttemptError`."""
    if reason is None:
        raise AttemptError(BrokenReply, "the response ended without a stop reason", retryable=True)
    if reason not in stop_by_reason:
        raise AttemptError(BrokenReply, f"the response has the unsupported stop reason {reason!r}")
    return stop_by_reason[reason]
