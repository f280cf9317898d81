"""Keyed runs: replay, re-execution and divergence detection."""

import asyncio
import itertools
import random
import time
from collections import Counter
from dataclasses import dataclass
from functools import partial

import pytest

from sennit.actors import (
    Aggregate,
    BudgetExceeded,
    Fallback,
    InvalidOutput,
    L,
    Propose,
    Shuffle,
    Strand,
    Unavailable,
    run,
)
from sennit.adapters.testing import Scripted
from sennit.runtime import Actor, Diverged

from .harness import Shop, get_texts


async def send_prompt(text):
    await L.user(text)
    return await L.assistant()


@pytest.fixture
def run_attempt(harness):
    """Return a function that attempts the run in a new runtime, cancelling at any `step_name`."""

    async def run_attempt(definition, step_name=None, model=harness.model):
        async with harness.open_runtime():
            awaitable = L.run(definition, model=model, key="run")
            return await (
                awaitable if step_name is None else harness.cancel_at_step(awaitable, step_name)
            )

    return run_attempt


def enable_charge_tool(harness):
    async def charge(order: str):
        await harness.run_step(f"charge {order}")
        return f"charged {order}"

    return L.tool(charge)


async def test_only_in_flight_calls_are_repeated_in_any_fork_completion_order(harness, run_attempt):
    async def run_branch(name, delay):
        await asyncio.sleep(delay)
        return [await send_prompt(f"{name}{index}") for index in range(2)]

    async def main(delays):
        replies = await L.all(
            [run_branch(*arguments) for arguments in zip("ab", delays, strict=True)]
        )
        return replies, await send_prompt("last"), (await L.usage()).calls

    await run_attempt(main((0, 0.01)), step_name="model last")
    expected = [["re a0", "re a1"], ["re b0", "re b1"]], "re last", 5
    assert await run_attempt(main((0.01, 0))) == await run_attempt(main((0, 0))) == expected
    assert sorted(harness.read_log()) == [
        f"model {text}" for text in ["a0", "a1", "b0", "b1", "last", "last"]
    ]


async def test_identical_sibling_calls_remain_distinct_samples(run_attempt):
    numbers = itertools.count()
    model = Scripted(lambda _: str(next(numbers)))
    results = [
        await run_attempt(L.all([send_prompt("same") for _ in range(5)]), model=model) for _ in "12"
    ]
    assert results[0] == results[1] and len(set(results[0])) == len(model.requests) == 5


async def test_changed_prompt_or_model_invalidates_recorded_reply(harness, run_attempt):
    async def main(system_prompt):
        unchanged_reply = await L.strand(send_prompt("kept"))
        await L.system(system_prompt)
        return unchanged_reply, await send_prompt("asked")

    for system_prompt in "Old.", "New.", "New.":
        await run_attempt(main(system_prompt))
    assert harness.read_log() == ["model kept", "model asked", "model asked"]
    other_model = Scripted("other", name="other", repeat=True)
    assert await run_attempt(main("New."), model=other_model) == ("other", "other")


@pytest.mark.parametrize("change", ["prompt", "branch", "step added", "fork added", "step removed"])
async def test_replay_that_diverges_before_recorded_tool_call_raises(harness, run_attempt, change):
    async def main(change=None):
        await enable_charge_tool(harness)
        if change == "step added":
            await send_prompt("extra")
        if change == "fork added":
            await L.strand(send_prompt("extra"))
        await L.all([send_prompt("one"), send_prompt("other" if change == "branch" else "two")])
        if change != "step removed":
            await send_prompt("changed" if change == "prompt" else "three")
        return await send_prompt("charge a")

    await run_attempt(main())
    with pytest.raises(Diverged, match="use a new key"):
        await run_attempt(main(change))
    assert await run_attempt(main()) == "re charged a"
    assert harness.read_log("charge") == ["charge a"]


async def test_interrupted_tool_has_unknown_outcome_unless_idempotent(harness, run_attempt):
    async def main():
        await enable_charge_tool(harness)
        await L.tool(Shop(harness).ship)
        return await send_prompt("charge a"), await send_prompt("ship b")

    await run_attempt(main, step_name="charge a")
    await run_attempt(main, step_name="ship b")
    charged, shipped = await run_attempt(main)
    assert "outcome is unknown" in charged and shipped == "re shipped b"
    assert harness.read_log("charge") == ["charge a"]
    first_key, second_key = harness.read_log("key")
    assert first_key == second_key


async def test_once_reuses_idempotency_key_until_recorded_then_is_skipped(harness, run_attempt):
    async def send_payment(name):
        harness.log_line(f"key {name} {await L.idempotency_key()}")
        await harness.run_step(f"pay {name}")
        await enable_charge_tool(harness)
        await send_prompt(f"charge {name}")
        return random.random()

    async def main():
        return await L.once(send_payment("a")), await asyncio.gather(
            L.once(send_payment("b")), L.once(send_payment("c"))
        )

    await run_attempt(main, step_name="pay a")
    await run_attempt(main, step_name="model charged a")
    assert await run_attempt(main) == await run_attempt(main)
    assert (len(harness.read_log("key")), len(set(harness.read_log("key")))) == (5, 3)
    assert sorted(harness.read_log("charge")) == ["charge a", "charge b", "charge c"]

    async with harness.open_runtime() as rt:
        assert [key async for key in rt.stored.keys(None)] == ["run"]
        assert await rt.stored.delete_run("run")
    await run_attempt(main)
    assert len({line.split()[-1] for line in harness.read_log("key")}) == 6


