"""PostgreSQL failures: lost connections and replies, silence, deadlocks and failover."""

import asyncio
from dataclasses import replace

import asyncpg
import pytest

from sennit.adapters import Postgres
from sennit.runtime import StoreError

from .fault_proxy import FaultProxy
from .harness import Shop, StorageHarness, get_texts, wait_until_inbox_drained
from .number_table import insert_number, open_store, read_numbers, submit_statement

pytestmark = pytest.mark.parametrize("store", ["postgres"], indirect=True)

COMMIT = b"COMMIT\0"


@pytest.fixture
async def proxy(postgres_server):
    async with FaultProxy(postgres_server.port).listen() as proxy:
        yield proxy


@pytest.fixture
def proxied_store(store, proxy):
    return replace(store, dsn=store.dsn.replace(f":{proxy.server_port}/", f":{proxy.port}/"))


@pytest.mark.parametrize("is_delivered", [False, True])
@pytest.mark.parametrize("trigger", [b"BEGIN", b"INSERT INTO numbers", COMMIT])
async def test_write_runs_once_if_its_connection_is_lost(
    proxied_store, proxy, trigger, is_delivered
):
    async with open_store(proxied_store) as connection:
        await insert_number(connection, 1)  # The next write reuses its commit counter.
        proxy.inject_fault(b"BEGIN", False, "close")  # A new connection prepares its statements.
        proxy.inject_fault(trigger, is_delivered, "close")
        assert await insert_number(connection, 2) == [2]
        assert (await read_numbers(connection), proxy.faults) == ([1, 2], [])


@pytest.mark.parametrize(
    ("trigger", "is_delivered"), [(b"BEGIN", False), (COMMIT, False), (COMMIT, True)]
)
async def test_write_runs_once_if_its_connection_becomes_silent(
    proxied_store, proxy, trigger, is_delivered
):
    async with open_store(replace(proxied_store, timeout=2)) as connection:
        proxy.inject_fault(trigger, is_delivered, "silence")
        assert await insert_number(connection, 1) == [1]
        assert (await read_numbers(connection), proxy.faults) == ([1], [])


async def test_result_is_that_of_the_attempt_that_committed(proxied_store, proxy):
    attempt_numbers = iter(range(10))

    def insert_attempt_number():
        number = next(attempt_numbers)
        yield "INSERT INTO numbers VALUES (?)", (number,)
        return number

    async with open_store(proxied_store) as connection:
        proxy.inject_fault(COMMIT, False, "close")
        proxy.inject_fault(COMMIT, True, "close")
        proxy.inject_fault(b"BEGIN", True, "close")
        assert await connection.submit(insert_attempt_number, write=True) == 1
        assert (await read_numbers(connection), proxy.faults) == ([1], [])


async def test_tell_whose_commit_is_not_acknowledged_runs_once(proxied_store, proxy, tmp_path):
    harness = StorageHarness(proxied_store, tmp_path / "steps.log")
    async with harness.open_runtime() as rt:
        ref = rt.get(Shop, "k")
        proxy.inject_fault(COMMIT, True, "close")
        await ref.tell(Shop.chat, "hello")
        await wait_until_inbox_drained(rt, "k")
        assert (await get_texts(ref), proxy.faults) == (["hello", "re hello"], [])


async def test_read_is_retried_after_its_session_is_terminated(store):
    signals = iter([True, False])

    def terminate_first_session():
        if next(signals):
            yield "SELECT pg_terminate_backend(pg_backend_pid())", ()
        return (yield "SELECT 1", ())[0][0]

    async with open_store(store) as connection:
        assert await connection.submit(terminate_first_session, write=False) == 1


