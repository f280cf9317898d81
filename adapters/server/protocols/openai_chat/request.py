"""Decoding of Chat Completions requests. An unsupported parameter is rejected by name."""

from functools import lru_cache
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct, field

from sennit.actors import Request, Schema
from sennit.actors.content.conversation import EMPTY_CONVERSATION
from sennit.actors.content.messages import as_plain_text

from ...errors import InvalidValueError, UnsupportedParameterError
from ...http.requests import decode_json
from .messages import WireMessage, decode_message

MAX_MESSAGES = 50_000
MAX_TOOLS = 1024
MAX_SCHEMA_DEPTH = 100
_MAX_CACHED_TOOLS_SIZE = 512 << 10

_IGNORED_PARAMETERS = {
    "metadata",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "safety_identifier",
    "user",
}
"""Parameters that do not affect the reply."""
_NO_OP_VALUES: dict[str, tuple[object, ...]] = {
    "frequency_penalty": (0,),
    "logit_bias": ({},),
    "logprobs": (False,),
    "modalities": (["text"],),
    "n": (1,),
    "presence_penalty": (0,),
    "service_tier": ("auto", "default"),
    "stop": ([], ""),
    "store": (False,),
    "top_logprobs": (0,),
    "top_p": (1,),
}
"""Values of unsupported parameters that are accepted, because many clients send them by default."""

type _TokenLimit = Annotated[int, Meta(ge=1, le=1 << 31)]


class _NamedSchema(Struct):
    """A tool's `function`, which has `parameters`, or a `json_schema`, which has `schema`."""

    name: Annotated[str, Meta(min_length=1)]
    description: str | None = None
    parameters: dict[str, Any] | None = None
    schema: dict[str, Any] | None = None


class _WireTool(Struct):
    type: str = "function"
    function: _NamedSchema | None = None


class _ToolList(Struct):
    tools: Annotated[list[_WireTool], Meta(max_length=MAX_TOOLS)] | None


class _Subschema(Struct, rename="camel"):
    """The types of the JSON Schema keywords that provider adapters read."""

    properties: dict[str, _Subschema | bool] = {}
    definitions: dict[str, _Subschema | bool] = field(default={}, name="$defs")
    legacy_definitions: dict[str, _Subschema | bool] = field(default={}, name="definitions")
    reference: str = field(default="", name="$ref")
    any_of: list[_Subschema | bool] = []
    one_of: list[_Subschema | bool] = []
    prefix_items: list[_Subschema | bool] = []
    items: _Subschema | bool | list[Any] = True
    additional_properties: _Subschema | bool = True
    required: list[str] = []
    enum: list[Any] = []
    format: str = ""


class _ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _NamedSchema | None = None


class _StreamOptions(Struct):
    include_usage: bool | None = None


