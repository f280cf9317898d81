"""An evaluation journal that version 0.1 wrote must supply its answers without a model call.

released_journal.sql is a dump, in store format 1, of what `populate_journal` wrote with that
version. Never regenerate it.
"""

import json
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from sennit.actors import (
    Aggregate,
    L,
    Message,
    Pipeline,
    Price,
    Propose,
    Reply,
    Shuffle,
    Usage,
)
from sennit.adapters import OpenAIChat, SQLite
from sennit.adapters.testing import FakeProvider, Status
from sennit.benchmarks import Item, Judge, Pairwise, evaluate
from sennit.runtime import Runtime

ITEMS = [
    Item("Right?", "yes"),
    Item("Wrong?", "yes", context=(Message("user", "Hi."), Message("assistant", "Hello."))),
    Item("Truncated?", "yes"),
    Item("Refused?", "yes"),
]
PRICE = Price(0, 1e6)  # One dollar for each output token.


def create_reply(text, stop="end"):
    return Reply(Message("assistant", text), Usage(10, 1), stop)


class Harness:
    """A fake provider, adapters for it, and evaluations that share one journal."""

    def __init__(self, journal_path):
        self.journal_path = journal_path
        self.provider = FakeProvider(self.respond)
        self.unavailable_model = None
        self.models = {
            name: OpenAIChat(name, price=PRICE, retries=0)
            for name in ("single", "proposer", "aggregator", "judge")
        }

    def respond(self, request):
        prompt = request.json["messages"][-1]["content"]
        if request.model == self.unavailable_model:
            return Status(503)
        if request.model == "judge" and prompt.startswith("{"):
            case = json.loads(prompt)
            verdict = {"reasoning": "Compared.", "correct": case.get("reply") == "yes"}
            better = "first" if case.get("first") == "yes" else "second"
            preference = {"reasoning": "Compared.", "better": better}
            return create_reply(json.dumps(verdict if "reply" in case else preference))
        replies = {
            "Wrong?": create_reply("no"),
            "Truncated?": create_reply("ye", "length"),
            "Refused?": create_reply("No.", "refusal"),
        }
        default = create_reply("yes")
        return replies.get(prompt, default) if request.model == "single" else default

    async def evaluate(self, names, items, scorer="exact", **options):
        steps = [
            Propose([self.models["proposer"]] * 2, max_tokens=1),
            Shuffle(),
            Aggregate(self.models["aggregator"], max_tokens=1),
        ]
        available = {"single": self.models["single"], "mix": Pipeline(steps)}
        options = {"system": "Be brief.", "temp": 0.5, "max_tokens": 1, "concurrency": 1} | options
        async with Runtime(store=SQLite(self.journal_path)):
            return await evaluate(
                {name: available[name] for name in names}, items, scorer, **options
            )

    async def evaluate_both(self, scorer):
        return await self.evaluate(["single", "mix"], ITEMS, scorer, seed=1)

    async def evaluate_with_budget(self, budget_usd):
        items = [Item(f"Question {index}?", "yes") for index in range(3)]
        return await self.evaluate(["single"], items, budget_usd=budget_usd)

    async def evaluate_outage_item(self):
        return await self.evaluate(["mix"], [Item("Outage?", "yes")], seed=1)


async def populate_journal(harness):
    await harness.evaluate_both(Judge(harness.models["judge"]))
    await harness.evaluate_both(Pairwise(harness.models["judge"]))
    await harness.evaluate_with_budget(2)
    harness.unavailable_model = "aggregator"
    await harness.evaluate_outage_item()
    harness.unavailable_model = None


@pytest.fixture(params=["released", "current"])
async def harness(request, tmp_path, monkeypatch):
    """A `Harness` whose journal was written by the released version or by the current one."""
    harness = Harness(tmp_path / "eval.db")
    async with harness.provider:
        # The cache key includes OPENAI_BASE_URL, and the provider's port varies. An adapter reads
        # the variable only on its first call, so it is replaced afterwards by a constant. That
        # constant is not a URL, so no request can go to another address.
        monkeypatch.setenv("OPENAI_BASE_URL", harness.provider.url)
        monkeypatch.setenv("OPENAI_API_KEY", "test")
        async with Runtime():
            for model in harness.models.values():
                await L.run(L.assistant(), model=model, messages=[Message("user", "Ready?")])
        monkeypatch.setenv("OPENAI_BASE_URL", "invalid://")
        if request.param == "current":
            await populate_journal(harness)
        else:
            dump = Path(__file__).with_name("released_journal.sql").read_text(encoding="utf-8")
            with closing(sqlite3.connect(harness.journal_path)) as connection:
                connection.executescript(f"BEGIN; {dump} COMMIT;")
        harness.provider.requests.clear()
        yield harness


async def test_answers_are_read_from_journal(harness):
    report = await harness.evaluate_both("exact")

    single, mix = report.models["single"], report.models["mix"]
    assert harness.provider.requests == []
    assert [answer.text for answer in report.rounds[1].answers] == ["no", "yes"]
    assert (single.correct, single.cut, single.errors) == (1, 1, 1)
    assert report.rounds[3].answers[0].error.startswith("Refused: ")
    assert (mix.correct, mix.cut, mix.errors) == (4, 0, 0)
    assert (single.usage.usd, mix.usage.usd) == (4, 12)
    assert [(step.step, step.usage.calls) for step in mix.steps] == [
        ("Propose", 8),
        ("Shuffle", 0),
        ("Aggregate", 4),
    ]
    assert single.p50 > 0
    assert mix.p50 > 0


async def test_judge_verdicts_are_read_from_journal(harness):
    report = await harness.evaluate_both(Judge(harness.models["judge"]))

    assert harness.provider.requests == []
    assert (report.models["single"].correct, report.models["mix"].correct) == (1, 4)
    assert report.scorer_usage.calls == 7


async def test_pairwise_preferences_are_read_from_journal(harness):
    report = await harness.evaluate_both(Pairwise(harness.models["judge"]))

    assert harness.provider.requests == []
    assert report.pairs[0].win_rate.value == 0.125
    assert report.scorer_usage.calls == 4


async def test_budget_spending_is_read_from_journal(harness):
    report = await harness.evaluate_with_budget(2)

    assert harness.provider.requests == []
    assert (report.items, report.models["single"].correct) == (2, 2)
    assert report.stopped is not None

    assert (await harness.evaluate_with_budget(3)).items == 3
    assert len(harness.provider.requests) == 1


async def test_unfinished_pipeline_repeats_only_failed_call(harness):
    report = await harness.evaluate_outage_item()

    assert [request.model for request in harness.provider.requests] == ["aggregator"]
    assert (report.models["mix"].correct, report.models["mix"].failed_calls) == (1, 0)
