from itertools import count

import msgspec
import pytest

from sennit.actors import Agent, BadRequest, tool
from sennit.adapters.testing import Scripted, calls, check_restarts

pytestmark = pytest.mark.virtual_clock


def create_response(request):
    last = request.messages[-1]
    return last.text if last.role == "tool" else calls(last.text, order_id=7)


class Account(msgspec.Struct):
    order_ids: list[int] = []


class Shop(Agent):
    state: Account

    def __init__(self):
        self.model = Scripted(create_response)
        self.last_order_id = None

    @tool(approval=True)
    async def refund(self, order_id: int) -> str:
        self.state.order_ids.append(order_id)
        return "refunded"

    @tool(idempotent=True)
    async def select(self, order_id: int) -> str:
        self.last_order_id = order_id
        return "selected"

    async def return_attribute(self) -> int | None:
        await self.chat("select")
        return self.last_order_id

    async def store_attribute(self) -> None:
        await self.chat("select")
        self.state.order_ids.append(self.last_order_id or 0)

    async def branch_on_attribute(self) -> None:
        await self.chat("select")
        if self.last_order_id is None:
            await self.chat("select")

    async def require_attribute(self) -> int:
        await self.chat("select")
        return self.last_order_id + 1


@pytest.mark.parametrize("tool_name", ["refund", "select"])
async def test_repeatable_turn_passes(tool_name, caplog):
    await check_restarts(Shop, Shop.chat, text=tool_name)

    assert caplog.text == ""


@pytest.mark.parametrize(
    ("method", "expected_parts"),
    [
        (Shop.return_attribute, {"result"}),
        (Shop.store_attribute, {"state"}),
        (Shop.branch_on_attribute, {"messages", "usage"}),
    ],
)
async def test_differences_are_reported_by_part(method, expected_parts):
    with pytest.raises(AssertionError, match=r"^After a restart at step \d+:\n") as raised:
        await check_restarts(Shop, method)

    lines = str(raised.value).splitlines()
    assert {line.split(":")[0].strip() for line in lines if line.startswith(" ")} == expected_parts


async def test_failure_after_restart_is_reported_as_result():
    with pytest.raises(AssertionError, match="result: expected 8, got TypeError"):
        await check_restarts(Shop, Shop.require_attribute)


async def test_turn_that_varies_without_restart_is_reported():
    numbers = count()

    class Counter(Agent):
        async def get_number(self) -> int:
            return next(numbers)

    with pytest.raises(AssertionError, match="uninterrupted runs differ:\n  result: expected 0"):
        await check_restarts(Counter, Counter.get_number)


async def test_error_of_uninterrupted_turn_is_raised():
    def create_shop():
        shop = Shop()
        shop.model = Scripted(BadRequest("No such model."))
        return shop

    with pytest.raises(BadRequest, match="No such model"):
        await check_restarts(create_shop, Shop.chat, "refund")
