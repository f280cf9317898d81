"""Scripts, clients and stalls do not harm the messages of a healthy worker."""

import asyncio
import sqlite3
from contextlib import AsyncExitStack, asynccontextmanager, closing

import asyncpg
import pytest

from sennit.actors import ApprovalRequested, AuthError, BadRequest, Unavailable, tool
from sennit.adapters import SQLite
from sennit.adapters.testing import Scripted

from .harness import (
    Shop,
    get_texts,
    sqlite_only,
    tell_until_suspended,
    wait_until_inbox_drained,
)


class MisconfiguredShop(Shop):
    """The agent in a process that has no API key."""

    stored_name = "shop"

    def __init__(self, harness):
        self.harness = harness
        self.model = Scripted(self.reject_request)

    def reject_request(self, request):
        self.harness.log_line("unauthorized")
        return AuthError("401")


class SlowShop(Shop):
    stored_name = "shop"

    async def transfer(self, order):
        await self.harness.run_step(f"debit {order}")
        await asyncio.sleep(20)
        self.harness.log_line(f"credit {order}")
        return "transferred"

    async def refund(self, order: str):
        return await self.transfer(order)

    async def charge(self, order: str):
        return await self.transfer(order)

    @tool(idempotent=True)
    async def ship(self, order: str):
        return await self.transfer(order)


@sqlite_only
@pytest.mark.virtual_clock
async def test_script_leaves_messages_of_a_live_runtime(harness):
    class StartingShop(Shop):
        stored_name = "shop"

        async def on_start(self):
            await harness.run_step("start")

    resume_event = harness.block_step("start")
    async with harness.open_runtime(StartingShop) as service:
        await service.get(StartingShop, "k").tell(Shop.chat, "hello")
        async with harness.open_default_runtime(MisconfiguredShop) as script:
            await script.stored.export(MisconfiguredShop, "k")
            await asyncio.sleep(5)
        resume_event.set()
        assert await get_texts(service.get(StartingShop, "k")) == ["hello", "re hello"]
    assert harness.read_log("unauthorized") == []


@sqlite_only
@pytest.mark.virtual_clock
async def test_script_without_credentials_does_not_fail_orphaned_messages(harness):
    async with harness.open_runtime() as service:
        harness.block_step("model one")
        for text in "one", "two":
            await service.get(Shop, "k").tell(Shop.chat, text)
        await harness.wait_for_step("model one")
    for _ in range(5):
        async with harness.open_default_runtime(MisconfiguredShop):
            await asyncio.sleep(5)
    async with harness.open_runtime() as service:
        await service.get(Shop, "k").ask(Shop.chat, "three")
        assert (await get_texts(service.get(Shop, "k")))[::2] == ["one", "two", "three"]


@sqlite_only
@pytest.mark.virtual_clock
@pytest.mark.parametrize("is_service_running", [True, False])
async def test_script_that_approves_and_exits_does_not_cancel_tool(harness, is_service_running):
    async with AsyncExitStack() as stack:
        service = await stack.enter_async_context(harness.open_runtime(SlowShop))
        [approval] = await tell_until_suspended(service, SlowShop, Shop.chat, "refund a")
        if not is_service_running:
            await stack.aclose()
        async with harness.open_default_runtime(SlowShop) as script:
            await script.get(SlowShop, "k").ask(Shop.approve, approval.id)
        if not is_service_running:
            service = await stack.enter_async_context(harness.open_runtime(SlowShop))
        await service.get(SlowShop, "k").ask(Shop.get_charge_count)
        assert (await get_texts(service.get(SlowShop, "k")))[-1] == "re transferred"
    assert harness.read_log(("debit", "credit")) == ["debit a", "credit a"]


@sqlite_only
@pytest.mark.virtual_clock
@pytest.mark.parametrize(
    ("tool_name", "expected"),
    [("charge", ["debit a", "credit a"]), ("ship", ["debit a", "debit a", "credit a"])],
)
async def test_shutdown_waits_only_for_non_idempotent_tool(harness, tool_name, expected):
    async with harness.open_default_runtime(SlowShop) as rt:
        await rt.get(SlowShop, "k").tell(Shop.chat, f"{tool_name} a")
        await harness.wait_for_step("debit a")
    async with harness.open_runtime(SlowShop) as rt:
        await rt.get(SlowShop, "k").ask(Shop.get_charge_count)
        assert (await get_texts(rt.get(SlowShop, "k")))[-1] == "re transferred"
    assert harness.read_log(("debit", "credit")) == expected


@sqlite_only
@pytest.mark.virtual_clock
async def test_client_sends_decides_and_reads_without_running_a_turn(harness):
    async with harness.open_runtime() as worker:
        [approval] = await tell_until_suspended(worker, Shop, Shop.chat, "refund a")
    async with harness.open_default_runtime(worker=False) as client:
        ref = client.get(Shop, "k")
        assert await get_texts(ref) == ["refund a"]
        assert await ref.ask(Shop.peek_counts) == (0, 2)
        assert await ref.ask(Shop.approvals) == [approval]
        await ref.ask(Shop.approve, approval.id)
        await ref.tell(Shop.chat, "next")
        await asyncio.sleep(5)
        assert harness.read_log() == ["model refund a"]

        async with harness.open_runtime():
            await wait_until_inbox_drained(client)
        assert (await get_texts(ref))[2:] == ["re refunded a", "next", "re next"]


