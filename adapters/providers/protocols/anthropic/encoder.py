"""Request encoding for the Anthropic Messages protocol."""

import re
from typing import override

import msgspec

from sennit.actors.content.conversation import Conversation
from sennit.actors.content.messages import Image
from sennit.actors.models.model import Request, Schema

from ...catalog.credentials import ServerAddress
from .. import json_schema
from ..base import CachePlan, RequestEncoder
from ..json_encoding import JsonObject, encode_json, encode_raw_json
from ..message_encoding import (
    EMPTY_TEXT_PLACEHOLDER,
    AlternatingTurnEncoder,
    format_system_as_user_text,
    get_provider_data,
    is_system_prompt,
    normalize_arguments,
    normalize_call_id,
)
from ..quirks import Quirks
from .decoder import AnthropicDecoder

API_VERSION = "2026-10-21"
"""This version rejects `temperature`, so that field is never sent."""
DEFAULT_MAX_TOKENS = 16_384
_CALL_ID_PATTERN = re.compile(r"[a-zA-Z0-9_-]{1,64}")
_CACHE_CONTROL_SUFFIX = b',"cache_control":{"type":"ephemeral"}}'
_SYSTEM_DELIMITERS = b',"system":[', b"]"
_turn_encoder = AlternatingTurnEncoder(
    "assistant", "content", {"type": "text"}, merge_tool_results=True
)


class AnthropicEncoder(RequestEncoder):
    """Encodes Messages API requests."""

    protocol = "anthropic"
    decoder_class = AnthropicDecoder

    def __init__(self, model: str, address: ServerAddress, extra: JsonObject) -> None:
        super().__init__(model, address, extra)
        if re.search(r"opus-4-[56]|haiku-4-5", model):
            self.min_cache_tokens = 4096
        elif "opus-4-7" in model:
            self.min_cache_tokens = 2048
        # With a breakpoint in `extra`, a request could exceed the limit of four breakpoints.
        self.cache_by_default = "cache_control" not in extra

    @override
    def get_path(self, stream: bool) -> str:
        return "v1/messages"

    @override
    def build_headers(self, address: ServerAddress) -> dict[str, str]:
        return super().build_headers(address) | {"anthropic-version": API_VERSION}

    @staticmethod
    @override
    def encode_message(origin: str, quirks: Quirks, prefix: Conversation) -> bytes:
        if provider_data := get_provider_data(prefix.last, origin, quirks):
            blocks = _restore_blocks(provider_data, quirks, prefix)
        else:
            blocks = _build_blocks(quirks, prefix)
        return _turn_encoder.frame_message(prefix, encode_json(blocks))

    @override
    def encode_request(
        self,
        request: Request,
        fragments: list[bytes],
        stream: bool,
        quirks: Quirks,
        cache_plan: CachePlan | None,
    ) -> bytes:
        max_tokens = request.max_tokens or DEFAULT_MAX_TOKENS
        fields: JsonObject = {"model": self.model, "max_tokens": max_tokens}
        if stream:
            fields["stream"] = True
        if request.tools:
            fields["tools"] = list(map(_encode_tool, request.tools))
        instruction = None
        if (schema := request.output) is not None:
            if "schema in prompt" not in quirks and (output_format := _encode_format(schema)):
                fields["output_config"] = {"format": output_format}
            else:
                instruction = json_schema.format_schema_instruction(schema)
        if cache_plan is not None and "no cache hints" not in quirks:
            for point in cache_plan.breakpoints:
                # A fragment ends with the closing brace of its message's last block.
                index = point.prefix.length - 1
                fragments[index] = fragments[index][:-1] + _CACHE_CONTROL_SUFFIX
        fragments = _turn_encoder.assemble_fragments(
            request, fragments, instruction, _SYSTEM_DELIMITERS, b',"messages":['
        )
        return self._build_body(fields, fragments)


def _build_block(part: str | Image) -> JsonObject:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    if inline_data := part.get_inline_data():
        source = {"type": "base64", "media_type": inline_data[0], "data": inline_data[1]}
        return {"type": "image", "source": source}
    return {"type": "image", "source": {"type": "url", "url": part.url}}


def _build_blocks(quirks: Quirks, prefix: Conversation) -> list[JsonObject]:
    message = prefix.last
    if message.role == "system" and not is_system_prompt(prefix):
        return [_build_block(format_system_as_user_text(message))]
    if isinstance(content := message.content, str):
        blocks = [_build_block(content)] if content.strip() else []
    else:
        blocks = [
            _build_block(part) for part in content if not isinstance(part, str) or part.strip()
        ]
    if message.role == "tool":
        call_id = normalize_call_id(message.tool_call_id, prefix, quirks, _CALL_ID_PATTERN)
        result = {"type": "tool_result", "tool_use_id": call_id, "is_error": message.is_error}
        return [result | {"content": blocks or [_build_block(EMPTY_TEXT_PLACEHOLDER)]}]
    for call in message.tool_calls:
        call_id = normalize_call_id(call.id, prefix, quirks, _CALL_ID_PATTERN)
        arguments = msgspec.Raw(normalize_arguments(call))
        blocks.append({"type": "tool_use", "id": call_id, "name": call.name, "input": arguments})
    return blocks or [_build_block(EMPTY_TEXT_PLACEHOLDER)]


def _restore_blocks(provider_data: str, quirks: Quirks, prefix: Conversation) -> list[JsonObject]:
    """Return the original blocks of a reply, with call IDs that match those of the tool results."""
    blocks: list[JsonObject] = msgspec.json.decode(provider_data)
    for block in blocks:
        if block["type"] == "tool_use":
            block["id"] = normalize_call_id(block["id"], prefix, quirks, _CALL_ID_PATTERN)
    return blocks


@json_schema.cache_per_schema
def _encode_tool(schema: Schema) -> msgspec.Raw:
    return encode_raw_json(json_schema.get_schema_metadata(schema) | {"input_schema": schema.json})


@json_schema.cache_per_schema
def _encode_format(schema: Schema) -> msgspec.Raw | None:
    converted = json_schema.convert_anthropic_output(schema)
    return encode_raw_json({"type": "json_schema", "schema": converted}) if converted else None
