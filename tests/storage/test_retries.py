"""An accepted message outlasts an outage, and a read never makes its failure final."""

import asyncio

import aiohttp
import pytest

from sennit.actors import Agent, AuthError, L, ModelTimeout, QuotaExceeded, RateLimited, Unavailable
from sennit.adapters import SQLite
from sennit.adapters.server import listen, make_app
from sennit.adapters.testing import Scripted
from sennit.runtime import Runtime, StoreError

from .harness import (
    Shop,
    get_texts,
    sqlite_only,
    tell_until_suspended,
    wait_until_inbox_drained,
)
from .test_database_failures import simulate_full_disk


class OutageShop(Shop):
    """Fails each model call with `outage`, while that is set."""

    outage = None

    def __init__(self, harness):
        super().__init__(harness)
        self.model = Scripted(self.generate_reply)

    async def generate_reply(self, request):
        return self.outage or await self.harness.model.complete(request)


async def test_tells_are_retried_in_order_without_another_message(harness):
    harness.inject_failure("model one", Unavailable("503"))
    async with harness.open_runtime() as rt:
        ref = rt.get(Shop, "k")
        await ref.tell(Shop.chat, "one")
        await ref.with_id("x").tell(Shop.chat, "two")
        await wait_until_inbox_drained(rt)
        assert await get_texts(ref) == ["one", "re one", "two", "re two"]
    assert harness.read_log() == ["model one", "model one", "model two"]


@sqlite_only
@pytest.mark.parametrize(
    "error_type", [Unavailable, ModelTimeout, RateLimited, AuthError, QuotaExceeded]
)
async def test_outage_fails_asks_but_not_reads_or_accepted_messages(
    harness, monkeypatch, error_type
):
    monkeypatch.setattr(OutageShop, "outage", error_type("outage"))
    async with harness.open_runtime(OutageShop) as rt:
        ref = rt.get(OutageShop, "k")
        await ref.tell(Shop.chat, "one")
        await ref.tell(Shop.chat, "two")
        for _ in range(6):
            with pytest.raises(error_type):
                await ref.ask(Shop.chat, "rejected")
        assert await get_texts(ref) == []
        assert await ref.ask(Shop.peek_counts) == (0, 1)

        monkeypatch.undo()
        await ref.ask(Shop.chat, "three")
        assert (await get_texts(ref))[::2] == ["one", "two", "three"]


async def test_retry_after_restart_does_not_repeat_approved_or_finished_tools(harness):
    harness.inject_failure("model refunded b", Unavailable("503"))
    async with harness.open_runtime() as rt:
        [approval] = await tell_until_suspended(rt, Shop, Shop.chat, "charge a, refund b")
        await rt.get(Shop, "k").ask(Shop.approve, approval.id)
        await harness.wait_for_step("model refunded b")
        await get_texts(rt.get(Shop, "k"))
    async with harness.open_runtime() as rt:
        assert await rt.get(Shop, "k").ask(Shop.get_charge_count) == 1
        assert (await get_texts(rt.get(Shop, "k")))[-1] == "re refunded b"
    assert harness.read_log(("charge", "refund")) == ["charge a", "refund b"]


class NestingShop(Shop):
    async def chat_in_fork(self, text: str):
        await L.all([self.chat("sibling"), self.chat(text)])

    async def chat_in_once(self, text: str):
        await L.once(self.chat(text))

    async def chat_in_task_group(self, text: str):
        async with asyncio.TaskGroup() as group:
            group.create_task(L.strand(self.chat(text)))

    async def ask_child(self, text: str):
        await (await self.spawn(Shop, self.harness)).ask(Shop.chat, text)

    async def ask_stored_agent(self, text: str):
        await self.runtime.get(NestingShop, "other").ask(Shop.chat, text)


@sqlite_only
@pytest.mark.parametrize(
    "method",
    ["chat_in_fork", "chat_in_once", "chat_in_task_group", "ask_child", "ask_stored_agent"],
)
async def test_outage_in_nested_call_is_retried(harness, method):
    harness.inject_failure("model charged a", Unavailable("503"))
    async with harness.open_runtime(NestingShop) as rt:
        await rt.get(NestingShop, "k").tell(getattr(NestingShop, method), "charge a")
        await rt.get(NestingShop, "k").ask(Shop.get_charge_count)
        assert (await rt.stored.export(NestingShop, "k"))["mail"] == []
    assert harness.read_log("charge") == ["charge a"]
    assert harness.read_log("model charged") == ["model charged a"] * 2


