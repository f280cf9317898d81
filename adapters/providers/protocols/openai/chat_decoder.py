"""Response decoding for Chat Completions, including the deviations of compatible servers."""

from itertools import groupby
from typing import override

import msgspec
from msgspec import Struct

from sennit.actors.content.messages import Message
from sennit.actors.errors import BrokenReply, Unavailable
from sennit.actors.models.model import Request, Stop

from ...errors import AttemptError, parse_inline_error
from ..base import ResponseDecoder, map_stop_reason
from ..json_encoding import JsonObject, encode_json
from .common import OpenAIUsage

_END_REASONS = (
    *("", "stop", "stop_sequence", "end_turn", "eos", "eos_token"),
    *("tool_calls", "function_call"),
)
_STOP_BY_REASON: dict[str, Stop] = {
    **dict.fromkeys(_END_REASONS, "end"),
    "length": "length",
    "model_length": "length",
    "content_filter": "refusal",
}
_TEXT_FIELD_BY_DETAIL_TYPE = {"reasoning.text": "text", "reasoning.summary": "summary"}
_THINK_START_TAG, _THINK_END_TAG = "<think>", "</think>"


class _FunctionDelta(Struct, gc=False):
    name: str | None = None
    arguments: str | JsonObject | None = None


class _ToolCallDelta(Struct, gc=False):
    index: int | None = None
    id: str | None = None
    function: _FunctionDelta | None = None
    extra_content: JsonObject | None = None


class _ContentPart(Struct, gc=False):
    type: str = "text"
    text: str = ""


class _Delta(Struct, gc=False):
    content: str | list[_ContentPart] | None = None
    refusal: str | None = None
    tool_calls: list[_ToolCallDelta] | None = None
    reasoning_content: str | None = None
    reasoning_details: list[JsonObject] | None = None
    extra_content: JsonObject | None = None


class _Choice(Struct, gc=False):
    index: int | None = 0
    delta: _Delta | None = None
    finish_reason: str | None = None
    message: _Delta | None = None
    error: object = None


class _GroqMetadata(Struct, gc=False):
    usage: OpenAIUsage | None = None


class _Chunk(Struct, gc=False):
    choices: list[_Choice] | None = None
    usage: OpenAIUsage | None = None
    x_groq: _GroqMetadata | None = None
    error: object = None
    message: object = None
    """Mistral and vLLM send the fields of an error at the top level, not under `error`."""


class _PartialToolCall(Struct, gc=False):
    id: str | None
    argument_chunks: list[str]
    name: str = ""
    extra_content: JsonObject | None = None


_parse_chunk = msgspec.json.Decoder(_Chunk).decode


class ChatDecoder(ResponseDecoder):
    """Decodes one Chat Completions response."""

    _refused = False

    def __init__(self, origin: str, request: Request) -> None:
        super().__init__(origin, request)
        self._think_filter = _ThinkTagFilter()
        self._partial_calls: list[_PartialToolCall] = []
        self._latest_call_by_index: dict[int | None, _PartialToolCall] = {}
        self._reasoning_details: list[JsonObject] = []
        self._reasoning_chunks: list[str] = []
        self._provider_data: JsonObject = {}

    @override
    def decode_body(self, body: bytes) -> None:
        self.decode_event(body)
        self.done = True

    @override
    def decode_event(self, event: bytes) -> str | None:
        try:
            chunk = _parse_chunk(event)
        except msgspec.DecodeError:
            if event.strip() != b"[DONE]":
                raise
            self.done = True
            return None
        if chunk.usage or chunk.error or chunk.x_groq or not chunk.choices:
            self._read_usage_and_error(chunk, event)
            if not chunk.choices:
                return None
        choice = chunk.choices[0]
        if choice.index:
            return None
        if choice.finish_reason:
            self._stop_reason = choice.finish_reason
            if choice.error:
                raise parse_inline_error(encode_json(choice.error))
        delta = choice.delta or choice.message
        if delta is None:
            return None
        text = delta.content
        if type(text) is not str or not text or not self._think_filter.done:
            text = self._extract_text(delta)
        if delta.tool_calls or delta.reasoning_details or delta.extra_content:
            self._read_structured_fields(delta)
        if delta.reasoning_content:
            self._reasoning_chunks.append(delta.reasoning_content)
        if text:
            self.text_chunks.append(text)
        return text

    @override
    def finish_reply(self) -> tuple[Message, Stop]:
        reason, provider_data = self._stop_reason, self._provider_data
        if buffered_text := self._think_filter.get_buffered_text():
            self.text_chunks.append(buffered_text)
        if reason in ("error", "insufficient_system_resource"):
            message = f"generation failed with finish_reason {reason!r}"
            raise AttemptError(Unavailable, message, retryable=True)
        if reason is None and not (self.text_chunks or self._partial_calls):
            message = "the response ended without text, tool calls or a finish_reason"
            raise AttemptError(BrokenReply, message, retryable=True)
        # Snowflake sends `[DONE]` without a `finish_reason`.
        stop = map_stop_reason(reason or ("" if self.done else None), _STOP_BY_REASON)
        for partial_call in self._partial_calls:
            arguments = "".join(partial_call.argument_chunks).strip()
            call = self._add_tool_call(partial_call.id, partial_call.name, arguments)
            if extra_content := partial_call.extra_content:
                provider_data.setdefault("calls", {})[call.id] = {"extra_content": extra_content}
        if self._reasoning_details:
            provider_data["reasoning_details"] = _merge_reasoning_details(self._reasoning_details)
        if self._reasoning_chunks:
            provider_data["reasoning_content"] = "".join(self._reasoning_chunks)
        return self._build_reply("refusal" if self._refused else stop, provider_data)

    def _read_usage_and_error(self, chunk: _Chunk, event: bytes) -> None:
        if usage := chunk.usage or (chunk.x_groq and chunk.x_groq.usage):
            self.usage = usage.to_usage()
        if chunk.error or (chunk.message and not chunk.choices):
            raise parse_inline_error(event)

    def _extract_text(self, delta: _Delta) -> str:
        """Handle the uncommon cases: a refusal, a list of parts, or a possible `<think>` block."""
        if delta.refusal:
            self._refused = True
            return delta.refusal
        text = delta.content or ""
        if not isinstance(text, str):
            text = "".join(part.text for part in text if part.type == "text")
        think_filter = self._think_filter
        return think_filter.filter_chunk(text) if text and not think_filter.done else text

    def _read_structured_fields(self, delta: _Delta) -> None:
        for call_delta in delta.tool_calls or ():
            self._apply_tool_call_delta(call_delta)
        if delta.extra_content:
            self._provider_data["extra_content"] = delta.extra_content
        self._reasoning_details += delta.reasoning_details or ()

    def _apply_tool_call_delta(self, delta: _ToolCallDelta) -> None:
        function = delta.function or _FunctionDelta()
        chunk = function.arguments or ""
        if not isinstance(chunk, str):
            chunk = encode_json(chunk).decode()
        call = self._latest_call_by_index.get(delta.index)
        if call is None or (function.name and call.name and _starts_new_call(delta, chunk, call)):
            call = self._latest_call_by_index[delta.index] = _PartialToolCall(delta.id, [])
            self._partial_calls.append(call)
        call.name = call.name or function.name or ""
        call.extra_content = delta.extra_content or call.extra_content
        if chunk:
            call.argument_chunks.append(chunk)


