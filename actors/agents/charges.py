"""What a stored agent's `@interleaved` methods spend. They hold no lease, and so cannot commit.

Their usage is added to a running total beside the record. Each commit stores how much of that total
its own usage and budgets include, so any process can add the rest when it loads the agent.
"""

import sys
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, override

from msgspec.structs import astuple, replace

from sennit.runtime.lowlevel import DurableCell, decode_json, encode_json, update_charges

from ..accounting.budget import Budget, Settle
from ..accounting.meter import Meter
from ..content.usage import ZERO_USAGE, Usage


class ChargeLedger:
    """One activation's view of the running total."""

    def __init__(self, cell: DurableCell[Any], agent_meter: Meter) -> None:
        self.included = ZERO_USAGE
        """The part of the total that the agent's meter has been charged for closed turns."""
        self._cell = cell
        self._agent_meter = agent_meter
        self._open_turns: dict[Meter, Usage] = {}
        """For each interleaved turn in progress: what it has added to the total."""

    def get_included_total(self) -> Usage:
        """Return the part of the total that the agent's usage includes now."""
        if not self._open_turns:
            return self.included
        return sum((meter.get_total() for meter in self._open_turns), self.included)

    def load_total(self, text: str) -> None:
        """Charge the agent with what other processes, or earlier activations, have spent."""
        total = decode_json(text, Usage)
        others = subtract_usage(total, sum(self._open_turns.values(), ZERO_USAGE))
        difference, self.included = subtract_usage(others, self.included), others
        if difference.calls or difference.tokens:
            self._agent_meter.spent += difference
            for budget in self._agent_meter.budgets:
                budget.spent.add_usage(difference)

    def open_turn(self, meter: Meter) -> None:
        """Store each reservation of an interleaved turn before its call, if budgets apply."""
        self._open_turns[meter] = ZERO_USAGE
        if self._agent_meter.budgets:
            meter.budgets += (_ReservationWriter(partial(self._reserve_usage, meter)),)

    def close_turn(self, meter: Meter) -> Awaitable[object] | None:
        """Replace the turn's reservations with its usage, and return that write if there is one."""
        usage, reserved = meter.get_total(), self._open_turns.pop(meter)
        self.included += usage
        if usage.calls or reserved.calls:
            return self._add_to_total(subtract_usage(usage, reserved))
        return None

    async def _reserve_usage(self, meter: Meter, max_usage: Usage) -> None:
        if meter in self._open_turns:  # Otherwise a fork has outlived the turn.
            max_usage = replace(max_usage, estimated=False)  # The flag could not be subtracted.
            self._open_turns[meter] += max_usage
            self.load_total(await self._add_to_total(max_usage))

    def _add_to_total(self, usage: Usage) -> Awaitable[str]:
        def add_usage(text: str | None) -> str:
            return encode_json(usage if text is None else decode_json(text, Usage) + usage)

        cell = self._cell
        transaction = partial(update_charges, cell.stored_name, cell.key, add_usage)
        return cell.leases.database.write_detached(transaction)


class _ReservationWriter(Budget):
    """A budget without a limit, which only observes reservations."""

    def __init__(self, on_reservation: Callable[[Usage], Awaitable[None]]) -> None:
        super().__init__(tokens=sys.maxsize)
        self._on_reservation = on_reservation

    @override
    async def prepare_reservation(self, max_usage: Usage) -> Settle | None:
        await self._on_reservation(max_usage)
        return None


def subtract_usage(usage: Usage, other: Usage) -> Usage:
    """Return the difference, whose counts may be negative."""
    *token_counts, usd, calls, _ = astuple(other)
    negated = Usage(*(-n for n in token_counts))
    return usage + replace(negated, usd=usd and -usd, calls=-calls)
