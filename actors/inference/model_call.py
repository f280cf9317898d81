"""Calling a model through the middleware: journal, budget, events, and then the model itself."""

from collections.abc import Awaitable, Coroutine
from functools import cache
from itertools import compress
from typing import Any, cast

from msgspec.structs import replace

from sennit.runtime.lowlevel import compose_chain, get_current_turn, get_journal_scope, log_warning

from ..accounting.meter import Meter
from ..content.usage import UNREPORTED_USAGE, Usage
from ..errors import ModelError, Refused, Truncated
from ..middleware.budget import BudgetMiddleware
from ..middleware.events import EventMiddleware
from ..middleware.journal import ModelJournalMiddleware
from ..models.middleware import ModelCall, ModelHandler
from ..models.model import Model, Reply, Request, TextSink

_JOURNAL = ModelJournalMiddleware()
_MIDDLEWARE = (BudgetMiddleware(), EventMiddleware())
_UNSENT_REQUEST_ATTRIBUTE = "_sennit_unsent_request"


def call(
    model: Model, request: Request, on_text: TextSink | None = None
) -> Coroutine[Any, Any, Reply]:
    """Call a model for the current strand. A composite model calls its members with this.

    The call is recorded, budgeted, priced and reported to observers.

    Args:
        model: The model.
        request: The conversation, tools and sampling options.
        on_text: If set, it is awaited with each chunk of the reply's text.

    Returns:
        A coroutine that gives the reply, which may be truncated or a refusal.

    Raises:
        BudgetExceeded: The call could cost more than a budget has left.
        ModelError: The call failed.
    """
    model_call = ModelCall(model, request, on_text, turn := get_current_turn())
    # A composite model's inner calls are recorded and budgeted instead of its own.
    if turn is None or model.composite or get_journal_scope(turn) is None:
        return _call_through_middleware(model_call)
    recorded_call = _JOURNAL.wrap_model_call(model_call, _call_through_middleware)
    return cast(Coroutine[Any, Any, Reply], recorded_call)


async def _call_through_middleware(call: ModelCall) -> Reply:
    turn = call.turn
    meter = None if turn is None or call.model.composite else turn.get_extension(Meter)
    return await _get_chain(bool(meter and meter.budgets), bool(turn and turn.observers))(call)


@cache
def _get_chain(*is_enabled: bool) -> ModelHandler:
    """Return the chain of the enabled middleware, so that an unused feature costs nothing."""
    enabled = compress(_MIDDLEWARE, is_enabled)
    return compose_chain([middleware.wrap_model_call for middleware in enabled], _complete_call)


async def _complete_call(call: ModelCall) -> Reply:
    """Call the model, price its usage and charge the turn's meter."""
    model, request, reply = call.model, call.request, None
    try:
        sink = None if call.on_text is None else TrackingTextSink(call.on_text)
        reply = await model.complete(request, None if sink is None else sink.send)
        usage = call.usage = _price_usage(reply.usage, call)
        if usage is not reply.usage or call.queued_seconds or reply.stop == "length":
            has_explicit_limit = request.max_tokens is not None and not call.has_default_max_tokens
            is_capped = reply.stop == "length" and (has_explicit_limit or reply.capped)
            queued = reply.queued + call.queued_seconds
            reply = replace(reply, usage=usage, queued=queued, capped=is_capped)
        call.reply = reply
        if sink is not None and not sink.has_sent_text and reply.text and reply.stop != "refusal":
            await sink.send(reply.text)  # The model does not stream.
        return reply
    except BaseException as error:
        if reply is None and isinstance(error, ModelError):
            call.usage = error.usage = _price_usage(error.usage, call)
        elif reply is None and getattr(error, _UNSENT_REQUEST_ATTRIBUTE, None) is not request:
            # A cancelled call, or one that failed in a client, may have been billed.
            call.usage = _price_usage(UNREPORTED_USAGE, call)
        raise
    finally:
        if call.on_usage is not None:
            call.on_usage(call.usage)
        if call.turn and not model.composite and (meter := call.turn.get_extension(Meter)):
            meter.charge_usage(call.usage)


def _price_usage(usage: Usage, call: ModelCall) -> Usage:
    if usage.estimated and call.max_usage is not None:
        return call.max_usage
    if usage.usd is None and not call.model.composite and (price := call.model.price) is not None:
        return replace(usage, usd=price.compute_cost(usage))
    return usage


def mark_request_unsent(cancellation: BaseException, request: Request) -> None:
    """Record that an adapter was cancelled before it sent `request`, which then costs nothing."""
    vars(cancellation)[_UNSENT_REQUEST_ATTRIBUTE] = request


def check_reply_complete(model: Model, request: Request, reply: Reply) -> None:
    """Raise unless the reply is complete, or is plain text truncated at the caller's own limit."""
    if reply.stop == "end" or reply.stop == "tool":
        return
    text, usage = reply.text, reply.usage
    if reply.stop == "refusal":
        raise Refused(f"{model.name} declined to answer. {text[:200]}", text=text, usage=usage)
    if not reply.capped or not text or request.output or reply.message.tool_calls:
        raise Truncated(
            f"{model.name} reached its limit after {usage.out_tokens} output tokens. "
            "Raise `max_tokens`.",
            text=text,
            usage=usage,
        )
    if not model.composite:  # Otherwise its inner call has logged this.
        log_warning("reply truncated by max_tokens", model=model.name, out_tokens=usage.out_tokens)


class TrackingTextSink:
    """Forwards text to another sink, and records whether there was any."""

    def __init__(self, on_text: TextSink) -> None:
        self._on_text = on_text
        self.has_sent_text = False

    def send(self, text: str) -> Awaitable[None]:
        """Forward one chunk."""
        self.has_sent_text = True
        return self._on_text(text)
