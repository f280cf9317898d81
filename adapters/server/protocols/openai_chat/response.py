"""Encoding of replies as chat completions or completion chunks, and of errors."""

import time
from collections.abc import Awaitable, Callable
from os import urandom

from aiohttp import web

from sennit.actors import Approval, Reply, Usage

from ...errors import ApiError
from ...http.responses import (
    EventSink,
    create_json_response,
    encode_event,
    encode_json,
    stream_events,
)
from .messages import encode_message

_FINISH_REASONS = {
    "end": "stop",
    "tool": "tool_calls",
    "length": "length",
    "refusal": "content_filter",
}
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
}


class ChunkWriter:
    """Sends the chunks of one streaming completion."""

    def __init__(self, model_name: str, send_event: EventSink) -> None:
        self._send_event = send_event
        self._metadata = _create_metadata("chat.completion.chunk", model_name)
        # Text chunks are the hot path, so the JSON around the text is encoded only once.
        template = self._encode_chunk({"content": 0})
        self._text_prefix, _, self._text_suffix = template.rpartition(b"0}")
        self._is_role_sent = False

    def send_text(self, text: str) -> Awaitable[None]:
        """Send a text delta."""
        if not self._is_role_sent:
            return self._send_delta({"content": text})
        chunk = b"%b%b}%b" % (self._text_prefix, encode_json(text), self._text_suffix)
        return self._send_event(chunk)

    def send_approval(self, approval: Approval) -> Awaitable[None]:
        """Send an approval request, in a chunk that has no choices."""
        return self._send_without_choices(approval=approval)

    async def finish_stream(self, reply: Reply, *, include_usage: bool) -> None:
        """Send the parts of `reply` that were not streamed, its finish reason, and `[DONE]`."""
        if not self._is_role_sent and reply.text:
            field_name = "refusal" if reply.stop == "refusal" else "content"
            await self._send_delta({field_name: reply.text})
        for index, tool_call in enumerate(encode_message(reply.message).get("tool_calls", ())):
            await self._send_delta({"tool_calls": [{"index": index} | tool_call]})
        await self._send_event(self._encode_chunk({}, _FINISH_REASONS[reply.stop]))
        if include_usage:
            await self._send_without_choices(usage=_encode_usage(reply.usage))
        await self._send_event(b"data: [DONE]\n\n")

    def _send_delta(self, delta: dict[str, object]) -> Awaitable[None]:
        # Only the first delta has `role`, because clients concatenate repeated string fields.
        if not self._is_role_sent:
            self._is_role_sent, delta = True, {"role": "assistant", **delta}
        return self._send_event(self._encode_chunk(delta))

    def _send_without_choices(self, **fields: object) -> Awaitable[None]:
        return self._send_event(encode_event({**self._metadata, "choices": [], **fields}))

    def _encode_chunk(self, delta: dict[str, object], finish_reason: str | None = None) -> bytes:
        choice = {"index": 0, "delta": delta, "finish_reason": finish_reason}
        return encode_event({**self._metadata, "choices": [choice]})


def create_completion_response(model_name: str, reply: Reply) -> web.Response:
    """Return `reply` as a non-streaming chat completion."""
    message = encode_message(reply.message) | {"refusal": None}
    if reply.stop == "refusal":
        message |= {"content": None, "refusal": reply.text}
    choice = {
        "index": 0,
        "message": message,
        "logprobs": None,
        "finish_reason": _FINISH_REASONS[reply.stop],
    }
    metadata, usage = _create_metadata("chat.completion", model_name), _encode_usage(reply.usage)
    return create_json_response({**metadata, "choices": [choice], "usage": usage})


def stream_completion(
    request: web.Request,
    model_name: str,
    generate_reply: Callable[[ChunkWriter], Awaitable[Reply]],
    *,
    keep_alive_interval: float,
    include_usage: bool,
) -> Awaitable[web.StreamResponse]:
    """Stream the chunks that `generate_reply` writes, followed by the rest of its reply."""

    async def produce_events(send_event: EventSink) -> None:
        writer = ChunkWriter(model_name, send_event)
        await writer.finish_stream(await generate_reply(writer), include_usage=include_usage)

    return stream_events(request, produce_events, keep_alive_interval)


def encode_error(error: ApiError) -> dict[str, object]:
    """Return `error` as OpenAI's error object."""
    default_type = "invalid_request_error" if error.status < 500 else "server_error"
    error_type = _ERROR_TYPES.get(error.status, default_type)
    fields = {"message": str(error), "type": error_type, "param": error.param, "code": error.code}
    return {"error": fields | error.details}


def _create_metadata(object_type: str, model_name: str) -> dict[str, object]:
    return {
        "id": f"chatcmpl-{urandom(12).hex()}",
        "object": object_type,
        "created": int(time.time()),
        "model": model_name,
    }


def _encode_usage(usage: Usage) -> dict[str, object]:
    return {
        "prompt_tokens": usage.in_tokens,
        "completion_tokens": usage.out_tokens,
        "total_tokens": usage.tokens,
        "prompt_tokens_details": {
            "cached_tokens": usage.cached_tokens,
            "cache_write_tokens": usage.cache_write_tokens,
        },
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "calls": usage.calls,
        "usd": usage.usd,
        "estimated": usage.estimated,
    }