async def test_caught_once_failure_is_replayed(harness, run_attempt):
    async def main():
        await enable_charge_tool(harness)
        outcome = await L.catch(L.once(harness.run_step("pay")))
        return await send_prompt(f"charge {outcome.rejected}")

    harness.inject_failure("pay", ConnectionError("refused"))
    assert await run_attempt(main) == await run_attempt(main) == "re charged refused"
    assert harness.read_log("pay") == ["pay"]


async def test_race_winner_is_replayed(harness, run_attempt):
    async def main():
        return await L.race([send_prompt("slow"), send_prompt("quick")])

    harness.block_step("model slow")
    assert await run_attempt(main) == await run_attempt(main) == "re quick"
    assert harness.read_log() == ["model slow", "model quick"]


async def test_each_replays_results_in_recorded_order(harness, run_attempt):
    async def process_item(number):
        await asyncio.sleep(random.random() / 1000)
        return await send_prompt(str(number))

    async def main(replies):
        async for reply in L.each(map(process_item, range(300)), limit=8):
            replies.append(reply)

    orders = [], [], []
    await run_attempt(main(orders[0]), step_name="model 280")
    for order in orders[1:]:
        await run_attempt(main(order))
    assert orders[1] == orders[2] and orders[1][: len(orders[0])] == orders[0]
    assert len(set(orders[1])) == 300 < len(harness.read_log()) <= 308


@pytest.mark.parametrize("options", [{"quorum": 2}, {"deadline": 0.3}, {"hedge": 0.02}])
async def test_pipeline_replays_completed_calls_and_shuffle_seed(harness, options):
    numbers = itertools.count()

    async def generate_reply(request):
        if (number := next(numbers)) == 0:
            await asyncio.Event().wait()
        return f"answer {number}"

    model = Scripted(generate_reply)
    steps = [Propose([model] * 6, **options), Shuffle(), Aggregate(harness.model)]
    outcomes = []
    for _ in range(2):
        async with harness.open_runtime():
            result, history = await run(steps, "Why?", key="run")
        cancellations = [call.get("cancelled") for call in history[0]["llm_calls"]]
        outcomes.append(
            (result, cancellations, len(model.requests), len(harness.read_log("model")))
        )
    assert outcomes[0] == outcomes[1] and outcomes[0][1][0] is not None


async def test_received_values_are_replayed_in_recorded_order(harness, run_attempt):
    async def send_value(ref, value, is_first, first_sent):
        if not is_first:
            await first_sent.wait()
        await ref.tell(Strand.send, value)
        first_sent.set()

    strand_refs = asyncio.Queue()

    async def main(first_value):
        own_ref, first_sent = await L.ref(), asyncio.Event()
        strand_refs.put_nowait(own_ref)
        first = await L.receive()
        for value in "ab":
            await L.spawn(send_value(own_ref, value, value == first_value, first_sent))
        return first, await L.receive(), await L.receive()

    run_task = asyncio.create_task(run_attempt(main("b")))
    await (await strand_refs.get()).tell(Strand.send, {"from": "outside"})
    assert await run_task == await run_attempt(main("a")) == ({"from": "outside"}, "b", "a")


async def test_value_sent_by_skipped_step_is_still_received(run_attempt):
    async def main():
        own_ref = await L.ref()
        await L.once(lambda: own_ref.tell(Strand.send, "from once"))
        await own_ref.tell(Strand.send, "direct")
        await own_ref.tell(Strand.send, object)
        return [await L.receive() for _ in range(3)]

    assert await run_attempt(main) == await run_attempt(main) == ["from once", "direct", object]


async def test_replay_resends_messages_only_to_actors_spawned_in_the_run(harness):
    class Accumulator(Actor):
        total = 0

        async def add_amount(self, amount: int) -> int:
            self.total += amount
            return self.total

    async def main(rt):
        keyed_ref, spawned_ref = rt.get(Accumulator, "k"), await rt.spawn(Accumulator)
        await keyed_ref.tell(Accumulator.add_amount, 1)
        await spawned_ref.tell(Accumulator.add_amount, 1)
        totals = (
            await keyed_ref.ask(Accumulator.add_amount, 2),
            await spawned_ref.ask(Accumulator.add_amount, 2),
        )
        return totals, await rt.get(Shop, "k").ask(Shop.chat, "charge a")

    async with harness.open_runtime() as rt:
        await harness.cancel_at_step(L.run(main(rt), key="run"), step_name="model charged a")
        for _ in range(2):
            assert await L.run(main(rt), key="run") == ((3, 3), "re charged a")
        assert await rt.get(Accumulator, "k").ask(Accumulator.add_amount, 0) == 3
        assert await get_texts(rt.get(Shop, "k")) == ["charge a", "charged a", "re charged a"]


