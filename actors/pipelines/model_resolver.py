"""Resolution of the agents in a step to models, and the client interfaces that it accepts."""

from collections.abc import Awaitable
from typing import Any, Protocol, override

from sennit.runtime.lowlevel import stored_as

from ..content.messages import Message, as_plain_text
from ..content.usage import Price, Usage
from ..errors import BadRequest
from ..models.model import Model, ModelLike, Reply, Request, TextSink, as_model
from ..models.output_schema import to_json

DEFAULT_TEMP = 0.7
DEFAULT_MAX_TOKENS = 2048

type ModelSpec = str | ModelLike
"""An agent in a step: a model name for the client, an adapter, an `Agent` class or a `Pipeline`."""


class Client(Protocol):
    """An async function that sends one text completion request to a named model."""

    def __call__(
        self, *, model: str, messages: list[Any], temp: float, max_tokens: int
    ) -> Awaitable[tuple[str, int, int]]:
        """Request one completion.

        Args:
            model: The model name.
            messages: Dicts with the keys `role` and `content`.
            temp: The sampling temperature.
            max_tokens: The maximum number of output tokens.

        Returns:
            The reply text, the input token count and the output token count.
        """


class ModelRegistry(Protocol):
    """A client that maps names to `Model`s, which preserves streaming, costs and stop reasons."""

    def resolve(self, name: str) -> Model:
        """Return the model registered as `name`."""


class ClientModel(Model):
    """Adapts a `Client` to the `Model` interface, without support for tools or images.

    Args:
        client: The function that sends each request.
        name: The model name passed to `client`.
        price: The token prices from which the cost of a call is computed.
    """

    def __init__(self, client: Client, name: str, *, price: Price | None = None) -> None:
        self.client = client
        self.name = name
        self.price = price

    def get_cache_key_data(self) -> dict[str, object]:
        """Return the settings that affect replies. The keys and their order are stored data."""
        return {"client": self.client, "price": self.price}

    @override
    async def complete(self, request: Request, on_text: TextSink | None = None) -> Reply:
        messages = request.messages
        if request.tools or any(message.images for message in messages):
            raise BadRequest(f"{self.name} is a Client, which supports neither tools nor images.")
        if request.output is not None:
            prompt = f"Reply with only JSON that fits this schema: {to_json(request.output.json)}"
            messages.append(Message("user", prompt))
        text, input_tokens, output_tokens = await self.client(
            model=self.name,
            messages=[
                {"role": message.role, "content": message.text}
                for message in map(as_plain_text, messages)
            ],
            temp=DEFAULT_TEMP if request.temp is None else request.temp,
            max_tokens=DEFAULT_MAX_TOKENS if request.max_tokens is None else request.max_tokens,
        )
        is_unreported = not (input_tokens or output_tokens)
        usage = Usage(input_tokens or 0, output_tokens or 0, estimated=is_unreported)
        return Reply(Message("assistant", text or ""), usage)


@stored_as("sennit.actors.pipelines.clients:Cast")
class ModelResolver:
    """Resolves the agents of one pipeline to models, and caches the model for each name."""

    def __init__(self, client: Client | ModelRegistry | None) -> None:
        if client is not None and not (callable(client) or hasattr(client, "resolve")):
            # Only the type is shown, because the value may be an API key passed by mistake.
            raise TypeError(
                f"`client` must be an async function or `Models(…)`, got {type(client).__name__}."
            )
        self.client = client
        self._models_by_name: dict[str, Model] = {}

    def get_model(self, agent: ModelSpec) -> Model:
        """Return the model for `agent`, resolving a name through the client."""
        if not isinstance(agent, str):
            return as_model(agent)
        if agent not in self._models_by_name:
            self._models_by_name[agent] = self._resolve_name(agent)
        return self._models_by_name[agent]

    def get_cache_key_data(self) -> dict[str, object]:
        """Return the settings that affect replies. The keys and their order are stored data."""
        return {"_named": self._models_by_name}

    def _resolve_name(self, name: str) -> Model:
        if self.client is None:
            raise ValueError(
                f"`client` must be set to resolve the model name {name!r}, got None. "
                "Pass `Models(…)`."
            )
        if hasattr(self.client, "resolve"):
            return self.client.resolve(name)
        return ClientModel(self.client, name)