async def test_writes_run_once_while_sessions_are_terminated(store):
    statement = (
        "SELECT pg_terminate_backend(pid) FROM pg_stat_activity"
        " WHERE application_name = 'terminated' AND query NOT IN ('', 'ROLLBACK')"
    )
    async with (
        open_store(replace(store, dsn=f"{store.dsn}&application_name=terminated")) as connection,
        open_store(store) as administrator,
    ):
        for start in range(0, 200, 20):
            writes = [insert_number(connection, number) for number in range(start, start + 20)]
            await writes[0]
            await submit_statement(administrator, statement)
            await asyncio.gather(*writes)
        assert await read_numbers(connection) == list(range(200))


async def test_write_is_retried_between_a_fatal_error_and_the_close(
    proxied_store, proxy, execute_sql
):
    """In that interval, asyncpg raises `InternalClientError` for a pooled connection."""
    async with open_store(proxied_store) as connection:
        [pid] = await submit_statement(connection, "SELECT pg_backend_pid()")
        proxy.forwards_close = False
        proxy.server_closed_event.clear()
        await execute_sql(f"SELECT pg_terminate_backend({pid}, 5000)")
        await proxy.server_closed_event.wait()
        proxy.forwards_close = True
        assert await insert_number(connection, 1) == [1]
        assert await read_numbers(connection) == [1]


async def test_protocol_error_is_a_store_error_or_is_retried(proxied_store, proxy):
    async with open_store(proxied_store) as connection:
        await read_numbers(connection)
        fault = proxy.inject_fault(b"__asyncpg_stmt", False, "invalid")
        await asyncio.wait([read := read_numbers(connection)])
        assert fault.has_occurred.is_set() and isinstance(read.exception(), StoreError | None)
        assert await insert_number(connection, 1) == [1]


async def test_victim_of_a_deadlock_is_retried(store):
    attempt_count = 0

    def lock_in_order():
        nonlocal attempt_count
        attempt_count += 1
        yield "INSERT INTO numbers VALUES (1)", ()
        yield "SELECT pg_advisory_xact_lock(1)", ()
        yield "SELECT pg_advisory_xact_lock(2)", ()
        yield "SELECT pg_advisory_xact_lock(3)", ()

    async def wait_for_blocked_lock(key):
        query = "SELECT count(*) FROM pg_locks WHERE objid = $1 AND NOT granted"
        while not await gate.fetchval(query, key):
            pass

    # The store's session closes the cycle, and only it checks for deadlocks.
    gate, other = [await asyncpg.connect(f"{store.dsn}&deadlock_timeout=1h") for _ in range(2)]
    try:
        async with open_store(replace(store, dsn=f"{store.dsn}&deadlock_timeout=1")) as connection:
            await gate.execute("SELECT pg_advisory_lock(2)")
            await other.execute("BEGIN; SELECT pg_advisory_xact_lock(3)")
            write = connection.submit(lock_in_order, write=True)
            await wait_for_blocked_lock(2)
            commit = asyncio.create_task(other.execute("SELECT pg_advisory_xact_lock(1); COMMIT"))
            await wait_for_blocked_lock(1)
            await gate.execute("SELECT pg_advisory_unlock(2)")
            await asyncio.gather(write, commit)
            assert (await read_numbers(connection), attempt_count) == ([1], 2)
    finally:
        await asyncio.gather(gate.close(), other.close())


@pytest.mark.parametrize("error", [TimeoutError(), OSError(), ValueError()], ids=repr)
async def test_exception_of_the_transaction_is_raised_unchanged(store, error):
    def insert_and_fail():
        yield "INSERT INTO numbers VALUES (1)", ()
        raise error

    async with open_store(store) as connection:
        with pytest.raises(type(error)) as exc_info:
            await connection.submit(insert_and_fail, write=True)
        assert (exc_info.value, await read_numbers(connection)) == (error, [])


async def test_permanent_errors_are_not_retried(store, execute_sql):
    async with open_store(store) as connection:
        await execute_sql("ALTER TABLE numbers ADD UNIQUE (value) INITIALLY DEFERRED")
        await insert_number(connection, 1)
        with pytest.raises(StoreError, match=r"^PostgreSQL failed: duplicate key"):
            await insert_number(connection, 1)
        with pytest.raises(StoreError, match=r"^PostgreSQL failed: invalid input"):
            await insert_number(connection, "text")
        assert await insert_number(connection, 2) == [2]


