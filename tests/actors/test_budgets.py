"""Budget enforcement and usage accounting."""

import asyncio

import pytest

from sennit.actors import (
    Agent,
    Aggregate,
    BudgetExceeded,
    CallEnded,
    Conversation,
    Fallback,
    L,
    Message,
    Pipeline,
    Price,
    Propose,
    Reply,
    Request,
    Unavailable,
    Usage,
    call,
    run,
)
from sennit.adapters.testing import Scripted
from sennit.runtime import Actor, Deadlock, SennitError, observe

pytestmark = pytest.mark.virtual_clock

ONE_CENT_PER_TOKEN = Price(input=0, output=10_000)


def make_priced_model(cents, **options):
    reply = Reply(Message("assistant", "ok"), Usage(1, cents))
    return Scripted(reply, repeat=True, price=ONE_CENT_PER_TOKEN, **options)


async def test_concurrent_calls_cannot_exceed_budget():
    in_flight_count, max_in_flight = 0, 0

    async def generate_reply(request):
        nonlocal in_flight_count, max_in_flight
        in_flight_count += 1
        max_in_flight = max(max_in_flight, in_flight_count)
        await asyncio.sleep(1)
        in_flight_count -= 1
        return Reply(Message("assistant", "ok"), Usage(1, 2))

    async def main():
        await L.budget(usd=1)
        results = await L.all([L.catch(L.assistant(max_tokens=10)) for _ in range(100)])
        return results, await L.usage()

    results, usage = await L.run(main, model=Scripted(generate_reply, price=ONE_CENT_PER_TOKEN))
    assert max_in_flight == 10
    assert sum(result.ok for result in results) == 46
    assert sum(isinstance(result.rejected, BudgetExceeded) for result in results) == 54
    assert usage.usd == pytest.approx(0.92)


async def test_unpriced_model_is_rejected_under_usd_budget():
    async def main():
        await L.budget(usd=1)
        await L.assistant()

    with pytest.raises(BudgetExceeded, match="has no price"):
        await L.run(main, model=Scripted())


async def test_default_max_tokens_is_sent_and_charged_when_usage_is_unreported():
    async def main():
        budget = await L.budget(tokens=10_000)
        await L.assistant()
        return budget.spent_tokens, await L.usage()

    model = Scripted(Reply(Message("assistant", "ok")))
    spent_tokens, usage = await L.run(main, model=model)
    assert model.requests[0].max_tokens == usage.out_tokens == 4096
    assert (spent_tokens, usage.estimated) == (usage.tokens, True)


async def test_cancelled_call_is_charged_and_rejected_call_is_not():
    async def main():
        budget = await L.budget(usd=1)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(L.strand(L.assistant(max_tokens=10)), 1)
        await L.focus(Scripted(Unavailable("503"), price=ONE_CENT_PER_TOKEN))
        await L.catch(L.assistant(max_tokens=10))
        return budget.spent_usd

    assert await L.run(main, model=make_priced_model(2, delay=5)) == pytest.approx(0.10)


async def test_timed_out_call_is_charged():
    async def main():
        budget = await L.budget(usd=1)
        await L.catch(L.assistant(max_tokens=10))
        return budget.spent_usd

    assert await L.run(
        main, model=Scripted(TimeoutError(), price=ONE_CENT_PER_TOKEN)
    ) == pytest.approx(0.1)


async def test_budgets_nest_and_end_with_their_block():
    async def exhaust_budget():
        call_count = 0
        while (await L.catch(L.assistant(max_tokens=10))).ok:
            call_count += 1
        return call_count

    async def main():
        await L.budget(usd=0.5)
        with L.budget(usd=0.2):
            inner_call_count = await exhaust_budget()
        with L.budget(usd=100):
            return inner_call_count, await exhaust_budget()

    assert await L.run(main, model=make_priced_model(10)) == (2, 3)


async def test_budget_propagates_to_asks_streams_runs_and_pipelines_but_not_tells(rt):
    model = make_priced_model(1)

    class Worker(Agent):
        pass

    Worker.model, Worker.max_tokens = model, 1

    class Forwarder(Actor):
        async def forward_message(self):
            await rt.get(Worker, "w").ask(Worker.chat, "hi")

    async def main():
        budget = await L.budget(usd=1)
        await rt.get(Forwarder, "m").ask(Forwarder.forward_message)
        await rt.get(Worker, "w").stream(Worker.chat, "hi").result()
        await L.run(L.assistant(max_tokens=1), model=model)
        await run([Propose([model, model], max_tokens=1)], "q")
        await L.focus(Pipeline([Propose([Worker], max_tokens=1), Aggregate(model, max_tokens=1)]))
        await L.user("q")
        await L.assistant()
        await rt.get(Worker, "w").tell(Worker.chat, "not mine")
        await asyncio.sleep(1)
        return budget.spent_usd, await L.usage()

    spent_usd, usage = await L.run(main)
    assert (len(model.requests), usage.calls) == (8, 7)
    assert spent_usd == pytest.approx(usage.usd) == pytest.approx(0.07)


