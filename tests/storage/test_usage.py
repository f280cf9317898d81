"""Each model call is counted once when its turn or run is interrupted and resumed."""

import asyncio

import pytest

from sennit.actors import Agent, BudgetExceeded, L
from sennit.adapters.testing import Scripted
from sennit.runtime import Runtime

from .harness import Shop, wait_until_inbox_drained


class BudgetedShop(Shop):
    stored_name = "shop"
    max_tokens = 10

    async def on_start(self):
        self.budget = await L.budget(tokens=100_000)

    async def get_call_count(self):
        usage = await L.usage()
        assert usage.tokens == self.budget.spent_tokens
        return usage.calls


async def test_suspended_turn_is_charged_once_for_replayed_calls(harness):
    async with harness.open_runtime(BudgetedShop) as rt:
        ref = rt.get(BudgetedShop, "k")
        await ref.tell(Shop.chat, "refund a")
        await wait_until_inbox_drained(rt, cls=BudgetedShop)
        [approval] = await ref.ask(Shop.approvals)
        await ref.ask(Shop.approve, approval.id)
        assert await ref.ask(BudgetedShop.get_call_count) == 2


async def test_cancelled_call_stays_charged_when_message_is_resent(harness):
    async with harness.open_runtime(BudgetedShop) as rt:
        ref = rt.get(BudgetedShop, "k")
        for _ in range(2):
            await harness.cancel_at_step(
                ref.with_id("x").ask(Shop.chat, "charge a"), step_name="model charged a"
            )
        await ref.with_id("x").ask(Shop.chat, "charge a")
        assert await ref.ask(BudgetedShop.get_call_count) == len(harness.read_log("model")) == 4


async def test_budget_removed_from_on_start_no_longer_applies(harness):
    class OneTokenShop(BudgetedShop):
        stored_name = "shop"

        async def on_start(self):
            await L.budget(tokens=1)

    async with harness.open_runtime(OneTokenShop) as rt:
        with pytest.raises(BudgetExceeded):
            await rt.get(OneTokenShop, "k").ask(Shop.chat, "hello")
    async with harness.open_runtime() as rt:
        assert await rt.get(Shop, "k").ask(Shop.chat, "hello") == "re hello"


async def test_replayed_ask_counts_its_recorded_usage(harness):
    async def main(rt):
        await asyncio.gather(*(rt.get(Shop, key).ask(Shop.chat, "charge a") for key in "ab"))
        return await L.usage()

    async with harness.open_runtime() as rt:
        first_usage, replayed_usage = [await L.run(main(rt), key="run") for _ in range(2)]
    assert first_usage == replayed_usage and first_usage.calls == 4


async def test_call_in_flight_during_crash_is_charged_its_maximum_usage(harness, execute_sql):
    async def main():
        await L.budget(tokens=1_500)
        await L.user("hello")
        return await L.assistant(max_tokens=1_000)

    async with harness.open_runtime():
        await harness.run_until_step(L.run(main, model=harness.model, key="run"), "model hello")
        await execute_sql(
            "UPDATE sennit_actors SET holder = NULL"
        )  # Simulate a crash of this process.
        async with harness.open_runtime():
            with pytest.raises(
                BudgetExceeded, match="1,053 tokens for calls that were interrupted"
            ):
                await L.run(main, model=harness.model, key="run")


class MeteredAgent(Agent):
    model = Scripted("ok", repeat=True)

    def __init__(self, harness=None):
        pass

    async def set_budget(self, tokens: int):
        await L.budget(tokens=tokens)


@pytest.mark.parametrize("stored", [True, False])
async def test_keyed_fork_inherits_budget(harness, stored):
    async with harness.open_runtime(MeteredAgent) if stored else Runtime() as rt:
        await rt.get(MeteredAgent, "k").ask(MeteredAgent.set_budget, 10)
        fork_ref = await rt.get(MeteredAgent, "k").ask(MeteredAgent.fork, key="twin")
        with pytest.raises(BudgetExceeded):
            await fork_ref.ask(MeteredAgent.chat, "hello")
        await fork_ref.ask(MeteredAgent.set_budget, 10_000)
        assert await fork_ref.ask(MeteredAgent.chat, "hello") == "ok"


async def test_renamed_method_still_replaces_budget(harness):
    class UpgradedAgent(Agent):
        stored_name = "MeteredAgent"
        model, __init__ = MeteredAgent.model, MeteredAgent.__init__

        async def raise_budget(self, tokens: int):
            await L.budget(tokens=tokens)

    async with harness.open_runtime(MeteredAgent) as rt:
        await rt.get(MeteredAgent, "k").ask(MeteredAgent.set_budget, 10)
    async with harness.open_runtime(UpgradedAgent) as rt:
        with pytest.raises(BudgetExceeded):
            await rt.get(UpgradedAgent, "k").ask(Agent.chat, "hello")
        await rt.get(UpgradedAgent, "k").ask(UpgradedAgent.raise_budget, 10_000)
        assert await rt.get(UpgradedAgent, "k").ask(Agent.chat, "hello") == "ok"
