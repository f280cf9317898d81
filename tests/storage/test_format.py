"""Compatibility with store format 1.

format1.sql is a dump of what `populate_store` wrote in format 1, and must never be regenerated.
The keys, texts, tool names and stored class names in this module must match that dump.
"""

import asyncio
import re
import signal
import sqlite3
from pathlib import Path

import asyncpg
import pytest

from sennit.actors import Image, L, Message, Propose, Shuffle, Summarize, Unavailable, run
from sennit.adapters import Postgres
from sennit.runtime import Runtime

from .harness import Shop, get_inbox_statuses, get_texts, wait_until_inbox_drained
from .subprocess_targets import crash_during_migration

CHARGE_TRANSCRIPT = ["charge a", "charged a", "re charged a"]
IMAGE = Image("https://example.com/a.png")


class Brief(Shop):
    memory = Summarize(after=4, keep=2, prompt="Summarize.")

    async def on_start(self):
        await L.budget(tokens=100_000)

    async def get_call_count(self):
        return (await L.usage()).calls


async def run_job(harness):
    async def send_prompt(text):
        await L.user(text)
        return await L.assistant(max_tokens=10)

    # `L.once` hashes this function's name and parameter name, and format1.sql stores the hash.
    async def step(name):
        await harness.run_step(name)

    budget = await L.budget(tokens=100_000)
    await L.tool(Shop(harness).ship)
    each_results = [reply async for reply in L.each(map(send_prompt, "xy"), limit=1)]
    race_result = await L.race([send_prompt("raced")])
    once_result = await L.once(step("once"))
    error = (await L.catch(send_prompt("failing"))).rejected
    pipeline_result, _ = await run([Propose([harness.model] * 2, quorum=2), Shuffle()], "mixed")
    ask_reply = await Runtime.current().get(Shop, "asked").ask(Shop.chat, "asked")
    ship_reply = await send_prompt("ship s")
    has_spent_tokens = budget.spent_tokens > 0
    return (
        each_results,
        race_result,
        once_result,
        repr(error),
        pipeline_result,
        ask_reply,
        ship_reply,
        has_spent_tokens,
        await send_prompt("last"),
    )


async def populate_store(harness):
    async with harness.open_runtime(Shop, Brief) as rt:
        parent = rt.get(Shop, "parent")
        await parent.with_id("x").ask(Shop.chat, "charge a")
        await parent.ask(Shop.fork, key="fork")
        await parent.ask(Shop.chat, "look é", IMAGE)
        await rt.get(Shop, "fork").ask(Shop.chat, "own")
        for text in "one", "two", "three":
            await rt.get(Brief, "k").ask(Shop.chat, text)

        await rt.get(Shop, "parked").tell(Shop.chat, "charge p, refund p")
        await wait_until_inbox_drained(rt, "parked")
        harness.inject_failure("model charged s", Unavailable("down"))
        with pytest.raises(Unavailable):
            await rt.get(Shop, "stalled").with_id("x").ask(Shop.chat, "charge s")
        harness.inject_failure("model failing", Unavailable("down"))
        await harness.cancel_at_step(
            L.run(run_job(harness), model=harness.model, key="job"), step_name="model last"
        )

        await harness.run_until_step(
            rt.get(Shop, "told").tell(Shop.chat, "charge t"), "model charged t"
        )
        await rt.get(Shop, "told").tell(Shop.chat, "queued", IMAGE)


async def restore_format1_dump(store, execute_sql):
    script = Path(__file__).with_name("format1.sql").read_text(encoding="utf-8")
    for statement in script.split(";\n")[:-1]:
        if isinstance(store, Postgres) and statement.startswith("CREATE"):
            statement = re.sub(r"(key|path) TEXT", r'\g<0> COLLATE "C"', statement)
            statement = statement.replace("INTEGER", "BIGINT")
        await execute_sql(statement)


@pytest.mark.parametrize("source", ["format 1 dump", "current code"])
async def test_store_loads_all_data_and_resumes_unfinished_work(
    harness, store, execute_sql, source
):
    await (
        populate_store(harness)
        if source == "current code"
        else restore_format1_dump(store, execute_sql)
    )
    initial_line_count = len(harness.read_log())
    async with harness.open_runtime(Shop, Brief) as rt:
        await wait_until_inbox_drained(rt, "told")
        keys = [key async for key in rt.stored.keys(Shop)]
        assert keys == ["asked", "fork", "parent", "parked", "stalled", "told"]
        _, fork, parent, suspended, retryable, tell_recipient = refs = [
            rt.get(Shop, key) for key in keys
        ]

        assert await parent.with_id("x").ask(Shop.chat, "charge a") == "re charged a"
        assert await get_texts(parent) == [*CHARGE_TRANSCRIPT, "look é", "re look é"]
        assert (await parent.ask(Shop.messages))[-2] == Message("user", ("look é", IMAGE))
        assert await get_texts(fork) == [*CHARGE_TRANSCRIPT, "own", "re own"]
        assert (await get_texts(tell_recipient))[2:] == ["re charged t", "queued", "re queued"]

        assert await get_inbox_statuses(rt, "stalled") == [("failed", "down")]
        assert await retryable.with_id("x").ask(Shop.chat, "charge s") == "re charged s"

        [approval] = await suspended.ask(Shop.approvals)
        await suspended.ask(Shop.approve, approval.id)
        assert (await get_texts(suspended))[1:] == ["charged p", "refunded p", "re refunded p"]
        assert (
            await asyncio.gather(*(ref.ask(Shop.get_charge_count) for ref in refs)) == [0] + [1] * 5
        )

        assert await rt.get(Brief, "k").ask(Brief.get_call_count) == 4
        await rt.get(Brief, "k").ask(Shop.chat, "four")  # Does not trigger a second summary.

        assert await L.run(run_job(harness), model=harness.model, key="job") == (
            *(["re x", "re y"], "re raced", None, "Unavailable('down')"),
            *("re mixed", "re asked", "re shipped s", True, "re last"),
        )
    assert harness.read_log()[initial_line_count:] == [
        *("model charged t", "model queued", "model charged s"),
        *("refund p", "model refunded p", "model four", "model last"),
    ]