async def test_agent_budget_persists_across_turns(rt):
    class BudgetedAgent(Agent):
        model = make_priced_model(10)
        max_tokens = 10

        async def on_start(self):
            await L.budget(usd=0.25)

        async def get_spent_usd(self):
            return (await L.usage()).usd

    ref = rt.get(BudgetedAgent, "t")
    await ref.ask(BudgetedAgent.chat, "one")
    await (await ref.ask(BudgetedAgent.fork)).ask(BudgetedAgent.chat, "two")
    with pytest.raises(BudgetExceeded):
        await ref.ask(BudgetedAgent.chat, "three")
    assert await ref.ask(BudgetedAgent.get_spent_usd) == pytest.approx(0.10)


async def test_usage_includes_running_children():
    async def run_child():
        await L.assistant()
        await L.receive()

    async def main():
        await L.spawn(run_child)
        await asyncio.sleep(1)
        return (await L.usage()).calls

    assert await L.run(main, model=make_priced_model(1)) == 1


def test_cached_tokens_are_priced_once():
    price = Price(input=1, output=0, cached=0.1)
    assert price.compute_cost(Usage(1000, 0, cached_tokens=900)) == pytest.approx(0.00019)


async def test_fallback_tries_next_model_and_counts_each_call_once():
    async def main():
        return await L.assistant(), await L.usage()

    failing_model = Scripted(Unavailable("down", usage=Usage(0, 3)), price=ONE_CENT_PER_TOKEN)
    text, usage = await L.run(main, model=Fallback(failing_model, make_priced_model(2)))
    assert (text, usage.calls, usage.usd) == ("ok", 2, pytest.approx(0.05))


async def test_fallback_does_not_retry_after_streaming_text():
    async def main():
        return [text async for text in L.stream()]

    with pytest.raises(Unavailable):
        await L.run(
            main, model=Fallback(Scripted(Unavailable("cut", text="half")), make_priced_model(1))
        )


async def test_budget_set_in_each_turn_replaces_the_previous_one(rt):
    class BudgetedAgent(Agent):
        model = make_priced_model(10)
        max_tokens = 10

        async def chat(self, text):
            await L.budget(usd=0.15)
            return await super().chat(text)

    assert [await rt.get(BudgetedAgent, "c").ask(Agent.chat, "hi") for _ in range(3)] == ["ok"] * 3


async def test_budget_applies_to_already_running_child():
    async def run_child():
        await L.receive()
        await L.assistant()

    async def main():
        child_strand = await L.spawn(run_child)
        await L.budget(tokens=0)
        await child_strand.send("go")
        await child_strand

    with pytest.raises(BudgetExceeded):
        await L.run(main, model=make_priced_model(1))


async def test_waiting_for_own_stream_reservation_raises_deadlock():
    async def main():
        await L.budget(tokens=8000)
        async for _ in L.stream():
            await L.strand(L.assistant)

    with pytest.raises(Deadlock, match="Finish reading"):
        await L.run(main, model=Scripted("word " * 1000))


async def test_deep_chain_of_spawned_strands_stops_without_recursion(caplog):
    leaf_reached = asyncio.Event()

    async def spawn_chain(depth):
        if depth:
            await L.spawn(lambda: spawn_chain(depth - 1))
        else:
            await L.assistant()
            leaf_reached.set()
        await asyncio.Event().wait()

    async def start_chain():
        await L.spawn(spawn_chain(2_000))
        await leaf_reached.wait()

    async def main():
        await L.strand(start_chain)
        return (await L.usage()).calls

    assert await L.run(main, model=Scripted("ok")) == 1
    assert caplog.text == ""


async def test_nesting_limit_of_1000_counts_only_active_budgets():
    async def main():
        for _ in range(1_001):
            with L.budget(usd=1):
                pass
        budgets = [await L.budget(usd=1) for _ in range(1_000)]
        with pytest.raises(SennitError, match="1,000 budgets are in force"):
            await L.budget(usd=0)
        await L.assistant(max_tokens=10)
        return {budget.spent_usd for budget in budgets}

    assert await L.run(main, model=make_priced_model(2)) == {0.02}


async def test_call_is_budgeted_when_it_is_awaited():
    async def call_under_later_budget():
        pending_call = call(Scripted("Hi"), Request(Conversation().add(Message("user", "Hi"))))
        with L.budget(tokens=1):
            await pending_call

    with pytest.raises(BudgetExceeded):
        await L.run(call_under_later_budget)


async def test_budget_is_settled_before_call_ended_is_published():
    observed_totals = []

    async def ask_under_budget():
        budget = await L.budget(tokens=100_000)
        async with observe(lambda event: observed_totals.append((event, budget.spent_tokens))):
            await L.strand(L.assistant)
        return budget.spent_tokens

    messages = [Message("user", "Hi")]
    total = await L.run(ask_under_budget, model=Scripted("Hello"), messages=messages)
    assert [spent for event, spent in observed_totals if isinstance(event, CallEnded)] == [total]
    assert total > 0
