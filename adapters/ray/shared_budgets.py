"""Usage and budgets that follow an ask to another process.

A budget stays in the process that set it. The receiver of an ask gets a proxy, which reserves from
that budget for each model call, and reports its total usage to the sender's meter.
"""

import math
from typing import override

from sennit.actors.accounting.budget import Budget, Settle, reserve_usage
from sennit.actors.accounting.meter import Meter
from sennit.actors.content.usage import Usage

from .requests import BudgetScope, RemoteEnvelope
from .rpc import Connection, Release


def export_meter(connection: Connection, request_id: int, meter: Meter) -> BudgetScope:
    """Let the receiver of a request charge `meter`, and return what kind of budgets it has."""
    connection.get_state(_ExportedMeters).meters[request_id] = Meter(meter)
    if not meter.budgets:
        return "usage"
    return "tokens" if all(budget.usd is None for budget in meter.budgets) else "usd"


def import_meter(connection: Connection, envelope: RemoteEnvelope) -> Meter:
    """Return a meter that has the sender's budgets, and is added to the sender's when it closes."""
    meter = Meter(_RemoteMeter(connection, envelope.request_id))
    if envelope.budget_scope != "usage":
        meter.budgets = (_RemoteBudget(connection, envelope),)
    return meter


class _ExportedMeters:
    def __init__(self) -> None:
        self.meters: dict[int, Meter] = {}

    def handle_disconnect(self) -> None:
        while self.meters:
            self.meters.popitem()[1].close()


class _RemoteMeter(Meter):
    def __init__(self, connection: Connection, request_id: int) -> None:
        super().__init__()
        self._connection, self._request_id = connection, request_id

    @override
    def charge_usage(self, usage: Usage) -> None:
        self._connection.post_frame(_charge_on_sender, self._request_id, usage)


class _RemoteBudget(Budget):
    def __init__(self, connection: Connection, envelope: RemoteEnvelope) -> None:
        super().__init__(usd=math.inf)
        if envelope.budget_scope != "usd":
            self.usd = None  # Any limit in dollars rejects a model that has no price.
        self._connection, self._envelope = connection, envelope

    @override
    async def prepare_reservation(self, max_usage: Usage) -> Settle:
        request_id = self._envelope.request_id
        return await self._connection.acquire_resource(_reserve_on_sender, request_id, max_usage)

    @override
    def carry_over(self, usage: Usage) -> None:
        if not self._envelope.retry_count:  # On a retry, the sender has already charged the calls.
            self._connection.post_frame(_carry_over_on_sender, self._envelope.request_id, usage)


async def _reserve_on_sender(connection: Connection, request_id: int, max_usage: Usage) -> Release:
    budgets = connection.get_state(_ExportedMeters).meters[request_id].budgets
    reservation = await reserve_usage(budgets, max_usage)
    # The usage of a dead worker's call is unknown, so it is charged at `max_usage`.
    return lambda usage=max_usage: reservation.settle_usage(usage)


def _carry_over_on_sender(connection: Connection, request_id: int, usage: Usage) -> None:
    for budget in connection.get_state(_ExportedMeters).meters[request_id].budgets:
        budget.carry_over(usage)


def _charge_on_sender(connection: Connection, request_id: int, usage: Usage) -> None:
    if (meter := connection.get_state(_ExportedMeters).meters.pop(request_id, None)) is not None:
        if usage.calls:
            meter.charge_usage(usage)
        meter.close()