class CompletionParameters(Struct):
    """The supported parameters of a Chat Completions request."""

    model: str
    messages: Annotated[list[WireMessage], Meta(min_length=1, max_length=MAX_MESSAGES)]
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    max_tokens: _TokenLimit | None = None
    max_completion_tokens: _TokenLimit | None = None
    tools: msgspec.Raw = msgspec.Raw(b"null")
    tool_choice: Literal["auto", "none", "required"] | _WireTool | None = None
    parallel_tool_calls: bool | None = None
    response_format: _ResponseFormat | None = None

    def build_request(self) -> tuple[Request, str | None]:
        """Return the model request, and the name of the tool that `tool_choice` forces, if any.

        `Request` cannot force a tool call, so a forced tool's schema becomes the output schema.
        """
        messages = [decode_message(message, index) for index, message in enumerate(self.messages)]
        is_cacheable = len(self.tools) <= _MAX_CACHED_TOOLS_SIZE
        tools = (_decode_tools_cached if is_cacheable else _decode_tools)(bytes(self.tools))
        forced_tool = self._find_forced_tool(tools)
        if forced_tool or self.tool_choice == "none" or not tools:
            # Some providers reject tool messages in a request that declares no tools.
            tools, messages = (), [as_plain_text(message) for message in messages]
        max_tokens = self.max_completion_tokens or self.max_tokens
        output_schema = forced_tool or self._decode_output_schema()
        conversation = EMPTY_CONVERSATION.extend(messages)
        request = Request(conversation, tools, output_schema, self.temperature, max_tokens)
        return request, None if forced_tool is None else forced_tool.name

    def _find_forced_tool(self, tools: tuple[Schema, ...]) -> Schema | None:
        match self.tool_choice:
            case _WireTool(function=_NamedSchema(name=name)):
                tools = tuple(tool for tool in tools if tool.name == name)
            case _WireTool():
                raise UnsupportedParameterError(
                    "tool_choice", "`tool_choice.function.name` is required."
                )
            case "required" if len(tools) > 1:
                hint = f"`required` needs one tool, got {len(tools)}. Name a tool or use `auto`."
                raise UnsupportedParameterError("tool_choice", hint)
            case None | "auto" | "none":
                return None
        if not tools:
            raise InvalidValueError("tool_choice", "`tool_choice` must select a tool in `tools`.")
        return tools[0]

    def _decode_output_schema(self) -> Schema | None:
        match self.response_format:
            case _ResponseFormat("json_object"):
                return Schema("object", {"type": "object"})
            case _ResponseFormat("json_schema", _NamedSchema(schema=dict(schema)) as definition):
                return _decode_schema(definition, schema, "response_format.json_schema.schema")
            case _ResponseFormat("json_schema"):
                message = "`response_format.json_schema.schema` is required."
                raise InvalidValueError("response_format", message)
        return None


_ACCEPTED_PARAMETERS = _IGNORED_PARAMETERS | set(CompletionParameters.__struct_fields__)


def decode_parameters(body: bytes) -> CompletionParameters:
    """Decode a request body, or raise `ApiError` for an invalid or unsupported parameter."""
    for name, raw_value in decode_json(body, dict[str, msgspec.Raw]).items():
        if name in _ACCEPTED_PARAMETERS:
            continue
        if decode_json(raw_value, object) not in (None, *_NO_OP_VALUES.get(name, ())):
            raise UnsupportedParameterError(name[:100])
    return decode_json(body, CompletionParameters)


def _decode_tools(tools_json: bytes) -> tuple[Schema, ...]:
    # The wrapper object makes the JSON paths in errors start with `tools`.
    tools = decode_json(b'{"tools":%b}' % tools_json, _ToolList).tools or ()
    return tuple(_decode_tool(tool, f"tools[{index}]") for index, tool in enumerate(tools))


# Clients repeat their tools in every request, and adapters cache encodings per `Schema` object.
_decode_tools_cached = lru_cache(maxsize=16)(_decode_tools)


def _decode_tool(tool: _WireTool, path: str) -> Schema:
    if tool.type != "function" or tool.function is None:
        hint = "A tool must have the type 'function' and a `function` object."
        raise UnsupportedParameterError(f"{path}.type", hint)
    schema = tool.function.parameters or {"type": "object", "properties": {}}
    return _decode_schema(tool.function, schema, f"{path}.function.parameters")


def _decode_schema(definition: _NamedSchema, schema: dict[str, Any], path: str) -> Schema:
    nodes: list[Any] = [schema]
    for _ in range(MAX_SCHEMA_DEPTH):
        nodes = [
            child
            for node in nodes
            for child in (node.values() if isinstance(node, dict) else node)
            if isinstance(child, dict | list)
        ]
        if not nodes:
            break
    else:
        raise InvalidValueError(path, f"`{path}` exceeds the nesting limit of {MAX_SCHEMA_DEPTH}.")
    if schema.get("type", "object") != "object":
        raise InvalidValueError(path, f"`{path}.type` must be 'object'.")
    try:
        msgspec.convert(schema, _Subschema)
    except msgspec.ValidationError as error:
        raise InvalidValueError(path, f"`{path}` is not a valid JSON Schema: {error}.") from None
    return Schema(definition.name, schema, definition.description or "")
