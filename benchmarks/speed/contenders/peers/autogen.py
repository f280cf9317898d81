"""AutoGen's core runtime. `BaseAgent` avoids the dispatch overhead of `RoutedAgent`."""

# mypy: disable-error-code="import-not-found, import-untyped, misc, untyped-decorator"

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

from autogen_core import AgentId, BaseAgent, SingleThreadedAgentRuntime

from ..trial import Ready, Trial


@dataclass
class Add:
    """A message that adds `amount` to a counter."""

    amount: int


class Counter(BaseAgent):
    """A counter agent."""

    def __init__(self) -> None:
        super().__init__("A counter")
        self.total = 0

    async def on_message_impl(self, message: Add, ctx: object) -> int:
        """Add `message.amount` and return the total."""
        self.total += message.amount
        return self.total


@asynccontextmanager
async def _start_runtime() -> AsyncIterator[Any]:
    runtime = SingleThreadedAgentRuntime()
    await Counter.register(runtime, "counter", Counter)
    runtime.start()
    yield runtime
    await runtime.stop()


async def set_up_ask(_: Trial) -> Ready:
    """Yield an operation that asks a counter to add an amount."""
    counter_id = AgentId("counter", "only")
    async with _start_runtime() as runtime:
        yield lambda amount: runtime.send_message(Add(amount), counter_id)


async def set_up_spawn(_: Trial) -> Ready:
    """Yield an operation that spawns a counter and asks it to add 1."""
    async with _start_runtime() as runtime:
        yield lambda key: runtime.send_message(Add(1), AgentId("counter", key))
