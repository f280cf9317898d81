"""Converts an MCP tool result to message content."""

from typing import TYPE_CHECKING

from sennit.actors import Image
from sennit.actors.models.output_schema import to_json

from .server_config import MCPError, ServerConfig

if TYPE_CHECKING:
    from mcp import types

# Providers reject every request whose conversation contains another image type.
_SUPPORTED_IMAGE_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp")


def convert_tool_result(
    result: types.CallToolResult, config: ServerConfig
) -> str | list[str | Image]:
    """Return the text and images of `result`, or raise `MCPError` if it reports an error."""
    parts = [_convert_block(block) for block in result.content]
    if not parts and result.structured_content is not None:
        parts = [to_json(result.structured_content)]
    texts = [part for part in parts if isinstance(part, str)]
    if result.is_error:
        message = config.redact_text("\n".join(texts))
        raise MCPError(message or "The tool failed without an error message.")
    if len(texts) == len(parts):
        return "\n".join(texts)
    return [f"{part}\n" if isinstance(part, str) else part for part in parts]


def _convert_block(block: types.ContentBlock) -> str | Image:
    if block.type == "text":
        return block.text
    if block.type == "resource_link":
        return f"[{block.name}: {block.uri}]"
    if block.type != "resource":
        return _convert_binary(block.mime_type, block.data)
    if hasattr(resource := block.resource, "text"):
        return resource.text
    return _convert_binary(resource.mime_type, resource.blob)


def _convert_binary(media_type: str | None, base64_data: str) -> str | Image:
    if media_type in _SUPPORTED_IMAGE_TYPES:
        return Image(f"data:{media_type};base64,{base64_data}")
    return f"[{media_type or 'binary'} data, which cannot be shown]"
