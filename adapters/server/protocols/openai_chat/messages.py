"""Conversion between OpenAI's message format and `Message`."""

from typing import Any, Literal

from msgspec import Struct

from sennit.actors import Image, Message, ToolCall

from ...errors import InvalidValueError, UnsupportedParameterError


class _ImageUrl(Struct, gc=False):
    url: str
    detail: str | None = None


class _ContentPart(Struct, gc=False):
    type: str
    text: str | None = None
    refusal: str | None = None
    image_url: _ImageUrl | None = None


type WireContent = str | list[_ContentPart]


class _FunctionCall(Struct, gc=False):
    name: str
    arguments: str = ""


class _WireToolCall(Struct, gc=False):
    id: str
    function: _FunctionCall


class WireMessage(Struct, gc=False):
    """A request's message. Unknown fields are ignored, because clients add them to replies."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: WireContent | None = None
    name: str | None = None
    refusal: str | None = None
    tool_calls: list[_WireToolCall] | None = None
    tool_call_id: str | None = None
    function_call: object = None
    audio: object = None


def decode_message(message: WireMessage, index: int) -> Message:
    """Convert `message`. Its `index` in the request's `messages` is used in errors."""
    role, path = message.role, f"messages[{index}]"
    if message.function_call or message.audio:
        raise UnsupportedParameterError(f"{path}.{'audio' if message.audio else 'function_call'}")
    if message.content is None and role != "assistant":
        raise InvalidValueError(f"{path}.content", f"`{path}.content` is required.")
    content = decode_content(message.content or message.refusal or "", f"{path}.content")
    if role == "user":
        if message.name:  # Most providers have no `name` field, so it is added to the text.
            prefix = f"{message.name}: "
            content = prefix + content if isinstance(content, str) else (prefix, *content)
        return Message(role, content)
    if role == "tool":
        if not message.tool_call_id:
            raise InvalidValueError(f"{path}.tool_call_id", f"`{path}.tool_call_id` is required.")
        return Message(role, content, tool_call_id=message.tool_call_id)
    if not isinstance(content, str):
        hint = f"`role` must be 'user' or 'tool' for a message with an image, got {role!r}."
        raise UnsupportedParameterError(f"{path}.content", hint)
    if role != "assistant":
        return Message("system", content)
    if not message.tool_calls:
        return Message(role, content)
    tool_calls = [
        ToolCall(call.id, call.function.name, call.function.arguments or "{}")
        for call in message.tool_calls
    ]
    return Message(role, content, tuple(tool_calls))


def decode_content(content: WireContent, path: str) -> str | tuple[str | Image, ...]:
    """Convert the content at the JSON `path`. Its parts are joined if all of them are text."""
    if isinstance(content, str):
        return content
    parts = tuple(_decode_part(part, f"{path}[{index}]") for index, part in enumerate(content))
    text_parts = [part for part in parts if isinstance(part, str)]
    return "\n".join(text_parts) if len(text_parts) == len(parts) else parts


def _decode_part(part: _ContentPart, path: str) -> str | Image:
    if part.type not in ("text", "refusal", "image_url"):
        hint = f"`type` must be 'text' or 'image_url', got {part.type[:100]!r}."
        raise UnsupportedParameterError(f"{path}.type", hint)
    value: str | _ImageUrl | None = getattr(part, part.type)
    if value is None:
        raise InvalidValueError(f"{path}.{part.type}", f"`{path}.{part.type}` is required.")
    if isinstance(value, str):
        return value
    if value.detail not in (None, "auto"):
        raise UnsupportedParameterError(f"{path}.image_url.detail")
    # Other schemes are rejected, because a local provider could read a `file:` URL for the client.
    is_data_url = value.url.startswith("data:image/") and ";base64," in value.url[:100]
    if not (is_data_url or value.url.startswith("https://")):
        param = f"{path}.image_url.url"
        raise InvalidValueError(param, f"`{param}` must be an `https:` or base64 `data:` URL.")
    return Image(value.url)


def encode_message(message: Message) -> dict[str, Any]:
    """Return `message` in OpenAI's format, plus `is_error` and `interrupted` if they are set."""
    encoded: dict[str, Any] = {"role": message.role, "content": message.content}
    if not isinstance(message.content, str):
        encoded["content"] = [
            {"type": "image_url", "image_url": part}
            if isinstance(part, Image)
            else {"type": "text", "text": part}
            for part in message.content
        ]
    if message.tool_calls:
        encoded["content"] = message.text or None
        encoded["tool_calls"] = [
            {
                "id": call.id,
                "type": "function",
                "function": {"name": call.name, "arguments": call.arguments},
            }
            for call in message.tool_calls
        ]
    for field_name in ("tool_call_id", "is_error", "interrupted"):
        if value := getattr(message, field_name):
            encoded[field_name] = value
    return encoded
