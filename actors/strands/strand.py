"""The strand: a conversation that runs as an actor."""

from collections import deque
from typing import Any

from sennit.runtime import Actor
from sennit.runtime.lowlevel import (
    StoredMessage,
    Turn,
    current_turn,
    get_journal_scope,
    internal_method,
    open_keyed_run,
    require_current_turn,
)

from ..accounting.meter import Meter
from ..awaitables import Definition, to_awaitable
from ..errors import StrandError
from .state import StrandState


class Strand(Actor):
    """A conversation task: an actor that runs one definition as its only turn.

    `L.run` and the forking runes create strands. A program needs this class only to name
    `Strand.send` in a message.
    """

    __sennit_state__: StrandState

    def __init__(self, state: StrandState) -> None:
        self.__sennit_state__ = state

    async def send(self, value: Any) -> None:
        """Deliver a value to `L.receive()`.

        Args:
            value: Any value. In a journal, it is recorded if JSON can represent it.

        Raises:
            StrandError: The receiver is a stored agent, or has `mailbox_size` unreceived values.
        """
        state, turn = self.__sennit_state__, require_current_turn()
        if turn.get_extension(StoredMessage) is not None:
            raise StrandError("A stored agent cannot receive values. Send it one of its methods.")
        if state.unreceived is None:
            state.unreceived = deque()
        if len(state.unreceived) >= self.mailbox_size:
            raise StrandError(f"{turn.address} already has {self.mailbox_size} unreceived values.")
        scope = get_journal_scope(turn)
        state.unreceived.append((scope.path if scope else None, value))


@internal_method
async def run_definition(strand: Strand, definition: Definition[Any]) -> Any:
    """Run a definition as the strand's turn, with a meter of its own."""
    turn = require_current_turn()
    parent_meter = turn.get_extension(Meter)
    meter = Meter() if parent_meter is None else Meter(parent_meter)
    turn.set_extension(Meter, meter)
    try:
        transaction = strand.__sennit_state__.transaction
        if transaction is not None and (recorder := transaction.recorder) is not None:
            return await recorder.track_writes(turn, _await_definition(definition))
        return await to_awaitable(definition)
    finally:
        meter.close()


async def _await_definition(definition: Definition[Any]) -> Any:
    return await to_awaitable(definition)


@internal_method
async def run_keyed_definition(strand: Strand, definition: Definition[Any], key: str) -> Any:
    """Run a definition under the journal of a keyed run."""
    async with open_keyed_run(strand.runtime.stored.leases, key, require_current_turn()):
        return await run_definition(strand, definition)


def find_strand_turn() -> Turn | None:
    """Return the current turn if it is a strand's. Raise `StrandError` if that turn has ended."""
    turn = current_turn.get()
    if turn is None or not issubclass(turn.cell.handlers.cls, Strand):
        return None
    if turn.is_done:
        raise StrandError(
            f"The turn of {turn.address} that started this task has ended. "
            "Fork with `L.spawn` or `L.all`, or start a new conversation with `L.run`."
        )
    return turn


def get_current_strand(*, for_writing: bool = False) -> tuple[Turn, StrandState]:
    """Return the current turn and its strand's state, or raise `StrandError`."""
    turn = current_turn.get()
    if turn is None or turn.is_done or not isinstance(strand := turn.cell.actor, Strand):
        find_strand_turn()
        raise StrandError("A rune is valid only inside a strand. Start one with `L.run(…)`.")
    if for_writing and turn.handler.is_interleaved:
        raise StrandError(f"{turn} is interleaved, so it may only read. Fork with `L.strand`.")
    return turn, strand.__sennit_state__


def get_strand_if_idle() -> tuple[Turn, StrandState] | None:
    """Return what `wait_for_strand_idle(for_writing=True)` would, or None if that is needed."""
    _, state = strand = get_current_strand(for_writing=True)
    return None if state.is_inferring or state.stream_buffer is not None else strand


async def wait_for_strand_idle(*, for_writing: bool = False) -> tuple[Turn, StrandState]:
    """Like `get_current_strand`, but first wait until a closed stream has appended its text."""
    turn, state = get_current_strand(for_writing=for_writing)
    if (buffer := state.stream_buffer) is not None and (buffer.is_closed or buffer.turn.is_done):
        await buffer.aclose()
        state.stream_buffer = None
    if for_writing and (state.is_inferring or state.stream_buffer is not None):
        raise StrandError(
            "This conversation has an inference in progress. Finish or close that first, "
            "or run each inference in its own fork with `L.all`."
        )
    return turn, state
