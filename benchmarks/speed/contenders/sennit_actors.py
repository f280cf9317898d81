"""The setup functions for Sennit's actors."""

from functools import partial

from sennit.runtime import Actor, Runtime

from .trial import Ready, Trial


class Counter(Actor):
    """A counter with a synchronous and an asynchronous handler."""

    def __init__(self) -> None:
        self.total = 0

    def add(self, amount: int) -> int:
        """Add `amount` and return the total."""
        self.total += amount
        return self.total

    async def add_async(self, amount: int) -> int:
        """Add `amount` in an async handler and return the total."""
        self.total += amount
        return self.total


async def set_up_ask(trial: Trial) -> Ready:
    """Yield an operation that asks a counter to add an amount."""
    handler = Counter.add_async if trial.options.get("async_handler") else Counter.add
    async with Runtime() as runtime:
        yield partial((await runtime.spawn(Counter)).ask, handler)


async def set_up_tell(trial: Trial) -> Ready:
    """Yield an operation that tells a counter to increment, then asks for the total."""
    handler = Counter.add_async if trial.options.get("async_handler") else Counter.add

    async def send_increments(count: int) -> int:
        for _ in range(count):
            await counter.tell(handler, 1)
        return await counter.ask(Counter.add, 0)

    async with Runtime() as runtime:
        counter = await runtime.spawn(Counter)
        yield send_increments


async def set_up_spawn(_: Trial) -> Ready:
    """Yield an operation that spawns a counter and asks it to add 1."""

    async def spawn_and_add(_key: str) -> int:
        counter = await runtime.spawn(Counter)
        return await counter.ask(Counter.add, 1)

    async with Runtime() as runtime:
        yield spawn_and_add
