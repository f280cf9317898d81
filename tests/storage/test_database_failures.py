"""Database failures: unknown formats, corruption, full disks and lost connections."""

import asyncio
import os
import resource
import socket
import sqlite3
import subprocess
import tempfile
import threading
from contextlib import asynccontextmanager, closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest

from sennit.actors import L
from sennit.adapters import Postgres, SQLite
from sennit.runtime import Runtime, StoreError

from .harness import Shop, get_texts, wait_until_inbox_drained
from .number_table import insert_number, open_store, read_numbers

sqlite_only = pytest.mark.parametrize("store", ["sqlite"], indirect=True)
postgres_only = pytest.mark.parametrize("store", ["postgres"], indirect=True)


def read_database_files(store):
    if isinstance(store, Postgres):
        return {}
    return {path.name: path.read_bytes() for path in Path(store.path).parent.glob("*.db*")}


async def test_unknown_format_is_rejected_and_not_modified(harness, store, execute_sql):
    async with harness.open_runtime() as rt:
        await rt.get(Shop, "k").ask(Shop.chat, "hello")
    await execute_sql("UPDATE sennit_format SET version = 99")
    snapshot = read_database_files(store), await execute_sql("SELECT * FROM sennit_actors")
    with pytest.raises(StoreError, match=r"format 99.*Upgrade Sennit"):
        await Runtime(store=store).__aenter__()
    assert (
        read_database_files(store),
        await execute_sql("SELECT * FROM sennit_actors"),
    ) == snapshot


async def test_new_store_can_be_opened_concurrently(harness):
    async def open_and_chat(key):
        async with harness.open_runtime() as rt:
            return await rt.get(Shop, key).ask(Shop.chat, "hello")

    assert await asyncio.gather(*map(open_and_chat, "abcd")) == ["re hello"] * 4


@pytest.mark.parametrize(
    "corrupting_statement",
    [
        "DELETE FROM sennit_entries WHERE position = 0",
        "UPDATE sennit_entries SET body = '{\"role\": '",
        "UPDATE sennit_actors SET state = 'oops'",
        "UPDATE sennit_actors SET tail = 'oops'",
    ],
)
async def test_corrupt_agent_raises_without_affecting_other_agents(
    harness, execute_sql, corrupting_statement
):
    async with harness.open_runtime() as rt:
        await rt.get(Shop, "k").ask(Shop.chat, "hello")
    await execute_sql(corrupting_statement)
    snapshot_query = (
        "SELECT version, state, body FROM sennit_actors JOIN sennit_entries USING (log)"
    )
    snapshot = await execute_sql(snapshot_query)
    async with harness.open_runtime() as rt:
        with pytest.raises(StoreError):
            await rt.get(Shop, "k").ask(Shop.chat, "again")
        with pytest.raises(StoreError):
            await rt.stored.export(Shop, "k")
        assert await execute_sql(snapshot_query) == snapshot
        assert await rt.get(Shop, "other").ask(Shop.chat, "hello") == "re hello"
        assert await rt.stored.delete(Shop, "k")


@sqlite_only
@pytest.mark.parametrize(
    "corrupt_bytes",
    [
        lambda data: b"These are my notes.\n" * 100,
        lambda data: data[: len(data) // 2],
        lambda data: data[:8192] + b"\xaa" * (len(data) - 8192),
    ],
    ids=["not a database", "truncated", "overwritten"],
)
async def test_corrupt_file_raises_and_is_not_modified(harness, store, corrupt_bytes):
    async with harness.open_runtime() as rt:
        await rt.get(Shop, "k").ask(Shop.chat, "hello")
    store.path.write_bytes(corrupt_bytes(store.path.read_bytes()))
    snapshot = read_database_files(store)
    with pytest.raises(StoreError, match=r"agents\.db failed: .*(not a database|malformed)"):
        async with harness.open_runtime() as rt:
            await rt.get(Shop, "k").ask(Shop.chat, "again")
    assert read_database_files(store) == snapshot


@asynccontextmanager
async def simulate_full_disk(store, execute_sql):
    """Limit the file size for SQLite, or add a trigger that raises `disk_full` for PostgreSQL."""
    if isinstance(store, SQLite):
        original_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, original_limits[1]))
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, original_limits)
        return
    await execute_sql(
        "CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql AS"
        " $$ BEGIN RAISE disk_full USING MESSAGE = 'No space left on the disk'; END $$"
    )
    await execute_sql(
        "CREATE TRIGGER refuse BEFORE INSERT ON sennit_entries FOR EACH ROW"
        " WHEN (length(NEW.body) > 1000000) EXECUTE FUNCTION refuse()"
    )
    yield
    await execute_sql("DROP FUNCTION refuse CASCADE")


