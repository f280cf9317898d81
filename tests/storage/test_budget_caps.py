"""A stored agent's budget counts every call, whichever method made it and however it ended."""

import asyncio
import signal
from contextlib import suppress

import pytest

from sennit.actors import BudgetExceeded, L, Message, Reply, Usage
from sennit.adapters.testing import Scripted
from sennit.runtime import interleaved

from .harness import Shop, sqlite_only
from .subprocess_targets import kill_current_process


class CappedShop(Shop):
    """Its budget fits two calls."""

    max_tokens = 10_000

    def __init__(self, harness):
        self.harness = harness
        self.model = Scripted(self.generate_reply)

    async def on_start(self):
        await L.budget(tokens=25_000)

    async def generate_reply(self, request):
        await self.harness.run_step("model")
        if request.messages[-1].text == "crash":
            kill_current_process()
        return Reply(Message("assistant", "ok"), Usage(10, 10_000))

    @interleaved
    async def suggest(self, text: str):
        await L.strand(self.chat(text))

    @interleaved
    async def suggest_and_fail(self, text: str):
        await self.suggest(text)
        raise ValueError("failed after the call")


async def call_method(harness, method_name, text):
    async with harness.open_runtime(CappedShop) as rt:
        with suppress(BudgetExceeded, ValueError):
            await rt.get(CappedShop, "k").ask(getattr(CappedShop, method_name), text)


@sqlite_only
@pytest.mark.parametrize("method_name", ["suggest", "suggest_and_fail"])
async def test_interleaved_spending_survives_restart(harness, method_name):
    for _ in range(4):
        await call_method(harness, method_name, "hello")
    assert harness.read_log() == ["model"] * 2


async def test_interleaved_spending_in_another_runtime_is_added_to_a_running_turn(harness):
    async with harness.open_runtime(CappedShop) as rt, harness.open_runtime(CappedShop) as other:
        resume_event = harness.block_step("model")
        await rt.get(CappedShop, "k").tell(Shop.chat, "hello")
        await harness.wait_for_step("model")
        await other.get(CappedShop, "k").ask(CappedShop.suggest, "hello")
        resume_event.set()
        for runtime in rt, other:
            with pytest.raises(BudgetExceeded):
                await runtime.get(CappedShop, "k").ask(Shop.chat, "hello")


@pytest.mark.parametrize("method_name", ["chat", "suggest"])
async def test_call_in_flight_at_a_crash_is_charged(harness, start_process, method_name):
    exit_codes = []
    for _ in range(3):
        child = start_process(call_method, harness, method_name, "crash")
        await asyncio.to_thread(child.join)
        exit_codes.append(child.exitcode)
    assert exit_codes == [-signal.SIGKILL, -signal.SIGKILL, 0]
