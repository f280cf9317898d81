"""Tool middleware: the extension point around every tool call."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Any, Protocol

from msgspec import Struct

from sennit.runtime.lowlevel import JournalStep

from ..content.messages import Message, ToolCall
from .tool import Tool

_NOT_RUN = "The turn was interrupted before this tool started. It did not run."
_OUTCOME_UNKNOWN = "The turn was interrupted while this tool was running. Its outcome is unknown."


class ToolInvocation(Struct, eq=False):
    """One tool call, as it passes through the middleware."""

    call: ToolCall
    tools: Mapping[str, Tool]
    """The tools that the model was offered."""
    arguments: dict[str, Any] = {}
    """The parsed arguments, once they have been validated."""
    step: JournalStep[Message, Any] | None = None
    needs_approval: bool = False
    has_started: bool = False
    result: Message | None = None

    @property
    def tool(self) -> Tool | None:
        """The tool that the call names, or None if there is none."""
        return self.tools.get(self.call.name)

    def get_current_result(self) -> Message:
        """Return the result or, if there is none yet, what is true if the turn ends now."""
        return self.result or self.create_error(_OUTCOME_UNKNOWN if self.has_started else _NOT_RUN)

    def create_error(self, text: str) -> Message:
        """Return a result that tells the model of a failure."""
        return Message("tool", escape_surrogates(text), tool_call_id=self.call.id, is_error=True)


type ToolHandler = Callable[[ToolInvocation], Awaitable[Message]]


class ToolMiddleware(Protocol):
    """Wraps tool calls."""

    def wrap_tool_call(self, call: ToolInvocation, call_next: ToolHandler) -> Awaitable[Message]:
        """Return the result, which `call_next(call)` obtains from the rest of the chain."""


def escape_surrogates(text: str) -> str:
    """Escape lone surrogates, which a file name may contain and no request can encode."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()
