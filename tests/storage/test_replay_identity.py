"""What was approved is what runs, and a step never gets another step's record."""

import asyncio
import dataclasses
import datetime
import decimal
import itertools
import pathlib
import uuid
from contextlib import nullcontext, suppress
from functools import partial
from secrets import token_hex

import pydantic
import pytest

from sennit.actors import L
from sennit.adapters.testing import Scripted
from sennit.runtime import Diverged

from .harness import (
    Shop,
    get_texts,
    run_with_restarts,
    sqlite_only,
    tell_until_suspended,
    wait_until_inbox_drained,
)

pytestmark = [pytest.mark.virtual_clock, sqlite_only]


@pytest.mark.parametrize(
    "method", ["vary_prompt", "vary_in_fork", "vary_in_nested_fork", "vary_earlier"]
)
async def test_approved_call_runs_although_prompt_has_unrecorded_value(harness, method):
    clock = itertools.count()

    class TimestampingShop(Shop):
        async def vary_prompt(self):
            await self.chat(f"refund {next(clock)}")

        async def vary_in_fork(self):
            await L.strand(self.vary_prompt)

        async def vary_in_nested_fork(self):
            await L.all([self.chat("hello"), L.strand(self.vary_prompt)])

        async def vary_earlier(self):
            await self.chat(f"The time is {next(clock)}")
            await self.chat("refund 0")

    await run_with_restarts(harness, TimestampingShop, getattr(TimestampingShop, method))
    assert harness.read_log("refund") == ["refund 0"]
    assert harness.read_log("model refund ") == ["model refund 0"]


async def test_stored_conversation_has_the_prompts_that_the_model_answered(harness):
    clock = itertools.count()

    class TimestampingShop(Shop):
        async def handle(self):
            await self.chat(f"time {next(clock)}")
            await self.chat(f"refund {next(clock)}")

    export = await run_with_restarts(harness, TimestampingShop, TimestampingShop.handle)
    texts = [message["content"] for message in export["messages"] if message.get("content")]
    assert texts == ["time 0", "re time 0", "refund 1", "refunded 1", "re refunded 1"]


class SkippingShop(Shop):
    stored_name = "shop"

    async def chat(self, text: str) -> str:
        return "skipped"


class RecordingShop(Shop):
    stored_name = "shop"

    async def chat(self, text: str) -> str:
        await L.once(self.harness.run_step("once"))
        return await super().chat(text)


@pytest.mark.parametrize("diverging_class", [SkippingShop, RecordingShop])
async def test_divergence_is_reported_to_approver_and_keeps_approval(harness, diverging_class):
    async with harness.open_runtime() as rt:
        [approval] = await tell_until_suspended(rt, Shop, Shop.chat, "refund a")
    async with harness.open_runtime(diverging_class) as rt:
        ref = rt.get(diverging_class, "k")
        for _ in range(2):
            with pytest.raises(Diverged):
                await ref.ask(Shop.approve, approval.id)
            assert await ref.ask(Shop.approvals) == [approval]
    assert harness.read_log() == ["model refund a"]

    async with harness.open_runtime() as rt:
        await rt.get(Shop, "k").ask(Shop.approve, approval.id)
        assert await get_texts(rt.get(Shop, "k")) == ["refund a", "refunded a", "re refunded a"]
    assert harness.read_log("refund") == ["refund a"]


async def test_interrupt_ends_a_diverged_turn(harness):
    async with harness.open_runtime() as rt:
        [approval] = await tell_until_suspended(rt, Shop, Shop.chat, "refund a")
    async with harness.open_runtime(SkippingShop) as rt:
        ref = rt.get(SkippingShop, "k")
        with pytest.raises(Diverged):
            await ref.ask(Shop.approve, approval.id)
        assert await ref.interrupt()
        await wait_until_inbox_drained(rt, cls=SkippingShop)
        assert await ref.ask(Shop.approvals) == []
        assert await ref.ask(SkippingShop.chat, "hello") == "skipped"


async def run_in_task_group(*coroutines):
    async with asyncio.TaskGroup() as group:
        for coroutine in coroutines:
            group.create_task(coroutine)


