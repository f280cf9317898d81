"""`clear()` erases the text of messages with IDs, and an ID still never runs twice."""

import pytest

from sennit.actors import BadRequest, Unavailable
from sennit.adapters import SQLite
from sennit.runtime import IdReused, SennitError

from .harness import Shop, get_texts, sqlite_only


async def dump_tables(store, execute_sql):
    list_tables = (
        "SELECT name FROM sqlite_master WHERE type = 'table'"
        if isinstance(store, SQLite)
        else "SELECT tablename FROM pg_tables WHERE schemaname = current_schema()"
    )
    names = await execute_sql(list_tables)
    return repr([await execute_sql(f"SELECT * FROM {name}") for (name,) in names])


async def test_clear_erases_text_but_keeps_ids(harness, store, execute_sql):
    async with harness.open_runtime() as rt:
        ref = rt.get(Shop, "k")
        await ref.with_id("asked").ask(Shop.chat, "charge secret")
        await ref.with_id("told").tell(Shop.chat, text="secret")
        assert "secret" in await dump_tables(store, execute_sql)
        await ref.ask(Shop.clear)
        assert "secret" not in await dump_tables(store, execute_sql)
    log = harness.read_log()
    async with harness.open_runtime() as rt:
        ref = rt.get(Shop, "k")
        await ref.with_id("told").tell(Shop.chat, text="secret")
        with pytest.raises(SennitError):
            await ref.with_id("asked").ask(Shop.chat, "charge secret")
        with pytest.raises(IdReused):
            await ref.with_id("asked").ask(Shop.get_charge_count)
        assert await get_texts(ref) == []
    assert harness.read_log() == log


@sqlite_only
@pytest.mark.parametrize("error", [BadRequest("invalid secret"), Unavailable("503")], ids=repr)
@pytest.mark.parametrize("text", ["secret", "charge secret"])
async def test_clear_erases_text_of_failed_ask(harness, store, execute_sql, error, text):
    harness.inject_failure(f"model {text.replace('charge', 'charged')}", error)
    async with harness.open_runtime() as rt:
        with pytest.raises(type(error)):
            await rt.get(Shop, "k").with_id("x").ask(Shop.chat, text)
        await rt.get(Shop, "k").ask(Shop.clear)
        assert "secret" not in await dump_tables(store, execute_sql)


@sqlite_only
async def test_clear_keeps_later_messages_and_other_agents(harness):
    async with harness.open_runtime() as rt:
        ref, other = rt.get(Shop, "k"), rt.get(Shop, "other")
        await other.with_id("x").ask(Shop.chat, "kept")
        resume_event = harness.block_step("model erased")
        await ref.with_id("x").tell(Shop.chat, "erased")
        await ref.tell(Shop.clear)
        await ref.with_id("y").tell(Shop.chat, "later")
        resume_event.set()
        assert await ref.with_id("y").ask(Shop.chat, "later") == "re later"
        assert await other.with_id("x").ask(Shop.chat, "kept") == "re kept"
        assert "erased" not in repr(await rt.stored.export(Shop, "k"))


@sqlite_only
async def test_clear_erases_or_lists_text_of_dead_letter(harness, store, execute_sql):
    harness.inject_failure("model secret", BadRequest("invalid"))
    async with harness.open_runtime() as rt:
        await rt.get(Shop, "k").with_id("x").tell(Shop.chat, "secret")
        await rt.get(Shop, "k").ask(Shop.clear)
        is_listed = "secret" in repr(list(await rt.stored.list_dead_letters()))
        assert ("secret" in await dump_tables(store, execute_sql)) == is_listed
        assert await rt.stored.retry_dead_letter(Shop, "k", "x") == is_listed
