"""Builds a tree of spans from the runtime's start and end events."""

import asyncio
from abc import ABC, abstractmethod
from contextvars import ContextVar, Token
from typing import Any

from msgspec import Struct

from sennit.actors import CallEnded, CallStarted, StepEnded, StepStarted, ToolEnded, ToolStarted
from sennit.runtime import Event, Interrupted, TurnEnded, TurnStarted
from sennit.runtime.lowlevel import INTERNAL_METHOD_PREFIX

type StartEvent = TurnStarted | StepStarted | CallStarted | ToolStarted

_START_TYPE_BY_END_TYPE: dict[type[Event], type[StartEvent]] = {
    TurnEnded: TurnStarted,
    StepEnded: StepStarted,
    CallEnded: CallStarted,
    ToolEnded: ToolStarted,
}
_START_TYPES = frozenset(_START_TYPE_BY_END_TYPE.values())


class Span(Struct, eq=False):
    """A turn, pipeline step, model call or tool call."""

    start: StartEvent
    end: Event | None = None
    """None while the span is open. A failed step emits no end event, so it has its turn's."""
    context_token: Token[Span | None] | None = None
    observer_data: Any = None
    """State that the `SpanObserver` subclass attaches to the span."""

    @property
    def error(self) -> BaseException | None:
        """The exception that ended the span, if any."""
        return self.end.error if isinstance(self.end, TurnEnded | CallEnded) else None

    @property
    def is_cancelled(self) -> bool:
        """Whether the span was ended by a cancellation or an interrupt."""
        return isinstance(self.error, asyncio.CancelledError | Interrupted)

    @property
    def is_strand(self) -> bool:
        """Whether this is an internal method's turn: a fork, a stream or an agent as a model."""
        return isinstance(self.start, TurnStarted) and self.start.method.startswith(
            INTERNAL_METHOD_PREFIX
        )


class SpanObserver(ABC):
    """An event observer that reports spans to its subclass.

    It must be called synchronously, as `on_event` is, because it reads each span's parent from a
    context variable.
    """

    def __init__(self) -> None:
        self._current_span: ContextVar[Span | None] = ContextVar("sennit.span", default=None)

    def __call__(self, event: Event) -> None:
        """Start a span for a start event, or end the matching span and its open descendants."""
        event_type, current_span = type(event), self._current_span
        if event_type in _START_TYPES:
            new_span = Span(event)  # type: ignore[arg-type]
            self._on_span_start(new_span, current_span.get())
            new_span.context_token = current_span.set(new_span)
        elif (expected_type := _START_TYPE_BY_END_TYPE.get(event_type)) is not None:
            while (
                (span := current_span.get())
                and span.context_token
                and span.start.turn == event.turn
            ):
                current_span.reset(span.context_token)
                span.end, span.context_token = event, None
                self._on_span_end(span)
                if type(span.start) is expected_type:
                    break

    @abstractmethod
    def _on_span_start(self, span: Span, parent: Span | None) -> None: ...

    @abstractmethod
    def _on_span_end(self, span: Span) -> None: ...
