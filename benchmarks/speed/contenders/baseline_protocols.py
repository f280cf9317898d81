"""The baseline's codecs, which build a request body and decode only the response text."""

from collections.abc import Callable
from typing import Any, NamedTuple

from msgspec import Struct
from msgspec.json import Decoder

type Messages = list[dict[str, str]]


class ProtocolCodec(NamedTuple):
    """The URL paths and the encoding and decoding functions of one provider protocol."""

    path: str
    stream_path: str
    build_body: Callable[[str, Messages, bool], dict[str, Any]]
    decode_body: Callable[[bytes], str | None]
    decode_event: Callable[[bytes], str | None]


class Part(Struct):
    """A content part."""

    text: str | None = None


class ChatMessage(Struct):
    """A Chat Completions message or delta."""

    content: str | None = None


class ChatChoice(Struct):
    """A Chat Completions choice."""

    message: ChatMessage | None = None
    delta: ChatMessage | None = None


class ChatReply(Struct):
    """A Chat Completions response body or stream event."""

    choices: list[ChatChoice]


class PartList(Struct):
    """An Anthropic response body or a Responses API output item."""

    content: list[Part]


class ResponsesReply(Struct):
    """A Responses API response body."""

    output: list[PartList]


class ResponsesEvent(Struct):
    """A Responses API stream event."""

    delta: str | None = None


class AnthropicEvent(Struct):
    """An Anthropic stream event."""

    delta: Part | None = None


class GeminiContent(Struct):
    """The content of a Gemini candidate."""

    parts: list[Part]


class GeminiCandidate(Struct):
    """A Gemini response candidate."""

    content: GeminiContent


class GeminiReply(Struct):
    """A Gemini response body or stream event."""

    candidates: list[GeminiCandidate]


_decode_chat: Callable[[bytes], Any] = Decoder(ChatReply).decode
_decode_responses = Decoder(ResponsesReply).decode
_decode_responses_event = Decoder(ResponsesEvent).decode
_decode_anthropic = Decoder(PartList).decode
_decode_anthropic_event = Decoder(AnthropicEvent).decode
_decode_gemini = Decoder(GeminiReply).decode


def _decode_chat_event(data: bytes) -> str | None:
    choices = None if data == b"[DONE]" else _decode_chat(data).choices
    return choices[0].delta.content if choices else None


def _build_gemini_body(_model: str, messages: Messages, _stream: bool) -> dict[str, Any]:
    contents = [{"role": item["role"], "parts": [{"text": item["content"]}]} for item in messages]
    return {"contents": contents}


def _decode_gemini_text(data: bytes) -> str | None:
    parts = _decode_gemini(data).candidates[0].content.parts
    return parts[0].text if parts else None


CODECS = {
    "OpenAIChat": ProtocolCodec(
        "/v1/chat/completions",
        "/v1/chat/completions",
        lambda model, messages, stream: {"model": model, "messages": messages, "stream": stream},
        lambda body: _decode_chat(body).choices[0].message.content,
        _decode_chat_event,
    ),
    "OpenAIResponses": ProtocolCodec(
        "/v1/responses",
        "/v1/responses",
        lambda model, messages, stream: {"model": model, "input": messages, "stream": stream},
        lambda body: _decode_responses(body).output[0].content[0].text,
        lambda data: _decode_responses_event(data).delta,
    ),
    "Anthropic": ProtocolCodec(
        "/v1/messages",
        "/v1/messages",
        lambda model, messages, stream: {
            "model": model,
            "max_tokens": 4096,
            "messages": messages,
            "stream": stream,
        },
        lambda body: _decode_anthropic(body).content[0].text,
        lambda data: delta.text if (delta := _decode_anthropic_event(data).delta) else None,
    ),
    "Gemini": ProtocolCodec(
        "/v1beta/models/{model}:generateContent",
        "/v1beta/models/{model}:streamGenerateContent?alt=sse",
        _build_gemini_body,
        _decode_gemini_text,
        _decode_gemini_text,
    ),
}
