"""A message that cannot be answered is logged, listed and can be retried. No other one fails."""

import asyncio
import os
import signal

import pytest

from sennit.actors import BadRequest, Unavailable

from .harness import Shop, get_texts, sqlite_only, wait_until_inbox_drained
from .subprocess_targets import kill_current_process


class Kiosk(Shop):
    pass


async def create_dead_letter(harness, rt, cls=Shop, key="k", text="hello"):
    harness.inject_failure(f"model {text}", BadRequest(f"rejected {text}"))
    await rt.get(cls, key).with_id(text).tell(Shop.chat, text)
    await wait_until_inbox_drained(rt, key, cls)


async def list_letters(rt, *args):
    return list(await rt.stored.list_dead_letters(*args))


async def test_dead_letter_is_listed_and_retried_once_as_a_new_turn(harness):
    async with harness.open_runtime() as rt:
        await create_dead_letter(harness, rt)
        await rt.get(Shop, "k").ask(Shop.chat, "next")
    async with harness.open_runtime() as rt:
        [letter] = await list_letters(rt)
        assert (letter.agent, letter.key, letter.id) == ("shop", "k", "hello")
        assert (letter.method, list(letter.args), letter.kwargs) == ("chat", ["hello"], {})
        assert "rejected hello" in str(letter.error)

        retries = [rt.stored.retry_dead_letter(letter) for _ in range(3)]
        assert sorted(await asyncio.gather(*retries)) == [False, False, True]
        ref = rt.get(Shop, "k")
        assert await ref.with_id("hello").ask(Shop.chat, "hello") == "re hello"
        assert await get_texts(ref) == ["next", "re next", "hello", "re hello"]
        assert await list_letters(rt) == []
        assert not await rt.stored.retry_dead_letter(letter)


async def test_dead_letters_are_paged_and_filtered_by_class(harness):
    async with harness.open_runtime(Shop, Kiosk) as rt:
        for cls, key, text in (
            (Shop, "a", "1"),
            (Kiosk, "a", "2"),
            (Shop, "a", "3"),
            (Shop, "b", "4"),
        ):
            await create_dead_letter(harness, rt, cls, key, text)
        first_page = await rt.stored.list_dead_letters(limit=3)
        last_page = await rt.stored.list_dead_letters(limit=3, cursor=first_page.cursor)
        assert (len(first_page.items), last_page.cursor) == (3, None)
        assert sorted(letter.id for letter in [*first_page, *last_page]) == ["1", "2", "3", "4"]
        assert [letter.id for letter in await list_letters(rt, Kiosk)] == ["2"]
        await rt.stored.delete(Shop, "a")
        assert [letter.id for letter in await list_letters(rt, Shop)] == ["4"]


@sqlite_only
async def test_only_failed_tells_are_dead_letters(harness):
    async with harness.open_runtime() as rt:
        ref = rt.get(Shop, "k")
        harness.inject_failure("model asked", BadRequest("rejected"))
        with pytest.raises(BadRequest):
            await ref.ask(Shop.chat, "asked")
        await ref.with_id("answered").tell(Shop.chat, "answered")
        await ref.with_id("suspended").tell(Shop.chat, "refund a")
        await wait_until_inbox_drained(rt)
        assert await list_letters(rt) == []
        for key, message_id in ("k", "answered"), ("k", "suspended"), ("k", "x"), ("x", "x"):
            assert not await rt.stored.retry_dead_letter(Shop, key, message_id)


@sqlite_only
async def test_retried_dead_letter_that_fails_again_is_listed_again(harness):
    async with harness.open_runtime() as rt:
        await create_dead_letter(harness, rt)
        harness.inject_failure("model hello", ValueError("second failure"))
        assert await rt.stored.retry_dead_letter(Shop, "k", "hello")
        await wait_until_inbox_drained(rt)
        [letter] = await list_letters(rt)
    assert "second failure" in str(letter.error)


async def test_outage_longer_than_retry_period_produces_dead_letter(harness):
    class OfflineShop(Shop):
        async def call_provider(self):
            raise Unavailable("503")

    async with harness.open_runtime(OfflineShop, retry_period=0.05) as rt:
        ref = rt.get(OfflineShop, "k")
        await ref.tell(OfflineShop.call_provider)
        await ref.tell(Shop.chat, "next")
        await wait_until_inbox_drained(rt, cls=OfflineShop)
        [letter] = await list_letters(rt)
        assert letter.method == "call_provider" and "503" in str(letter.error)
        assert await get_texts(ref) == ["next", "re next"]


async def create_dead_letter_with_stderr(harness, stderr_path):
    with stderr_path.open("w") as file:
        os.dup2(file.fileno(), 2)
    async with harness.open_runtime() as rt:
        harness.inject_failure("model secret", BadRequest("invalid request"))
        await rt.get(Shop, "customer-7").tell(Shop.chat, "secret")
        await rt.get(Shop, "customer-7").ask(Shop.get_charge_count)


@sqlite_only
async def test_dead_letter_is_logged_to_stderr_by_default(harness, start_process, tmp_path):
    child = start_process(create_dead_letter_with_stderr, harness, tmp_path / "stderr")
    await asyncio.to_thread(child.join)
    output = (tmp_path / "stderr").read_text()
    assert child.exitcode == 0 and "customer-7" in output and "invalid request" in output
    assert "secret" not in output


KEYS = "first", "poison", "last"


class CrashingShop(Shop):
    async def work(self):
        """Kill the process if the key is "poison", sooner than any other agent finishes."""
        await asyncio.sleep(0.05 if self.key == "poison" else 0.15)
        if self.key == "poison":
            kill_current_process()
        self.state.charges += 1


async def work_until_drained(harness):
    async with harness.open_runtime(CrashingShop) as rt:
        refs = [rt.get(CrashingShop, key) for key in KEYS]
        await asyncio.gather(*(ref.with_id("x").tell(CrashingShop.work) for ref in refs))
        await asyncio.gather(*(ref.ask(Shop.get_charge_count) for ref in refs))


async def test_only_the_message_that_kills_its_process_fails(harness, start_process):
    for _ in range(8):
        child = start_process(work_until_drained, harness)
        await asyncio.to_thread(child.join)
        if child.exitcode != -signal.SIGKILL:
            break
    assert child.exitcode == 0
    async with harness.open_runtime(CrashingShop) as rt:
        counts = [await rt.get(CrashingShop, key).ask(Shop.get_charge_count) for key in KEYS]
        assert counts == [1, 0, 1]
        assert [letter.key for letter in await list_letters(rt)] == ["poison"]


async def crash_in_ask(harness):
    async with harness.open_runtime() as rt:
        await harness.run_until_step(rt.get(Shop, "k").ask(Shop.chat, "hello"), "model hello")
        kill_current_process()


@sqlite_only
async def test_takeover_after_crash_leaves_no_row_in_inbox(harness, start_process, execute_sql):
    child = start_process(crash_in_ask, harness)
    await asyncio.to_thread(child.join)
    async with harness.open_runtime() as rt:
        await rt.get(Shop, "k").ask(Shop.chat, "hello")
        assert await execute_sql("SELECT status FROM sennit_inbox") == []