async def describe_schema(store, execute_sql):
    """Return the name and type of every column in order, and the name of every explicit index."""
    if isinstance(store, Postgres):
        columns = (
            "SELECT table_name, column_name, data_type, is_nullable FROM information_schema.columns"
            " WHERE table_schema = current_schema() ORDER BY table_name, ordinal_position"
        )
        indexes = (
            "SELECT indexname FROM pg_indexes"
            " WHERE schemaname = current_schema() AND indexdef NOT LIKE '%UNIQUE%' ORDER BY 1"
        )
    else:
        columns = (
            'SELECT t.name, c.name, c.type, c."notnull" FROM sqlite_master AS t,'
            " pragma_table_info(t.name) AS c WHERE t.type = 'table' ORDER BY t.name, c.cid"
        )
        indexes = "SELECT name FROM sqlite_master WHERE type = 'index' AND sql NOT NULL ORDER BY 1"
    return await execute_sql(columns), await execute_sql(indexes)


async def read_all_rows(store, execute_sql):
    columns, _ = await describe_schema(store, execute_sql)
    tables = {table for table, *_ in columns}
    return {name: sorted(await execute_sql(f"SELECT * FROM {name}"), key=repr) for name in tables}


async def test_migrated_store_has_the_schema_of_a_new_store(store, execute_sql):
    async with Runtime(store=store):
        new_schema = await describe_schema(store, execute_sql)
    for table in {table for table, *_ in new_schema[0]}:
        await execute_sql(f"DROP TABLE {table}")
    await restore_format1_dump(store, execute_sql)

    async with Runtime(store=store), Runtime(store=store):
        assert await describe_schema(store, execute_sql) == new_schema
        assert await execute_sql("SELECT version FROM sennit_format") == [(2,)]


async def test_concurrent_opens_migrate_once(store, execute_sql):
    async def read_keys():
        async with Runtime(store=store) as rt:
            return [key async for key in rt.stored.keys(None)]

    await restore_format1_dump(store, execute_sql)
    assert await asyncio.gather(*(read_keys() for _ in range(4))) == [["job"]] * 4


async def test_kill_during_migration_leaves_format_1_intact(
    harness, store, execute_sql, start_process
):
    await restore_format1_dump(store, execute_sql)
    format1_rows = await read_all_rows(store, execute_sql)

    for statement_count in 2, 5, 11, 16:  # The 16th sets the version, just before the commit.
        process = start_process(crash_during_migration, store, statement_count)
        await asyncio.to_thread(process.join)
        assert process.exitcode == -signal.SIGKILL
        assert await read_all_rows(store, execute_sql) == format1_rows

    async with harness.open_runtime() as rt:
        assert await get_texts(rt.get(Shop, "fork")) == [*CHARGE_TRANSCRIPT, "own", "re own"]


@pytest.mark.parametrize("key", ["parent", "new"])
async def test_running_process_of_format_1_cannot_write_after_migration(store, execute_sql, key):
    await restore_format1_dump(store, execute_sql)
    await execute_sql("UPDATE sennit_actors SET holder = 'old', expires = 1e12")
    async with Runtime(store=store):
        pass
    migrated_rows = await read_all_rows(store, execute_sql)

    # These are the statements with which format 1 starts a turn, and fences a write.
    with pytest.raises((sqlite3.IntegrityError, asyncpg.CheckViolationError), match="upgrade"):
        await execute_sql(
            f"INSERT INTO sennit_actors (id, kind, key, holder) VALUES (1, 'shop', '{key}', 'old')"
            " ON CONFLICT (kind, key) DO UPDATE SET holder = excluded.holder RETURNING id, tail"
        )
    fence = "UPDATE sennit_actors SET expires = 0 WHERE holder = 'old' RETURNING id"
    assert await execute_sql(fence) == []
    assert await read_all_rows(store, execute_sql) == migrated_rows
