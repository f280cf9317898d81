"""Loading, saving, forking, listing and deactivating stored agents."""

import asyncio
import dataclasses

import msgspec
import pytest

from sennit.actors import (
    Agent,
    BadRequest,
    BudgetExceeded,
    Image,
    L,
    StrandError,
    Summarize,
    Unavailable,
)
from sennit.runtime import Deadlock, Interrupted, Runtime, SennitError, StoreError, Supervision

from .harness import Shop, get_texts, wait_until


async def test_turn_is_persisted_before_its_reply(harness):
    async with harness.open_runtime() as rt, harness.open_runtime() as other_runtime:
        assert await rt.get(Shop, "k").ask(Shop.chat, "charge a") == "re charged a"

        exported = await other_runtime.stored.export(Shop, "k")
        roles = [message["role"] for message in exported["messages"]]
        assert roles == ["user", "assistant", "tool", "assistant"]
        assert (exported["state"], exported["state_version"]) == ({"charges": 1}, 1)
        assert await other_runtime.get(Shop, "k").ask(Shop.get_charge_count) == 1


async def test_special_characters_in_text_and_key_round_trip(harness):
    text, key, image = "nul \0 '\"; \u2028 😀 {int} ?", "é'; -- ? {now}", Image("https://x.test/a")
    async with harness.open_runtime() as rt:
        await rt.get(Shop, key).with_id("?'").ask(Shop.chat, text, image)
        original_messages = await rt.get(Shop, key).ask(Shop.messages)
        for invalid_key in "", "a\0", "\ud800", "x" * 513:
            with pytest.raises(ValueError, match="1 to 512 characters"):
                rt.get(Shop, invalid_key)
    async with harness.open_runtime() as rt:
        assert await rt.get(Shop, key).ask(Shop.messages) == original_messages
        assert original_messages[1].content == (text, image)


async def test_failed_turn_is_stored_up_to_its_last_commit_point(harness):
    harness.inject_failure("model one", Unavailable("down"))
    harness.inject_failure("model charged a", Unavailable("down"))
    async with harness.open_runtime() as rt:
        for text in "one", "charge a":
            with pytest.raises(Unavailable):
                await rt.get(Shop, "k").ask(Shop.chat, text)
    async with harness.open_runtime() as rt:
        assert await get_texts(rt.get(Shop, "k")) == ["charge a", "charged a"]
        assert await rt.get(Shop, "k").ask(Shop.get_charge_count) == 1


async def test_turns_from_two_runtimes_are_serialized(harness):
    async with harness.open_runtime() as first_runtime, harness.open_runtime() as second_runtime:
        asks = [
            rt.get(Shop, "k").ask(Shop.count_and_chat, "I")
            for rt in (first_runtime, second_runtime) * 10
        ]
        assert sorted(await asyncio.gather(*asks)) == list(range(1, 41, 2))


async def test_mutual_asks_across_runtimes_raise_deadlock(harness):
    barrier = asyncio.Barrier(2)

    class MutualAskShop(Shop):
        async def ask_other_agent(self, other_key):
            await barrier.wait()
            return await self.runtime.get(MutualAskShop, other_key).ask(Shop.get_charge_count)

    async with (
        harness.open_runtime(MutualAskShop) as first_runtime,
        harness.open_runtime(MutualAskShop) as second_runtime,
    ):
        asks = (
            first_runtime.get(MutualAskShop, "a").ask(MutualAskShop.ask_other_agent, "b"),
            second_runtime.get(MutualAskShop, "b").ask(MutualAskShop.ask_other_agent, "a"),
        )
        outcomes = await asyncio.wait_for(asyncio.gather(*asks, return_exceptions=True), 15)
    assert set(map(type, outcomes)) == {int, Deadlock}


async def test_interleaved_read_sees_turn_committed_by_another_runtime(harness):
    async with harness.open_runtime() as first_runtime, harness.open_runtime() as second_runtime:
        assert await second_runtime.get(Shop, "k").ask(Shop.peek_counts) == (0, 1)
        await first_runtime.get(Shop, "k").ask(Shop.chat, "charge a")
        assert await second_runtime.get(Shop, "k").ask(Shop.peek_counts) == (1, 5)
        await first_runtime.get(Shop, "k").ask(Shop.clear)
        assert await second_runtime.get(Shop, "k").ask(Shop.peek_counts) == (1, 1)
        await first_runtime.stored.delete(Shop, "k")
        assert await second_runtime.get(Shop, "k").ask(Shop.peek_counts) == (0, 1)


