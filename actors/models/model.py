"""The model interface, which provider adapters, pipelines and agent classes implement."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from functools import cached_property
from hashlib import sha256
from typing import Any, Literal, Protocol

import msgspec
from msgspec import Struct

from sennit.runtime.lowlevel import stored_as

from ..content.conversation import Conversation
from ..content.messages import Message
from ..content.usage import UNREPORTED_USAGE, Price, Usage

type Stop = Literal["end", "tool", "length", "refusal"]
type TextSink = Callable[[str], Awaitable[None]]

# Upper bounds on the tokens that a provider's chat template inserts before the first message.
_PREAMBLE_TOKENS = 40
_TOOL_PREAMBLE_TOKENS = 600


@stored_as("sennit.actors.model:Schema")
class Schema(Struct, frozen=True, eq=False, weakref=True, dict=True):
    """A named JSON Schema for a tool's arguments or for structured output.

    It hashes by identity, so an adapter can cache its encoding in a weak dictionary.

    Args:
        name: The name of the tool or output type.
        json: The JSON Schema, whose root must be an object.
        description: The description sent to the model.
    """

    name: str
    json: dict[str, Any]
    description: str = ""

    @cached_property
    def size(self) -> int:
        """An upper bound on the token count of the schema."""
        return len(msgspec.json.encode(self))

    @cached_property
    def digest(self) -> str:
        """The SHA-256 hash of the schema, in hexadecimal."""
        return sha256(msgspec.json.encode(self)).hexdigest()


class Request(Struct, frozen=True):
    """The input of one model call.

    Args:
        conversation: The messages to send.
        tools: The schemas of the tools that the model may call.
        output: The schema that the reply's text must match as JSON, if any.
        temp: The sampling temperature, or None for the model's default.
        max_tokens: The maximum number of output tokens, or None for the model's default.
    """

    conversation: Conversation
    tools: tuple[Schema, ...] = ()
    output: Schema | None = None
    temp: float | None = None
    max_tokens: int | None = None

    @property
    def messages(self) -> list[Message]:
        """The messages of `conversation`, as a new list."""
        return self.conversation.messages()

    @property
    def size(self) -> int:
        """An upper bound on the input token count."""
        schemas = self.tools if self.output is None else (*self.tools, self.output)
        preamble = _TOOL_PREAMBLE_TOKENS if schemas else _PREAMBLE_TOKENS
        return preamble + self.conversation.size + sum(schema.size for schema in schemas)


@stored_as("sennit.actors.model:Reply")
class Reply(Struct, frozen=True, omit_defaults=True):
    """The result of one model call.

    Args:
        message: The assistant message.
        usage: The token counts and cost.
        stop: The stop reason: "end", "tool", "length" or "refusal".
        queued: The seconds that the request waited to be sent, which are excluded from the
            duration of the call.
        capped: Whether the reply was truncated by a `max_tokens` that the caller or a step set
            explicitly, in which case its text is still usable.
        replayed: For a reply replayed from a journal, the original call's duration in seconds.
    """

    message: Message
    usage: Usage = UNREPORTED_USAGE
    stop: Stop = "end"
    queued: float = 0.0
    capped: bool = False
    replayed: float | None = None

    @property
    def text(self) -> str:
        """The text of `message`."""
        return self.message.text


class Model(ABC):
    """The base class of models. A subclass implements `complete`.

    Attributes:
        price: The token prices, or None if they are unknown.
        provider: The provider name, for telemetry.
        composite: Whether the model delegates to other models. Budgets and usage then count the
            nested calls instead of this model's call.
    """

    price: Price | None = None
    provider: str | None = None
    composite: bool = False

    @cached_property
    def name(self) -> str:
        """The model name in events and history records. A subclass may assign it."""
        return type(self).__name__

    @property
    def identity(self) -> str:
        """The model's key in a journal. A reply is replayed only for an equal identity."""
        return self.name

    @abstractmethod
    async def complete(self, request: Request, on_text: TextSink | None = None) -> Reply:
        """Generate one reply, without running the tool calls in it.

        Args:
            request: The conversation, tools and sampling options.
            on_text: If set, a model that supports streaming awaits it with each text chunk.

        Returns:
            The reply. A truncated or refused reply is also returned, with the corresponding
            `stop`, and the caller decides whether it is an error.

        Raises:
            ModelError: The call failed.
        """


class SupportsAsModel(Protocol):
    """An object that can be converted to a model, such as an `Agent` class."""

    def as_model(self) -> Model:
        """Return a model that delegates to this object."""


type ModelLike = Model | SupportsAsModel


def as_model(source: ModelLike) -> Model:
    """Return `source` as a `Model`, or raise `TypeError` if it cannot be converted."""
    if isinstance(source, Model):
        return source
    if hasattr(source, "as_model"):
        return source.as_model()
    hint = " Resolve a model name with `Models().resolve(name)`." if isinstance(source, str) else ""
    raise TypeError(
        f"A model must be an adapter, a Pipeline or an Agent class, got {source!r}.{hint}"
    )
