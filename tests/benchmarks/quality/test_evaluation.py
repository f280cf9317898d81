"""`evaluate`: accounting, latency, sampling, budgets and custom runners."""

import asyncio
import itertools
import json
import pickle

import pytest
from msgspec.structs import replace

from sennit.actors import (
    Agent,
    Aggregate,
    BudgetExceeded,
    Majority,
    Message,
    Pipeline,
    Price,
    Propose,
    Refine,
    Repeat,
    Reply,
    Shuffle,
    Unavailable,
    Usage,
)
from sennit.adapters import OpenAIChat
from sennit.adapters.testing import FakeProvider, Scripted
from sennit.benchmarks import Item, evaluate, read_items
from sennit.benchmarks.quality import run_attempt

ITEMS = [Item(f"Question {n}?", "yes") for n in range(100)]


def create_priced_model(**options):
    reply = Reply(Message("assistant", "yes"), Usage(10, 5))
    return Scripted(reply, repeat=True, price=Price(1000, 2000), **options)  # $0.02 per call.


async def test_gsm8k_solutions_and_majority_vote_match_published_scores(data_directory):
    path = data_directory / "gsm8k" / "model_solutions.jsonl"
    rows = {row["question"]: row for row in map(json.loads, path.read_text().splitlines())}
    names = ["175b_verification", "6b_verification", "175b_finetuning", "6b_finetuning"]

    async with FakeProvider(
        lambda request: rows[request.messages[-1].text][request.model]["solution"]
    ) as provider:
        models = {name: OpenAIChat(name, base_url=provider.url) for name in names}
        models["majority"] = Pipeline([Propose(list(models.values())), Majority("number")])
        report = await evaluate(models, read_items(path, target="ground_truth"), "number")

    assert [summary.correct for summary in report.models.values()] == [170, 118, 113, 71, 173]
    verdicts = {(pair.a, pair.b): pair.better for pair in report.pairs}
    assert verdicts["175b_verification", "majority"] is None
    assert verdicts["175b_finetuning", "6b_finetuning"] == "175b_finetuning"


async def test_failed_attempt_counts_in_accuracy_and_usage():
    model = Scripted("yes", Unavailable("Down.", text="yes", usage=Usage(1000, 0)))

    summary = (await evaluate({"m": model}, ITEMS[:2])).models["m"]

    assert (summary.accuracy.value, summary.errors) == (0.5, 1)
    assert summary.usage.in_tokens > 1000
    assert "Unavailable: Down." in summary.list_warnings()[-1]


async def test_inner_calls_count_once_under_outermost_step():
    model = create_priced_model()
    inner = Pipeline([Propose([model, model]), Aggregate(model)])
    mix = Pipeline([Propose([inner, model]), Repeat([Refine([model])], limit=2), Majority()])

    summary = (await evaluate({"mix": mix}, ITEMS[:3])).models["mix"]

    assert [(step.step, step.usage.calls) for step in summary.steps] == [
        ("Propose", 12),
        ("Repeat", 12),
        ("Majority", 0),
    ]
    assert summary.usage.calls == len(model.requests) == 24
    assert summary.usage.usd == pytest.approx(0.48)


@pytest.mark.virtual_clock
async def test_latency_excludes_queue_time(monkeypatch):
    loop, tick_counter = asyncio.get_running_loop(), itertools.count()

    def get_time():  # Strictly increasing, like a real clock.
        return loop.time() + next(tick_counter) * 1e-7

    monkeypatch.setattr("time.time", get_time)
    monkeypatch.setattr("sennit.actors.middleware.events.perf_counter", get_time)
    lock = asyncio.Lock()

    async def respond_serially(request):
        request_time = get_time()
        async with lock:
            queued = get_time() - request_time
            await asyncio.sleep(0.01)
        return Reply(Message("assistant", "yes"), queued=queued)

    class SerialAgent(Agent):
        model = Scripted(respond_serially)

    mix = Pipeline([Propose([SerialAgent] * 3), Aggregate(SerialAgent.model)])
    start_time = get_time()

    report = await evaluate(
        {"model": SerialAgent.model, "agent": SerialAgent, "mix": mix}, ITEMS[:12]
    )

    elapsed = get_time() - start_time
    assert all(0.009 < summary.p50 < elapsed / 5 for summary in report.models.values())
    assert all(0.009 < step.seconds < elapsed / 5 for step in report.models["mix"].steps)
    assert report.models["mix"].p50 > 0.019


async def test_seeded_sample_is_extended_by_higher_limit():
    async def get_item_numbers(**options):
        return {
            round.number
            for round in (await evaluate({"m": create_priced_model()}, ITEMS, **options)).rounds
        }

    assert await get_item_numbers(limit=3) == {1, 2, 3}
    assert await get_item_numbers(limit=5, seed=1) < await get_item_numbers(limit=9, seed=1)
    assert await get_item_numbers(limit=5, seed=1) != await get_item_numbers(limit=5, seed=2)


async def test_seed_makes_shuffle_deterministic_for_each_item():
    mix = Pipeline([Propose([Scripted(text, repeat=True) for text in "ab"]), Shuffle()])

    async def get_replies():
        report = await evaluate({"mix": mix}, ITEMS[:30], seed=7)
        return [round.answers[0].text for round in report.rounds]

    assert (first := await get_replies()) == await get_replies()
    assert set(first) == {"a", "b"}


async def test_exhausted_budget_reports_only_complete_items():
    model = create_priced_model()
    mix = Pipeline([Propose([model] * 3, max_tokens=5), Aggregate(model, max_tokens=5)])

    report = await evaluate({"one": model, "mix": mix}, ITEMS, budget_usd=3, max_tokens=5)

    assert len(model.requests) * 0.02 <= 3
    assert 25 <= report.items <= 30
    assert "budget" in report.stopped
    assert report.models["mix"].usage.calls == 4 * report.items


async def test_budget_error_is_raised_if_no_item_completes():
    with pytest.raises(BudgetExceeded, match="has no price"):
        await evaluate({"m": Scripted("yes")}, ITEMS, budget_usd=1)


async def test_attempt_and_answer_can_be_pickled():
    async def run_with_pickling(attempt):
        runner, attempt = pickle.loads(pickle.dumps((run_attempt, attempt)))
        return pickle.loads(pickle.dumps(replace(await runner(attempt), text="yes")))

    mix = Pipeline([Propose([Scripted("no")])])
    assert (await evaluate({"mix": mix}, ITEMS[:3], runner=run_with_pickling)).models[
        "mix"
    ].correct == 3
