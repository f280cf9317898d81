"""Runes for strands that run concurrently and send each other values."""

import asyncio
from collections.abc import Generator
from contextlib import nullcontext, suppress
from typing import Any, NamedTuple

from sennit.runtime import Ref
from sennit.runtime.lowlevel import (
    RECEIVED_FINGERPRINT,
    Turn,
    choose_once,
    pack_value,
    start_fork,
    unpack_value,
)

from ..awaitables import Definition, Rune, discard_definition, rune
from ..strands.strand import Strand, get_current_strand, run_definition, wait_for_strand_idle


class _ReceivedValue(NamedTuple):
    sender_path: str | None
    packed: str | None
    """None if JSON cannot represent the value."""


class Child[T]:
    """A strand that runs concurrently with its parent and stops with it, from `L.spawn`.

    Awaiting it is the same as awaiting `result()`.

    Attributes:
        ref: The strand's reference.
    """

    def __init__(self, turn: Turn) -> None:
        self._turn = turn
        self.ref: Ref[Strand] = turn.cell

    def __await__(self) -> Generator[Any, Any, T]:
        return self._result().__await__()

    def send(self, value: object) -> Rune[None]:
        """Send a value to the strand's `L.receive()`.

        Args:
            value: Any value.

        Returns:
            A rune that waits if the mailbox is full, and raises `ActorStopped` if it has ended.
        """
        return Rune(self.ref.tell(Strand.send, value))

    def stop(self) -> Rune[None]:
        """Return a rune that cancels the strand and waits for its cleanup."""
        return Rune(self.ref.stop())

    def result(self) -> Rune[T]:
        """Return a rune that waits for the result. Cancelling it leaves the strand running."""
        return Rune(self._result())

    async def _result(self) -> Any:  # The name is in the fingerprint of `L.once(child.result())`.
        self._turn.is_awaited = True
        try:
            await self._turn.wait()
        finally:
            self._turn.is_awaited = False
        return self._turn.get_result()


@rune
async def spawn[T](definition: Definition[T]) -> Child[T]:
    """Start a definition in a fork, without waiting for its result.

    Args:
        definition: The definition.

    Returns:
        The running fork.
    """
    turn, state = await wait_for_strand_idle()
    child = start_fork(turn.cell.runtime, Strand(state.copy_for_fork()), run_definition, definition)
    child.is_awaited = False
    child.on_done = lambda _: discard_definition(definition)
    await asyncio.sleep(0)  # The child starts even if its parent ends immediately.
    return Child(child)


@rune
async def receive() -> Any:
    """Wait for the next value that is sent to this strand.

    Returns:
        The value.

    Raises:
        SennitError: The strand is a stored agent.
    """
    turn, state = get_current_strand(for_writing=True)
    choice = choose_once(turn, "receive", _ReceivedValue)
    sender_path, packed = await choice.load_recorded() or (None, None)
    if packed is not None:
        return unpack_value(packed)
    # A replay sends a value again if JSON cannot represent it. Its sender's path identifies it.
    while True:
        paths = enumerate(path for path, _ in state.unreceived or ())
        if (
            index := next((i for i, path in paths if sender_path in (None, path)), None)
        ) is not None:
            break
        with choice.scope.journal.mark_waiting("input") if choice.scope else nullcontext():
            await turn.cell.receive_message(Strand.send)
    assert state.unreceived is not None
    sender_path, value = state.unreceived[index]
    del state.unreceived[index]
    if choice.scope is not None:
        journal = choice.scope.journal
        with suppress(TypeError) if sender_path else nullcontext():
            packed = pack_value(value)
            if sender_path:
                journal.buffer_row(sender_path, (RECEIVED_FINGERPRINT, "value", "null"))
        choice.record_value(_ReceivedValue(sender_path, packed))
        await journal.flush()
    return value


@rune
async def ref() -> Ref[Strand]:
    """Get this strand's reference.

    Returns:
        The reference, to which others send values with `ref.tell(Strand.send, value)`.
    """
    return get_current_strand()[0].cell
