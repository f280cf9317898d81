"""Response decoding for the OpenAI Responses protocol."""

from typing import override

import msgspec
from msgspec import Struct

from sennit.actors.content.messages import Message
from sennit.actors.models.model import Request, Stop

from ...errors import parse_inline_error
from ..base import ResponseDecoder, map_stop_reason, require_string
from ..json_encoding import JsonObject, encode_json
from ..message_encoding import normalize_arguments
from .common import OpenAIUsage

_STOP_BY_REASON: dict[str, Stop] = {
    "completed": "end",
    "complete": "end",
    "max_output_tokens": "length",
    "content_filter": "refusal",
}
_TEXT_EVENT_TYPES = ("response.output_text.delta", "response.refusal.delta")
_FINAL_EVENT_TYPES = ("response.completed", "response.incomplete", "response.failed")


class _Response(Struct, gc=False):
    status: str | None = None
    output: list[JsonObject] | None = None
    incomplete_details: JsonObject | None = None
    usage: OpenAIUsage | None = None
    error: object = None


class _Event(Struct, gc=False):
    type: str = ""
    delta: object = None


class _EventPayload(Struct, gc=False):
    """The large fields of an event, which are parsed only for the event types that need them."""

    item: JsonObject | None = None
    response: _Response | None = None


_parse_response = msgspec.json.Decoder(_Response).decode
_parse_event = msgspec.json.Decoder(_Event).decode
_parse_payload = msgspec.json.Decoder(_EventPayload).decode


class ResponsesDecoder(ResponseDecoder):
    """Decodes one Responses API response."""

    def __init__(self, origin: str, request: Request) -> None:
        super().__init__(origin, request)
        self._items: list[JsonObject] = []

    @override
    def decode_body(self, body: bytes) -> None:
        self._read_final_response(_parse_response(body))

    @override
    def decode_event(self, event: bytes) -> str | None:
        try:
            parsed = _parse_event(event)
        except msgspec.DecodeError:
            if event.strip() != b"[DONE]":  # OpenRouter appends this Chat Completions marker.
                raise
            return None
        event_type, delta = parsed.type, parsed.delta
        if event_type in _TEXT_EVENT_TYPES and delta:
            self.text_chunks.append(text := require_string(delta))
            return text
        if event_type == "response.output_item.done" and (item := _parse_payload(event).item):
            self._items.append(item)
        elif event_type in _FINAL_EVENT_TYPES and (response := _parse_payload(event).response):
            response.status = response.status or event_type.removeprefix("response.")
            self._read_final_response(response)
        elif event_type in ("error", "response.error") or (not event_type and b'"error"' in event):
            raise parse_inline_error(event)
        return None

    @override
    def finish_reply(self) -> tuple[Message, Stop]:
        stop = map_stop_reason(self._stop_reason, _STOP_BY_REASON)
        all_texts, answer_texts = [], []
        has_provider_data = False
        for item in self._items:
            item_type, phase = item["type"], item.get("phase")
            if phase or item_type not in ("message", "function_call"):
                has_provider_data = True
            if item_type == "function_call":
                call = self._add_tool_call(item.get("call_id"), item["name"], item.get("arguments"))
                item.update(call_id=call.id, arguments=normalize_arguments(call))
            for part in item["content"] if item_type == "message" else ():
                if part.get("refusal"):
                    stop = "refusal"
                all_texts.append(require_string(part.get("text") or part.get("refusal") or ""))
                if phase != "commentary":
                    answer_texts.append(all_texts[-1])
        # Commentary would make structured output invalid JSON.
        if self.request.output is not None and answer_texts:
            self.text_chunks = answer_texts
        elif not self.text_chunks:
            self.text_chunks = all_texts
        return self._build_reply(stop, self._build_provider_data() if has_provider_data else None)

    def _read_final_response(self, response: _Response) -> None:
        if response.usage is not None:
            self.usage = response.usage.to_usage()
        if response.error:
            raise parse_inline_error(encode_json(response.error))
        self._items = self._items or response.output or []
        self._stop_reason = (response.incomplete_details or {}).get("reason") or response.status
        self.done = True

    def _build_provider_data(self) -> list[JsonObject]:
        # OpenAI rejects a reasoning item that no other item follows.
        items = list(self._items)
        while items and items[-1]["type"] == "reasoning":
            items.pop()
        return items
