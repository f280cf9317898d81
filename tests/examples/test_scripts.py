import os
import sys
from pathlib import Path

import anyio

from sennit.adapters.testing import FakeProvider, calls

EXAMPLES_DIRECTORY = Path(__file__).parents[2] / "examples"


async def run_example(file_name, provider, stdin_text=""):
    process = await anyio.run_process(
        [sys.executable, "-W", "error", EXAMPLES_DIRECTORY / file_name, "openai-chat:fake"],
        input=stdin_text.encode() or b"\n",
        env={**os.environ, "OPENAI_BASE_URL": provider.url, "OPENAI_API_KEY": "none"},
    )
    assert process.stderr == b""
    return process.stdout.decode()


def get_last_message(request):
    return request.json["messages"][-1]["content"]


async def test_support_refunds_once_and_only_when_approved():
    def echo_tool_result(request):
        return f"[{get_last_message(request)}]"

    script = [
        calls("order_status", order_id=8),
        echo_tool_result,
        *[calls("refund", order_id=8), echo_tool_result] * 3,
    ]
    async with FakeProvider(*script) as provider:
        stdin_text = "Where is 8?\nRefund\nn\nRefund\ny\nAgain\ny\n\n"
        output = await run_example("support.py", provider, stdin_text)
    for expected in ("[lost in the post]", "not approved", "[refunded]", "[already refunded]"):
        assert output.count(expected) == 1


async def test_planner_collects_worker_reports():
    script = ['{"tasks": ["food", "games"]}', get_last_message, get_last_message, "The plan."]
    async with FakeProvider(*script) as provider:
        assert await run_example("planner.py", provider) == "The plan.\n"
    reports = [message["content"] for message in provider.requests[-1].json["messages"][-3:-1]]
    assert reports == [
        f"Report on {task}:\nDo only this task: {task}" for task in ("food", "games")
    ]


async def test_mixture_prints_answer_and_step_statistics():
    async with FakeProvider("a", "b", "c", "Scattering.") as provider:
        answer, *steps = (await run_example("mixture.py", provider)).splitlines()
    assert (answer, [step.split(":")[0] for step in steps]) == (
        "Scattering.",
        ["Propose", "Aggregate"],
    )
