"""An agent's state as stored JSON. A state that would change in a round trip is rejected."""

from collections.abc import Iterator
from dataclasses import fields, is_dataclass
from datetime import datetime
from functools import cached_property
from typing import Any, NamedTuple

import msgspec
from msgspec import Raw, Struct

from sennit.runtime import StoreError
from sennit.runtime.lowlevel import decode_json, encode_json

from ..definition import NO_STATE, AgentDefinition, get_state_type


class VersionedState(Struct):
    """The stored form of a state."""

    version: int
    value: Raw


class UnknownField(NamedTuple):
    """A field of a stored state that its class does not declare."""

    path: tuple[str, ...]
    value: Any
    can_keep: bool


def dump_state(cls: type[AgentDefinition], state: Any) -> str:
    """Return the state as JSON, without checking that it can be decoded."""
    return encode_json(VersionedState(cls.state_version, Raw(encode_json(state))))


def encode_state(
    cls: type[AgentDefinition], state: Any, initial_state: Any, validated_json: str | None
) -> str:
    """Return the state as JSON, or raise `TypeError` if decoding that would give another value.

    Args:
        cls: The agent's class.
        state: The state to encode.
        initial_state: The state that the agent starts with, whose type applies if none is declared.
        validated_json: An encoding that is known to be valid, and so is not checked again.
    """
    try:
        value_json = encode_json(state)
        text = encode_json(VersionedState(cls.state_version, Raw(value_json)))
        if text == validated_json:
            return text
        decoded = decode_json(value_json, _get_stored_type(cls, initial_state))
        if (path := _find_difference(state, decoded)) is None:
            return text
        cause = (
            f"`state{path}` would change in a round trip through JSON. Make it a field with an "
            "exact annotation, or keep it outside `state`"
        )
    except (TypeError, ValueError, StoreError) as error:
        cause = str(error).rstrip(".")
    raise TypeError(f"This turn's state cannot be stored: {cause}.")


def decode_state(cls: type[AgentDefinition], text: str, initial_state: Any) -> Any:
    """Migrate and decode a state, or raise `StoreError` if any of it would be lost."""
    return decode_stored_state(cls, text, initial_state)[0]


def decode_stored_state(
    cls: type[AgentDefinition], text: str, initial_state: Any
) -> tuple[Any, list[UnknownField]]:
    """Like `decode_state`, and also return the fields that only newer code declares."""
    stored = decode_json(text, VersionedState)
    if stored.version > cls.state_version:
        raise StoreError(
            f"The stored state has version {stored.version}, which is newer than the code's "
            f"{cls.__name__}.state_version of {cls.state_version}."
        )
    state_type, value_json = _get_stored_type(cls, initial_state), bytes(stored.value).decode()
    hint = f"Raise {cls.__name__}.state_version and write `migrate`"
    for version in range(stored.version, cls.state_version):
        value_json = encode_json(cls.migrate(msgspec.json.decode(value_json), version))
        hint = f"That is the result of {cls.__name__}.migrate, so correct or write `migrate`"
    try:
        state = decode_json(value_json, state_type)
    except StoreError as error:
        raise StoreError(f"{error}. {hint}. The store is unchanged.") from None
    if (reencoded := encode_json(state)) == value_json:
        return state, []
    values = msgspec.json.decode(value_json), msgspec.json.decode(reencoded)
    unknown_fields = list(_iter_unknown_fields(values[0], values[1], state, ()))
    for field in unknown_fields:
        if not field.can_keep or stored.version != cls.state_version:
            raise StoreError(
                f"The stored state has the field `{'.'.join(field.path)}`, which its class would "
                f"drop. {hint}. The store is unchanged."
            )
    return state, unknown_fields


def add_unknown_fields(text: str, unknown_fields: list[UnknownField]) -> str:
    """Return an encoded state with the fields that decoding it has left out."""
    stored = msgspec.json.decode(text)
    for field in unknown_fields:
        parent = stored["value"]
        for name in field.path[:-1]:
            parent = parent.get(name) if isinstance(parent, dict) else None
        if isinstance(parent, dict):
            parent.setdefault(field.path[-1], field.value)
    return encode_json(stored)


def _get_stored_type(cls: type[AgentDefinition], initial_state: Any) -> Any:
    if (declared_type := get_state_type(cls)) is None and initial_state is NO_STATE:
        raise StoreError(f"{cls.__name__} does not declare its state's type: `state: SomeStruct`")
    return declared_type or type(initial_state)


def _find_difference(original: Any, decoded: Any) -> str | None:
    """Return the path of the first member that differs, or None."""
    members, decoded_members = get_members(original), get_members(decoded)
    if members is None or decoded_members is None or _get_kind(original) is not _get_kind(decoded):
        return None if _is_equivalent(original, decoded) else ""
    if members != decoded_members:
        for name in [*members, *decoded_members]:
            path = f"[{name!r}]" if isinstance(original, dict | list | tuple) else f".{name}"
            if name not in members or name not in decoded_members:
                return path
            # Unequal objects may still be equivalent, if their class does not define `==`.
            if members[name] != decoded_members[name]:
                inner_path = _find_difference(members[name], decoded_members[name])
                if inner_path is not None:
                    return path + inner_path
    return None


def _get_kind(value: object) -> type:
    return list if type(value) is tuple else type(value)


def _is_equivalent(original: object, decoded: object) -> bool:
    if isinstance(original, datetime) and isinstance(decoded, datetime):
        # In the hour that repeats when daylight saving ends, `==` is false between time zones.
        return original.isoformat() == decoded.isoformat()
    if isinstance(original, str) and decoded is not None:  # Its field may parse or normalize it.
        return not isinstance(decoded, str) or original.strip().lower() == decoded.strip().lower()
    return bool(original == decoded)


def get_members(value: Any) -> dict[Any, Any] | None:
    """Return the stored fields or items of a container, or None for any other value."""
    if isinstance(value, Struct):
        return msgspec.structs.asdict(value)
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if isinstance(value, dict):
        return value
    if is_dataclass(value) and not hasattr(value, "__dict__"):
        return {field.name: getattr(value, field.name) for field in fields(value)}
    if not (is_dataclass(value) or hasattr(value, "model_dump")):
        return None
    return {name: member for name, member in vars(value).items() if not _is_derived(value, name)}


def _is_derived(value: object, name: str) -> bool:
    return name.startswith("_") or isinstance(getattr(type(value), name, None), cached_property)


def _iter_unknown_fields(
    stored: Any, reencoded: Any, decoded: Any, path: tuple[str, ...]
) -> Iterator[UnknownField]:
    """Yield the fields that decoding ignored, which the next commit would erase."""
    if stored == reencoded:
        return
    if isinstance(stored, list) and isinstance(reencoded, list):
        for item, reencoded_item in zip(stored, reencoded, strict=False):
            for field in _iter_unknown_fields(item, reencoded_item, None, path):
                yield field._replace(can_keep=False)  # The turn may move the item.
    elif isinstance(stored, dict) and isinstance(reencoded, dict):
        members = get_members(decoded) or {}
        # If the class also has a field that is not stored, one may be the other's new name.
        # The encoding of a dataclass or a struct may omit a field that has its default.
        field_count = len(fields(decoded) if is_dataclass(decoded) else members)
        can_keep = len(reencoded.keys() & stored.keys()) >= max(field_count, len(reencoded))
        for name, value in stored.items():
            if name in reencoded:
                inner_path = (*path, name)
                yield from _iter_unknown_fields(
                    value, reencoded[name], members.get(name), inner_path
                )
            else:
                yield UnknownField((*path, name), value, can_keep)
