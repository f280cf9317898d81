"""Encoding values as JSON and back. Decoding never runs stored code or imports a module."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import fields, is_dataclass
from datetime import date, time
from decimal import Decimal
from enum import Enum
from functools import lru_cache
from typing import Any, get_origin
from uuid import UUID

import msgspec
from msgspec import Raw, Struct

from ..core.ref import Ref
from ..errors import SennitError, StoreError
from ..util.introspection import find_undefined_name, get_signature, resolve_type_hints
from ..util.type_names import find_type, get_type_name

UNSTORABLE_RESULT = "null"
"""Stored in place of a packed result that JSON cannot represent."""

_DATA_TYPES = (Struct, Enum, Ref, tuple, set, frozenset, bytes, date, time, Decimal, UUID)
_resolve_ref: Callable[[str, str], Ref[Any]]


class _PackedValue(Struct, omit_defaults=True):
    value: Raw
    type: str | None = None
    """The stored name of its class, if no annotation gives the class."""


class _Arguments(Struct):
    args: list[Raw]
    kwargs: dict[str, Raw]


class _StoredError(Struct):
    type: str
    message: str
    args: list[Any]
    attributes: dict[str, Any]


def set_ref_resolver(resolve_ref: Callable[[str, str], Ref[Any]]) -> None:
    """Set the function that turns a class's stored name and a key into a reference."""
    global _resolve_ref
    _resolve_ref = resolve_ref


def encode_json(value: object) -> str:
    """Return the JSON text of a value."""
    return _encoder.encode(value).decode()


def decode_json(text: str | bytes | Raw, value_type: Any) -> Any:
    """Return the value of this type that the JSON text represents, or raise `StoreError`."""
    try:
        return msgspec.json.decode(text, type=value_type, dec_hook=_decode_custom_type)
    except msgspec.DecodeError as error:
        type_name = getattr(value_type, "__name__", value_type)
        raise StoreError(f"A stored value does not match the type {type_name}: {error}") from None


def pack_value(value: object, hint: Any = Any) -> str:
    """Return JSON that `unpack_value` decodes to an equal value, or raise `TypeError`."""
    cause = "it would change in a round trip through JSON"
    try:
        raw = Raw(_encoder.encode(value))
        for packed in (_PackedValue(raw), _PackedValue(raw, get_type_name(type(value)))):
            with suppress(StoreError, TypeError):
                if _is_same_value(_decode_packed(packed, hint), value):
                    return encode_json(packed)
    except (TypeError, ValueError, RecursionError) as error:
        cause = str(error)
    raise TypeError(
        f"A value of type {type(value).__name__} cannot be stored: {cause}. Use JSON types, or "
        "annotate it with a struct, a dataclass or a pydantic model."
    )


def unpack_value(text: str | Raw, hint: Any = Any) -> Any:
    """Return the value that `pack_value` encoded."""
    if text == UNSTORABLE_RESULT:
        raise SennitError("This message has run, but its result could not be stored as JSON.")
    return _decode_packed(decode_json(text, _PackedValue), hint)


