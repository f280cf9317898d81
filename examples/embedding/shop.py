"""The agent, the store and the request handling that the three web applications share."""

import logging
import os
from collections.abc import AsyncGenerator
from pathlib import Path
from secrets import token_urlsafe
from typing import Any

from msgspec import to_builtins

from sennit.actors import Agent, ApprovalRequested, AwaitingApproval, tool
from sennit.adapters import Models, SQLite
from sennit.runtime import Ref, SennitError, Text

INDEX_HTML = Path(__file__).with_name("index.html").read_text(encoding="utf-8")
STORE = SQLite(os.environ.get("SHOP_STORE", "shop.db"))
MODEL = os.environ.get("SHOP_MODEL", "local:HuggingFaceTB/SmolLM2-135M-Instruct")
SHUTDOWN_TIMEOUT = 20
"""The time in seconds that running turns have to finish during shutdown."""


class Support(Agent):
    """A support agent whose refunds require approval."""

    model = Models().resolve(MODEL)
    system = "You help the shop's customers."

    @tool(approval=True)
    async def refund(self, order: int) -> str:
        """Refund an order."""
        return f"Order {order} is refunded."


def create_cookie_headers(user_id: str | None) -> dict[str, str]:
    """Return headers that assign a random ID if `user_id` is unset, as a stub for a login."""
    return {} if user_id else {"Set-Cookie": f"user={token_urlsafe()}; HttpOnly; SameSite=Strict"}


async def stream_turn(
    agent: Ref[Support], text: str, message_id: str
) -> AsyncGenerator[dict[str, Any]]:
    """Run one turn and yield its events. Closing the generator cancels the turn.

    The browser generates `message_id`, which makes retries idempotent.
    """
    try:
        async with agent.with_id(message_id).stream(Support.chat, text) as stream:
            async for event in stream.events():
                if isinstance(event, Text) and event.actor == agent.address:
                    yield {"text": event.text}
                elif isinstance(event, ApprovalRequested):
                    yield {"approval": to_builtins(event.approval)}
            yield {"reply": await stream.result()}
    except AwaitingApproval:
        yield {"error": "Approve or deny the pending tool call before sending a message."}
    except SennitError:
        # The exception message may contain the provider's response, so do not send it to clients.
        logging.exception("The turn for message_id=%r failed.", message_id)
        yield {"error": "The turn failed with a server error. Retry the request."}


async def get_history(agent: Ref[Support]) -> dict[str, Any]:
    """Return the user and assistant messages, and the pending approvals."""
    messages = await agent.ask(Support.messages)
    return {
        "messages": [
            {"role": message.role, "text": message.text}
            for message in messages
            if message.role in ("user", "assistant") and message.text
        ],
        "approvals": to_builtins(await agent.ask(Support.approvals)),
    }


async def resolve_approval(agent: Ref[Support], approval_id: str, approved: bool) -> None:
    """Approve or deny the pending tool call `approval_id`."""
    if approved:
        await agent.ask(Support.approve, approval_id)
    else:
        await agent.ask(Support.deny, approval_id, "The customer said no.")
