"""casty. The total is a local variable, which avoids a state write for each message."""

# mypy: disable-error-code="import-not-found, import-untyped, misc, untyped-decorator"

from dataclasses import dataclass
from typing import Any

from casty import ActorSystem, Askable, Context, actor

from ..trial import Ready, Trial


@dataclass(frozen=True)
class Add:
    """A message that adds `amount` to a counter, with no reply."""

    amount: int


@dataclass(frozen=True)
class AddAndGet(Askable[int]):
    """A message that adds `amount` to a counter and requests the total."""

    amount: int


@actor(initial=0)
async def run_counter(ctx: Context[int, Add | AddAndGet]) -> None:
    """Process the messages of one counter actor."""
    total = 0
    async for message in ctx.inbox:
        total += message.amount
        if type(message) is AddAndGet:
            message.reply_to.tell(total)


async def set_up_ask(_: Trial) -> Ready:
    """Yield an operation that asks a counter to add an amount."""
    async with ActorSystem() as system:
        ref = system.ref(run_counter, "counter")
        yield lambda amount: ref.ask(AddAndGet(amount))


async def set_up_tell(_: Trial) -> Ready:
    """Yield an operation that tells a counter to increment, then asks for the total."""

    async def send_increments(count: int) -> Any:
        increment = Add(1)
        for _ in range(count):
            ref.tell(increment)
        return await ref.ask(AddAndGet(0))

    async with ActorSystem() as system:
        ref = system.ref(run_counter, "counter")
        yield send_increments


async def set_up_spawn(_: Trial) -> Ready:
    """Yield an operation that spawns a counter and asks it to add 1."""
    async with ActorSystem() as system:
        yield lambda key: system.ref(run_counter, key).ask(AddAndGet(1))