async def test_write_works_again_after_the_server_was_read_only(store, execute_sql):
    dsn = store.dsn.replace("sennit@", "restricted@")
    await execute_sql("CREATE ROLE restricted SUPERUSER LOGIN")
    async with open_store(replace(store, dsn=dsn)) as connection:
        await execute_sql("ALTER ROLE restricted SET default_transaction_read_only = on")
        await execute_sql(
            "SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity"
            " WHERE usename = 'restricted'"
        )
        with pytest.raises(StoreError, match="read-only"):
            await insert_number(connection, 1)
        await execute_sql("ALTER ROLE restricted RESET ALL")
        assert await insert_number(connection, 2) == [2]


async def test_error_says_if_the_outcome_is_unknown(proxied_store, proxy):
    async with open_store(replace(proxied_store, timeout=1)) as connection:
        proxy.inject_fault(COMMIT, True, "close", causes_outage=True)
        with pytest.raises(StoreError, match="outcome is unknown"):
            await insert_number(connection, 1)
        proxy.online_event.set()
        await insert_number(connection, 2)
        assert await read_numbers(connection) == [1, 2]


async def test_every_operation_ends_if_the_server_is_silent(proxied_store, proxy):
    store = replace(proxied_store, timeout=1, connections=1)
    async with asyncio.timeout(20), open_store(store) as connection, open_store(store):
        proxy.online_event.clear()
        futures = [insert_number(connection, number) for number in range(50)]
        futures += [read_numbers(connection), asyncio.create_task(open_store(store).__aenter__())]
        await asyncio.wait(futures)
    assert {type(future.exception()) for future in futures} == {StoreError}
    assert not any("unknown" in str(future.exception()) for future in futures)


async def test_silent_rollback_does_not_hide_the_exception(proxied_store, proxy):
    def insert_and_fail():
        yield "INSERT INTO numbers VALUES (1)", ()
        raise LookupError

    async with open_store(replace(proxied_store, timeout=2)) as connection:
        proxy.inject_fault(b"ROLLBACK", False, "silence")
        with pytest.raises(LookupError):
            await connection.submit(insert_and_fail, write=True)
        assert (await read_numbers(connection), proxy.faults) == ([], [])


async def test_unreplicated_commit_is_repeated_although_its_id_was_reused(
    store, start_postgres_server
):
    with start_postgres_server(lambda server: server.initialize()) as primary:
        async with FaultProxy(primary.port).listen() as proxy:
            dsn_template = "postgresql://sennit@127.0.0.1:{}/postgres"
            async with open_store(Postgres(dsn_template.format(proxy.port))) as connection:
                await insert_number(connection, 1)
                with start_postgres_server(lambda server: server.copy_from(primary)) as standby:
                    fault = proxy.inject_fault(COMMIT, True, "close", causes_outage=True)
                    write = insert_number(connection, 2)
                    await fault.has_occurred.wait()
                    async with open_store(Postgres(dsn_template.format(standby.port))) as other:
                        await insert_number(other, 3)
                    proxy.server_port = standby.port
                    proxy.online_event.set()
                    assert await write == [2]
                    assert await read_numbers(connection) == [1, 2, 3]


async def test_commit_counters_are_reused_and_expire(store, execute_sql):
    async with open_store(store) as connection:
        await asyncio.gather(*(insert_number(connection, number) for number in range(100)))
        assert 0 < len(await execute_sql("SELECT * FROM sennit_commits")) <= 2 * store.connections
        await execute_sql("UPDATE sennit_commits SET updated = now() - interval '2 days'")
        async with open_store(store):
            assert await execute_sql("SELECT * FROM sennit_commits") == []
        assert await insert_number(connection, 100) == [100]
