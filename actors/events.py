"""The events that strands, model calls, tool calls and pipeline steps publish to observers."""

from typing import Any

from sennit.runtime import Event

from .content.messages import Message, ToolCall
from .content.usage import Usage
from .models.model import Reply, Request


class Emitted(Event, frozen=True):
    """A strand called `L.emit`.

    Attributes:
        value: The argument of `L.emit`.
    """

    value: Any


class CallStarted(Event, frozen=True):
    """A model call started.

    Attributes:
        model: The model name.
        request: The request passed to the model.
        composite: Whether the model delegates to other models, as a pipeline does.
        provider: The provider name, if the model has one.
    """

    model: str
    request: Request
    composite: bool
    provider: str | None = None


class CallEnded(Event, frozen=True):
    """A model call returned, failed or was cancelled.

    Attributes:
        model: The model name.
        reply: The reply, if the call returned one.
        error: The exception, if the call raised one.
        usage: The usage of the call, including that of a failed call.
        seconds: The duration of the call, excluding time spent queued.
        composite: Whether `usage` is the sum of nested calls, which publish their own events.
    """

    model: str
    reply: Reply | None
    error: BaseException | None
    usage: Usage
    seconds: float
    composite: bool


class ToolStarted(Event, frozen=True):
    """A tool call started.

    Attributes:
        call: The tool call requested by the model.
    """

    call: ToolCall


class ToolEnded(Event, frozen=True):
    """A tool call finished.

    Attributes:
        call: The tool call requested by the model.
        result: The tool result message, with `is_error` set if the tool failed.
    """

    call: ToolCall
    result: Message


class StepStarted(Event, frozen=True):
    """A pipeline step started.

    Attributes:
        step: The class name of the step.
    """

    step: str


class StepEnded(Event, frozen=True):
    """A pipeline step finished.

    Attributes:
        record: The step's entry in the pipeline's history.
    """

    record: dict[str, Any]