async def test_full_disk_fails_only_the_oversized_turn(harness, store, execute_sql):
    class OversizedShop(Shop):
        async def append_large_message(self):
            self.state.charges += 1
            await L.user("small")
            await L.user("x" * 2**21)

    async with harness.open_runtime(OversizedShop) as rt:
        ref, other = rt.get(OversizedShop, "k"), rt.get(OversizedShop, "other")
        await ref.ask(Shop.chat, "before")
        async with simulate_full_disk(store, execute_sql):
            failure, reply = await asyncio.gather(
                ref.ask(OversizedShop.append_large_message),
                other.ask(Shop.chat, "hi"),
                return_exceptions=True,
            )
        assert isinstance(failure, StoreError) and "disk" in str(failure) and reply == "re hi"
        await ref.ask(Shop.chat, "after")
        assert ((await get_texts(ref))[::2], await ref.ask(Shop.get_charge_count)) == (
            ["before", "after"],
            0,
        )


@sqlite_only
async def test_delete_erases_data_from_database_files(harness, store):
    async def populate_agent(rt, key):
        ref = rt.get(Shop, key)
        for size in 1, 40, 900:
            await ref.with_id(str(size)).ask(Shop.chat, f"charge {key * size}")
        await ref.tell(Shop.chat, f"refund {key}")

    keys = [f"<{number}-secret>" for number in range(12)]
    async with harness.open_runtime() as rt, harness.open_runtime():
        await asyncio.gather(*(populate_agent(rt, key) for key in keys))
        for key in keys:
            await wait_until_inbox_drained(rt, key)
        with closing(sqlite3.connect(store.path, isolation_level=None)) as reader:
            reader.execute("BEGIN").execute("SELECT * FROM sennit_actors").fetchall()
            asyncio.get_running_loop().call_later(0.05, reader.rollback)
            for key in keys[::2]:
                await rt.stored.delete(Shop, key)
        # Read in a subprocess: closing a file releases all of this process's POSIX locks on it.
        data = subprocess.check_output(["cat", *store.path.parent.glob("*.db*")])
    assert [key for key in keys if key.encode() in data] == keys[1::2]
    assert store.path.stat().st_mode & 0o077 == 0


@postgres_only
async def test_turn_survives_lost_connection(harness, execute_sql):
    async with harness.open_runtime() as rt:
        ref, resume_event = rt.get(Shop, "k"), harness.block_step("model one")
        await ref.tell(Shop.chat, "one")
        await harness.wait_for_step("model one")
        await execute_sql(
            "SELECT pg_terminate_backend(pid, 1000) FROM pg_stat_activity"
            " WHERE datname = current_database() AND pid <> pg_backend_pid()"
        )
        resume_event.set()
        assert await get_texts(ref) == ["one", "re one"]


async def test_connection_error_reports_cause_and_redacts_password(tmp_path):
    with socket.socket() as unused_socket:
        unused_socket.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused_socket.getsockname()[1]}"
        for store, expected_error in [
            (SQLite(tmp_path / "missing" / "a.db"), "No such file"),
            (SQLite(tmp_path), "unable to open"),
            (Postgres(f"postgresql://me:hunter2@{address}/db"), "Connect call failed"),
            (Postgres(f"mysql://me:hunter2@{address}/db"), "postgresql://"),
            (Postgres(f"postgresql://me:hunter2/x@{address}/db"), "postgresql://"),
        ]:
            with pytest.raises(StoreError, match=expected_error) as exc_info:
                await Runtime(store=store).__aenter__()
            assert "hunter2" not in f"{store!r} {exc_info.value} {exc_info.value.__cause__}"


@pytest.mark.parametrize("store_class", [SQLite, Postgres])
@pytest.mark.parametrize("timeout", [0, -1, float("nan")])
def test_timeout_must_be_positive(store_class, timeout):
    with pytest.raises(ValueError, match="`timeout` must be greater than 0"):
        store_class("unused", timeout=timeout)


@contextmanager
def hold_transaction(path, *statements):
    with closing(sqlite3.connect(path, isolation_level=None)) as database:
        for statement in statements:
            database.execute(statement).fetchall()
        yield


@sqlite_only
async def test_delete_that_waits_for_a_reader_does_not_block_other_turns(harness, store):
    async with harness.open_runtime() as rt:
        await rt.get(Shop, "deleted").ask(Shop.chat, "hello")
        with hold_transaction(store.path, "BEGIN", "SELECT * FROM sennit_actors"):
            deletion = asyncio.create_task(rt.stored.delete(Shop, "deleted"))
            while [key async for key in rt.stored.keys(Shop)]:
                pass
            assert await rt.get(Shop, "other").ask(Shop.chat, "hello") == "re hello"
            assert not deletion.done()
        assert await deletion


