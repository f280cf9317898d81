"""Running a reply's tool calls concurrently, each in a fork and through the tool middleware."""

from collections.abc import Iterable
from functools import partial
from inspect import isawaitable
from typing import override

from sennit.runtime import Diverged, Interrupted, StoreError, VersionMismatch
from sennit.runtime.lowlevel import (
    ForkGroup,
    compose_chain,
    log_warning,
    require_current_turn,
    was_signal_requested,
)

from ..content.messages import Image, Message
from ..middleware.approval import ApprovalMiddleware
from ..middleware.events import EventMiddleware
from ..middleware.journal import ToolCheckpointMiddleware, ToolReplayMiddleware, was_tool_known
from ..models.output_schema import to_json
from ..strands.state import StrandState
from ..strands.strand import Strand, run_definition
from ..tools.middleware import ToolHandler, ToolInvocation, ToolMiddleware, escape_surrogates
from ..tools.tool import NO_TOOLS


class ToolCallBatch:
    """The tool calls of one reply."""

    def __init__(self, state: StrandState, message: Message) -> None:
        self._state = state
        self._message = message
        self._invocations = [ToolInvocation(call, state.tools) for call in message.tool_calls]

    @property
    def has_started(self) -> bool:
        """Whether any tool has started, and so may have had effects."""
        return any(invocation.has_started for invocation in self._invocations)

    def get_messages(self) -> list[Message]:
        """Return the reply, followed by a result for each call that is accurate at this moment."""
        return [self._message, *(each.get_current_result() for each in self._invocations)]

    async def run(self) -> None:
        """Run all the calls, and wait for their results."""
        group = ForkGroup()
        try:
            for invocation in self._invocations:
                fork_state = self._state.copy_for_fork()
                # With the same messages and tools, an inference in the tool would call it again.
                fork_state.tools = NO_TOOLS
                group.start_fork(
                    Strand(fork_state), run_definition, partial(_invoke_tool, invocation)
                )
            while group:
                # A tool that cancelled itself has an unknown outcome, and the others continue.
                if not isinstance((turn := await group.wait_for_next()).error, Interrupted):
                    turn.get_result()
        finally:
            if group:
                await group.aclose()


class _ValidationMiddleware(ToolMiddleware):
    """Parses the arguments, and reports an unknown tool or invalid arguments to the model."""

    @override
    async def wrap_tool_call(self, call: ToolInvocation, call_next: ToolHandler) -> Message:
        # A deploy must neither drop a call that awaits approval, nor run it without approval.
        was_requested = call.step is not None and await was_signal_requested(require_current_turn())
        if (tool := call.tool) is None:
            problem = f"There is no tool {call.call.name!r}. The tools are {[*call.tools]}."
        else:
            try:
                call.arguments = tool.parse(call.call.arguments.strip() or "{}")
            except ValueError as error:
                problem = f"Invalid arguments: {error}"
            else:
                call.needs_approval = tool.approval or was_requested
                return await call_next(call)
        if tool is None and (was_requested or was_tool_known(call)):
            raise VersionMismatch(f"A recorded tool call needs other code. {problem}")
        if was_requested:
            raise Diverged(f"A tool call that awaited approval is no longer valid. {problem}")
        return call.create_error(problem)


async def _call_function(call: ToolInvocation) -> Message:
    assert call.tool is not None
    try:
        value = await call.tool.function(**call.arguments)
        if isawaitable(value):  # Otherwise the model would be told of work that never ran.
            value = await value
        call.result = Message("tool", _to_content(value), tool_call_id=call.call.id)
    except StoreError, Diverged:
        raise  # These are failures of the turn, which the model cannot correct.
    except Exception as error:
        log_warning("tool failed", tool=call.call.name, exc_info=error)
        call.result = call.create_error(f"{type(error).__name__}: {error}")
    return call.result


_MIDDLEWARE: Iterable[ToolMiddleware] = (
    ToolReplayMiddleware(),
    _ValidationMiddleware(),
    ApprovalMiddleware(),
    ToolCheckpointMiddleware(),
    EventMiddleware(),
)
_call_chain = compose_chain([each.wrap_tool_call for each in _MIDDLEWARE], _call_function)


async def _invoke_tool(invocation: ToolInvocation) -> None:
    invocation.result = await _call_chain(invocation)


def _to_content(value: object) -> str | tuple[str | Image, ...]:
    parts = value if isinstance(value, tuple | list) else [value]
    if any(isinstance(part, Image) for part in parts):
        return tuple(part if isinstance(part, Image) else _to_text(part) for part in parts)
    return _to_text(value)


def _to_text(value: object) -> str:
    return escape_surrogates(value) if isinstance(value, str) else to_json(value)
