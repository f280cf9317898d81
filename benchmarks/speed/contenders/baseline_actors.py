"""The baseline actor: a queue, a task, and a future for each ask."""

import asyncio

from .fixtures import SYSTEM_PROMPT
from .trial import Ready, Trial


class Counter:
    """A counter that processes its mailbox in a dedicated task."""

    def __init__(self) -> None:
        self.total = 0
        self.mailbox: asyncio.Queue[tuple[int, asyncio.Future[int] | None]] = asyncio.Queue()
        self.task = asyncio.create_task(self._process_messages())

    async def add_amount(self, amount: int) -> int:
        """Enqueue `amount` and wait for the new total."""
        reply: asyncio.Future[int] = asyncio.get_running_loop().create_future()
        self.mailbox.put_nowait((amount, reply))
        return await reply

    async def _process_messages(self) -> None:
        while True:
            amount, reply = await self.mailbox.get()
            self.total += amount
            if reply is not None:
                reply.set_result(self.total)


async def set_up_ask(_: Trial) -> Ready:
    """Yield an operation that asks a counter to add an amount."""
    yield Counter().add_amount


async def set_up_tell(_: Trial) -> Ready:
    """Yield an operation that tells a counter to increment, then asks for the total."""
    counter = Counter()

    async def send_increments(count: int) -> int:
        for _ in range(count):
            counter.mailbox.put_nowait((1, None))
        return await counter.add_amount(0)

    yield send_increments


async def set_up_spawn(_: Trial) -> Ready:
    """Yield an operation that spawns a counter and asks it to add 1."""
    counters = []

    async def spawn_and_add(_key: str) -> int:
        counters.append(counter := Counter())
        return await counter.add_amount(1)

    yield spawn_and_add


async def set_up_activation(_: Trial) -> Ready:
    """Yield an operation that creates a conversation as a list of messages, with no actor."""
    system_message = {"role": "system", "content": SYSTEM_PROMPT}
    conversations: dict[str, list[dict[str, str]]] = {}

    async def activate_agent(key: str) -> str:
        return conversations.setdefault(key, [system_message])[0]["content"]

    yield activate_agent
