"""Spending limits that concurrent calls cannot exceed: each reserves first, and settles later."""

import asyncio
from collections import deque
from collections.abc import Callable

from msgspec import Struct

from sennit.runtime.lowlevel import Turn, get_current_turn

from ..content.usage import Usage
from ..errors import BudgetExceeded

_USD_TOLERANCE = 1e-9

type Settle = Callable[[Usage | None], None]
"""Ends a reservation. Its argument is the call's usage, or None if the call was not made."""


class Amount(Struct):
    """A running total of tokens and dollars."""

    tokens: int = 0
    usd: float = 0.0

    def add_usage(self, usage: Usage, sign: int = 1) -> None:
        """Add the usage, or subtract it if `sign` is -1."""
        self.tokens += sign * usage.tokens
        self.usd += sign * (usage.usd or 0)


class Budget:
    """A limit on tokens, dollars or both, as returned by `L.budget`.

    Args:
        tokens: The limit on input and output tokens together.
        usd: The limit in US dollars.

    Raises:
        ValueError: Neither limit is given, or one is not a number of at least 0.
    """

    owner_method = ""
    """The agent's method that set it permanently, if one did."""
    owner_turn_id = 0

    def __init__(self, tokens: int | None = None, usd: float | None = None) -> None:
        limits = [limit for limit in (tokens, usd) if limit is not None]
        if not limits or not all(isinstance(n, int | float) and n >= 0 for n in limits):
            raise ValueError(
                "`tokens`, `usd` or both must be given as an int or a float of at least 0, "
                f"got tokens={tokens!r}, usd={usd!r}."
            )
        self.tokens = tokens
        self.usd = usd
        self.spent = Amount()
        self.estimated = Amount()
        """The part of `spent` that was charged at its reservation, for lack of reported usage."""
        self.reserved = Amount()
        self.reservations: set[Reservation] = set()
        self.holder_turns: set[Turn] = set()
        """The turns that hold reservations. A reservation of another process has none."""
        self.waiting: deque[Reservation] = deque()

    @property
    def spent_tokens(self) -> int:
        """The tokens spent so far."""
        return self.spent.tokens

    @property
    def spent_usd(self) -> float:
        """The dollars spent so far."""
        return self.spent.usd

    def __repr__(self) -> str:
        return (
            f"<Budget {self.spent_tokens} of {self.tokens} tokens, "
            f"${self.spent_usd:.6g} of {self.usd}>"
        )

    def copy_remaining(self) -> Budget:
        """Return an independent budget with the same limits and spending."""
        budget = Budget(self.tokens, self.usd)
        budget.spent = Amount(self.spent.tokens, self.spent.usd)
        budget.owner_method = self.owner_method
        return budget

    def has_capacity(self, max_usage: Usage) -> bool:
        """Return whether a reservation of `max_usage` is within the limits."""
        tokens = self.spent.tokens + self.reserved.tokens + max_usage.tokens
        usd = self.spent.usd + self.reserved.usd + (max_usage.usd or 0)
        return (self.tokens is None or tokens <= self.tokens) and (
            self.usd is None or usd <= self.usd + _USD_TOLERANCE
        )

    def add_reservation(self, reservation: Reservation) -> None:
        """Reserve a call's maximum usage."""
        self.reservations.add(reservation)
        if reservation.turn is not None:
            self.holder_turns.add(reservation.turn)
        self.reserved.add_usage(reservation.max_usage)
        self.record_change()

    def remove_reservation(self, reservation: Reservation, usage: Usage | None) -> None:
        """Release a reservation, and charge the call's usage if it was made."""
        self.reservations.remove(reservation)
        self.holder_turns.discard(reservation.turn)
        self.reserved.add_usage(reservation.max_usage, -1)
        if not self.reservations:
            self.reserved.usd = 0.0  # Rounding errors must not accumulate.
        if usage is not None:
            self._charge_usage(usage)
        self.record_change()

    def admit_waiting(self) -> None:
        """Retry the waiting reservations in order, up to the first that must keep waiting."""
        while self.waiting:
            reservation = self.waiting[0]
            is_pending = not reservation.decision.done()
            if is_pending and self.reservations and not self.has_capacity(reservation.max_usage):
                return
            self.waiting.popleft()
            if is_pending:
                reservation.try_acquire()

    def create_exceeded_error(self, max_usage: Usage) -> BudgetExceeded:
        """Return the error for a call that can never fit."""
        if self.tokens is not None and self.spent.tokens + max_usage.tokens > self.tokens:
            required = f"{max_usage.tokens:,} tokens"
            remaining = f"{max(self.tokens - self.spent.tokens, 0):,}"
            estimated = f"{self.estimated.tokens:,} tokens"
        else:
            required = f"${max_usage.usd:.6g}"
            remaining = f"${max((self.usd or 0) - self.spent.usd, 0):.6g}"
            estimated = f"${self.estimated.usd:.6g}"
        note = f" It counts {estimated} for calls that were interrupted, as reserved."
        return BudgetExceeded(
            f"This call could use {required} ({max_usage.out_tokens:,} tokens of output), and the "
            f"budget has {remaining} left.{note if self.estimated.tokens else ''} "
            "Raise the budget, or lower `max_tokens`."
        )

    # A subclass overrides these to keep the totals in a journal or in another process.

    def carry_over(self, usage: Usage) -> None:
        """Charge a call that is replayed from a journal."""
        self._charge_usage(usage)

    async def prepare_reservation(self, max_usage: Usage) -> Settle | None:
        """Run before a reservation. Return a function to call when that is settled, if any."""
        return None

    def record_change(self) -> None:
        """Run after the totals have changed."""

    async def confirm_reservation(self) -> None:
        """Run after a reservation, before its call is made."""

    def _charge_usage(self, usage: Usage) -> None:
        self.spent.add_usage(usage)
        if usage.estimated:
            self.estimated.add_usage(usage)


