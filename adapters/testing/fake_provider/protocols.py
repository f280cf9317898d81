"""The server side of each provider protocol.

This module shares no code with the provider adapters, so that it can detect their bugs.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, override

import msgspec

from sennit.actors.content.messages import Message, ToolCall
from sennit.actors.models.model import Reply

from ..scripted import split_into_chunks

type JsonObject = dict[str, Any]


class ServerProtocol(ABC):
    """Decodes the requests and encodes the responses of one protocol, without I/O."""

    name: str
    tool_markers: tuple[bytes, ...]
    """A request body that contains none of these substrings has no tool calls or tool results."""

    @abstractmethod
    def decode_messages(self, request: JsonObject) -> Iterator[Message]:
        """Yield the messages of a request body."""

    @abstractmethod
    def build_response(self, reply: Reply) -> JsonObject:
        """Return the body of a non-streaming response."""

    @abstractmethod
    def iter_text_events(self, reply: Reply) -> Iterator[JsonObject]:
        """Yield the stream events up to and including the last text delta."""

    @abstractmethod
    def iter_final_events(self, reply: Reply) -> Iterator[JsonObject | bytes]:
        """Yield the stream events after the text: tool calls, stop reason and usage."""

    def build_error(self, status: int, message: str, code: str | None) -> JsonObject:
        """Return an error body. The default is OpenAI's format."""
        error_type = "server_error" if status >= 500 else "invalid_request_error"
        return {"error": {"message": message, "type": error_type, "code": code}}

    def encode_event(self, event: JsonObject | bytes) -> bytes:
        """Encode `event` as a server-sent event."""
        if isinstance(event, bytes):
            return b"data: %b\n\n" % event
        name_line = f"event: {event['type']}\n".encode() if "type" in event else b""
        return b"%bdata: %b\n\n" % (name_line, msgspec.json.encode(event))


class OpenAIChatProtocol(ServerProtocol):
    """OpenAI's Chat Completions API."""

    name = "openai-chat"
    tool_markers = (b'"tool_call',)

    @override
    def decode_messages(self, request: JsonObject) -> Iterator[Message]:
        for item in request["messages"]:
            calls = tuple(
                ToolCall(call["id"], call["function"]["name"], call["function"]["arguments"])
                for call in item.get("tool_calls") or ()
            )
            text = _get_text(item.get("content"))
            yield Message(_get_role(item), text, calls, item.get("tool_call_id"))

    @override
    def build_response(self, reply: Reply) -> JsonObject:
        message: JsonObject = {"role": "assistant", "content": reply.text}
        if calls := reply.message.tool_calls:
            message["tool_calls"] = [self._build_call(call, call.arguments) for call in calls]
        choice = {"index": 0, "message": message, "finish_reason": self._get_finish_reason(reply)}
        usage = _build_openai_usage(reply, "prompt_tokens", "completion_tokens")
        return self._build_envelope("chat.completion", choices=[choice], usage=usage)

    @override
    def iter_text_events(self, reply: Reply) -> Iterator[JsonObject]:
        yield self._build_chunk({"role": "assistant", "content": ""})
        yield from (self._build_chunk({"content": text}) for text in split_into_chunks(reply.text))

    @override
    def iter_final_events(self, reply: Reply) -> Iterator[JsonObject | bytes]:
        for index, call in enumerate(reply.message.tool_calls):
            delta = {"index": index, **self._build_call(call, "")}
            yield self._build_chunk({"tool_calls": [delta]})
            for fragment in _split_in_half(call.arguments):
                delta = {"index": index, "function": {"arguments": fragment}}
                yield self._build_chunk({"tool_calls": [delta]})
        yield self._build_chunk({}, self._get_finish_reason(reply))
        usage = _build_openai_usage(reply, "prompt_tokens", "completion_tokens")
        yield self._build_envelope("chat.completion.chunk", choices=[], usage=usage)
        yield b"[DONE]"

    def _build_envelope(self, kind: str, **fields: object) -> JsonObject:
        return {"id": "chatcmpl-fake", "object": kind, "created": 0, "model": "fake", **fields}

    def _build_chunk(self, delta: JsonObject, finish_reason: str | None = None) -> JsonObject:
        choice = {"index": 0, "delta": delta, "finish_reason": finish_reason}
        return self._build_envelope("chat.completion.chunk", choices=[choice])

    def _build_call(self, call: ToolCall, arguments: str) -> JsonObject:
        function = {"name": call.name, "arguments": arguments}
        return {"id": call.id, "type": "function", "function": function}

    def _get_finish_reason(self, reply: Reply) -> str:
        reasons = {"end": "stop", "tool": "tool_calls", "refusal": "content_filter"}
        return reasons.get(reply.stop, reply.stop)


