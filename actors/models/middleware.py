"""Model middleware: the extension point around every model call."""

from collections.abc import Awaitable, Callable
from typing import Protocol

from msgspec import Struct

from sennit.runtime.lowlevel import Turn

from ..content.usage import ZERO_USAGE, Usage
from .model import Model, Reply, Request, TextSink


class ModelCall(Struct, eq=False):
    """One call to a model, as it passes through the middleware."""

    model: Model
    request: Request
    on_text: TextSink | None
    turn: Turn | None
    max_usage: Usage | None = None
    """What a budget has reserved, which is charged if the provider reports no usage."""
    has_default_max_tokens: bool = False
    """A budget, not the caller, chose `request.max_tokens`."""
    queued_seconds: float = 0.0
    """The time that the call has waited in middleware."""
    usage: Usage = ZERO_USAGE
    """What the call cost. It is set however the call ends, including by cancellation."""
    on_usage: Callable[[Usage], None] | None = None
    """Called with `usage` as soon as that is known, before the middleware returns."""
    on_reserved: Callable[[Usage], Awaitable[None]] | None = None
    """Awaited with `max_usage` once a budget has reserved that, before the model is called."""
    reply: Reply | None = None
    """The model's reply, which is set even if `on_text` then fails."""


type ModelHandler = Callable[[ModelCall], Awaitable[Reply]]


class ModelMiddleware(Protocol):
    """Wraps model calls."""

    def wrap_model_call(self, call: ModelCall, call_next: ModelHandler) -> Awaitable[Reply]:
        """Return the reply, which `call_next(call)` obtains from the rest of the chain."""