async def test_lease_is_renewed_during_long_tool_call(harness, execute_sql):
    async def get_lease_expiry():
        [(expires,)] = await execute_sql("SELECT expires FROM sennit_actors")
        return expires

    async with harness.open_runtime(lease=0.2) as rt:
        resume_event = harness.block_step("charge a")
        blocked_ask = asyncio.create_task(rt.get(Shop, "k").ask(Shop.chat, "charge a"))
        await harness.wait_for_step("charge a")
        initial_expiry = await get_lease_expiry()
        async with asyncio.timeout(15):
            while await get_lease_expiry() < initial_expiry + 0.4:
                await asyncio.sleep(0.01)
        resume_event.set()
        assert await blocked_ask == "re charged a"


async def test_turn_waits_for_current_lease_holder(harness):
    async with harness.open_runtime() as first_runtime, harness.open_runtime() as second_runtime:
        resume_event = harness.block_step("charge a")
        blocked_ask = asyncio.create_task(first_runtime.get(Shop, "k").ask(Shop.chat, "charge a"))
        await harness.wait_for_step("charge a")
        queued_ask = asyncio.create_task(second_runtime.get(Shop, "k").ask(Shop.chat, "next"))
        assert not (await asyncio.wait([queued_ask], timeout=0.2))[0]
        resume_event.set()
        assert await asyncio.gather(blocked_ask, queued_ask) == ["re charged a", "re next"]


async def test_expired_lease_holder_cannot_commit_or_start_a_tool(harness, execute_sql):
    async with harness.open_runtime() as first_runtime, harness.open_runtime() as second_runtime:
        for text in "late", "charge a":
            resume_event = harness.block_step(f"model {text}")
            stale_ask = asyncio.create_task(first_runtime.get(Shop, "k").ask(Shop.chat, text))
            await harness.wait_for_step(f"model {text}")
            await execute_sql("UPDATE sennit_actors SET expires = 0")
            await second_runtime.get(Shop, "k").ask(Shop.chat, "new")
            resume_event.set()
            with pytest.raises(StoreError, match="another process acquired it"):
                await stale_ask
        assert await get_texts(first_runtime.get(Shop, "k")) == ["new", "re new"] * 2
        assert harness.read_log("charge") == []


async def test_turn_reported_as_interrupted_is_not_stored(harness):
    """Vary the delay to interrupt during lease acquisition, the model call and the commit."""
    async with harness.open_runtime() as rt:
        ref, expected_texts = rt.get(Shop, "k"), []
        for delay in range(30):
            ask_task = asyncio.create_task(ref.ask(Shop.chat, str(delay)))
            await asyncio.sleep(delay / 10_000)
            await ref.interrupt()
            await asyncio.wait([ask_task])
            if not isinstance(ask_task.exception(), Interrupted):
                expected_texts += [str(delay), ask_task.result()]
        assert await get_texts(ref) == expected_texts


async def test_fork_contains_shared_prefix_and_only_its_own_messages(harness):
    async with harness.open_runtime() as rt:
        parent = rt.get(Shop, "parent")
        await parent.ask(Shop.chat, "charge a")
        child = await parent.with_id("fork").ask(Shop.fork, key="child")
        assert await parent.with_id("fork").ask(Shop.fork, key="child") is child
        await parent.ask(Shop.chat, "left")
        await child.ask(Shop.chat, "right")
        await child.ask(Shop.fork, key="grandchild")
        with pytest.raises(StrandError, match="has a conversation already"):
            await parent.ask(Shop.fork, key="child")
    prefix = ["charge a", "charged a", "re charged a"]
    async with harness.open_runtime() as rt:
        assert await get_texts(rt.get(Shop, "parent")) == [*prefix, "left", "re left"]
        assert await get_texts(rt.get(Shop, "child")) == [*prefix, "right", "re right"]
        await rt.stored.delete(Shop, "parent")
        await rt.get(Shop, "child").ask(Shop.clear)
        assert await get_texts(rt.get(Shop, "grandchild")) == [*prefix, "right", "re right"]
        assert await rt.get(Shop, "grandchild").ask(Shop.get_charge_count) == 1


async def test_stored_size_is_linear_in_turn_count_and_fork_adds_no_entries(harness, execute_sql):
    async def get_stored_size():
        [(total_length,)] = await execute_sql(
            "SELECT COALESCE(SUM(LENGTH(body)), 0) FROM sennit_entries"
        )
        return total_length

    sizes = []
    async with harness.open_runtime() as rt:
        for _ in range(2):
            for _ in range(500):
                await rt.get(Shop, "parent").ask(Shop.chat, "the same words")
            sizes.append(await get_stored_size())
        await rt.get(Shop, "parent").ask(Shop.fork, key="child")
        await rt.stored.delete(Shop, "parent")
        assert sizes[0] * 2 == sizes[1] == await get_stored_size()
        assert len(await get_texts(rt.get(Shop, "child"))) == 2000
        await rt.stored.delete(Shop, "child")
    assert (await get_stored_size(), await execute_sql("SELECT * FROM sennit_logs")) == (0, [])