class OpenAIResponsesProtocol(ServerProtocol):
    """OpenAI's Responses API."""

    name = "openai-responses"
    tool_markers = (b'"function_call',)

    @override
    def decode_messages(self, request: JsonObject) -> Iterator[Message]:
        if request.get("instructions"):
            yield Message("system", request["instructions"])
        if isinstance(request["input"], str):
            yield Message("user", request["input"])
            return
        messages: list[Message] = []
        for item in request["input"]:
            if item.get("type") == "function_call":
                follows_assistant = messages and messages[-1].role == "assistant"
                message = messages.pop() if follows_assistant else Message("assistant")
                call = ToolCall(item["call_id"], item["name"], item["arguments"])
                messages.append(Message("assistant", message.content, (*message.tool_calls, call)))
            elif item.get("type") == "function_call_output":
                messages.append(Message("tool", _get_text(item["output"]), (), item["call_id"]))
            elif "role" in item:
                messages.append(Message(_get_role(item), _get_text(item["content"])))
        yield from messages

    @override
    def build_response(self, reply: Reply) -> JsonObject:
        reason = {"length": "max_output_tokens", "refusal": "content_filter"}.get(reply.stop)
        return {
            **self._build_envelope("incomplete" if reason else "completed"),
            "incomplete_details": reason and {"reason": reason},
            "output": self._build_output(reply),
            "usage": _build_openai_usage(reply, "input_tokens", "output_tokens"),
        }

    @override
    def iter_text_events(self, reply: Reply) -> Iterator[JsonObject]:
        yield {"type": "response.created", "response": self._build_envelope("in_progress")}
        position = {"item_id": "msg_fake", "output_index": 0, "content_index": 0}
        for text in split_into_chunks(reply.text):
            yield {"type": "response.output_text.delta", **position, "delta": text}

    @override
    def iter_final_events(self, reply: Reply) -> Iterator[JsonObject]:
        response = self.build_response(reply)
        for index, item in enumerate(response["output"]):
            yield {"type": "response.output_item.done", "output_index": index, "item": item}
        yield {"type": f"response.{response['status']}", "response": response}

    def _build_envelope(self, status: str) -> JsonObject:
        return {"id": "resp_fake", "object": "response", "status": status, "output": []}

    def _build_output(self, reply: Reply) -> list[JsonObject]:
        part = {"type": "output_text", "text": reply.text, "annotations": []}
        message = {"type": "message", "id": "msg_fake", "role": "assistant", "content": [part]}
        return ([{**message, "status": "completed"}] if reply.text else []) + [
            {"type": "function_call", "call_id": c.id, "name": c.name, "arguments": c.arguments}
            for c in reply.message.tool_calls
        ]