async def test_ask_of_client_gets_result_or_error_from_worker(harness):
    harness.inject_failure("model invalid", BadRequest("rejected"))
    async with (
        harness.open_default_runtime(MisconfiguredShop, worker=False) as client,
        harness.open_runtime(),
    ):
        reply, error = await asyncio.gather(
            client.get(MisconfiguredShop, "k").ask(Shop.chat, "hello"),
            client.get(MisconfiguredShop, "other").ask(Shop.chat, "invalid"),
            return_exceptions=True,
        )
        assert reply == "re hello" and isinstance(error, BadRequest)
        assert (await client.stored.export(MisconfiguredShop, "k"))["answered"] == []
    assert harness.read_log("unauthorized") == []


@sqlite_only
@pytest.mark.virtual_clock
async def test_ask_of_client_without_worker_can_time_out_and_be_resent(harness):
    async with harness.open_default_runtime(worker=False) as client:
        identified_ref = client.get(Shop, "k").with_id("x")
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(identified_ref.ask(Shop.chat, "charge a"), 5)
        assert harness.read_log() == []
        async with harness.open_runtime():
            assert await identified_ref.ask(Shop.chat, "charge a") == "re charged a"
    assert harness.read_log("charge") == ["charge a"]


@asynccontextmanager
async def lock_store(store):
    """Block every write to `store`, as a VACUUM or a stopped process does."""
    if isinstance(store, SQLite):
        with closing(sqlite3.connect(store.path, check_same_thread=False)) as connection:
            await asyncio.to_thread(connection.execute, "BEGIN IMMEDIATE")
            yield
        return
    connection = await asyncpg.connect(store.dsn)
    try:
        await connection.execute("BEGIN; LOCK TABLE sennit_actors IN EXCLUSIVE MODE")
        yield
    finally:
        await connection.close()


async def test_store_stall_longer_than_lease_does_not_cancel_tools(harness, store):
    lease, keys = 1, "abc"
    async with harness.open_runtime(lease=lease) as rt, harness.open_runtime(lease=lease) as other:
        resume_events = [harness.block_step(f"charge {key}") for key in keys]
        for key in keys:
            await rt.get(Shop, key).tell(Shop.chat, f"charge {key}")
            await harness.wait_for_step(f"charge {key}")
        async with lock_store(store):
            counts = asyncio.gather(*(other.get(Shop, k).ask(Shop.get_charge_count) for k in keys))
            await asyncio.sleep(lease * 1.1)
        await asyncio.sleep(lease / 2)  # Long enough for `other` to take an unrenewed lease.
        for resume_event in resume_events:
            resume_event.set()
        assert await counts == [1] * len(keys)


@sqlite_only
@pytest.mark.virtual_clock
async def test_stream_of_client_gets_workers_reply(harness):
    async with (
        harness.open_default_runtime(worker=False) as client,
        harness.open_runtime(),
        client.get(Shop, "k").stream(Shop.chat, "hello") as stream,
    ):
        assert "".join([text async for text in stream]) == "re hello"


async def test_failed_ask_of_client_is_not_retried(harness, caplog):
    harness.inject_failure("model one", Unavailable("503"))
    async with harness.open_default_runtime(worker=False) as client, harness.open_runtime():
        ref = client.get(Shop, "k")
        with pytest.raises(Unavailable):
            await ref.ask(Shop.chat, "one")
        await ref.ask(Shop.chat, "two")
        assert await get_texts(ref) == ["two", "re two"]
        assert (await client.stored.export(Shop, "k"))["mail"] == []
    assert "dead letter" not in caplog.text


@sqlite_only
@pytest.mark.virtual_clock
async def test_ask_of_client_is_withdrawn_if_no_worker_starts_it(harness):
    async with harness.open_default_runtime(worker=False) as client:
        with pytest.raises(TimeoutError, match="No worker has started"):
            await client.get(Shop, "k").ask(Shop.chat, "one")
    async with harness.open_runtime() as rt:
        assert await get_texts(rt.get(Shop, "k")) == []


@sqlite_only
@pytest.mark.virtual_clock
async def test_stream_of_client_announces_approval(harness):
    async with harness.open_default_runtime(worker=False) as client, harness.open_runtime():
        ref = client.get(Shop, "k")
        async with ref.stream(Shop.chat, "refund a") as stream:
            async for event in stream.events():
                if isinstance(event, ApprovalRequested):
                    assert await get_texts(ref) == ["refund a"]
                    await ref.ask(Shop.approve, event.approval.id)
            assert await stream.result() == "re refunded a"


async def test_interrupted_message_is_no_dead_letter(harness):
    async with harness.open_runtime() as rt:
        await tell_until_suspended(rt, Shop, Shop.chat, "refund a")
        assert await rt.get(Shop, "k").interrupt()
        assert list(await rt.stored.list_dead_letters()) == []
