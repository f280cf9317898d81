"""Summing the usage of a strand and its descendants."""

from typing import Self, override

import msgspec

from sennit.runtime.lowlevel import Relation, UsageAccumulator, require_current_turn

from ..content.usage import ZERO_USAGE, Usage
from .budget import Budget


class Meter(UsageAccumulator):
    """A turn's usage and budgets: a turn extension that follows everything but a tell.

    A call is charged to one meter only, which is added to its parents when it closes. So the cost
    of a call does not depend on the depth of the tree of forks.
    """

    __slots__ = ("budgets", "is_closed", "open_children", "parents", "spent")

    def __init__(self, *parents: Meter) -> None:
        self.spent = ZERO_USAGE
        self.budgets: tuple[Budget, ...] = ()
        self.parents = parents
        self.open_children: set[Meter] | None = None
        self.is_closed = False
        for parent in parents:
            if parent.open_children is None:
                parent.open_children = set()
            parent.open_children.add(self)
            if not self.budgets:
                self.budgets = parent.budgets
            elif parent.budgets:
                self.budgets = tuple(dict.fromkeys(self.budgets + parent.budgets))

    @override
    def derive_extension(self, relation: Relation, index: int | None) -> Self | None:
        return None if relation == "tell" else self

    def charge_usage(self, usage: Usage) -> None:
        """Add the usage of a call."""
        self.spent += usage
        if self.is_closed:
            self.close()

    def carry_over(self, usage: Usage) -> None:
        """Add what an earlier attempt spent, to the budgets too."""
        if usage.calls:
            self.charge_usage(usage)
            for budget in self.budgets:
                budget.carry_over(usage)

    def get_total(self) -> Usage:
        """Return the usage of this meter and its open descendants."""
        if not self.open_children:
            return self.spent
        return sum([meter.spent for meter in self.list_open_meters()], ZERO_USAGE)

    def list_open_meters(self) -> list[Meter]:
        """Return this meter and its open descendants."""
        meters, seen = [self], {self}
        for meter in meters:
            if meter.open_children:
                meters += meter.open_children - seen
                seen |= meter.open_children
        return meters

    @override
    def open_child(self) -> Meter:
        return Meter(self)

    @override
    def serialize_usage(self) -> str | None:
        usage = self.get_total()
        return msgspec.json.encode(usage).decode() if usage.calls else None

    @override
    def restore_usage(self, usage: str) -> None:
        self.carry_over(msgspec.json.decode(usage, type=Usage))

    @override
    def close(self) -> None:
        # A meter with open children is added to its parents when the last of those closes.
        self.is_closed = True
        closing = [self]
        for meter in closing:  # Not recursive, since any number of ancestors may be closed.
            if meter.open_children:
                continue
            spent, meter.spent = meter.spent, ZERO_USAGE
            for parent in meter.parents:
                if parent.open_children is not None:
                    parent.open_children.discard(meter)
                    # An idle agent must not keep an empty set.
                    parent.open_children = parent.open_children or None
                if parent.is_closed:
                    parent.spent += spent
                    closing.append(parent)
                else:
                    parent.charge_usage(spent)


def get_current_meter() -> Meter:
    """Return the meter of the current turn, which must be a strand's."""
    meter = require_current_turn().get_extension(Meter)
    assert meter is not None
    return meter