@pytest.mark.parametrize("run_concurrently", [asyncio.gather, run_in_task_group])
@pytest.mark.parametrize("step", ["ask_model", "call_tool", "run_once", "ask_agent"])
async def test_concurrent_tasks_keep_their_records_in_any_order(harness, step, run_concurrently):
    delays = {"a": iter([0, 1]), "b": iter([1, 0])}

    class GatheringShop(Shop):
        state: dict[str, str] = {}

        async def charge(self, order: str):
            harness.log_line(f"charge {order}")
            return order

        async def judge(self, name):
            await L.user(name)
            await L.user("Verdict?")
            return await L.assistant()

        async def ask_model(self, name):
            return await L.strand(self.judge(name))

        async def call_tool(self, name):
            return await L.strand(self.chat(f"charge {name}"))

        async def run_once(self, name):
            return await L.once(self.charge(name))

        async def ask_agent(self, name):
            return await self.runtime.get(GatheringShop, "other").ask(Shop.chat, name)

        async def process(self, name):
            await asyncio.sleep(next(delays[name]))
            self.state[name] = await getattr(self, step)(name)

        async def handle(self):
            await run_concurrently(self.process("a"), self.process("b"))
            await self.chat("refund c")

    async def reply_with_document(request):
        if request.messages[-1].text != "Verdict?":
            return await original_model.complete(request)
        harness.log_line(f"model {request.messages[-2].text}")
        return request.messages[-2].text

    original_model, harness.model = harness.model, Scripted(reply_with_document)
    state = (await run_with_restarts(harness, GatheringShop, GatheringShop.handle))["state"]
    assert {name: answer[-1] for name, answer in state.items()} == {"a": "a", "b": "b"}
    assert len(harness.read_log()) == len(set(harness.read_log()))


@pytest.mark.parametrize("method", ["gather_closures", "gather_lambdas", "fork_reordered_items"])
async def test_reordered_forks_that_call_tools_get_their_own_answers(harness, method):
    orders = iter(["ab", "ba"])

    class ReorderingShop(Shop):
        state: dict[str, str] = {}

        async def charge(self, order: str):
            harness.log_line(f"charge {order}")
            return order

        async def process_with_closure(self, name):
            async def request_charge():
                return await self.chat(f"charge {name}")

            return await L.strand(request_charge)

        async def gather_closures(self, names):
            return await asyncio.gather(*map(self.process_with_closure, names))

        async def gather_lambdas(self, names):
            def charge_once(name):
                return L.once(lambda: self.chat(f"charge {name}"))

            return await asyncio.gather(*map(charge_once, names))

        async def fork_reordered_items(self, names):
            return await L.all([self.chat(f"charge {name}") for name in names])

        async def handle(self):
            names = next(orders)
            self.state = dict(zip(names, await getattr(self, method)(names), strict=True))
            await self.chat("refund c")

    with suppress(Diverged):
        export = await run_with_restarts(harness, ReorderingShop, ReorderingShop.handle)
        assert export["state"] == {"a": "re a", "b": "re b"}
    assert sorted(harness.read_log("charge")) == ["charge a", "charge b"]


@dataclasses.dataclass
class DataclassRow:
    number: int

    async def pay_with(self, pay):
        return await pay(self)


class PydanticRow(pydantic.BaseModel):
    number: int


class PlainRow:
    def __init__(self, number):
        self.number = number

    def __repr__(self):
        return f"PlainRow({self.number})"


ROW_FACTORIES = {
    "dataclass": DataclassRow,
    "pydantic": lambda number: PydanticRow(number=number),
    "plain object": PlainRow,
    "uuid": lambda number: uuid.UUID(int=number),
    "decimal": decimal.Decimal,
    "date": lambda number: datetime.date(2000, 1, number),
    "path": lambda number: pathlib.Path(str(number)),
    "nested": lambda number: {"rows": [(DataclassRow(number), {b"tag"})]},
}


def define_with_def(pay, row):
    async def pay_row():
        return await pay(row)

    return pay_row


DEFINITION_FACTORIES = {
    "lambda": lambda pay, row: lambda: pay(row),
    "default argument": lambda pay, row: lambda row=row: pay(row),
    "partial": lambda pay, row: partial(pay, row),
    "coroutine": lambda pay, row: pay(row),
    "method": lambda pay, row: row.pay_with(pay),
    "def": define_with_def,
}