async def test_streamed_reply_is_replayed_as_text(harness, run_attempt):
    async def main():
        await L.user("hello there")
        return "".join([text async for text in L.stream()]), await send_prompt("next")

    assert await run_attempt(main) == await run_attempt(main) == ("re hello there", "re next")
    assert len(harness.read_log()) == 2


async def test_budget_usage_persists_across_attempts(harness, run_attempt):
    async def call_model(number):
        await L.user(f"{number:03}")
        return await L.assistant(max_tokens=10)

    async def main(tokens):
        budget = await L.budget(tokens=tokens)
        for number in range(10):
            await L.strand(call_model(number))
        return budget.spent_tokens

    with pytest.raises(BudgetExceeded):
        await run_attempt(main(120))
    call_count = len(harness.read_log())
    with pytest.raises(BudgetExceeded):
        await run_attempt(main(120))
    assert 0 < call_count == len(harness.read_log()) < 10
    assert await run_attempt(main(1000)) == await L.run(main(1000), model=harness.model)


async def test_failure_is_replayed_unless_it_failed_the_run_or_is_cleared(harness, run_attempt):
    async def main():
        return (await L.catch(send_prompt("caught"))).ok, await send_prompt("fatal")

    harness.inject_failure("model fatal", Unavailable("down"))
    with pytest.raises(Unavailable):
        await run_attempt(main)
    assert await run_attempt(main) == (True, "re fatal")

    async with harness.open_runtime() as rt:
        await rt.stored.delete_run("run")
        harness.inject_failure("model caught", Unavailable("down"))
        assert await run_attempt(main) == await run_attempt(main) == (False, "re fatal")
        assert await rt.stored.retry_failures("run")
    assert await run_attempt(main) == (True, "re fatal")


async def test_run_that_failed_after_tool_call_retries_only_the_failed_call(harness, run_attempt):
    model = Fallback(harness.model, Scripted(lambda request: harness.model.complete(request)))

    async def main():
        await enable_charge_tool(harness)
        await send_prompt("one")
        await L.focus(harness.model)
        return await send_prompt("charge a")

    harness.inject_failure("model one", Unavailable("down"))
    harness.inject_failure("model charged a", Unavailable("down"))
    with pytest.raises(Unavailable):
        await run_attempt(main, model=model)
    initial_log = harness.read_log()
    assert await run_attempt(main, model=model) == "re charged a"
    assert harness.read_log() == [*initial_log, "model charged a"]


async def test_run_that_failed_with_invalid_output_calls_model_again(run_attempt):
    model = Scripted("no", "no", "no", '{"value": 7}')

    async def main():
        await L.user("How many?")
        return await L.integer()

    with pytest.raises(InvalidOutput):
        await run_attempt(main, model=model)
    assert await run_attempt(main, model=model) == 7


async def test_runs_with_same_key_are_mutually_exclusive(harness):
    async with harness.open_runtime() as first_runtime, harness.open_runtime() as second_runtime:
        start_run = partial(L.run, model=harness.model, key="run")
        results = await asyncio.gather(
            *(
                start_run(send_prompt("hi"), runtime=rt)
                for rt in (first_runtime, second_runtime, first_runtime)
            )
        )
    assert (results, harness.read_log()) == (["re hi"] * 3, ["model hi"])


def test_storage_works_under_uvloop(harness):
    uvloop = pytest.importorskip("uvloop")

    async def main():
        async with harness.open_runtime() as rt:
            await rt.get(Shop, "k").with_id("x").tell(Shop.chat, "charge a")
            return await L.run(send_prompt("hi"), model=harness.model, key="run"), await get_texts(
                rt.get(Shop, "k")
            )

    assert uvloop.run(main()) == uvloop.run(main())
    assert len(harness.read_log("model")) == 3


async def fetch_row_id(row):
    return row["id"]


@pytest.mark.parametrize(
    "make_definition",
    [fetch_row_id, lambda row: partial(fetch_row_id, row), lambda row: lambda: fetch_row_id(row)],
)
async def test_once_does_not_replay_record_for_different_arguments(run_attempt, make_definition):
    def main(row_ids):
        return L.all([L.once(make_definition({"id": row_id})) for row_id in row_ids])

    assert await run_attempt(main("ab")) == ["a", "b"]
    assert await run_attempt(main("abc")) == ["a", "b", "c"]
    with pytest.raises(Diverged, match="order of inputs"):
        await run_attempt(main("zab"))


async def test_once_fingerprint_ignores_self_and_closure_variables(run_attempt):
    @dataclass
    class Job:
        payment_count: int = 0

        async def send_payment(self, order):
            self.payment_count += 1

    async def main(job):
        start_time, metrics = time.monotonic(), Counter()

        async def record_elapsed_time():
            metrics["seconds"] += time.monotonic() - start_time

        for order in range(3):
            await L.once(job.send_payment(order))
            await L.once(record_elapsed_time)
        return job.payment_count

    assert [await run_attempt(main(Job())) for _ in range(2)] == [3, 0]