async def test_full_disk_does_not_use_up_attempts(harness, store, execute_sql):
    class OversizedShop(Shop):
        async def append_large_message(self):
            self.state.charges += 1
            await L.user("x" * 2**21)

    async with harness.open_runtime(OversizedShop) as rt:
        ref = rt.get(OversizedShop, "k")
        async with simulate_full_disk(store, execute_sql):
            await ref.tell(OversizedShop.append_large_message)
            for _ in range(5):
                with pytest.raises(StoreError):
                    await ref.ask(Shop.get_charge_count)
        assert await ref.ask(Shop.get_charge_count) == 1


async def test_reply_that_a_full_disk_rejects_is_paid_for_once(tmp_path):
    class VerboseAgent(Agent):
        model = Scripted("x" * 2**21, repeat=True)

        def do_nothing(self):
            pass

    store = SQLite(tmp_path / "agents.db")
    async with Runtime(store=store) as rt:
        ref = rt.get(VerboseAgent, "k")
        async with simulate_full_disk(store, None):
            await ref.tell(VerboseAgent.chat, "hello")
            for _ in range(3):
                with pytest.raises(StoreError):
                    await ref.ask(VerboseAgent.do_nothing)
        await ref.ask(VerboseAgent.do_nothing)
        assert len(await ref.ask(VerboseAgent.messages)) == 2
    assert len(VerboseAgent.model.requests) == 1


READS = {
    "messages": lambda rt: rt.get(Shop, "k").ask(Shop.messages),
    "messages with ID": lambda rt: rt.get(Shop, "k").with_id("y").ask(Shop.messages),
    "interleaved": lambda rt: rt.get(Shop, "k").ask(Shop.peek_counts),
    "export": lambda rt: rt.stored.export(Shop, "k"),
}


@sqlite_only
@pytest.mark.parametrize("read", READS)
@pytest.mark.parametrize("failure", ["outage", "cancellation"])
async def test_read_leaves_failed_message_resumable(harness, failure, read):
    async with harness.open_runtime() as rt, harness.open_runtime() as other:
        identified_ref = rt.get(Shop, "k").with_id("x")
        if failure == "outage":
            harness.inject_failure("model charged a", Unavailable("503"))
            with pytest.raises(Unavailable):
                await identified_ref.ask(Shop.chat, "charge a")
        else:
            ask = identified_ref.ask(Shop.chat, "charge a")
            await harness.cancel_at_step(ask, "model charged a")
        for reader in rt, other:
            await READS[read](reader)
        assert await identified_ref.ask(Shop.chat, "charge a") == "re charged a"
        assert await get_texts(rt.get(Shop, "k")) == ["charge a", "charged a", "re charged a"]
    assert harness.read_log("charge") == ["charge a"]


async def test_read_leaves_disconnected_stream_resumable(harness):
    class StreamingShop(Shop):
        async def chat(self, text: str) -> str:
            reply = await super().chat(text)
            await harness.run_step("streamed")
            return reply

    harness.block_step("streamed")
    async with harness.open_runtime(StreamingShop) as rt:
        ref = rt.get(StreamingShop, "k")
        async with ref.with_id("x").stream(Shop.chat, "hello") as stream:
            await anext(aiter(stream))
            await harness.wait_for_step("streamed")
        export = await rt.stored.export(StreamingShop, "k")
        await ref.ask(Shop.messages)
        assert await rt.stored.export(StreamingShop, "k") == export
        assert await ref.with_id("x").ask(Shop.chat, "hello") == "re hello"
        assert await get_texts(ref) == ["hello", "re hello"]


@sqlite_only
async def test_http_get_leaves_idempotency_key_resumable(harness):
    harness.inject_failure("model charged a", Unavailable("503"))
    async with (
        harness.open_runtime(),
        listen(make_app({"shop": Shop}), "127.0.0.1", 0) as base_url,
        aiohttp.ClientSession(headers={"Idempotency-Key": "x"}) as session,
    ):
        url, statuses = f"{base_url.removesuffix('/v1')}/v1/agents/shop/k/messages", []
        for method in "POST", "GET", "POST":
            body = {"content": "charge a"} if method == "POST" else None
            async with session.request(method, url, json=body) as response:
                statuses.append(response.status)
    assert statuses[0] >= 500 and statuses[1:] == [200, 200]
    assert harness.read_log("charge") == ["charge a"]