@sqlite_only
async def test_erasure_times_out_while_a_reader_remains(store):
    async with open_store(replace(store, timeout=0.05)) as connection:
        await insert_number(connection, 1)
        with (
            hold_transaction(store.path, "BEGIN", "SELECT * FROM numbers"),
            pytest.raises(StoreError, match="Close that transaction"),
        ):
            await connection.erase_deleted_data()
        await connection.erase_deleted_data()


@sqlite_only
async def test_timeout_includes_the_wait_for_earlier_batches(store):
    # With a timeout for each batch of 512, these would exceed the limit of 10 seconds.
    async with open_store(replace(store, timeout=0.25)) as connection:
        with hold_transaction(store.path, "BEGIN IMMEDIATE"):
            writes = [insert_number(connection, number) for number in range(512 * 50)]
            _, pending = await asyncio.wait(writes, timeout=10)
        assert not pending
        assert all("locked" in str(write.exception()) for write in writes)
        await insert_number(connection, -1)
        assert await read_numbers(connection) == [-1]


@sqlite_only
async def test_write_outlives_the_timeout_of_an_older_write_in_its_batch(store, monkeypatch):
    now = 0
    monkeypatch.setattr("time.monotonic", lambda: now)
    async with open_store(store) as connection:
        with hold_transaction(store.path, "BEGIN IMMEDIATE"):
            older = insert_number(connection, 1)
            now = store.timeout
            newer = insert_number(connection, 2)
            with pytest.raises(StoreError, match="locked"):
                await older
        await newer
        assert await read_numbers(connection) == [2]


@contextmanager
def drop_root_privileges():
    """File permissions do not restrict root."""
    if os.geteuid() != 0:
        yield
        return
    os.setresuid(65534, 65534, 0)
    try:
        yield
    finally:
        os.setresuid(0, 0, 0)


async def test_read_only_file_raises_and_works_once_it_is_writable(tmp_path):
    async with open_store(SQLite(tmp_path / "imports.db")):
        pass  # The unprivileged user may be unable to read the modules that this imports.
    with drop_root_privileges(), tempfile.TemporaryDirectory() as directory:
        store = SQLite(Path(directory, "agents.db"))
        async with open_store(store) as connection:
            await insert_number(connection, 1)
        store.path.chmod(0o400)
        with pytest.raises(StoreError, match=r"read-?only"):
            async with open_store(store) as connection:
                await insert_number(connection, 2)
        store.path.chmod(0o600)
        async with open_store(store) as connection:
            await insert_number(connection, 3)
            assert await read_numbers(connection) == [1, 3]


async def test_sqlite_without_returning_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 34, 1))
    with pytest.raises(StoreError, match=r"needs SQLite 3\.35\.0 .* uses SQLite 3\.34\.1"):
        await Runtime(store=SQLite(tmp_path / "agents.db")).__aenter__()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("version", "is_affected"),
    [
        *((version, True) for version in ["3.35.0", "3.44.5", "3.45.0", "3.50.6", "3.51.2"]),
        *((version, False) for version in ["3.44.6", "3.50.7", "3.51.3", "3.53.0"]),
    ],
)
async def test_only_releases_with_the_wal_reset_bug_use_a_lock_file(
    tmp_path, monkeypatch, version, is_affected
):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", tuple(map(int, version.split("."))))
    async with open_store(SQLite(tmp_path / "agents.db")):
        assert (tmp_path / "agents.db-lock").exists() == is_affected


@sqlite_only
async def test_checkpoints_and_writes_exclude_each_other_with_the_wal_reset_bug(store, monkeypatch):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 51, 2))
    loop, has_committed, may_return = asyncio.get_running_loop(), asyncio.Event(), threading.Event()
    may_return.set()

    class PausingConnection(sqlite3.Connection):
        """Pauses at the automatic checkpoint: in COMMIT, after it has released the write lock."""

        def execute(self, statement, *parameters):
            cursor = super().execute(statement, *parameters)
            if statement == "COMMIT" and not may_return.is_set() and not has_committed.is_set():
                loop.call_soon_threadsafe(has_committed.set)
                may_return.wait()
            return cursor

    monkeypatch.setattr(sqlite3, "connect", partial(sqlite3.connect, factory=PausingConnection))
    async with open_store(store) as first, open_store(replace(store, timeout=0.05)) as second:
        may_return.clear()
        write = insert_number(first, 1)
        await has_committed.wait()
        try:
            assert await read_numbers(second) == [1]
            with pytest.raises(StoreError, match="locked"):
                await insert_number(second, 2)
            with pytest.raises(StoreError, match="-wal keeps"):
                await second.erase_deleted_data()
        finally:
            may_return.set()
        await write
        await insert_number(second, 3)
        await second.erase_deleted_data()
        assert await read_numbers(first) == [1, 3]
