import asyncio
import json

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.semconv._incubating.attributes import gen_ai_attributes
from opentelemetry.trace import SpanKind, StatusCode

from sennit.actors import Agent, Aggregate, L, Pipeline, Price, Propose, Unavailable, tool
from sennit.adapters import OpenTelemetry
from sennit.adapters.testing import Scripted, calls
from sennit.runtime import Runtime

MESSAGES = [{"role": "user", "content": "a secret"}]


class TracedApplication:
    """An application whose spans are exported to memory."""

    def __init__(self):
        self._exporter = InMemorySpanExporter()
        self.provider = TracerProvider(shutdown_on_exit=False)
        self.provider.add_span_processor(SimpleSpanProcessor(self._exporter))
        self.start_span = self.provider.get_tracer("test").start_as_current_span

    @property
    def spans(self):
        return self._exporter.get_finished_spans()

    def find_span(self, name):
        return next(span for span in self.spans if span.name == name)

    def get_span_path(self, span):
        parents = [
            s for s in self.spans if span.parent and s.context.span_id == span.parent.span_id
        ]
        return [*self.get_span_path(parents[0]), span.name] if parents else [span.name]


@pytest.fixture
def app(caplog):
    yield TracedApplication()
    assert [r.message for r in caplog.get_records("call") if "opentelemetry" in r.name] == []
    assert [r for r in caplog.get_records("call") if "observer" in r.message] == []


async def test_pipeline_spans_are_nested_in_application_span_and_count_tokens_once(app):
    small_model = Scripted("one", "two words", name="small", price=Price(0, 1e6))
    pipeline = Pipeline(
        [Propose([small_model, small_model]), Aggregate(Scripted("ok", name="big"))], name="mix"
    )

    with app.start_span("GET /"):
        await L.run(
            L.assistant, model=pipeline, messages=MESSAGES, on_event=OpenTelemetry(app.provider)
        )

    chat_span = app.find_span("chat small")
    assert [name for name in app.get_span_path(chat_span) if name != "strand"] == [
        "GET /", "invoke_workflow mix", "step Propose", "chat small"
    ]  # fmt: skip
    assert chat_span.kind is SpanKind.CLIENT
    assert chat_span.attributes["gen_ai.request.temperature"] == 0.7
    assert chat_span.attributes["gen_ai.response.finish_reasons"] == ("stop",)
    assert chat_span.attributes["sennit.usage.usd"] == 1
    assert sum(s.attributes.get("gen_ai.usage.output_tokens", 0) for s in app.spans) == 4
    assert "secret" not in str([span.to_json() for span in app.spans])


async def test_agent_turn_and_tool_spans_are_nested_in_sender_span(app):
    class ShopAgent(Agent):
        model = Scripted(calls("find_order", order=7), "Shipped.", "Bye.")

        @tool
        def find_order(self, order: int) -> str:
            """Find an order."""
            with app.start_span("SELECT"):
                return "shipped"

    async def send_message(name):
        with app.start_span(name):
            await rt.get(ShopAgent, "ada").ask(ShopAgent.chat, "a secret")

    async with Runtime(on_event=OpenTelemetry(app.provider, content=True)) as rt:
        await asyncio.gather(send_message("first"), send_message("second"))

    chat_spans = [span for span in app.spans if span.name == "chat scripted"]
    assert [app.get_span_path(span)[0] for span in chat_spans] == ["first", "first", "second"]
    assert app.get_span_path(app.find_span("SELECT")) == [
        "first", "invoke_agent ShopAgent", "strand", "execute_tool find_order", "SELECT"
    ]  # fmt: skip
    assert app.find_span("invoke_agent ShopAgent").attributes["gen_ai.conversation.id"] == "ada"
    assert (
        app.find_span("execute_tool find_order").attributes["gen_ai.tool.call.result"] == "shipped"
    )
    input_messages = json.loads(chat_spans[1].attributes["gen_ai.input.messages"])
    assert [m["parts"][0]["type"] for m in input_messages] == [
        "text",
        "tool_call",
        "tool_call_response",
    ]
    attribute_names = {
        name for span in app.spans for name in span.attributes if name.startswith("gen_ai")
    }
    assert attribute_names <= {
        value for value in vars(gen_ai_attributes).values() if isinstance(value, str)
    }


async def test_failure_sets_error_status_and_cancellation_does_not(app):
    async def run_both_models():
        slow_run = L.run(
            L.assistant, model=Scripted("late", name="slow", delay=60), messages=MESSAGES
        )
        await L.all([slow_run, L.assistant])

    failing_model = Scripted(Unavailable("a secret"), name="failing", delay=0.01)
    with pytest.raises(Unavailable):
        await L.run(
            run_both_models,
            model=failing_model,
            messages=MESSAGES,
            on_event=OpenTelemetry(app.provider),
        )

    failed_span, cancelled_span = (app.find_span("chat failing"), app.find_span("chat slow"))
    assert (failed_span.status.status_code, failed_span.status.description) == (
        StatusCode.ERROR,
        None,
    )
    assert failed_span.attributes["error.type"] == "Unavailable"
    assert cancelled_span.status.is_unset and cancelled_span.attributes["sennit.cancelled"]


async def test_span_of_failed_step_is_ended(app):
    class FailingStep:
        async def apply(self, stage):
            raise KeyError

    with pytest.raises(KeyError):
        observer = OpenTelemetry(app.provider)
        await L.run(
            L.assistant, model=Pipeline([FailingStep()]), messages=MESSAGES, on_event=observer
        )

    assert app.find_span("step FailingStep").attributes["error.type"] == "KeyError"
