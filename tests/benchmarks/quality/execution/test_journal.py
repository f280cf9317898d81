"""Resuming an evaluation from its journal."""

import asyncio
from functools import partial

import pytest

from sennit.actors import (
    Aggregate,
    Message,
    Pipeline,
    Price,
    Propose,
    Reply,
    Usage,
)
from sennit.adapters import OpenAIChat, SQLite
from sennit.adapters.testing import FakeProvider, Stall, Status
from sennit.benchmarks import Item, Judge, evaluate
from sennit.benchmarks.quality import run_attempt
from sennit.runtime import Runtime

ITEMS = [Item(f"Question {n}?", "yes") for n in range(4)]


@pytest.fixture
def evaluate_with_journal(tmp_path):
    async def evaluate_with_journal(*arguments, **options):
        async with Runtime(store=SQLite(tmp_path / "eval.db")):
            return await evaluate(*arguments, **options)

    return evaluate_with_journal


class MockServer:
    """Replies "yes", except to the requests whose 1-based numbers are in `overrides`."""

    def __init__(self):
        self.overrides = {}
        self.request_stalled = asyncio.Event()
        self.provider = FakeProvider(self.respond)
        self.request_count = 0

    def respond(self, request):
        self.request_count += 1
        if isinstance(answer := self.overrides.get(self.request_count, "yes"), Stall):
            self.request_stalled.set()
        return '{"reasoning": "", "correct": true}' if request.model == "judge" else answer

    def create_model(self, name="m", **options):
        return OpenAIChat(name, base_url=self.provider.url, retries=0, **options)

    async def cancel_at_request(self, evaluation, request_number):
        self.overrides[request_number] = Stall()
        task = asyncio.create_task(evaluation)
        await self.request_stalled.wait()
        task.cancel()
        await asyncio.wait([task])


@pytest.fixture
async def server():
    async with (server := MockServer()).provider:
        yield server


async def test_interrupted_evaluation_repeats_only_unfinished_call(server, evaluate_with_journal):
    await server.cancel_at_request(
        evaluate_with_journal({"m": server.create_model()}, ITEMS, concurrency=1), request_number=4
    )

    summary = (await evaluate_with_journal({"m": server.create_model()}, ITEMS)).models["m"]

    assert server.request_count == 4 + 1
    assert (summary.correct, summary.usage.calls, summary.usage.out_tokens) == (4, 4, 4)


async def test_repeats_are_called_separately_and_then_cached(server, evaluate_with_journal):
    def run_evaluation():
        return evaluate_with_journal(
            {"mix": Pipeline([Propose([server.create_model()] * 3)])}, ITEMS[:1], repeats=3
        )

    first = await run_evaluation()
    assert server.request_count == 9
    second = await run_evaluation()
    assert server.request_count == 9
    assert second.models == first.models
    assert second.models["mix"].p50 > 0


async def test_interrupted_pipeline_keeps_completed_calls_and_has_no_latency(
    server, evaluate_with_journal
):
    models = {
        "mix": Pipeline([Propose([server.create_model()] * 2), Aggregate(server.create_model())])
    }
    await server.cancel_at_request(evaluate_with_journal(models, ITEMS[:1]), request_number=3)

    summary = (await evaluate_with_journal(models, ITEMS[:1])).models["mix"]

    assert server.request_count == 3 + 1
    assert [step.usage.out_tokens for step in summary.steps] == [2, 1]
    assert (summary.usage.out_tokens, summary.p50) == (3, None)


