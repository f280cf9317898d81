"""The public adapter classes, and the options that they share."""

import asyncio
import math
import os
from abc import abstractmethod
from collections.abc import Mapping
from functools import cached_property
from typing import Any, ClassVar, override

import msgspec

from sennit.actors.content.usage import Price
from sennit.actors.errors import AuthError, ModelError
from sennit.actors.inference.model_call import mark_request_unsent
from sennit.actors.models.model import Model, Reply, Request, TextSink
from sennit.runtime import Runtime

from .catalog import prices
from .catalog.credentials import parse_url, redact_url, resolve_address
from .catalog.servers import ANTHROPIC, GEMINI, OPENAI, SERVERS, Server
from .client.endpoint import Endpoint, ResolvedProviderConfig
from .client.retry import RetryingRequest
from .protocols.base import RequestEncoder
from .transport.rate_limiter import RateLimits

_RESERVED_FIELDS = ("messages", "input", "contents", "stream")
_CREDENTIAL_HEADER_WORDS = ("auth", "key", "token")


class Provider(Model):
    """The base class of the HTTP adapters.

    An adapter can be used in any event loop, thread or process, because the runtime owns the
    connections. It reads the environment on first use.
    """

    _default_server: ClassVar[Server]

    def __init__(
        self,
        model: str,
        *,
        base_url: str | None = None,
        api_key: str | None = None,
        api_key_env: str | None = None,
        server: str | None = None,
        name: str | None = None,
        price: Price | None = None,
        timeout: float = 600.0,
        retries: int = 3,
        concurrency: int | None = None,
        requests_per_minute: int | None = None,
        tokens_per_minute: int | None = None,
        cache: bool | None = None,
        extra: Mapping[str, Any] | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        """Validate the options. No connection is opened.

        Args:
            model: The provider's model ID.
            base_url: The URL of the API. Defaults to the environment's, then the server's.
            api_key: The API key. Defaults to the environment's key for the base URL.
            api_key_env: The name of the environment variable that contains the API key.
            server: The name of a known server, such as "groq", whose URL, environment variables
                and protocol quirks apply.
            name: The name in events and history. Defaults to `model`.
            price: The price of tokens. Defaults to the list price of a hosted provider.
            timeout: The maximum seconds to wait for a non-streaming response or a stream event.
            retries: The maximum number of retries after transient errors.
            concurrency: The maximum number of requests in flight. By default, the rate limiter
                discovers the server's limit.
            requests_per_minute: The maximum number of requests in any 60 seconds.
            tokens_per_minute: The maximum number of tokens in any 60 seconds.
            cache: Whether to use the provider's prompt cache. By default, it is used on servers
                that discount cached tokens.
            extra: Fields to merge into each request body. A value of None removes the field.
            headers: Additional HTTP headers for each request.

        Raises:
            ValueError: An option is invalid.
        """
        if not isinstance(model, str) or not model.strip():
            raise ValueError(f"`model` must be a non-empty string, got {model!r}.")
        if server is not None and server not in SERVERS:
            raise ValueError(f"`server` must be one of {', '.join(SERVERS)}, got {server!r}.")
        if not 0 < timeout < math.inf:
            raise ValueError(f"`timeout` must be finite and greater than 0, got {timeout!r}.")
        if retries < 0:
            raise ValueError(f"`retries` must be at least 0, got {retries!r}.")
        self._server = self.provider = server or self._default_server.name
        concurrency = SERVERS[self._server].concurrency if concurrency is None else concurrency
        self._limits = RateLimits(concurrency, requests_per_minute, tokens_per_minute)
        for option, limit in msgspec.structs.asdict(self._limits).items():
            if limit is not None and limit < 1:
                raise ValueError(f"`{option}` must be at least 1, got {limit!r}.")
        self._extra = msgspec.to_builtins(dict(extra or {}))
        for field in _RESERVED_FIELDS:
            if field in self._extra:
                raise ValueError(f"`extra` must not contain {field!r}, which the adapter sets.")
        self._headers = dict(headers or {})
        for header, value in self._headers.items():
            if not (isinstance(value, str) and f"{header}{value}".isprintable()):
                raise ValueError(f"`headers[{header!r}]` must be a printable single-line string.")
        self.model = model
        self.name = name or model
        self._base_url = None if base_url is None else parse_url(base_url, "base_url")
        self._api_key = api_key
        self._api_key_env = api_key_env
        self._price = price
        self._timeout = timeout
        self._retries = retries
        self._cache = cache
        self._encoder_class = self._import_encoder_class()

    @staticmethod
    @abstractmethod
    def _import_encoder_class() -> type[RequestEncoder]:
        """Import the protocol on demand, so that a program loads only the protocols it uses."""

    @property
    def price(self) -> Price | None:
        """The `price` option, or else the list price if the base URL is a hosted provider's."""
        if self._price is None and (pricing_id := self._pricing_id):
            return prices.get_list_price(pricing_id, self.model)
        return self._price

    @price.setter
    def price(self, price: Price | None) -> None:
        self._price = price

    @property
    @override
    def identity(self) -> str:
        # The base URL is excluded, because that of a self-hosted server may change on restart.
        return f"{self.model} {self._extra or ''}"

    def get_cache_key_data(self) -> dict[str, object]:
        """Return the settings that affect replies. The keys and their order are stored data."""
        environment_url = os.environ.get(SERVERS[self._server].url_variable)
        return {
            "_server": self._server,
            "provider": self.provider,
            "_extra": self._extra,
            "_headers": {
                name: value
                for name, value in self._headers.items()
                if not any(word in name.lower() for word in _CREDENTIAL_HEADER_WORDS)
            },
            "model": self.model,
            "_base_url": redact_url(self._base_url) if self._base_url else environment_url,
            "_price": self._price,
        }

    @override
    async def complete(self, request: Request, on_text: TextSink | None = None) -> Reply:
        config = self._resolved_config
        endpoint = Runtime.current().resource(Endpoint, *config.endpoint_key)
        retrying_request = RetryingRequest(self.name, config, endpoint, request, on_text)
        price_loading = None
        if self._price is None and self._pricing_id and not prices.is_price_data_loaded():
            # The caller reads `price` next, so load the price data concurrently with the request.
            price_loading = endpoint.loop.run_in_executor(
                None, prices.get_list_price, self._pricing_id, self.model
            )
        try:
            return await retrying_request.fetch_reply()
        except asyncio.CancelledError as cancellation:
            price_loading = None
            if retrying_request.is_unbilled:
                mark_request_unsent(cancellation, request)
            raise
        finally:
            if price_loading is not None:
                await asyncio.wait([price_loading])

    @cached_property
    def _resolved_config(self) -> ResolvedProviderConfig:
        server = SERVERS[self._server]
        address = resolve_address(server, self._base_url, self._api_key, self._api_key_env)
        if address.is_hosted and not (address.api_key or self._headers):
            variables = " or ".join(address.server.key_variables)
            raise AuthError(f"{self.name} requires an API key. Set {variables}, or pass api_key.")
        return ResolvedProviderConfig(
            address,
            self._encoder_class(self.model, address, self._extra),
            self._headers,
            self._limits,
            timeout=self._timeout,
            retries=self._retries,
            cache=self._cache,
        )

    @cached_property
    def _pricing_id(self) -> str | None:
        try:
            address = resolve_address(SERVERS[self._server], self._base_url, "", None)
        except ModelError:
            return None  # `complete` raises the same error.
        return address.server.pricing_id if address.is_hosted else None

    def __getstate__(self) -> dict[str, object]:
        # Do not pickle values from the environment, which include the API key.
        excluded = ("_resolved_config", "_pricing_id")
        return {name: value for name, value in vars(self).items() if name not in excluded}

    def __repr__(self) -> str:
        base_url = f", base_url={redact_url(self._base_url)!r}" if self._base_url else ""
        server = f", server={self._server!r}" if self._server != self._default_server.name else ""
        return f"{type(self).__name__}({self.model!r}{base_url}{server})"


class OpenAIChat(Provider):
    """A model served through the Chat Completions API of OpenAI or a compatible server.

    Args:
        model: The provider's model ID.
        base_url: The URL of the API including the version, as in `http://localhost:8000/v1`.
        **options: The other options of `Provider.__init__`.

    Raises:
        ValueError: An option is invalid.
    """

    _default_server = OPENAI

    @staticmethod
    @override
    def _import_encoder_class() -> type[RequestEncoder]:
        from .protocols.openai.chat_encoder import ChatEncoder

        return ChatEncoder


class OpenAIResponses(Provider):
    """A model served through the OpenAI Responses API.

    Args:
        model: The provider's model ID.
        base_url: The URL of the API including the version, as in `https://api.openai.com/v1`.
        **options: The other options of `Provider.__init__`.

    Raises:
        ValueError: An option is invalid.
    """

    _default_server = OPENAI

    @staticmethod
    @override
    def _import_encoder_class() -> type[RequestEncoder]:
        from .protocols.openai.responses_encoder import ResponsesEncoder

        return ResponsesEncoder


class Anthropic(Provider):
    """A model served through the Anthropic Messages API.

    Args:
        model: The provider's model ID.
        base_url: The URL of the API without the version.
        **options: The other options of `Provider.__init__`.

    Raises:
        ValueError: An option is invalid.
    """

    _default_server = ANTHROPIC

    @staticmethod
    @override
    def _import_encoder_class() -> type[RequestEncoder]:
        from .protocols.anthropic.encoder import AnthropicEncoder

        return AnthropicEncoder


class Gemini(Provider):
    """A model served through the Google Gemini API.

    Args:
        model: The provider's model ID.
        base_url: The URL of the API without the version.
        **options: The other options of `Provider.__init__`.

    Raises:
        ValueError: An option is invalid.
    """

    _default_server = GEMINI

    @staticmethod
    @override
    def _import_encoder_class() -> type[RequestEncoder]:
        from .protocols.gemini.encoder import GeminiEncoder

        return GeminiEncoder
