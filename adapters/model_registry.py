"""Creation of model adapters from provider names, and resolution of model aliases."""

import inspect
from collections.abc import Mapping, Sequence
from importlib import import_module
from typing import Any, get_type_hints

import msgspec

from sennit.actors import Message, Model, ModelLike, Request
from sennit.actors.content.conversation import EMPTY_CONVERSATION
from sennit.actors.inference.model_call import call, check_reply_complete
from sennit.actors.models.model import as_model
from sennit.runtime.lowlevel import stored_as

from .providers.catalog.servers import OPENAI_COMPATIBLE_SERVERS

# Class names instead of classes, so that only the adapter in use is imported.
_ADAPTER_CLASS_NAMES = {
    "openai": "OpenAIResponses",
    "openai-responses": "OpenAIResponses",
    "openai-chat": "OpenAIChat",
    "anthropic": "Anthropic",
    "gemini": "Gemini",
    "local": "Local",
    **dict.fromkeys(OPENAI_COMPATIBLE_SERVERS, "OpenAIChat"),
}
_MAX_CACHED_MODELS = 1024


def make_model(provider: str, model: str, **options: Any) -> Model:
    """Create a model adapter from plain data, such as a table in a configuration file.

    Args:
        provider: A provider name, such as `"anthropic"` or `"ollama"`.
        model: The provider's name for the model.
        **options: The adapter's keyword arguments. Each is converted to its annotated type.

    Returns:
        A new adapter.

    Raises:
        ValueError: `provider` or an option is unknown, or an option's value is invalid.
    """
    if provider not in _ADAPTER_CLASS_NAMES:
        choices = ", ".join(_ADAPTER_CLASS_NAMES)
        raise ValueError(f"There is no provider {provider!r}. Choose from: {choices}.")
    adapter_class = getattr(import_module(__package__), _ADAPTER_CLASS_NAMES[provider])
    if options:
        options = _convert_options(adapter_class, options)
    if provider in OPENAI_COMPATIBLE_SERVERS:
        options = {"server": provider, **options}
    adapter: Model = adapter_class(model, **options)
    return adapter


@stored_as("sennit.adapters.models:Models")
class Models:
    """Resolves aliases, and names such as `anthropic:claude-haiku-5-5`, to models.

    An instance can be the client of a pipeline, and implements mixture-llm's `Client`.

    Args:
        aliases: Maps each alias to a model, an agent class, a pipeline or `PROVIDER:MODEL`.
    """

    def __init__(self, aliases: Mapping[str, ModelLike | str] | None = None) -> None:
        self.aliases = dict(aliases or {})
        self._resolved: dict[str, Model] = {}

    def resolve(self, name: str) -> Model:
        """Resolve a name to a model, and cache the result.

        Args:
            name: An alias or `PROVIDER:MODEL`.

        Returns:
            The alias's target as a model, or an adapter with default options.

        Raises:
            ValueError: `name` is neither an alias nor `PROVIDER:MODEL` with a known provider.
            TypeError: The alias's target is not a model, an agent class or a pipeline.
        """
        if (model := self._resolved.get(name)) is None:
            target = self.aliases.get(name, name)
            model = self._create_adapter(target) if isinstance(target, str) else as_model(target)
            if name in self.aliases or len(self._resolved) < _MAX_CACHED_MODELS:
                self._resolved[name] = model
        return model

    async def __call__(
        self,
        *,
        model: str,
        messages: Sequence[Mapping[str, Any]],
        temp: float | None = None,
        max_tokens: int | None = None,
    ) -> tuple[str, int, int]:
        """Call a model by name, as mixture-llm's `Client` does.

        Args:
            model: An alias or `PROVIDER:MODEL`.
            messages: Mappings with `role` and `content`.
            temp: The sampling temperature.
            max_tokens: The maximum number of output tokens.

        Returns:
            The reply's text, input token count and output token count.

        Raises:
            ValueError: `model` cannot be resolved.
            ModelError: The call failed, or its reply is incomplete.
        """
        conversation = EMPTY_CONVERSATION.extend(
            Message(message["role"], message["content"]) for message in messages
        )
        target, request = self.resolve(model), Request(conversation, (), None, temp, max_tokens)
        reply = await call(target, request)
        check_reply_complete(target, request, reply)
        return reply.text, reply.usage.in_tokens, reply.usage.out_tokens

    def get_cache_key_data(self) -> dict[str, object]:
        """Return the settings that affect replies. The keys and their order are stored data."""
        return {"aliases": self.aliases}

    def _create_adapter(self, name: str) -> Model:
        provider, _, model_name = name.partition(":")
        if provider in _ADAPTER_CLASS_NAMES and model_name:
            return make_model(provider, model_name)
        alias_hint = f"an alias ({', '.join(self.aliases)}) or " if self.aliases else ""
        raise ValueError(
            f"There is no model {name!r}. Use {alias_hint}PROVIDER:MODEL, where PROVIDER is one "
            f"of: {', '.join(_ADAPTER_CLASS_NAMES)}."
        )

    def __getstate__(self) -> dict[str, object]:
        return {"aliases": self.aliases, "_resolved": {}}

    def __repr__(self) -> str:
        return f"Models({self.aliases!r})"


def _convert_options(adapter_class: type[Model], options: dict[str, Any]) -> dict[str, Any]:
    """Convert `options` to the parameter types of `adapter_class`, or raise `ValueError`."""
    option_types = get_type_hints(adapter_class.__init__)
    option_names = list(inspect.signature(adapter_class).parameters)[1:]
    converted = {}
    for name, value in options.items():
        if name not in option_names:
            raise ValueError(
                f"{adapter_class.__name__} has no option {name!r}. "
                f"Choose from: {', '.join(option_names)}."
            )
        try:
            converted[name] = msgspec.convert(value, option_types[name])
        except msgspec.ValidationError as error:
            raise ValueError(f"The option {name!r} has an invalid value: {error}.") from None
        fields = getattr(converted[name], "__struct_fields__", None)
        if fields and isinstance(value, dict) and (unknown_fields := value.keys() - set(fields)):
            raise ValueError(
                f"The fields of the option {name!r} must be among {', '.join(fields)}, "
                f"got {min(unknown_fields)!r}."
            )
    return converted
