"""Timers: messages that an actor sends to itself after a delay."""

from typing import Any

from .cell import Cell
from .ref import Envelope
from .turn import Turn


class Timer:
    """A scheduled message, as returned by `Actor.after` and `Actor.every`."""

    def __init__(
        self, cell: Cell[Any], envelope: Envelope, interval: float | None, delay: float
    ) -> None:
        if interval is not None and not interval > 0:
            raise ValueError(f"`seconds` must be greater than 0, got {interval!r}.")
        self._cell = cell
        self._envelope = envelope
        self._interval = interval
        self._last_turn: Turn | None = None
        self._handle = cell.runtime.loop.call_later(delay, self._send_message)
        cell.ensure_optional_state().timers.add(self)

    def cancel(self) -> None:
        """Stop the timer, and withdraw its message if that is still queued."""
        self._handle.cancel()
        self._cell.ensure_optional_state().timers.discard(self)
        if (turn := self._last_turn) is not None and turn.task is None:
            turn.cancel()

    def _send_message(self) -> None:
        cell, envelope = self._cell, self._envelope
        if self._interval is not None:
            self._handle = cell.runtime.loop.call_later(self._interval, self._send_message)
        else:
            cell.ensure_optional_state().timers.discard(self)
        if (self._last_turn is None or self._last_turn.is_done) and not cell.runtime.is_closing:
            self._last_turn = cell.send_notification(
                envelope.handler, envelope.args, envelope.kwargs
            )