def pack_arguments(
    method: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> str:
    """Encode a message's arguments, or raise `TypeError` if they are invalid or unstorable."""
    _get_cached_signature(method).bind(None, *args, **kwargs)
    return encode_json(_map_arguments(method, args, kwargs, lambda v, h: Raw(pack_value(v, h))))


def unpack_arguments(method: Callable[..., Any], text: str) -> tuple[list[Any], dict[str, Any]]:
    """Return the positional and keyword arguments that `pack_arguments` encoded."""
    packed = decode_json(text, _Arguments)
    arguments = _map_arguments(method, packed.args, packed.kwargs, unpack_value)
    return arguments.args, arguments.kwargs


def export_arguments(text: str) -> tuple[list[Any], dict[str, Any]]:
    """Return what `pack_arguments` encoded as plain JSON values."""
    packed = decode_json(text, Any)
    kwargs = {name: argument["value"] for name, argument in packed["kwargs"].items()}
    return [argument["value"] for argument in packed["args"]], kwargs


def get_result_hint(method: Callable[..., Any]) -> Any:
    """Return the method's return annotation, or `Any`."""
    return _get_parameter_hints(method)[1].get("return", Any)


def serialize_for_fingerprint(args: Iterable[Any], kwargs: Mapping[str, Any]) -> list[str]:
    """Return each argument's JSON, or the name of its type if it has none."""

    def serialize_argument(value: object) -> str:
        # A set's order differs between processes, but only string keys can be sorted.
        for encoder in (_deterministic_encoder, _encoder):
            with suppress(TypeError, ValueError, RecursionError):
                return encoder.encode(value).decode()
        return get_type_name(type(value)).replace(":", ".").rpartition(".")[2]

    keywords = (f"{name}={serialize_argument(kwargs[name])}" for name in sorted(kwargs))
    return [*map(serialize_argument, args), *keywords]


def describe_identity(value: object) -> str | None:
    """Return text that tells `value` from others of its type, or None if it is not data.

    An object that JSON cannot represent is data if its class compares by value, or it has an `id`.
    """
    for encoder in (_deterministic_encoder, _encoder):
        with suppress(TypeError, ValueError, RecursionError):
            return encoder.encode(value).decode()
    if isinstance(value, list | tuple):
        return ascii([*map(describe_identity, value)])
    if isinstance(value, dict):
        return describe_identity([*value.items()])
    if is_dataclass(value) and not isinstance(value, type):
        return describe_identity([getattr(value, field.name) for field in fields(value)])
    if isinstance(identifier := getattr(value, "id", None), str | int | UUID):
        return str(identifier)
    is_compared_by_value = type(value).__eq__ is not object.__eq__ and not callable(value)
    return text if is_compared_by_value and " at 0x" not in (text := repr(value)) else None


def encode_error(error: BaseException) -> str:
    """Encode an exception's type and message, and those of its attributes that are scalars."""
    attributes = {name: value for name, value in vars(error).items() if _is_scalar(value)}
    message = _escape_surrogates(str(error))
    args = list(error.args) if all(map(_is_scalar, error.args)) else [message]
    return encode_json(_StoredError(get_type_name(type(error)), message, args, attributes))


def describe_error(text: str) -> str:
    """Return an encoded exception's type and message."""
    stored = decode_json(text, _StoredError)
    return f"{stored.type.rpartition(':')[2]}: {stored.message}"


def decode_error(text: str) -> Exception:
    """Return the encoded exception, or a `SennitError` if its class cannot be instantiated."""
    stored = decode_json(text, _StoredError)
    cls: Any = find_type(stored.type)
    if isinstance(cls, type) and issubclass(cls, Exception) and cls is not ExceptionGroup:
        with suppress(Exception):  # The class may need more than what was stored.
            error = cls.__new__(cls, *stored.args)
            if isinstance(error, SennitError):
                with suppress(TypeError):  # This sets the defaults of unstored attributes.
                    cls.__init__(error, *stored.args)
            error.args = tuple(stored.args)
            vars(error).update(stored.attributes)
            str(error)
            return error
    return SennitError(f"{stored.type}: {stored.message}")


def _decode_packed(packed: _PackedValue, hint: Any) -> Any:
    if packed.type is not None:
        hint = find_type(packed.type)
        if not isinstance(hint, type) or not _is_data_class(hint):
            raise StoreError(f"The class of a stored value, {packed.type}, is not imported.")
    return decode_json(packed.value, hint)


def _is_same_value(decoded: object, original: object) -> bool:
    # Equality is not enough: an enum member equals its value.
    return bool(decoded == original) and (type(decoded) is type(original) or type(original) is int)


def _is_data_class(cls: type) -> bool:
    return issubclass(cls, _DATA_TYPES) or is_dataclass(cls) or hasattr(cls, "model_validate_json")


def _is_scalar(value: object) -> bool:
    if type(value) is str:
        return value == _escape_surrogates(value)
    return value is None or type(value) in (int, float, bool)


def _escape_surrogates(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()


@lru_cache(maxsize=4096)
def _get_parameter_hints(method: Callable[..., Any]) -> tuple[list[str], dict[str, Any]]:
    """Return the names of the positional parameters after `self`, and the annotations."""
    parameters = list(get_signature(method).parameters.values())[1:]
    names = [p.name for p in parameters if p.kind <= p.VAR_POSITIONAL]
    hints = resolve_type_hints(method)
    return names, {name: hint for name, hint in hints.items() if not find_undefined_name(hint)}


def _map_arguments(
    method: Callable[..., Any],
    args: Iterable[Any],
    kwargs: dict[str, Any],
    convert: Callable[[Any, Any], Any],
) -> _Arguments:
    names, hints = _get_parameter_hints(method)
    last_index = len(names) - 1  # The last name may be that of `*args`.
    return _Arguments(
        [convert(arg, hints.get(names[min(i, last_index)], Any)) for i, arg in enumerate(args)],
        {name: convert(kwargs[name], hints.get(name, Any)) for name in sorted(kwargs)},
    )


def _encode_custom_type(value: Any) -> Any:
    if isinstance(value, Ref) and value.key is not None:
        return {"actor": value.stored_name, "key": value.key}
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json", by_alias=True)
    raise TypeError(f"JSON cannot represent {type(value).__name__}")


def _decode_custom_type(value_type: Any, value: Any) -> Any:
    cls = get_origin(value_type) or value_type
    if issubclass(cls, Ref):
        return _resolve_ref(value["actor"], value["key"])
    if hasattr(cls, "model_validate_json"):
        return cls.model_validate_json(msgspec.json.encode(value))
    raise TypeError(f"JSON cannot represent {cls.__name__}")


_get_cached_signature = lru_cache(maxsize=4096)(get_signature)
_encoder = msgspec.json.Encoder(enc_hook=_encode_custom_type)
_deterministic_encoder = msgspec.json.Encoder(enc_hook=_encode_custom_type, order="deterministic")