class AnthropicProtocol(ServerProtocol):
    """Anthropic's Messages API."""

    name = "anthropic"
    tool_markers = (b'"tool_use',)

    @override
    def decode_messages(self, request: JsonObject) -> Iterator[Message]:
        for block in get_content_blocks(request.get("system")):
            yield Message("system", block["text"])
        for message in request["messages"]:
            blocks = get_content_blocks(message["content"])
            if message["role"] == "assistant":
                calls = tuple(
                    ToolCall(block["id"], block["name"], _encode_json(block["input"]))
                    for block in blocks
                    if block["type"] == "tool_use"
                )
                yield Message("assistant", _get_text(blocks), calls)
                continue
            for block in blocks:
                if block["type"] == "tool_result":
                    text, is_error = _get_text(block.get("content")), block.get("is_error", False)
                    yield Message("tool", text, (), block["tool_use_id"], is_error)
                elif block["type"] == "text":
                    yield Message(message["role"], block["text"])

    @override
    def build_response(self, reply: Reply) -> JsonObject:
        blocks = [{"type": "text", "text": reply.text}] if reply.text else []
        blocks += [self._build_tool_use(call, call.arguments) for call in reply.message.tool_calls]
        stop_reason = self._get_stop_reason(reply)
        return self._build_message(reply, blocks, stop_reason, reply.usage.out_tokens)

    @override
    def iter_text_events(self, reply: Reply) -> Iterator[JsonObject]:
        yield {"type": "message_start", "message": self._build_message(reply, [], None, 1)}
        if reply.text:
            yield self._build_block_event("start", 0, content_block={"type": "text", "text": ""})
        for text in split_into_chunks(reply.text):
            yield self._build_block_event("delta", 0, delta={"type": "text_delta", "text": text})

    @override
    def iter_final_events(self, reply: Reply) -> Iterator[JsonObject]:
        if reply.text:
            yield self._build_block_event("stop", 0)
        for index, call in enumerate(reply.message.tool_calls, 1 if reply.text else 0):
            block = self._build_tool_use(call, "{}")
            yield self._build_block_event("start", index, content_block=block)
            for fragment in _split_in_half(call.arguments):
                delta = {"type": "input_json_delta", "partial_json": fragment}
                yield self._build_block_event("delta", index, delta=delta)
            yield self._build_block_event("stop", index)
        delta = {"stop_reason": self._get_stop_reason(reply)}
        usage = {"output_tokens": reply.usage.out_tokens}
        yield {"type": "message_delta", "delta": delta, "usage": usage}
        yield {"type": "message_stop"}

    @override
    def build_error(self, status: int, message: str, code: str | None) -> JsonObject:
        default_type = "api_error" if status >= 500 else "invalid_request_error"
        return {"type": "error", "error": {"type": code or default_type, "message": message}}

    def _build_message(
        self, reply: Reply, blocks: list[JsonObject], stop_reason: str | None, output_tokens: int
    ) -> JsonObject:
        usage = reply.usage
        token_counts = {
            "input_tokens": usage.in_tokens - usage.cached_tokens - usage.cache_write_tokens,
            "cache_read_input_tokens": usage.cached_tokens,
            "cache_creation_input_tokens": usage.cache_write_tokens,
            "output_tokens": output_tokens,
            "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
        }
        envelope = {"id": "msg_fake", "type": "message", "role": "assistant", "model": "fake"}
        return {**envelope, "content": blocks, "stop_reason": stop_reason, "usage": token_counts}

    def _build_block_event(self, phase: str, index: int, **fields: object) -> JsonObject:
        return {"type": f"content_block_{phase}", "index": index, **fields}

    def _build_tool_use(self, call: ToolCall, json: str) -> JsonObject:
        return {"type": "tool_use", "id": call.id, "name": call.name, "input": msgspec.Raw(json)}

    def _get_stop_reason(self, reply: Reply) -> str:
        reasons = {"end": "end_turn", "tool": "tool_use", "length": "max_tokens"}
        return reasons.get(reply.stop, reply.stop)