async def test_keys_are_listed_by_class_and_reads_create_no_agent(harness):
    class OtherShop(Shop):
        pass

    async with harness.open_runtime(Shop, OtherShop) as rt:
        for key in "b", "é", "B", "a":
            await rt.get(Shop, key).ask(Shop.chat, "hello")
        await rt.get(OtherShop, "c").ask(Shop.chat, "hello")
        assert await get_texts(rt.get(Shop, "unknown")) == []

        assert [key async for key in rt.stored.keys(Shop)] == ["B", "a", "b", "é"]
        assert not await rt.stored.delete(Shop, "unknown")
        with pytest.raises(LookupError, match="No shop is stored"):
            await rt.stored.export(Shop, "unknown")


async def test_running_turn_cannot_recreate_deleted_agent(harness):
    async with harness.open_runtime() as rt:
        ref, resume_event = rt.get(Shop, "k"), harness.block_step("model two")
        await ref.ask(Shop.chat, "one")
        ask_task = asyncio.create_task(ref.ask(Shop.chat, "two"))
        await ref.tell(Shop.chat, "three")
        await harness.wait_for_step("model two")
        assert await rt.stored.delete(Shop, "k")
        resume_event.set()
        with pytest.raises(StoreError, match="deleted"):
            await ask_task
        assert await get_texts(ref) == []
        assert [key async for key in rt.stored.keys(Shop)] == []


async def test_stored_name_allows_class_rename_and_rejects_duplicates(harness):
    class RenamedShop(Shop):
        stored_name = "shop"
        system = "Sell more."

    async with harness.open_runtime() as rt:
        await rt.get(Shop, "k").ask(Shop.chat, "hello")
        with pytest.raises(SennitError, match="both be stored as 'shop'"):
            rt.get(RenamedShop, "k")
    async with harness.open_runtime(RenamedShop) as rt:
        messages = await rt.get(RenamedShop, "k").ask(Shop.messages)
        assert [message.text for message in messages] == ["Sell more.", "hello", "re hello"]


class RetypedState(msgspec.Struct):
    charges: list[str] = []


@dataclasses.dataclass
class RenamedFieldState:
    payments: int = 0


@pytest.mark.parametrize("state_type", [RetypedState, RenamedFieldState])
async def test_incompatible_state_raises_and_preserves_stored_data(harness, state_type):
    class ChangedStateShop(Shop):
        stored_name = "shop"
        state: state_type

    async with harness.open_runtime() as rt:
        await rt.get(Shop, "k").ask(Shop.chat, "charge a")
        original_export = await rt.stored.export(Shop, "k")
    async with harness.open_runtime(ChangedStateShop) as rt:
        ref = rt.get(ChangedStateShop, "k")
        with pytest.raises(StoreError, match="write `migrate`"):
            await ref.with_id("x").ask(Shop.chat, "asked")
        assert await rt.stored.export(ChangedStateShop, "k") == original_export
        await ref.tell(Shop.chat, "told")
        for _ in range(6):
            with pytest.raises(StoreError):
                await ref.ask(Shop.messages)
    async with harness.open_runtime() as rt:
        assert (await get_texts(rt.get(Shop, "k")))[3:] == ["told", "re told"]


async def test_state_is_migrated_and_older_code_rejects_new_version(harness):
    class MigratedShop(Shop):
        stored_name = "shop"
        state: RenamedFieldState
        state_version = 2

        @classmethod
        def migrate(cls, state, version):
            return {"payments": state["charges"]}

        def get_payment_count(self):
            return self.state.payments

    async with harness.open_runtime() as rt:
        await rt.get(Shop, "k").ask(Shop.chat, "charge a")
    for _ in range(2):
        async with harness.open_runtime(MigratedShop) as rt:
            assert await rt.get(MigratedShop, "k").ask(MigratedShop.get_payment_count) == 1
    async with harness.open_runtime() as rt:
        with pytest.raises(StoreError, match="newer than the code"):
            await rt.get(Shop, "k").ask(Shop.get_charge_count)


async def test_unserializable_turn_fails_and_is_rolled_back(harness):
    class UnserializableShop(Shop):
        async def corrupt_state(self):
            await self.chat("one")
            self.state.charges = "many"

        async def return_lock(self):
            await self.chat("two")
            return asyncio.Lock()

    async with harness.open_runtime(UnserializableShop) as rt:
        ref = rt.get(UnserializableShop, "k")
        for method in UnserializableShop.corrupt_state, UnserializableShop.return_lock:
            with pytest.raises(TypeError, match="cannot be stored"):
                await ref.with_id(method.__name__).ask(method)
        with pytest.raises(BadRequest, match="not valid Unicode"):
            await ref.ask(Shop.chat, "\ud800")
        with pytest.raises(TypeError, match="cannot be stored"):
            await ref.tell(Shop.chat, asyncio.Lock())
        assert (await get_texts(ref), await ref.ask(Shop.get_charge_count)) == ([], 0)


