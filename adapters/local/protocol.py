"""The JSON Lines protocol between the host process and the engine process."""

from typing import Literal

import msgspec
from msgspec import Struct

from sennit.actors import Message, Reply, Schema
from sennit.runtime.lowlevel import stored_as

type ErrorName = Literal["BadRequest", "ContextOverflow", "MissingExtra", "Unavailable"]

LOAD_REQUEST_ID = 0
"""The request ID of the events that report on model loading."""


@stored_as("sennit.adapters.local.wire:Settings")
class EngineSettings(Struct, frozen=True):
    """The settings of an engine process. Models with equal settings share one process."""

    source: str
    revision: str | None
    dtype: str
    quantize: str | None
    concurrency: int
    progress: bool

    def get_cache_key_data(self) -> dict[str, object]:
        """Return the settings that affect replies. The keys and their order are stored data."""
        return {
            "source": self.source,
            "revision": self.revision,
            "dtype": self.dtype,
            "quantize": self.quantize,
        }


class GenerationRequest(Struct):
    """A model request with all defaults applied."""

    messages: list[Message]
    tools: tuple[Schema, ...]
    output_schema: Schema | None
    temperature: float
    max_tokens: int
    thinking: bool


class EngineCommand(Struct):
    """A command to start `request` or, if it is None, to cancel the request with `request_id`."""

    request_id: int
    request: GenerationRequest | None


class TextChunk(Struct, tag=True):
    """Reply text, or progress output for `LOAD_REQUEST_ID`. Empty text is a heartbeat."""

    request_id: int
    text: str


class RequestCompleted(Struct, tag=True):
    """The final event of a request. `reply` is None for model loading and after cancellation."""

    request_id: int
    reply: Reply | None = None


class RequestFailed(Struct, tag=True):
    """The final event of a failed request."""

    request_id: int
    error_name: ErrorName
    message: str


type EngineEvent = TextChunk | RequestCompleted | RequestFailed


def encode_line(value: EngineCommand | EngineEvent) -> bytes:
    """Encode `value` as one newline-terminated line of JSON."""
    return msgspec.json.encode(value) + b"\n"
