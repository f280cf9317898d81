"""xoscar. A reference from `actor_ref` calls a local actor under a lock, with no mailbox."""

# mypy: disable-error-code="import-not-found, import-untyped, misc, untyped-decorator"

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import xoscar

from ..trial import Operation, Ready, Trial


class Counter(xoscar.Actor):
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


@asynccontextmanager
async def _start_pool() -> AsyncIterator[Operation]:
    async with await xoscar.create_actor_pool("127.0.0.1", n_process=0) as pool:
        yield lambda key: xoscar.create_actor(Counter, address=pool.external_address, uid=key)


async def _create_handler(trial: Trial, create_counter: Operation) -> Any:
    counter = await xoscar.actor_ref(await create_counter("counter"))
    return counter.add_async if trial.options.get("async_handler") else counter.add


async def set_up_ask(trial: Trial) -> Ready:
    """Yield an operation that asks a counter to add an amount."""
    async with _start_pool() as create_counter:
        yield await _create_handler(trial, create_counter)


async def set_up_tell(trial: Trial) -> Ready:
    """Yield an operation that tells a counter to increment, then asks for the total."""

    async def send_increments(count: int) -> Any:
        for _ in range(count):
            await handler.tell(1)
        await asyncio.sleep(0)  # Each tell is a task. Yield so that they run before the ask.
        return await handler(0)

    async with _start_pool() as create_counter:
        handler = await _create_handler(trial, create_counter)
        yield send_increments


async def set_up_spawn(_: Trial) -> Ready:
    """Yield an operation that spawns a counter and asks it to add 1."""

    async def spawn_and_add(key: str) -> Any:
        return await (await create_counter(key)).add(1)

    async with _start_pool() as create_counter:
        yield spawn_and_add
