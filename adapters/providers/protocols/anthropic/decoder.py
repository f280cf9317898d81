"""Response decoding for the Anthropic Messages protocol."""

from typing import override

import msgspec
from msgspec import Struct

from sennit.actors.content.messages import Message
from sennit.actors.content.usage import Usage
from sennit.actors.models.model import Request, Stop

from ...errors import parse_inline_error
from ..base import ResponseDecoder, map_stop_reason, require_string, validate_usage
from ..json_encoding import JsonObject, encode_json
from ..message_encoding import normalize_arguments

_STOP_BY_REASON: dict[str, Stop] = {
    "end_turn": "end",
    "stop_sequence": "end",
    "tool_use": "end",
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "refusal": "refusal",
}
_THINKING_BLOCK_TYPES = ("thinking", "redacted_thinking")


class _OutputTokenDetails(Struct, gc=False):
    thinking_tokens: int | None = None


class _TokenCounts(Struct, gc=False):
    input_tokens: int | None = None
    output_tokens: int | None = None
    cache_read_input_tokens: int | None = None
    cache_creation_input_tokens: int | None = None
    output_tokens_details: _OutputTokenDetails | None = None


class _Response(Struct, gc=False):
    content: list[JsonObject] | None = None
    stop_reason: str | None = None
    usage: _TokenCounts | None = None
    error: object = None


class _Delta(Struct, gc=False):
    text: str | None = None
    thinking: str | None = None
    signature: str | None = None
    partial_json: str | None = None
    stop_reason: str | None = None


class _Event(Struct, gc=False):
    index: int = 0
    delta: _Delta | None = None
    type: str = ""
    content_block: JsonObject | None = None
    message: _Response | None = None
    usage: _TokenCounts | None = None
    error: object = None


_parse_response = msgspec.json.Decoder(_Response).decode
_parse_event = msgspec.json.Decoder(_Event).decode


class AnthropicDecoder(ResponseDecoder):
    """Decodes one Messages API response."""

    _token_counts = _TokenCounts()

    def __init__(self, origin: str, request: Request) -> None:
        super().__init__(origin, request)
        self._blocks: dict[int, JsonObject] = {}
        self._field_chunks: dict[tuple[int, str], list[str]] = {}
        """The deltas other than answer text, by block index and field name."""
        self._text_offsets: dict[int, int] = {}
        """The start index in `text_chunks` of each block. Blocks are streamed sequentially."""

    @override
    def decode_body(self, body: bytes) -> None:
        response = _parse_response(body)
        if response.error:
            raise parse_inline_error(body)
        blocks = response.content or ()
        self._blocks = dict(enumerate(blocks))
        self.text_chunks = [
            require_string(block["text"]) for block in blocks if block.get("type") == "text"
        ]
        self._stop_reason = response.stop_reason
        self._update_usage(response.usage, is_final=True)

    @override
    def decode_event(self, event: bytes) -> str | None:
        parsed = _parse_event(event)
        delta = parsed.delta
        if delta is not None and (text := delta.text):
            self.text_chunks.append(text)
            return text
        if parsed.error:
            raise parse_inline_error(event)
        if parsed.message is not None:
            self._update_usage(parsed.message.usage, is_final=False)
        elif (block := parsed.content_block) is not None:
            self._blocks[parsed.index] = block
            self._text_offsets[parsed.index] = len(self.text_chunks)
            if block.get("type") == "text" and block.get("text"):
                self.text_chunks.append(require_string(block["text"]))
                return self.text_chunks[-1]
        elif parsed.type == "message_delta":
            self._stop_reason = (delta and delta.stop_reason) or self._stop_reason
            self._update_usage(parsed.usage, is_final=True)
        elif parsed.type == "message_stop":
            self.done = True
        elif delta is not None:
            for field in ("thinking", "signature", "partial_json"):
                if chunk := getattr(delta, field):
                    self._field_chunks.setdefault((parsed.index, field), []).append(chunk)
        return None

    @override
    def finish_reply(self) -> tuple[Message, Stop]:
        stop = map_stop_reason(self._stop_reason, _STOP_BY_REASON)
        for (index, field), chunks in self._field_chunks.items():
            self._blocks[index][field] = "".join(chunks)
        has_provider_data = False
        for block in self._blocks.values():
            arguments = block.pop("partial_json", None)
            if block["type"] == "tool_use":
                arguments = arguments or encode_json(block.get("input") or {}).decode()
                call = self._add_tool_call(block.get("id"), block["name"], arguments)
                block.update(id=call.id, input=msgspec.Raw(normalize_arguments(call)))
            elif arguments and stop == "end":  # The input of a server-side tool.
                block["input"] = msgspec.json.decode(arguments)
            has_provider_data |= block["type"] not in ("text", "tool_use")
        return self._build_reply(stop, self._build_provider_data() if has_provider_data else None)

    def _build_provider_data(self) -> list[JsonObject]:
        end = len(self.text_chunks)
        for index, start in reversed(self._text_offsets.items()):
            if self._blocks[index]["type"] == "text":
                self._blocks[index]["text"] = "".join(self.text_chunks[start:end])
            end = start
        # Anthropic rejects an empty text block, and a turn that ends with a thinking block.
        blocks = [
            block for block in self._blocks.values() if block["type"] != "text" or block["text"]
        ]
        while blocks and blocks[-1]["type"] in _THINKING_BLOCK_TYPES:
            blocks.pop()
        return blocks

    def _update_usage(self, counts: _TokenCounts | None, *, is_final: bool) -> None:
        if counts is None:
            return
        # Later counts in a stream replace the previous ones, but may omit fields.
        previous, self._token_counts = self._token_counts, counts
        counts.input_tokens = uncached = counts.input_tokens or previous.input_tokens or 0
        counts.cache_read_input_tokens = cache_read = (
            counts.cache_read_input_tokens or previous.cache_read_input_tokens or 0
        )
        counts.cache_creation_input_tokens = cache_write = (
            counts.cache_creation_input_tokens or previous.cache_creation_input_tokens or 0
        )
        details = counts.output_tokens_details
        reasoning = (details and details.thinking_tokens) or 0
        in_tokens, out_tokens = uncached + cache_read + cache_write, counts.output_tokens or 0
        estimated = not (is_final and in_tokens)
        self.usage = validate_usage(
            Usage(in_tokens, out_tokens, cache_read, cache_write, reasoning, estimated=estimated)
        )