def _starts_new_call(delta: _ToolCallDelta, chunk: str, previous: _PartialToolCall) -> bool:
    """Return whether a delta that has a name and the index of `previous` starts another call.

    Some servers use index 0 or no index for every call. Others repeat the name in every delta.
    """
    if delta.id and delta.id != previous.id:
        return True
    if delta.index is None and not previous.argument_chunks:
        return not delta.id or (delta.function or _FunctionDelta()).name != previous.name
    starts_arguments = chunk.lstrip().startswith("{") if chunk else delta.index is None
    return starts_arguments and _is_complete_json(previous.argument_chunks)


def _is_complete_json(chunks: list[str]) -> bool:
    # Check for a closing brace first, to avoid parsing long arguments again for every chunk.
    if not next(filter(None, map(str.rstrip, reversed(chunks))), "").endswith("}"):
        return False
    try:
        msgspec.json.decode("".join(chunks), type=msgspec.Raw)
    except msgspec.DecodeError:
        return False
    return True


def _merge_reasoning_details(deltas: list[JsonObject]) -> list[JsonObject]:
    """Convert OpenRouter's streamed `reasoning_details` to their non-streaming form."""
    details: list[JsonObject] = []
    groups = groupby(deltas, lambda delta: (delta.get("type"), delta.get("index")))
    for (detail_type, _), group in groups:
        members = list(group)
        if field := _TEXT_FIELD_BY_DETAIL_TYPE.get(detail_type or ""):
            text = "".join(delta.get(field) or "" for delta in members)
            updates = {key: value for delta in members for key, value in delta.items() if value}
            members = [members[0] | updates | ({field: text} if text else {})]
        details += members
    return details


class _ThinkTagFilter:
    """Removes a leading `<think>` block from text that may be split at any character."""

    done = False
    """Whether the answer has started, so that later chunks need no filtering."""
    _buffer = ""
    _inside_block = False
    _after_block = False

    def filter_chunk(self, chunk: str) -> str:
        """Return the answer text in `chunk`, buffering text that may be part of a tag."""
        text, self._buffer = self._buffer + chunk, ""
        if not (self._inside_block or self._after_block):
            stripped = text.lstrip()
            if stripped.startswith(_THINK_START_TAG):
                self._inside_block = True
            elif _THINK_START_TAG.startswith(stripped) and len(text) < 100:
                self._buffer = text
                return ""
        if self._inside_block:
            reasoning, end_tag, text = text.partition(_THINK_END_TAG)
            if not end_tag:
                self._buffer = reasoning[-len(_THINK_END_TAG) :]
                return ""
            self._inside_block, self._after_block = False, True
        if self._after_block:
            text = text.lstrip()
        self.done = bool(text)
        return text

    def get_buffered_text(self) -> str:
        """At the end of the response, return the buffered text that did not become a tag."""
        return "" if self._inside_block else self._buffer
