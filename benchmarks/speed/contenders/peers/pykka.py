"""Pykka, with plain messages, which are faster than its proxies. Each actor is a thread."""

# mypy: disable-error-code="import-not-found, import-untyped, misc, untyped-decorator"

from typing import Any

import pykka

from ..trial import Ready, Trial


class Counter(pykka.ThreadingActor):
    """A counter actor."""

    use_daemon_thread = True
    total = 0

    def on_receive(self, amount: int) -> int:
        """Add `amount` and return the total."""
        self.total += amount
        return self.total


async def set_up_ask(_: Trial) -> Ready:
    """Yield an operation that asks a counter to add an amount."""
    counter = Counter.start()

    async def add_amount(amount: int) -> Any:
        return counter.ask(amount)

    yield add_amount
    counter.stop()


async def set_up_tell(_: Trial) -> Ready:
    """Yield an operation that tells a counter to increment, then asks for the total."""
    counter = Counter.start()

    async def send_increments(count: int) -> Any:
        for _ in range(count):
            counter.tell(1)
        return counter.ask(0)

    yield send_increments
    counter.stop()