@pytest.mark.parametrize(
    ("row_kind", "definition_kind"),
    [(kind, "lambda") for kind in ROW_FACTORIES]
    + [("dataclass", kind) for kind in DEFINITION_FACTORIES if kind != "lambda"],
)
async def test_once_never_returns_the_record_of_another_row(harness, row_kind, definition_kind):
    create_row, define = ROW_FACTORIES[row_kind], DEFINITION_FACTORIES[definition_kind]

    async def pay(row):
        harness.log_line(repr(row))
        return repr(row)

    async def pay_rows(*numbers):
        return [await L.once(define(pay, create_row(number))) for number in numbers]

    first, second = repr(create_row(1)), repr(create_row(2))
    async with harness.open_runtime():
        for _ in range(2):
            assert await L.run(pay_rows(1), key="run") == [first]
        with suppress(Diverged):
            assert await L.run(pay_rows(2, 1), key="run") == [second, first]
    assert harness.read_log(first) == [first]


async def test_task_with_varying_argument_keeps_its_records(harness):
    class TracingShop(Shop):
        async def pay_order(self, order):
            await harness.run_step(f"pay {order}")
            return order

        async def pay_traced(self, order, trace_id):
            await asyncio.sleep(self.delays[order])
            return await L.once(self.pay_order(order))

        async def handle(self):
            self.delays = {"a": 0.02, "b": 0} if harness.read_log("pay") else {"a": 0, "b": 0.02}
            tasks = map(self.pay_traced, "ab", (token_hex(), token_hex()), strict=True)
            harness.log_line(f"paid {await asyncio.gather(*tasks)}")
            await self.chat("refund c")

    await run_with_restarts(harness, TracingShop, TracingShop.handle)
    assert sorted(harness.read_log("pay")) == ["pay a", "pay b"]
    assert harness.read_log("paid") == ["paid ['a', 'b']"] * 2


@pytest.mark.parametrize("later_questions", [("size", "colour"), ("weight", "colour", "size")])
async def test_inference_never_gets_the_reply_to_another_question(harness, later_questions):
    class SurveyShop(Shop):
        async def handle(self):
            questions = later_questions if harness.read_log("answers") else ("colour", "size")
            answers = {question: await self.chat(question) for question in questions}
            harness.log_line(f"answers {all(f're {q}' == a for q, a in answers.items())}")
            await self.chat("refund a")

    async with harness.open_runtime(SurveyShop) as rt:
        [approval] = await tell_until_suspended(rt, SurveyShop, SurveyShop.handle)
        ref, is_extended = rt.get(SurveyShop, "k"), len(later_questions) > 2
        with pytest.raises(Diverged) if is_extended else nullcontext():
            await ref.ask(Shop.approve, approval.id)
        await ref.ask(Shop.messages)
    assert set(harness.read_log("answers")) == {"answers True"}
    assert harness.read_log("refund") == ([] if is_extended else ["refund a"])


@pytest.mark.parametrize("uses_closure", [False, True])
async def test_row_inserted_into_concurrent_batch_repeats_no_effect(harness, uses_closure):
    async def pay_row(row):
        harness.log_line(f"pay {row}")

    async def pay_once(row):
        async def pay_captured_row():
            await pay_row(row)

        await L.once(pay_captured_row if uses_closure else pay_row(row))

    async with harness.open_runtime():
        await L.run(lambda: L.all(map(pay_once, [1, 2, 3])), key="batch")
        with pytest.raises(Diverged):
            await L.run(lambda: L.all(map(pay_once, [0, 1, 2, 3])), key="batch")
    assert sorted(harness.read_log("pay")) == ["pay 1", "pay 2", "pay 3"]


@pytest.mark.parametrize("is_added", [False, True])
async def test_inference_added_or_removed_before_approval_runs_no_tool(harness, is_added):
    class ChangingShop(Shop):
        async def handle(self):
            if bool(harness.read_log("model refund")) == is_added:
                await self.chat("classify")
            await self.chat("refund a")

    async with harness.open_runtime(ChangingShop) as rt:
        [approval] = await tell_until_suspended(rt, ChangingShop, ChangingShop.handle)
        with pytest.raises(Diverged):
            await rt.get(ChangingShop, "k").ask(Shop.approve, approval.id)
        assert await rt.get(ChangingShop, "k").ask(Shop.approvals) == [approval]
    assert harness.read_log("refund") == []
