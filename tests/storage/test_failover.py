"""A PostgreSQL server that stops responding, or is replaced by a standby that is behind."""

import asyncio
import itertools
from contextlib import ExitStack
from dataclasses import replace

import anyio
import pytest

from sennit.actors import L
from sennit.adapters import Postgres

from ..postgres import PostgresServer
from .conftest import execute_statement
from .fault_proxy import FaultProxy
from .harness import Shop, get_texts, postgres_only

pytestmark = postgres_only


@pytest.fixture
async def proxy(harness, postgres_server):
    """Connect the harness to the server through a proxy."""
    async with FaultProxy(postgres_server.port).listen() as proxy:
        dsn = harness.store.dsn.replace(f":{proxy.server_port}/", f":{proxy.port}/")
        harness.store = replace(harness.store, dsn=dsn)
        yield proxy


async def expect_asyncio_timeout(awaitable):
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(0.05):
            await awaitable


async def expect_anyio_timeout(awaitable):
    with pytest.raises(TimeoutError), anyio.fail_after(0.05):
        await awaitable


async def count_pending_during_silence(proxy, coroutines):
    """Run `coroutines` while the server is silent, and return how many outlast the silence."""
    proxy.online_event.clear()
    tasks = list(map(asyncio.create_task, coroutines))
    _, pending = await asyncio.wait(tasks, timeout=10)
    proxy.online_event.set()
    await asyncio.gather(*tasks)
    return len(pending)


async def test_callers_timeout_holds_while_server_is_silent(harness, proxy):
    async def read_stream(ref):
        async with ref.stream(Shop.chat, "hello") as stream:
            return await stream.result()

    operations = [
        lambda key: rt.get(Shop, key).ask(Shop.chat, "hello"),
        lambda key: rt.get(Shop, key).with_id("x").ask(Shop.chat, "hello"),
        lambda key: rt.get(Shop, key).tell(Shop.chat, "hello"),
        lambda key: read_stream(rt.get(Shop, key)),
        lambda key: rt.get(Shop, key).ask(Shop.peek_counts),
        lambda key: rt.get(Shop, key).ask(Shop.approve, "abc"),
        lambda key: rt.get(Shop, key).interrupt(),
        lambda key: rt.stored.export(Shop, key),
        lambda key: rt.stored.delete(Shop, key),
        lambda key: L.run(L.user("hello"), model=harness.model, key=key),
    ]
    cases = list(itertools.product(operations, [expect_asyncio_timeout, expect_anyio_timeout]))
    async with harness.open_runtime() as rt:
        requests = [expect(operate(str(index))) for index, (operate, expect) in enumerate(cases)]
        assert await count_pending_during_silence(proxy, requests) == 0
        replies = [rt.get(Shop, str(index)).ask(Shop.chat, "again") for index in range(8)]
        assert await asyncio.gather(*replies) == ["re again"] * 8


@pytest.mark.parametrize("step", ["charge a", "model charged a"])
async def test_timeout_holds_when_server_goes_silent_during_turn(harness, proxy, step):
    async with harness.open_runtime() as rt:
        ref, resume_event = rt.get(Shop, "k").with_id("x"), harness.block_step(step)
        ask_task = asyncio.create_task(ref.ask(Shop.chat, "charge a"))
        await harness.wait_for_step(step)
        resume_event.set()
        requests = [expect_asyncio_timeout(ask_task)]
        assert await count_pending_during_silence(proxy, requests) == 0
        assert await ref.ask(Shop.chat, "charge a") == "re charged a"
        assert await rt.get(Shop, "k").ask(Shop.get_charge_count) == 1
    assert harness.read_log("charge") == ["charge a"]


@pytest.fixture
def servers(proxy, harness, start_postgres_server):
    """Return `create_standby` and `fail_over` for a primary that the harness is connected to."""
    with ExitStack() as primary_stack, ExitStack() as standby_stack:
        primary = primary_stack.enter_context(start_postgres_server(PostgresServer.initialize))
        proxy.server_port = primary.port
        harness.store = Postgres(f"postgresql://sennit@127.0.0.1:{proxy.port}/postgres")

        def prepare_standby(server):
            server.copy_from(primary)
            (server.data_directory / "standby.signal").touch()

        def create_standby():
            return standby_stack.enter_context(start_postgres_server(prepare_standby))

        async def fail_over(standby):
            dsn = f"postgresql://sennit@127.0.0.1:{standby.port}/postgres"
            assert await execute_statement(Postgres(dsn), "SELECT pg_promote()") == [(True,)]
            proxy.server_port = standby.port
            await asyncio.to_thread(primary_stack.close)

        yield create_standby, fail_over


async def test_failover_loses_only_the_unreplicated_turn(harness, servers):
    create_standby, fail_over = servers
    # The lost turn is longer than, as long as, or shorter than the turn that replaces it.
    turns = {
        "longer": ("charge lost", "two"),
        "equal": ("lost", "two"),
        "shorter": ("lost", "charge two"),
        "not replaced": ("charge lost", None),
    }
    async with harness.open_runtime() as rt, harness.open_runtime() as other:
        for key in turns:
            await rt.get(Shop, key).ask(Shop.chat, "one")
        standby = await asyncio.to_thread(create_standby)
        for key, (lost_text, _) in turns.items():
            await rt.get(Shop, key).ask(Shop.chat, lost_text)
        await rt.get(Shop, "created").ask(Shop.chat, "charge lost")
        await fail_over(standby)

        turns["created"] = "charge lost", "two"
        for key, (_, text) in turns.items():
            if text is not None:
                await other.get(Shop, key).ask(Shop.chat, text)
            await rt.get(Shop, key).ask(Shop.chat, "three")

        async with harness.open_runtime() as restarted:
            for key, (_, text) in turns.items():
                expected = [] if key == "created" else ["one", "re one"]
                expected += {
                    None: [],
                    "two": ["two", "re two"],
                    "charge two": ["charge two", "charged two", "re charged two"],
                }[text]
                for reader in rt, other, restarted:
                    ref = reader.get(Shop, key)
                    assert await get_texts(ref) == [*expected, "three", "re three"]
                    assert await ref.ask(Shop.get_charge_count) == (text == "charge two")