class GeminiProtocol(ServerProtocol):
    """Gemini's `generateContent` API."""

    name = "gemini"
    tool_markers = (b'"functionCall"', b'"functionResponse"')

    @override
    def decode_messages(self, request: JsonObject) -> Iterator[Message]:
        for part in request.get("systemInstruction", {}).get("parts", ()):
            yield Message("system", part["text"])
        for content in request["contents"]:
            if content.get("role") == "model":
                calls = tuple(
                    ToolCall(c.get("id", c["name"]), c["name"], _encode_json(c.get("args", {})))
                    for part in content["parts"]
                    if (c := part.get("functionCall"))
                )
                yield Message("assistant", _get_text(content["parts"]), calls)
                continue
            for part in content["parts"]:
                if result := part.get("functionResponse"):
                    response = result["response"]
                    text = str(response.get("output", response.get("error", response)))
                    call_id = result.get("id", result["name"])
                    yield Message("tool", text, (), call_id, "error" in response)
                elif "text" in part:
                    yield Message("user", part["text"])

    @override
    def build_response(self, reply: Reply) -> JsonObject:
        return self._build_final_chunk(reply, [{"text": reply.text}])

    @override
    def iter_text_events(self, reply: Reply) -> Iterator[JsonObject]:
        for text in split_into_chunks(reply.text):
            yield self._build_chunk(reply, [{"text": text}])

    @override
    def iter_final_events(self, reply: Reply) -> Iterator[JsonObject]:
        yield self._build_final_chunk(reply, [])

    @override
    def build_error(self, status: int, message: str, code: str | None) -> JsonObject:
        return {"error": {"code": status, "message": message, "status": code or "UNKNOWN"}}

    @override
    def encode_event(self, event: JsonObject | bytes) -> bytes:
        return super().encode_event(event).replace(b"\n", b"\r\n")

    def _build_final_chunk(self, reply: Reply, parts: list[JsonObject]) -> JsonObject:
        calls = [
            {"functionCall": {"id": c.id, "name": c.name, "args": msgspec.Raw(c.arguments)}}
            for c in reply.message.tool_calls
        ]
        reason = {"length": "MAX_TOKENS", "refusal": "SAFETY"}.get(reply.stop, "STOP")
        return self._build_chunk(reply, parts + calls, finishReason=reason)

    def _build_chunk(self, reply: Reply, parts: list[JsonObject], **fields: object) -> JsonObject:
        usage = reply.usage
        token_counts = {
            "promptTokenCount": usage.in_tokens,
            "cachedContentTokenCount": usage.cached_tokens,
            "candidatesTokenCount": usage.out_tokens - usage.reasoning_tokens,
            "thoughtsTokenCount": usage.reasoning_tokens,
        }
        candidate = {"content": {"role": "model", "parts": parts}, "index": 0, **fields}
        return {"candidates": [candidate], "usageMetadata": token_counts, "modelVersion": "fake"}


_PROTOCOLS_BY_PATH_SUFFIX = {
    "/chat/completions": OpenAIChatProtocol(),
    "/responses": OpenAIResponsesProtocol(),
    "/messages": AnthropicProtocol(),
    "enerateContent": GeminiProtocol(),  # Matches generateContent and streamGenerateContent.
}


def find_protocol(path: str) -> ServerProtocol | None:
    """Return the protocol that serves the URL `path`, or None."""
    for suffix, protocol in _PROTOCOLS_BY_PATH_SUFFIX.items():
        if path.endswith(suffix):
            return protocol
    return None


def get_content_blocks(content: str | list[JsonObject] | None) -> list[JsonObject]:
    """Normalize a message's `content` field to a list of blocks."""
    return [{"type": "text", "text": content}] if isinstance(content, str) else content or []


def _get_text(content: str | list[JsonObject] | None) -> str:
    return "".join(block.get("text", "") for block in get_content_blocks(content))


def _get_role(item: JsonObject) -> Any:
    return "system" if item["role"] == "developer" else item["role"]


def _encode_json(value: object) -> str:
    return msgspec.json.encode(value).decode()


def _split_in_half(text: str) -> tuple[str, str]:
    return text[: len(text) // 2], text[len(text) // 2 :]


def _build_openai_usage(reply: Reply, input_key: str, output_key: str) -> JsonObject | None:
    usage = reply.usage
    if usage.estimated:
        return None
    cache = {"cached_tokens": usage.cached_tokens, "cache_write_tokens": usage.cache_write_tokens}
    return {
        input_key: usage.in_tokens,
        output_key: usage.out_tokens,
        "total_tokens": usage.tokens,
        f"{input_key}_details": cache,
        f"{output_key}_details": {"reasoning_tokens": usage.reasoning_tokens},
    }