async def wait_until_deactivated(rt):
    async def is_deactivated():
        return not rt.tree()

    await wait_until(is_deactivated)


async def test_idle_agent_is_deactivated_and_reactivated_transparently(harness):
    class HookShop(Shop):
        memory = Summarize(after=4, keep=2)

        async def on_start(self):
            await L.user("opening")
            await L.budget(tokens=100_000)
            harness.log_line("start")

        async def on_stop(self):
            await asyncio.sleep(0.001)
            harness.log_line("stop")

        async def get_usage(self):
            return await L.usage()

    async def run_conversation(rt, key, between_turns):
        ref, start_index = rt.get(HookShop, key), len(harness.read_log("model"))
        for text in "one", "charge a", "two", "three":
            await ref.ask(Shop.chat, text)
            await between_turns()
        usage, calls = await ref.ask(HookShop.get_usage), harness.read_log("model")[start_index:]
        return await get_texts(ref), await ref.ask(Shop.get_charge_count), usage, calls

    async with harness.open_runtime(HookShop, idle=0) as rt:
        idle_timeout_result = await run_conversation(
            rt, "dropped", lambda: wait_until_deactivated(rt)
        )
    assert harness.read_log("st")[:8] == ["start", "stop"] * 4
    async with harness.open_runtime(HookShop, resident=0) as rt:
        eviction_result = await run_conversation(rt, "rushed", lambda: asyncio.sleep(0))
    async with harness.open_runtime(HookShop) as rt:
        assert (
            idle_timeout_result
            == eviction_result
            == await run_conversation(rt, "kept", lambda: asyncio.sleep(0))
        )
    assert (
        idle_timeout_result[0].count("opening") == 1 and idle_timeout_result[2].calls > 5
    )  # Includes summary calls.


@pytest.mark.parametrize("budget_origin", ["on_start", "turn"])
async def test_budget_persists_across_deactivation(harness, budget_origin):
    class BudgetedShop(Shop):
        max_tokens = 10

        async def on_start(self):
            if budget_origin == "on_start":
                await self.set_budget()

        async def set_budget(self):
            await L.budget(tokens=2_500)

    async with harness.open_runtime(BudgetedShop, resident=0) as rt:
        ref = rt.get(BudgetedShop, "k")
        if budget_origin == "turn":
            await ref.ask(BudgetedShop.set_budget)
        with pytest.raises(BudgetExceeded):
            for _ in range(20):
                await ref.ask(Shop.chat, "hello")
                await ref.ask(Shop.clear)
        assert len(harness.read_log("model")) > 1


async def test_resident_limit_evicts_idle_agents_except_parent_of_active_fork(harness):
    async with harness.open_runtime(resident=3) as rt:
        fork_ref = await rt.get(Shop, "parent").ask(Shop.fork)
        for key in range(20):
            await rt.get(Shop, str(key)).ask(Shop.chat, "hello")
        assert len(rt.tree()) <= 3 + 2
        assert await fork_ref.ask(Shop.chat, "alive") == "re alive"
        assert await get_texts(rt.get(Shop, "parent")) == []


async def test_restarted_agent_reloads_from_store(harness):
    class RestartingShop(Shop):
        supervision = Supervision("restart", backoff=0)

    harness.inject_failure("model two", RuntimeError("bug"))
    async with harness.open_runtime(RestartingShop) as rt:
        ref = rt.get(RestartingShop, "k")
        await ref.ask(Shop.chat, "one")
        await ref.tell(Shop.chat, "two")
        await ref.tell(Shop.chat, "three")
        assert await get_texts(ref) == ["one", "re one", "three", "re three"]


async def test_missing_store_and_unsupported_receive_raise_descriptive_errors(harness):
    class ReceivingShop(Shop):
        async def receive_message(self):
            return await L.receive()

    async with Runtime() as rt:
        with pytest.raises(SennitError, match="store="):
            rt.get(Agent, "k").with_id("x")
        with pytest.raises(SennitError, match="needs a store"):
            await L.run(L.messages, key="k")
    async with harness.open_runtime(ReceivingShop) as rt:
        with pytest.raises(SennitError, match="cannot `receive`"):
            await rt.get(ReceivingShop, "k").ask(ReceivingShop.receive_message)


async def test_recreated_agent_does_not_reuse_idempotency_keys(harness):
    async with harness.open_runtime() as rt:
        for _ in range(2):
            await rt.get(Shop, "k").with_id("1").ask(Shop.chat, "ship a")
            await rt.stored.delete(Shop, "k")
    assert len(set(harness.read_log("key"))) == 2
