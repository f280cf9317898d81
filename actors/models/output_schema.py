"""Generation of JSON Schemas from Python types, and decoding of a model's JSON into them."""

import operator
import re
from functools import lru_cache, reduce
from types import NoneType
from typing import Annotated, Any, Union, get_args, get_origin

import msgspec

from sennit.runtime.lowlevel import resolve_type_alias

from .model import Schema

_CODE_FENCE = re.compile(r"\s*```(?:json)?(.*)```\s*", re.DOTALL)


class OutputSchema:
    """The schema and parser for a structured output type.

    Providers require an object at the root, so other types are wrapped in `{"value": …}`.
    """

    def __init__(self, type_: Any) -> None:
        type_ = to_msgspec_type(type_)
        self._value_decoder = create_decoder(type_)
        self._wrapper_decoder = None
        schema = build_json_schema(type_)
        if "properties" not in schema:
            wrapper = msgspec.defstruct("Answer", [("value", type_)], forbid_unknown_fields=True)
            self._wrapper_decoder = create_decoder(wrapper)
            schema = build_json_schema(wrapper)
        self.schema = Schema(sanitize_name(schema.get("title", "Answer")), schema)

    def parse(self, text: str) -> Any:
        """Decode `text`, or raise a `ValueError` whose message can be sent to the model."""
        # Some servers do not enforce the schema, so the JSON may be in a Markdown code fence.
        if fenced := _CODE_FENCE.fullmatch(text):
            text = fenced[1]
        if self._wrapper_decoder is None:
            return decode_json(self._value_decoder, text)
        try:
            return decode_json(self._wrapper_decoder, text).value
        except ValueError:
            if text.lstrip().startswith("{"):
                raise
        return decode_json(self._value_decoder, text)


get_output_schema = lru_cache(maxsize=1024)(OutputSchema)


def sanitize_name(name: str) -> str:
    """Convert `name` to a tool name or schema name that every provider accepts."""
    return re.sub(r"[^A-Za-z0-9_-]", "_", name)[:64]


def create_decoder(type_: Any) -> msgspec.json.Decoder[Any]:
    """Create a JSON decoder for a type returned by `to_msgspec_type`."""
    return msgspec.json.Decoder(type_, dec_hook=_decode_hook_type)


def decode_json(decoder: msgspec.json.Decoder[Any], text: str) -> Any:
    """Decode `text` with `decoder`, raising `ValueError` if it is malformed or invalid."""
    try:
        return decoder.decode(text)
    except (msgspec.DecodeError, RecursionError) as error:
        raise ValueError(str(error)) from None


# Evaluation cache keys contain the qualified name of the default `Tool.parse` function.
decode_json.__qualname__ = "decode"


def to_json(value: Any) -> str:
    """Encode `value` as JSON. Unsupported objects are encoded with `str`."""
    return msgspec.json.encode(value, enc_hook=_encode_unsupported).decode()


def build_json_schema(type_: Any) -> dict[str, Any]:
    """Build the JSON Schema of `type_`, with a root `$ref` inlined."""
    definitions: dict[str, Any] = {}
    schema = _build_subschema(type_, definitions)
    if "$ref" in schema:
        reference = schema["$ref"]
        name = reference.rpartition("/")[2]
        schema = dict(definitions[name])
        if f'"{reference}"' not in to_json(definitions):
            del definitions[name]
    return {**schema, "$defs": definitions} if definitions else schema


def to_msgspec_type(type_: Any) -> Any:
    """Return `type_` with the types that msgspec does not support replaced by hook types."""
    try:
        return _convert_type(type_)
    except RecursionError:
        raise TypeError(
            f"{type_} holds an alias that refers to itself. Define a recursive type as a struct "
            "or a dataclass."
        ) from None


def _convert_type(type_: Any) -> Any:
    type_ = resolve_type_alias(type_)
    origin, arguments = get_origin(type_), get_args(type_)
    if origin is Annotated:
        if any(_is_pydantic_type(type(metadata)) for metadata in arguments[1:]):
            return _HookType("Checked", (), {"adapter": _get_type_adapter(type_)})
        return type_
    if origin in (list, set, frozenset, tuple, dict):
        return origin[tuple(map(_convert_type, arguments))]
    if origin is not Union:
        return type_
    if (resolved := tuple(map(resolve_type_alias, arguments))) != arguments:
        return _convert_type(reduce(operator.or_, resolved))  # Flattens nested unions.
    members = [_convert_type(member) for member in arguments]
    union = reduce(operator.or_, members)
    try:
        msgspec.json.Decoder(union)
    except TypeError:
        # The members may be ambiguous in JSON, so the model must tag the value with a member name.
        if NoneType in arguments:
            non_none_members = [member for member in arguments if member is not NoneType]
            return _convert_type(reduce(operator.or_, non_none_members)) | None
        names = [sanitize_name(getattr(member, "__name__", "value")) for member in arguments]
        options = {
            name if names.count(name) == 1 else f"{name}{index}": member
            for index, (name, member) in enumerate(zip(names, members, strict=True))
        }
        return _HookType("Choice", (), {"options": options})
    return union


class _HookType(type):
    """The metaclass of placeholder types that `dec_hook` decodes. Any object is an instance."""

    def __instancecheck__(cls, instance: object) -> bool:
        return True


def _is_pydantic_type(cls: type) -> bool:
    return cls.__module__.partition(".")[0] in ("pydantic", "annotated_types")


@lru_cache(maxsize=1024)
def _get_type_adapter(type_: Any) -> Any:
    if isinstance(type_, _HookType):
        return vars(type_)["adapter"]
    if isinstance(type_, type) and not any(map(_is_pydantic_type, type_.__mro__)):
        raise TypeError(
            f"A model cannot write a {type_.__name__}, because it has no JSON Schema. Use a "
            "struct, dataclass, TypedDict, pydantic model, enum, literal, number or string, or a "
            "list or union of them."
        )
    import pydantic  # An optional dependency, which must be installed if `type_` uses it.

    return pydantic.TypeAdapter(type_)


def _build_subschema(type_: Any, definitions: dict[str, Any]) -> dict[str, Any]:
    def build_hook_schema(cls: type) -> dict[str, Any]:
        if isinstance(cls, _HookType) and "options" in vars(cls):
            return {"anyOf": [build_tagged_schema(*item) for item in vars(cls)["options"].items()]}
        schema: dict[str, Any] = _get_type_adapter(cls).json_schema()
        definitions.update(schema.pop("$defs", {}))
        return schema

    def build_tagged_schema(name: str, member: Any) -> dict[str, Any]:
        properties = {name: _build_subschema(member, definitions)}
        return {
            "type": "object",
            "properties": properties,
            "required": [name],
            "additionalProperties": False,
        }

    schema = msgspec.json.schema(type_, schema_hook=build_hook_schema)
    definitions.update(schema.pop("$defs", {}))
    return schema


def _decode_hook_type(cls: type, value: Any) -> Any:
    if not (isinstance(cls, _HookType) and "options" in vars(cls)):
        return _get_type_adapter(cls).validate_json(msgspec.json.encode(value))
    options = vars(cls)["options"]
    if not isinstance(value, dict) or len(value) != 1 or not value.keys() <= options.keys():
        raise ValueError(f"Expected an object with exactly one of the keys {list(options)}")
    [(name, member_value)] = value.items()
    return msgspec.convert(member_value, options[name], dec_hook=_decode_hook_type, str_keys=True)


def _encode_unsupported(value: Any) -> Any:
    return value.model_dump(mode="json") if hasattr(value, "model_dump") else str(value)
