"""Enforcing budgets on model calls, and keeping a keyed run's budgets in its journal."""

import asyncio
from time import perf_counter
from typing import NamedTuple, override

from msgspec.structs import replace

from sennit.runtime.lowlevel import Choice, JournalScope, stored_as

from ..accounting.budget import Amount, Budget, reserve_usage
from ..accounting.meter import Meter
from ..content.usage import Usage
from ..errors import BudgetExceeded
from ..models.middleware import ModelCall, ModelHandler, ModelMiddleware
from ..models.model import Reply

DEFAULT_OUTPUT_TOKENS = 4096
"""The `max_tokens` that is sent under a budget if the caller set none, to bound the call."""


class _Totals(NamedTuple):
    spent_tokens: int
    spent_usd: float
    estimated_tokens: int
    estimated_usd: float


class BudgetMiddleware(ModelMiddleware):
    """Reserves the most that a call can cost, and settles at what it did cost."""

    @override
    async def wrap_model_call(self, call: ModelCall, call_next: ModelHandler) -> Reply:
        meter = call.turn.get_extension(Meter) if call.turn else None
        assert meter is not None
        request, price, start_time = call.request, call.model.price, perf_counter()
        if price is None and any(budget.usd is not None for budget in meter.budgets):
            raise BudgetExceeded(
                f"{call.model.name} has no price, so a budget in dollars cannot apply to it. "
                "Pass `price=Price(…)`, or install the extra `prices`."
            )
        in_tokens, out_tokens = request.size, request.max_tokens or DEFAULT_OUTPUT_TOKENS
        usd = price.get_max_cost(in_tokens, out_tokens) if price else None
        call.max_usage = Usage(in_tokens, out_tokens, usd=usd, estimated=True)
        reservation = await reserve_usage(meter.budgets, call.max_usage)
        call.request = replace(request, max_tokens=out_tokens)
        call.has_default_max_tokens = request.max_tokens is None
        call.queued_seconds += perf_counter() - start_time
        call.on_usage = reservation.settle_usage
        try:
            if call.on_reserved is not None:
                await call.on_reserved(call.max_usage)
            return await call_next(call)
        finally:
            reservation.settle_usage(None)  # This has no effect if the model was called.


@stored_as("sennit.actors.budget:Budget")
class JournaledBudget(Budget):
    """A budget whose totals are on disk before each call, so that a resumed run continues them."""

    def __init__(self, tokens: int | None, usd: float | None, scope: JournalScope) -> None:
        super().__init__(tokens, usd)
        self._journal = scope.journal
        self._totals = Choice(scope, "budget", _Totals)
        self._load_task: asyncio.Future[None] | None = None

    async def load_totals(self) -> None:
        """Load the totals of an earlier attempt, once."""
        if self._journal.is_resuming:
            self._load_task = self._load_task or asyncio.ensure_future(self._read_totals())
            await asyncio.shield(self._load_task)

    @override
    def carry_over(self, usage: Usage) -> None:
        if self._journal.is_closed:  # Otherwise the recorded totals include it.
            super().carry_over(usage)

    @override
    async def prepare_reservation(self, max_usage: Usage) -> None:
        await self.load_totals()

    @override
    def record_change(self) -> None:
        # As a crash would leave it: with each call in flight charged at its reservation.
        tokens, usd = self.reserved.tokens, self.reserved.usd
        spent = self.spent.tokens + tokens, self.spent.usd + usd
        self._totals.record_value(
            _Totals(*spent, self.estimated.tokens + tokens, self.estimated.usd + usd)
        )

    @override
    async def confirm_reservation(self) -> None:
        await self._journal.flush()

    async def _read_totals(self) -> None:
        if (totals := await self._totals.load_recorded()) is not None:
            self.spent, self.estimated = Amount(*totals[:2]), Amount(*totals[2:])
