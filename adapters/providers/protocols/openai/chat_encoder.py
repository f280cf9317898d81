"""Request encoding for OpenAI Chat Completions, which most third-party servers also implement."""

import re
from typing import override

import msgspec

from sennit.actors.content.conversation import Conversation
from sennit.actors.content.messages import Image
from sennit.actors.models.model import Request, Schema

from ...catalog.credentials import ServerAddress
from .. import json_schema
from ..base import CachePlan
from ..json_encoding import JsonObject, encode_json, encode_raw_json
from ..message_encoding import (
    find_message_group,
    format_system_as_user_text,
    get_provider_data,
    normalize_arguments,
    normalize_call_id,
    require_text_content,
)
from ..quirks import Quirks
from .chat_decoder import ChatDecoder
from .common import OpenAIEncoder, requires_user_role

_CALL_ID_PATTERN = re.compile(r".{1,40}")


class ChatEncoder(OpenAIEncoder):
    """Encodes Chat Completions requests."""

    protocol = "openai-chat"
    decoder_class = ChatDecoder

    def __init__(self, model: str, address: ServerAddress, extra: JsonObject) -> None:
        super().__init__(model, address, extra)
        server_name = address.server.name
        if self._is_openai:
            self.quirks |= {"max_completion_tokens"}
        elif server_name == "mistral":
            self.quirks |= {"generated call ids", "no stream_options", "no late system"}
        elif server_name == "deepseek":
            self.quirks |= {"schema in prompt", "reasoning_content"}
        elif server_name == "openrouter" and model.startswith("anthropic/"):
            self._cache_marker = {"cache_control": {"type": "ephemeral"}}
        self.cache_by_default = self._is_openai or server_name in ("deepseek", "openrouter")

    @override
    def get_path(self, stream: bool) -> str:
        return "chat/completions"

    @staticmethod
    @override
    def encode_message(
        origin: str, quirks: Quirks, prefix: Conversation, cache_marker: JsonObject | None = None
    ) -> bytes:
        message = prefix.last
        role = message.role
        item: JsonObject = {"role": role, "content": message.content}
        image_message = b""
        if role == "assistant":
            _add_assistant_fields(item, origin, quirks, prefix)
        elif role == "tool":
            call_id = normalize_call_id(message.tool_call_id, prefix, quirks, _CALL_ID_PATTERN)
            item["content"], item["tool_call_id"] = message.text, call_id
            image_message = _encode_tool_images(prefix)
        elif role == "system":
            if requires_user_role(prefix, quirks):
                item = {"role": "user", "content": format_system_as_user_text(message)}
            else:
                item["content"] = require_text_content(message)
        elif not isinstance(message.content, str):
            item["content"] = [_build_part(part) for part in message.content]
        if cache_marker and (content := item["content"]):
            parts = item["content"] = (
                [_build_part(content)] if isinstance(content, str) else content
            )
            parts[-1] |= cache_marker
        return (b",%b%b" if prefix.length > 1 else b"%b%b") % (encode_json(item), image_message)

    @override
    def encode_request(
        self,
        request: Request,
        fragments: list[bytes],
        stream: bool,
        quirks: Quirks,
        cache_plan: CachePlan | None,
    ) -> bytes:
        fields: JsonObject = {"model": self.model}
        if request.temp is not None and "no temperature" not in quirks:
            fields["temperature"] = request.temp
        if request.max_tokens is not None:
            use_new_name = "max_completion_tokens" in quirks and "max_tokens" not in quirks
            fields["max_completion_tokens" if use_new_name else "max_tokens"] = request.max_tokens
        if stream:
            fields["stream"] = True
            if "no stream_options" not in quirks:
                fields["stream_options"] = {"include_usage": True}
        if request.tools:
            encode_tool = _encode_strict_tool if self._is_openai else _encode_tool
            fields["tools"] = list(map(encode_tool, request.tools))
        if cache_plan is not None and "no cache hints" not in quirks:
            if self._is_openai:
                fields["prompt_cache_key"] = cache_plan.routing_key
            for prefix in self._select_marked_prefixes(cache_plan, request.conversation):
                fragment = self.encode_message(self.origin, quirks, prefix, self._cache_marker)
                fragments[prefix.length - 1] = fragment
        if request.output is not None and "schema in prompt" in quirks:
            if not request.tools:
                fields["response_format"] = {"type": "json_object"}
            instruction = json_schema.format_schema_instruction(request.output)
            fragments.append(b"," + encode_json({"role": "user", "content": instruction}))
        elif request.output is not None:
            fields["response_format"] = _encode_format(request.output)
        return self._build_body(fields, [b',"messages":[', *fragments, b"]}"])


def _add_assistant_fields(
    item: JsonObject, origin: str, quirks: Quirks, prefix: Conversation
) -> None:
    message = prefix.last
    if provider_data := get_provider_data(message, origin, quirks):
        item.update(msgspec.json.decode(provider_data))
    extra_fields_by_call_id = item.pop("calls", {})
    item["content"] = text = require_text_content(message)
    if message.tool_calls:
        item["content"] = text or None
        item["tool_calls"] = [
            {
                "id": normalize_call_id(call.id, prefix, quirks, _CALL_ID_PATTERN),
                "type": "function",
                "function": {"name": call.name, "arguments": normalize_arguments(call)},
                **extra_fields_by_call_id.get(call.id, {}),
            }
            for call in message.tool_calls
        ]
        if "reasoning_content" in quirks:
            item.setdefault("reasoning_content", "")


def _build_part(part: str | Image) -> JsonObject:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    return {"type": "image_url", "image_url": {"url": part.url}}


def _encode_tool_images(prefix: Conversation) -> bytes:
    """After the last tool result, add a user message with the images, which results cannot hold."""
    call_prefix = find_message_group(prefix).before
    result_count = prefix.length - call_prefix.length
    if not call_prefix.length or result_count != len(call_prefix.last.tool_calls):
        return b""
    results = prefix.messages(call_prefix.length)
    if not (images := [_build_part(image) for result in results for image in result.images]):
        return b""
    content = [_build_part("The images that the tools returned:"), *images]
    return b"," + encode_json({"role": "user", "content": content})


@json_schema.cache_per_schema
def _encode_strict_tool(schema: Schema) -> msgspec.Raw:
    function = json_schema.convert_openai_tool(schema)
    return encode_raw_json({"type": "function", "function": function})


@json_schema.cache_per_schema
def _encode_tool(schema: Schema) -> msgspec.Raw:
    function = json_schema.get_schema_metadata(schema) | {"parameters": schema.json}
    return encode_raw_json({"type": "function", "function": function})


@json_schema.cache_per_schema
def _encode_format(schema: Schema) -> msgspec.Raw:
    output_format = json_schema.convert_openai_output(schema)
    return encode_raw_json({"type": "json_schema", "json_schema": output_format})