async def test_only_new_or_changed_attempts_call_model(server, evaluate_with_journal):
    a, b = server.create_model("a"), server.create_model("b")

    async def count_requests(*arguments, **options):
        initial_count = server.request_count
        await evaluate_with_journal(*arguments, **options)
        return server.request_count - initial_count

    assert await count_requests({"a": a}, ITEMS, limit=3) == 3
    assert await count_requests({"a": a}, ITEMS) == 1
    assert await count_requests({"b": b, "a": a}, ITEMS) == 4
    assert await count_requests({"a": a}, [*reversed(ITEMS), ITEMS[0]], "contains") == 1
    assert await count_requests({"a": a}, ITEMS, Judge(server.create_model("judge"))) == 4
    assert await count_requests({"a": a}, ITEMS, Judge(server.create_model("judge"))) == 0
    assert (
        await count_requests({"a": a}, ITEMS, Judge(server.create_model("judge"), "Be kind.")) == 4
    )
    assert (
        await count_requests({"a": server.create_model("a", api_key="new", timeout=5)}, ITEMS) == 0
    )
    assert await count_requests({"a": server.create_model("a", extra={"top_p": 0.5})}, ITEMS) == 4
    assert (
        await count_requests(
            {"a": a}, ITEMS, runner=partial(run_attempt, remote_runner=run_attempt)
        )
        == 0
    )
    assert await count_requests({"a": a}, ITEMS, system="Be brief.") == 4
    assert await count_requests({"a": a}, ITEMS, fresh=True) == 4
    assert await count_requests({"a": a, "b": b}, ITEMS) == 0


async def test_interrupted_fresh_run_resumes_without_stale_answers(server, evaluate_with_journal):
    run_evaluation = partial(
        evaluate_with_journal, {"m": server.create_model()}, ITEMS, concurrency=1
    )
    await run_evaluation()
    server.overrides = dict.fromkeys(range(5, 10), "no")
    await server.cancel_at_request(run_evaluation(fresh=True), request_number=6)

    assert (await run_evaluation()).models["m"].correct == 0


async def test_fresh_run_deletes_judgments_of_its_candidates_only(server, evaluate_with_journal):
    a, b, judge = (
        {"a": server.create_model("a")},
        {"b": server.create_model("b")},
        Judge(server.create_model("judge")),
    )
    await evaluate_with_journal(a | b, ITEMS, judge)

    await evaluate_with_journal(a, ITEMS, judge, fresh=True)
    await evaluate_with_journal(a | b, ITEMS, judge)

    assert server.request_count == 16 + 8


async def test_outage_is_retried_but_refusal_is_not(server, evaluate_with_journal):
    server.overrides = {1: Status(503), 2: Reply(Message("assistant", "No."), stop="refusal")}
    run_evaluation = partial(evaluate_with_journal, {"m": server.create_model()}, ITEMS)

    assert (await run_evaluation()).models["m"].errors == 2
    assert (await run_evaluation()).models["m"].errors == 1
    assert server.request_count == 4 + 1


async def test_outage_inside_pipeline_repeats_only_failed_call(server, evaluate_with_journal):
    server.overrides = {3: Status(503)}
    mix = Pipeline([Propose([server.create_model()] * 2), Aggregate(server.create_model())])

    first = (await evaluate_with_journal({"mix": mix}, ITEMS[:1])).models["mix"]
    assert first.failed_calls == 1
    assert "An inner call: Unavailable" in first.list_warnings()[-1]
    assert (await evaluate_with_journal({"mix": mix}, ITEMS[:1])).models["mix"].failed_calls == 0
    assert server.request_count == 3 + 1


async def test_budget_persists_across_restarts_and_can_be_raised(server, evaluate_with_journal):
    model = server.create_model(price=Price(0, 1e6))  # $1 per call.
    run_evaluation = partial(evaluate_with_journal, {"m": model}, ITEMS, max_tokens=1)

    assert (await run_evaluation(budget_usd=2)).items == 2
    assert (await run_evaluation(budget_usd=2)).items == 2
    assert (await run_evaluation(budget_usd=3)).items == 3
    assert (await run_evaluation(budget_usd=4)).stopped is None
    assert server.request_count == 4


async def test_answer_truncated_by_budget_is_retried_without_budget(server, evaluate_with_journal):
    server.overrides = {1: Reply(Message("assistant", "ye"), Usage(1, 4096), "length")}
    run_evaluation = partial(evaluate_with_journal, {"m": server.create_model()}, ITEMS[:1])

    assert (await run_evaluation(budget_tokens=10_000)).models["m"].errors == 1
    assert (await run_evaluation()).models["m"].errors == 0