class Reservation(Struct, eq=False):
    """One call's claim on all the budgets that apply to it."""

    budgets: tuple[Budget, ...]
    max_usage: Usage
    turn: Turn | None
    decision: asyncio.Future[BudgetExceeded | None]
    """Completes with None when the reservation is granted, or with the error that refuses it."""
    settle_callbacks: tuple[Settle, ...] = ()

    def try_acquire(self) -> None:
        """Reserve from all the budgets or from none, so that no two calls block each other."""
        for budget in self.budgets:
            if not budget.has_capacity(self.max_usage):
                if budget.reservations:
                    budget.waiting.append(self)
                else:
                    self.decision.set_result(budget.create_exceeded_error(self.max_usage))
                return
        for budget in self.budgets:
            budget.add_reservation(self)
        self.decision.set_result(None)

    def settle_usage(self, usage: Usage | None) -> None:
        """Release the reservation, and charge the call's usage if it was made."""
        if self.budgets and self in self.budgets[0].reservations:
            for budget in self.budgets:
                budget.remove_reservation(self, usage)
            for budget in self.budgets:
                budget.admit_waiting()
        callbacks, self.settle_callbacks = self.settle_callbacks, ()
        for settle in callbacks:
            settle(usage)


async def reserve_usage(budgets: tuple[Budget, ...], max_usage: Usage) -> Reservation:
    """Reserve `max_usage` from every budget, waiting while other calls may still free capacity.

    Raises:
        BudgetExceeded: It does not fit, and no other call is in progress.
        Deadlock: Every call that holds a reservation waits for the caller.
    """
    turn, decision = get_current_turn(), asyncio.get_running_loop().create_future()
    reservation = Reservation(budgets, max_usage, turn, decision)
    try:
        for budget in budgets:
            if (settle := await budget.prepare_reservation(max_usage)) is not None:
                reservation.settle_callbacks += (settle,)
        reservation.try_acquire()
        if turn is not None and not decision.done():
            # A stream holds its reservation until it is read, and the caller may be its reader.
            exhausted = next(budget for budget in budgets if not budget.has_capacity(max_usage))
            if len(exhausted.holder_turns) == len(exhausted.reservations):
                await turn.wait_for_any(decision, exhausted.holder_turns)
        if (error := await decision) is not None:
            raise error
        for budget in budgets:
            await budget.confirm_reservation()
    except BaseException:
        reservation.settle_usage(None)
        raise
    return reservation
