"""Publishing the start and the end of model calls and tool calls."""

from time import perf_counter
from typing import override

from sennit.runtime.lowlevel import require_current_turn

from ..content.messages import Message
from ..events import CallEnded, CallStarted, ToolEnded, ToolStarted
from ..models.middleware import ModelCall, ModelHandler, ModelMiddleware
from ..models.model import Reply
from ..tools.middleware import ToolHandler, ToolInvocation, ToolMiddleware


class EventMiddleware(ModelMiddleware, ToolMiddleware):
    """Sends an event to the turn's observers before and after each call."""

    @override
    async def wrap_model_call(self, call: ModelCall, call_next: ModelHandler) -> Reply:
        turn, model = call.turn, call.model
        assert turn is not None
        turn.publish_event(CallStarted, model.name, call.request, model.composite, model.provider)
        start_time, failure = perf_counter(), None
        try:
            return await call_next(call)
        except BaseException as error:
            failure = error
            raise
        finally:
            reply, usage = call.reply, call.usage
            queued_in_model = reply.queued - call.queued_seconds if reply else 0
            seconds = perf_counter() - start_time - queued_in_model
            turn.publish_event(
                CallEnded, model.name, reply, failure, usage, seconds, model.composite
            )
            failure = None  # Its traceback refers to this frame.

    @override
    async def wrap_tool_call(self, call: ToolInvocation, call_next: ToolHandler) -> Message:
        turn = require_current_turn()
        turn.publish_event(ToolStarted, call.call)
        try:
            return await call_next(call)
        finally:
            turn.publish_event(ToolEnded, call.call, call.get_current_result())
