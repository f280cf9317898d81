"""Request encoding for the OpenAI Responses protocol."""

import re
from typing import override

import msgspec

from sennit.actors.content.conversation import Conversation
from sennit.actors.content.messages import Image
from sennit.actors.models.model import Request, Schema

from .. import json_schema
from ..base import CachePlan
from ..json_encoding import JsonObject, encode_json, encode_raw_json
from ..message_encoding import (
    format_system_as_user_text,
    get_content_parts,
    get_provider_data,
    normalize_arguments,
    normalize_call_id,
    require_text_content,
)
from ..quirks import Quirks
from .common import OpenAIEncoder, requires_user_role
from .responses_decoder import ResponsesDecoder

_CALL_ID_PATTERN = re.compile(r".{1,64}")


class ResponsesEncoder(OpenAIEncoder):
    """Encodes Responses API requests."""

    protocol = "openai-responses"
    decoder_class = ResponsesDecoder

    @override
    def get_path(self, stream: bool) -> str:
        return "responses"

    @staticmethod
    @override
    def encode_message(
        origin: str, quirks: Quirks, prefix: Conversation, cache_marker: JsonObject | None = None
    ) -> bytes:
        message = prefix.last
        role = message.role
        if role == "assistant":
            items = _build_assistant_items(origin, quirks, prefix)
        else:
            content: str | list[JsonObject]
            if role == "system" and requires_user_role(prefix, quirks):
                role, content = "user", format_system_as_user_text(message)
            elif isinstance(message.content, str) and not cache_marker:
                content = message.content
            else:
                content = [_build_part(part) for part in get_content_parts(message) or ("",)]
                content[-1] |= cache_marker or {}
            if role == "tool":
                call_id = normalize_call_id(message.tool_call_id, prefix, quirks, _CALL_ID_PATTERN)
                items = [{"type": "function_call_output", "call_id": call_id, "output": content}]
            else:
                items = [{"role": role, "content": content}]
        return (b"," if prefix.length > 1 else b"") + encode_json(items)[1:-1]

    @override
    def encode_request(
        self,
        request: Request,
        fragments: list[bytes],
        stream: bool,
        quirks: Quirks,
        cache_plan: CachePlan | None,
    ) -> bytes:
        # OpenAI retains the conversation unless `store` is false.
        fields: JsonObject = {"model": self.model, "store": False}
        if request.temp is not None and "no temperature" not in quirks:
            fields["temperature"] = request.temp
        if request.max_tokens is not None:
            fields["max_output_tokens"] = request.max_tokens
        if stream:
            fields["stream"] = True
        if request.tools:
            fields["tools"] = list(map(_encode_tool, request.tools))
        if cache_plan is not None and "no cache hints" not in quirks:
            fields["prompt_cache_key"] = cache_plan.routing_key
            for prefix in self._select_marked_prefixes(cache_plan, request.conversation):
                # An assistant message cannot have a breakpoint, so mark the preceding input.
                while prefix.length and prefix.last.role == "assistant":
                    prefix = prefix.before
                if prefix.length:
                    fragment = self.encode_message(self.origin, quirks, prefix, self._cache_marker)
                    fragments[prefix.length - 1] = fragment
        if request.output is not None and "schema in prompt" in quirks:
            instruction = json_schema.format_schema_instruction(request.output)
            fragments.append(b"," + encode_json({"role": "user", "content": instruction}))
        elif request.output is not None:
            fields["text"] = {"format": _encode_format(request.output)}
        return self._build_body(fields, [b',"input":[', *fragments, b"]}"])


def _build_assistant_items(origin: str, quirks: Quirks, prefix: Conversation) -> list[JsonObject]:
    message = prefix.last
    items: list[JsonObject] = []
    if provider_data := get_provider_data(message, origin, quirks):
        items = msgspec.json.decode(provider_data)
    else:
        if (text := require_text_content(message)) or not message.tool_calls:
            items.append({"type": "message", "role": "assistant", "content": text})
        for call in message.tool_calls:
            item = {"type": "function_call", "call_id": call.id, "name": call.name}
            item["arguments"] = normalize_arguments(call)
            items.append(item)
    for item in items:
        if item.get("type") == "function_call":
            item["call_id"] = normalize_call_id(item["call_id"], prefix, quirks, _CALL_ID_PATTERN)
    return items


def _build_part(part: str | Image) -> JsonObject:
    if isinstance(part, str):
        return {"type": "input_text", "text": part}
    return {"type": "input_image", "image_url": part.url, "detail": "auto"}


@json_schema.cache_per_schema
def _encode_tool(schema: Schema) -> msgspec.Raw:
    return encode_raw_json({"type": "function", **json_schema.convert_openai_tool(schema)})


@json_schema.cache_per_schema
def _encode_format(schema: Schema) -> msgspec.Raw:
    return encode_raw_json({"type": "json_schema", **json_schema.convert_openai_output(schema)})
