"""Exports spans to OpenTelemetry, following its GenAI semantic conventions."""

from typing import TYPE_CHECKING, Any, override

from sennit.actors import (
    Agent,
    CallEnded,
    CallStarted,
    Image,
    Message,
    StepStarted,
    ToolEnded,
    ToolStarted,
)
from sennit.actors.models.output_schema import to_json
from sennit.runtime import Event
from sennit.runtime.lowlevel import CONCURRENT_TURN_NAME, require_current_turn

from ..util.extras import import_extra
from .spans import Span, SpanObserver

if TYPE_CHECKING:
    from opentelemetry.trace import Span as OtelSpan
    from opentelemetry.trace import TracerProvider

type Attributes = dict[str, Any]

_PROVIDER_NAMES: dict[str | None, str] = {
    "azure": "azure.ai.openai",
    "gemini": "gcp.gemini",
    "mistral": "mistral_ai",
}
_FINISH_REASONS = {
    "end": "stop",
    "tool": "tool_call",
    "length": "length",
    "refusal": "content_filter",
}


class OpenTelemetry(SpanObserver):
    """An observer that exports OpenTelemetry spans: `Runtime(on_event=OpenTelemetry())`.

    The parent of a turn's span is the span that was current when the turn's message was sent.

    Args:
        provider: The tracer provider. Defaults to the global provider.
        content: Whether to record messages, tool arguments, tool results and error messages.

    Raises:
        MissingExtra: The extra `otel` is not installed.
    """

    def __init__(self, provider: TracerProvider | None = None, *, content: bool = False) -> None:
        super().__init__()
        self._trace_api = import_extra("opentelemetry.trace", "otel")
        self._context_api = import_extra("opentelemetry.context", "otel")
        self._tracer = self._trace_api.get_tracer("sennit", tracer_provider=provider)
        self._record_content = content

    @override
    def _on_span_start(self, span: Span, parent: Span | None) -> None:
        name, attributes = _describe_span(span)
        is_client = attributes.get("gen_ai.operation.name") == "chat"
        trace_api = self._trace_api
        otel_span = self._tracer.start_span(
            name,
            kind=trace_api.SpanKind.CLIENT if is_client else trace_api.SpanKind.INTERNAL,
            attributes=_drop_none_values(attributes | {"sennit.actor": span.start.actor}),
        )
        # Make the span current, so that application spans inside a tool or call are its children.
        token = self._context_api.attach(trace_api.set_span_in_context(otel_span))
        span.observer_data = otel_span, token

    @override
    def _on_span_end(self, span: Span) -> None:
        (otel_span, token), span.observer_data = span.observer_data, None
        self._context_api.detach(token)
        try:
            if otel_span.is_recording():
                self._record_result(span, otel_span)
        finally:
            otel_span.end()

    def _record_result(self, span: Span, otel_span: OtelSpan) -> None:
        attributes, error_type = _build_result_attributes(span.end), None
        if span.is_cancelled:
            attributes["sennit.cancelled"] = True
        elif span.error is not None:
            error_type = type(span.error).__qualname__
        elif isinstance(span.end, ToolEnded) and span.end.result.is_error:
            error_type = "tool_error"
        if error_type:
            attributes["error.type"] = error_type
            # An error message counts as content, because it may quote a prompt or a reply.
            description = str(span.error) if self._record_content and span.error else None
            otel_span.set_status(self._trace_api.StatusCode.ERROR, description)
        if self._record_content:
            attributes |= _build_content_attributes(span)
        otel_span.set_attributes(_drop_none_values(attributes))


