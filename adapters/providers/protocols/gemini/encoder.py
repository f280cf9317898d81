"""Request encoding for the Gemini protocol."""

import mimetypes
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
    find_message_group,
    format_system_as_user_text,
    get_content_parts,
    get_provider_data,
    is_system_prompt,
    normalize_arguments,
    require_text_content,
)
from ..quirks import Quirks
from .decoder import GeminiDecoder

# Gemini 3 requires a signature on the first function call of each turn. It accepts this value for
# a call that it did not generate.
_PLACEHOLDER_SIGNATURE = "skip_thought_signature_validator"
_SYSTEM_DELIMITERS = b',"systemInstruction":{"parts":[', b"]}"
_turn_encoder = AlternatingTurnEncoder("model", "parts", {}, merge_tool_results=False)


class GeminiEncoder(RequestEncoder):
    """Encodes `generateContent` requests."""

    protocol = "gemini"
    decoder_class = GeminiDecoder

    def __init__(self, model: str, address: ServerAddress, extra: JsonObject) -> None:
        super().__init__(model.removeprefix("models/"), address, extra)
        self.min_cache_tokens = 2048 if "gemini-2.5" in model else 4096

    @override
    def get_path(self, stream: bool) -> str:
        method = "streamGenerateContent?alt=sse" if stream else "generateContent"
        return f"v1beta/models/{self.model}:{method}"

    @override
    def build_headers(self, address: ServerAddress) -> dict[str, str]:
        return {"x-goog-api-key": address.api_key} if address.api_key else {}

    @staticmethod
    @override
    def encode_message(origin: str, quirks: Quirks, prefix: Conversation) -> bytes:
        provider_data = get_provider_data(prefix.last, origin, quirks)
        parts = provider_data.encode() if provider_data else encode_json(_build_parts(prefix))
        return _turn_encoder.frame_message(prefix, parts)

    @override
    def encode_request(
        self,
        request: Request,
        fragments: list[bytes],
        stream: bool,
        quirks: Quirks,
        cache_plan: CachePlan | None,
    ) -> bytes:
        config: JsonObject = {}
        fields: JsonObject = {"generationConfig": config}
        if request.temp is not None and "no temperature" not in quirks:
            config["temperature"] = request.temp
        if request.max_tokens is not None:
            config["maxOutputTokens"] = request.max_tokens
        if request.tools:
            fields["tools"] = [{"functionDeclarations": list(map(_encode_tool, request.tools))}]
        instruction = None
        if request.output is not None and "schema in prompt" in quirks:
            instruction = json_schema.format_schema_instruction(request.output)
        elif request.output is not None:
            config["responseMimeType"] = "application/json"
            config["responseJsonSchema"] = _encode_format(request.output)
        fragments = _turn_encoder.assemble_fragments(
            request, fragments, instruction, _SYSTEM_DELIMITERS, b',"contents":['
        )
        return self._build_body(fields, fragments)


def _build_part(part: str | Image) -> JsonObject:
    if isinstance(part, str):
        return {"text": part}
    if inline_data := part.get_inline_data():
        return {"inlineData": {"mimeType": inline_data[0], "data": inline_data[1]}}
    media_type, _ = mimetypes.guess_file_type(part.url.partition("?")[0])
    return {"fileData": {"fileUri": part.url, "mimeType": media_type or "image/jpeg"}}


def _build_parts(prefix: Conversation) -> list[JsonObject]:
    message = prefix.last
    if message.role == "system":
        if is_system_prompt(prefix):
            return [_build_part(require_text_content(message) or EMPTY_TEXT_PLACEHOLDER)]
        return [_build_part(format_system_as_user_text(message))]
    if message.role == "tool":
        call_id = message.tool_call_id
        name = find_message_group(prefix).tool_names.get(call_id, "")
        response = {"error" if message.is_error else "output": message.text}
        result: JsonObject = {"id": call_id, "name": name, "response": response}
        if images := [_build_part(image) for image in message.images]:
            result["parts"] = images
        return [{"functionResponse": result}]
    parts = [_build_part(part) for part in get_content_parts(message) if part]
    first_call_index = len(parts)
    for call in message.tool_calls:
        arguments = msgspec.Raw(normalize_arguments(call))
        parts.append({"functionCall": {"id": call.id, "name": call.name, "args": arguments}})
    if message.tool_calls:
        parts[first_call_index]["thoughtSignature"] = _PLACEHOLDER_SIGNATURE
    return parts or [_build_part(EMPTY_TEXT_PLACEHOLDER)]


@json_schema.cache_per_schema
def _encode_tool(schema: Schema) -> msgspec.Raw:
    parameters = {"parametersJsonSchema": json_schema.convert_gemini_schema(schema)}
    return encode_raw_json(json_schema.get_schema_metadata(schema) | parameters)


@json_schema.cache_per_schema
def _encode_format(schema: Schema) -> msgspec.Raw:
    return encode_raw_json(json_schema.convert_gemini_schema(schema))
