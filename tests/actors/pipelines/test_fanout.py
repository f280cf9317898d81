"""Quorums, deadlines and hedged requests."""

import asyncio

import pytest

from sennit.actors import (
    Aggregate,
    Propose,
    Unavailable,
    run,
)
from sennit.adapters.testing import Scripted

pytestmark = pytest.mark.virtual_clock


def create_delayed_model(*delays, text="ok"):
    """Create a model whose successive calls return `text` after these delays in seconds."""
    return Scripted(*(lambda _, delay=delay: asyncio.sleep(delay, text) for delay in delays))


def get_loop_time():
    return asyncio.get_running_loop().time()


def get_call_outcomes(record):
    return [
        call.get("cancelled", "error" if "error" in call else "ok") for call in record["llm_calls"]
    ]


async def test_quorum_counts_successful_calls_and_cancels_pending_calls():
    agents = [
        create_delayed_model(3, text="a"),
        Scripted(Unavailable("x")),
        create_delayed_model(9),
        create_delayed_model(2, text="d"),
    ]
    _, [record] = await run([Propose(agents, quorum=2)], "q")
    assert (get_loop_time(), record["outputs"]) == (3, ["a", "d"])
    assert get_call_outcomes(record) == ["ok", "error", "quorum", "ok"]


async def test_deadline_returns_completed_replies():
    steps = [
        Propose([create_delayed_model(9), create_delayed_model(1)], deadline=2),
        Aggregate(create_delayed_model(9), deadline=1),
    ]
    result, history = await run(steps, "q")
    assert (get_loop_time(), result) == (3, "ok")
    assert [get_call_outcomes(record) for record in history] == [["deadline", "ok"], ["deadline"]]
    assert "deadline" in history[1]["llm_calls"][0]["error"]


async def test_hedge_duplicates_only_pending_calls_and_uses_first_reply():
    agents = [
        create_delayed_model(1, text="a"),
        create_delayed_model(20, 1, text="b"),
        create_delayed_model(4, 20, text="c"),
    ]
    _, [record] = await run([Propose(agents, hedge=2)], "q")
    assert (get_loop_time(), record["outputs"]) == (4, ["a", "b", "c"])
    assert get_call_outcomes(record) == ["ok", "hedge", "ok", "ok", "hedge"]
    assert [call.get("hedge", False) for call in record["llm_calls"]] == [False] * 3 + [True] * 2