def _describe_span(span: Span) -> tuple[str, Attributes]:
    """Return the name and the initial attributes of `span`."""
    match start := span.start:
        case CallStarted(composite=True):
            attributes: Attributes = {"gen_ai.workflow.name": start.model}
            return _describe_operation("invoke_workflow", start.model, attributes)
        case CallStarted(request=request):
            attributes = {
                "gen_ai.provider.name": _PROVIDER_NAMES.get(start.provider, start.provider),
                "gen_ai.request.model": start.model,
                "gen_ai.request.temperature": request.temp,
                "gen_ai.request.max_tokens": request.max_tokens,
                "gen_ai.output.type": "json" if request.output else None,
            }
            return _describe_operation("chat", start.model, attributes)
        case ToolStarted(call=call):
            attributes = {
                "gen_ai.tool.name": call.name,
                "gen_ai.tool.call.id": call.id,
                "gen_ai.tool.type": "function",
            }
            return _describe_operation("execute_tool", call.name, attributes)
        case StepStarted():
            return f"step {start.step}", {"sennit.step": start.step}
    cell = require_current_turn().cell
    name, attributes = cell.handlers.cls.__name__, {"sennit.method": start.method}
    # The concurrent turn of `L.stream` runs on the same agent, but is not a new invocation.
    if issubclass(cell.handlers.cls, Agent) and start.method != CONCURRENT_TURN_NAME:
        attributes |= {"gen_ai.agent.name": name, "gen_ai.conversation.id": cell.key}
        return _describe_operation("invoke_agent", name, attributes)
    return ("strand", {}) if span.is_strand else (f"{name}.{start.method}", attributes)


def _describe_operation(
    operation: str, target: str, attributes: Attributes
) -> tuple[str, Attributes]:
    return f"{operation} {target}", {"gen_ai.operation.name": operation, **attributes}


def _build_result_attributes(end: Event | None) -> Attributes:
    # A composite model's usage is recorded on its nested calls, so that sums count it only once.
    if not isinstance(end, CallEnded) or end.composite:
        return {}
    usage, reply = end.usage, end.reply
    attributes: Attributes = {"sennit.usage.usd": usage.usd}
    if reply is not None:
        attributes["gen_ai.response.finish_reasons"] = [_FINISH_REASONS[reply.stop]]
        attributes["sennit.queued"] = reply.queued or None
    if usage.estimated:
        attributes["sennit.usage.estimated"] = True
    if usage.tokens:
        attributes |= {
            "gen_ai.usage.input_tokens": usage.in_tokens,
            "gen_ai.usage.output_tokens": usage.out_tokens,
            "gen_ai.usage.cache_read.input_tokens": usage.cached_tokens or None,
            "gen_ai.usage.cache_creation.input_tokens": usage.cache_write_tokens or None,
            "gen_ai.usage.reasoning.output_tokens": usage.reasoning_tokens or None,
        }
    return attributes


def _build_content_attributes(span: Span) -> Attributes:
    match span.start, span.end:
        case CallStarted(request=request), CallEnded(reply=reply):
            outputs = reply and [
                _encode_message(reply.message) | {"finish_reason": _FINISH_REASONS[reply.stop]}
            ]
            return {
                "gen_ai.input.messages": to_json([*map(_encode_message, request.messages)]),
                "gen_ai.output.messages": outputs and to_json(outputs),
            }
        case _, ToolEnded(call=call, result=result):
            return {
                "gen_ai.tool.call.arguments": call.arguments,
                "gen_ai.tool.call.result": result.text,
            }
    return {}


def _encode_message(message: Message) -> Attributes:
    parts: list[Attributes] = []
    if message.role == "tool":
        call_id = message.tool_call_id
        parts.append({"type": "tool_call_response", "id": call_id, "response": message.text})
    elif message.text:
        parts.append({"type": "text", "content": message.text})
    parts += map(_encode_image, message.images)
    for call in message.tool_calls:
        parts.append(
            {"type": "tool_call", "id": call.id, "name": call.name, "arguments": call.arguments}
        )
    return {"role": message.role, "parts": parts}


def _encode_image(image: Image) -> Attributes:
    if (inline_data := image.get_inline_data()) is None:
        return {"type": "uri", "modality": "image", "uri": image.url}
    media_type, content = inline_data
    return {"type": "blob", "modality": "image", "mime_type": media_type, "content": content}


def _drop_none_values(attributes: Attributes) -> Attributes:
    return {name: value for name, value in attributes.items() if value is not None}
