"""Response decoding for the Gemini protocol, in which an event has the format of a response."""

from typing import override

import msgspec
from msgspec import Struct

from sennit.actors.content.messages import Message
from sennit.actors.content.usage import UNREPORTED_USAGE, Usage
from sennit.actors.models.model import Request, Stop

from ...errors import parse_inline_error
from ..base import ResponseDecoder, map_stop_reason, validate_usage
from ..json_encoding import JsonObject, encode_json

_REFUSAL_REASONS = (
    *("SAFETY", "IMAGE_SAFETY", "RECITATION", "BLOCKLIST"),
    *("PROHIBITED_CONTENT", "SPII", "MODEL_ARMOR"),
)
_STOP_BY_REASON: dict[str, Stop] = {
    "STOP": "end",
    "MAX_TOKENS": "length",
    **dict.fromkeys(_REFUSAL_REASONS, "refusal"),
}


class _Part(Struct, gc=False, rename="camel", omit_defaults=True):
    text: str | None = None
    thought: bool | None = None
    thought_signature: str | None = None
    function_call: JsonObject | None = None


class _Content(Struct, gc=False, frozen=True):
    parts: tuple[_Part, ...] = ()


class _Candidate(Struct, gc=False, rename="camel"):
    content: _Content = _Content()
    index: int = 0
    finish_reason: str | None = None


class _TokenCounts(Struct, gc=False, rename="camel"):
    prompt_token_count: int = 0
    cached_content_token_count: int = 0
    candidates_token_count: int = 0
    thoughts_token_count: int = 0
    tool_use_prompt_token_count: int = 0


class _Response(Struct, gc=False, rename="camel"):
    candidates: tuple[_Candidate, ...] | None = None
    usage_metadata: msgspec.Raw = msgspec.Raw()
    prompt_feedback: JsonObject | None = None
    error: object = None


_parse_response = msgspec.json.Decoder(_Response).decode
_parse_token_counts = msgspec.json.Decoder(_TokenCounts | None).decode


class GeminiDecoder(ResponseDecoder):
    """Decodes one `generateContent` response."""

    def __init__(self, origin: str, request: Request) -> None:
        super().__init__(origin, request)
        self._parts: list[_Part] = []
        self._flushed_chunk_count = 0
        """The number of `text_chunks` that `_parts` already contains."""

    @override
    def decode_body(self, body: bytes) -> None:
        self.decode_event(body)

    @override
    def decode_event(self, event: bytes) -> str | None:
        response = _parse_response(event)
        if response.error:
            raise parse_inline_error(event)
        text = None
        if not response.candidates:
            if response.prompt_feedback and response.prompt_feedback.get("blockReason"):
                self._stop_reason = "SAFETY"
        elif not (candidate := response.candidates[0]).index:
            if candidate.finish_reason:
                self._stop_reason = candidate.finish_reason
            for part in candidate.content.parts:
                if part.thought or part.thought_signature or part.function_call:
                    self._append_part(part)
                    if part.thought:
                        continue
                if chunk := part.text:
                    self.text_chunks.append(chunk)
                    text = chunk if text is None else text + chunk
        # Token counts before the stop reason are only running totals.
        if self._stop_reason is not None and response.usage_metadata:
            counts = _parse_token_counts(response.usage_metadata)
            self.usage = validate_usage(_convert_usage(counts))
        return text

    @override
    def finish_reply(self) -> tuple[Message, Stop]:
        stop = map_stop_reason(self._stop_reason, _STOP_BY_REASON)
        has_signature = False
        for part in self._parts:
            has_signature |= bool(part.thought_signature)
            if call := part.function_call:
                arguments = encode_json(call.get("args") or {}).decode()
                call["id"] = self._add_tool_call(call.get("id"), call["name"], arguments).id
        if not has_signature:
            return self._build_reply(stop)
        self._flush_text_chunks()
        return self._build_reply(stop, self._parts)

    def _append_part(self, part: _Part) -> None:
        # A later request must contain each signature on its original part, in the original order.
        self._flush_text_chunks()
        self._parts.append(part)
        if part.text and not part.thought:
            self._flushed_chunk_count += 1

    def _flush_text_chunks(self) -> None:
        if text := "".join(self.text_chunks[self._flushed_chunk_count :]):
            self._parts.append(_Part(text))
        self._flushed_chunk_count = len(self.text_chunks)


def _convert_usage(counts: _TokenCounts | None) -> Usage:
    if counts is None or not counts.prompt_token_count:
        return UNREPORTED_USAGE
    return Usage(
        counts.prompt_token_count + counts.tool_use_prompt_token_count,
        counts.candidates_token_count + counts.thoughts_token_count,
        counts.cached_content_token_count,
        reasoning_tokens=counts.thoughts_token_count,
    )
