"""A support agent with tools, approval, state and streaming.

python examples/support.py ollama:qwen3    # any model that can call tools
"""

import asyncio
import sys

import msgspec

from sennit.actors import Agent, ApprovalRequested, Window, tool
from sennit.adapters import Models
from sennit.runtime import Runtime, Text

ORDER_STATUSES = {7: "shipped on Monday", 8: "lost in the post"}


class Account(msgspec.Struct):
    """The agent's state for one customer."""

    refunded_order_ids: list[int] = []


class Support(Agent):
    """A support agent that can look up and refund orders."""

    model = Models().resolve(sys.argv[1] if len(sys.argv) > 1 else "ollama:qwen3")
    system = "You help the shop's customers. Look orders up; never guess."
    memory = Window(messages=40)
    state: Account

    @tool
    async def order_status(self, order_id: int) -> str:
        """Look up where an order is."""
        return ORDER_STATUSES.get(order_id, "no such order")

    @tool(approval=True)
    async def refund(self, order_id: int) -> str:
        """Refund an order."""
        if order_id in self.state.refunded_order_ids:
            return "already refunded"
        self.state.refunded_order_ids.append(order_id)
        return "refunded"


async def main() -> None:
    """Run an interactive chat that prompts for approval of each refund."""
    async with Runtime() as runtime:
        agent = runtime.get(Support, "customer-42")
        while question := await asyncio.to_thread(input, "\nYou (empty to end): "):
            async with agent.stream(Support.chat, question) as reply:
                async for event in reply.events():
                    match event:
                        case Text(text=text):
                            print(text, end="", flush=True)
                        case ApprovalRequested(approval=approval):
                            prompt = f"Allow {approval.tool} {approval.arguments}? [y/N] "
                            is_approved = await asyncio.to_thread(input, prompt) == "y"
                            handler = Support.approve if is_approved else Support.deny
                            await agent.ask(handler, approval.id)


if __name__ == "__main__":
    asyncio.run(main())
