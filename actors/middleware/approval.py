"""Tool calls that wait for a person's decision. Each decision is a signal of the agent."""

from collections.abc import Sequence
from typing import Any, override

import msgspec
from msgspec import Struct

from sennit.runtime import Event, SennitError
from sennit.runtime.lowlevel import PendingSignals, Signals, decode_json, encode_json, stored_as

from ..content.messages import Message, ToolCall
from ..errors import StrandError, UnknownApproval
from ..strands.strand import get_current_strand
from ..tools.middleware import ToolHandler, ToolInvocation, ToolMiddleware

_APPROVED = "null"
"""The signal's value for an approved call. For a denied call, it is the reason as a JSON string."""


@stored_as("sennit.actors.agents.approvals:Approval")
class Approval(Struct, frozen=True):
    """A tool call that waits for a decision.

    Attributes:
        id: The ID to pass to `Agent.approve` or `Agent.deny`.
        tool: The name of the tool.
        arguments: The arguments that the model gave, as JSON values.
    """

    id: str
    tool: str
    arguments: dict[str, Any]


@stored_as("sennit.actors.agents.approvals:ApprovalRequested")
class ApprovalRequested(Event, frozen=True):
    """A tool call has started to wait for a decision.

    Attributes:
        approval: The call.
    """

    approval: Approval


@stored_as("sennit.actors.agents.approvals:AwaitingApproval")
class AwaitingApproval(SennitError):
    """A stored agent rejected a message, because one of its turns waits for a decision.

    Attributes:
        approvals: The calls that wait.
    """

    def __init__(self, message: str, *, approvals: Sequence[Approval] = ()) -> None:
        super().__init__(message)
        self.approvals = approvals


class ApprovalMiddleware(ToolMiddleware):
    """Waits for a decision on a call that needs one, and reports a denial to the model."""

    @override
    async def wrap_tool_call(self, call: ToolInvocation, call_next: ToolHandler) -> Message:
        if call.needs_approval and (reason := await _wait_for_denial(call.call)) is not None:
            return call.create_error(f"The call was not approved. {reason}".strip())
        return await call_next(call)


async def _wait_for_denial(call: ToolCall) -> str | None:
    """Wait for the decision. Return the reason for a denial, or None for an approval."""
    transaction = get_current_strand()[1].transaction
    if transaction is None or transaction.approver is None:
        return "Nobody is there to approve it."
    signals = transaction.approver.signals
    if (id := signals.create_id(call.name, call.arguments)) is None:
        raise StrandError("A stored agent's tool can wait for approval only within a turn.")
    approval = Approval(id, call.name, msgspec.json.decode(call.arguments.strip() or "{}"))
    value = await signals.wait_for_value(
        id, encode_json(approval), lambda turn: turn.publish_event(ApprovalRequested, approval)
    )
    reason: str | None = decode_json(value, str | None)
    return reason


async def send_decision(signals: Signals, id: str, *, denial_reason: str | None) -> None:
    """Approve a call, or deny it if `denial_reason` is a string. Repeating a decision is harmless.

    Raises:
        UnknownApproval: No call has this ID, or the opposite decision has been made.
    """
    stored_value = await signals.send_value(id, encode_json(denial_reason))
    if stored_value is None:
        raise UnknownApproval(f"No call waits for the approval {id!r}. Its turn may have ended.")
    if (stored_value == _APPROVED) != (denial_reason is None):
        decision = "approved" if stored_value == _APPROVED else "denied"
        raise UnknownApproval(f"The approval {id!r} was already {decision}.")


def decode_approvals(pending_signals: PendingSignals) -> list[Approval]:
    """Return the approvals that an agent's pending signals request."""
    return [decode_json(request, Approval) for request in pending_signals.values()]


def create_awaiting_error(address: str, pending_signals: PendingSignals) -> AwaitingApproval:
    """Return the error for a message that arrives while a stored turn waits for a decision."""
    approvals = decode_approvals(pending_signals)
    names = ", ".join(f"{approval.id} ({approval.tool})" for approval in approvals)
    return AwaitingApproval(
        f"{address} is waiting for a decision on {names}. Call `approve` or `deny` first; "
        "until then only `messages` and @interleaved methods run.",
        approvals=approvals,
    )
