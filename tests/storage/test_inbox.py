"""Tells and messages with an ID: deduplication, ordering and resumption."""

import asyncio

import pytest

from sennit.actors import Agent, L, Unavailable
from sennit.runtime import SennitError

from .harness import Shop, cancel_task, get_inbox_statuses, get_texts, wait_until_inbox_drained

CHARGE_TRANSCRIPT = ["charge a", "charged a", "re charged a"]


async def test_tell_resumes_after_repeated_runtime_restarts(harness):
    async with harness.open_runtime() as rt:
        harness.block_step("model charged a")
        await rt.get(Shop, "k").tell(Shop.chat, "charge a")
        await rt.get(Shop, "k").tell(Shop.chat, "next")
        await harness.wait_for_step("model charged a")
    for _ in range(5):
        async with harness.open_runtime() as rt:
            await harness.cancel_at_step(get_texts(rt.get(Shop, "k")), step_name="model charged a")
    async with harness.open_runtime() as rt:
        await wait_until_inbox_drained(rt)
        assert await get_texts(rt.get(Shop, "k")) == [*CHARGE_TRANSCRIPT, "next", "re next"]
        assert await rt.get(Shop, "k").ask(Shop.get_charge_count) == 1
    assert harness.read_log("charge") + harness.read_log("model charge ") == [
        "charge a",
        "model charge a",
    ]


async def test_asks_and_tells_run_in_send_order(harness):
    async with harness.open_runtime() as rt:
        ref, resume_event = rt.get(Shop, "k"), harness.block_step("model 0")
        asks = []
        for index in range(9):
            if index % 3 == 2:
                await ref.tell(Shop.chat, str(index))
            else:
                sender = ref.with_id(str(index)) if index % 3 else ref
                asks.append(asyncio.create_task(sender.ask(Shop.chat, str(index))))
                await asyncio.sleep(0)
        resume_event.set()
        await asyncio.gather(*asks)
        assert (await get_texts(ref))[::2] == list("012345678")


async def test_ask_runs_after_tells_sent_through_another_runtime(harness):
    async with harness.open_runtime() as first_runtime, harness.open_runtime() as second_runtime:
        for index in range(10):
            await first_runtime.get(Shop, "k").tell(Shop.chat, str(index))
        assert (await get_texts(second_runtime.get(Shop, "k")))[::2] == list("0123456789")


async def test_failed_or_interrupted_tell_stays_in_inbox_and_is_not_retried(harness, caplog):
    caplog.set_level("ERROR", "sennit")  # pytest cannot report a lone surrogate.
    harness.inject_failure("model one", ValueError("bad \ud800"))
    harness.block_step("model two")
    async with harness.open_runtime() as rt:
        ref = rt.get(Shop, "k")
        await ref.tell(Shop.chat, "one")
        await ref.tell(Shop.chat, "two")
        await harness.wait_for_step("model two")
        assert await ref.interrupt()
        assert await get_texts(ref) == []
        assert await get_inbox_statuses(rt) == [
            ("failed", "bad \\ud800"),
            ("failed", "Shop:k.chat was interrupted."),
        ]
    assert harness.read_log() == ["model one", "model two"]


async def test_message_with_id_runs_once_across_ask_tell_and_stream(harness):
    async with harness.open_runtime() as first_runtime, harness.open_runtime() as second_runtime:
        refs = [rt.get(Shop, "k").with_id("x") for rt in (first_runtime, second_runtime) * 3]
        await refs[0].tell(Shop.chat, "charge a")
        replies = await asyncio.gather(*(ref.ask(Shop.chat, "charge a") for ref in refs))
        assert replies == ["re charged a"] * 6
    async with harness.open_runtime() as rt:
        ref = rt.get(Shop, "k")
        await ref.with_id("x").tell(Shop.chat, "charge a")
        assert [text async for text in ref.with_id("x").stream(Shop.chat, "charge a")] == replies[
            :1
        ]
        with pytest.raises(SennitError, match="belongs to another message"):
            await ref.with_id("x").ask(Shop.chat, "something else")
        assert await get_texts(ref) == CHARGE_TRANSCRIPT
    assert harness.read_log() == ["model charge a", "charge a", "model charged a"]


async def test_stored_result_or_error_preserves_its_type(harness):
    harness.inject_failure("model one", KeyError("missing"))
    async with harness.open_runtime() as rt:
        ref = rt.get(Shop, "k")
        first_result = await ref.with_id("read").ask(Shop.messages)
        await ref.ask(Shop.chat, "hello")
        assert await ref.with_id("read").ask(Shop.messages) == first_result
        for _ in range(2):
            with pytest.raises(KeyError, match="missing"):
                await ref.with_id("x").ask(Shop.chat, "one")
    assert harness.read_log("model one") == ["model one"]


async def test_id_that_failed_without_side_effects_can_be_reused(harness):
    class StateReadingShop(Shop):
        async def chat(self, text: str) -> str:
            assert self.state.charges == 0
            return await super().chat(text)

    harness.inject_failure("model one", Unavailable("down"))
    async with harness.open_runtime(StateReadingShop) as rt:
        ref = rt.get(StateReadingShop, "k")
        with pytest.raises(Unavailable):
            await ref.with_id("x").ask(Shop.chat, "one")
        await harness.cancel_at_step(ref.with_id("x").ask(Shop.chat, "one"), step_name="model one")
        await ref.ask(Shop.chat, "between")
        await ref.with_id("x").ask(Shop.chat, "one")
        assert (await get_texts(ref))[::2] == ["between", "one"]


async def test_cancelled_ask_with_id_does_not_run_later(harness):
    async with harness.open_runtime() as rt:
        await rt.get(Shop, "k").ask(Shop.chat, "hello")
        for yield_count in range(1, 5):
            ask_task = asyncio.create_task(rt.get(Shop, "k").with_id("x").ask(Shop.chat, "no"))
            for _ in range(yield_count):
                await asyncio.sleep(0)
            await cancel_task(ask_task)
        assert await get_texts(rt.get(Shop, "k")) == ["hello", "re hello"]


async def test_id_that_failed_after_tool_call_resumes_when_resent(harness):
    async with harness.open_runtime() as rt:
        ref = rt.get(Shop, "k")
        for _ in range(5):
            harness.inject_failure("model charged a", Unavailable("down"))
            with pytest.raises(Unavailable):
                await ref.with_id("x").ask(Shop.chat, "charge a")
        await harness.cancel_at_step(
            ref.with_id("x").ask(Shop.chat, "charge a"), step_name="model charged a"
        )
        assert await ref.ask(Shop.peek_counts) == (1, 4)
        assert await ref.with_id("x").ask(Shop.chat, "charge a") == "re charged a"
        assert (await get_texts(ref), await ref.ask(Shop.get_charge_count)) == (
            CHARGE_TRANSCRIPT,
            1,
        )
    assert harness.read_log("charge") == ["charge a"]


async def test_retryable_failure_becomes_final_after_next_message(harness):
    harness.inject_failure("model charged a", Unavailable("down", status=503))
    async with harness.open_runtime() as rt:
        ref = rt.get(Shop, "k")
        for _ in range(2):
            with pytest.raises(Unavailable, match="down") as exc_info:
                await ref.with_id("x").ask(Shop.chat, "charge a")
            assert (exc_info.value.status, exc_info.value.usage.tokens) == (503, 0)
            await ref.tell(Shop.chat, "next")
        assert await get_texts(ref) == [*CHARGE_TRANSCRIPT[:2], *["next", "re next"] * 2]
        assert await ref.ask(Shop.get_charge_count) == 1


async def test_resending_abandoned_stream_produces_one_turn(harness):
    text = "word " * 600
    async with harness.open_runtime() as rt:
        ref = rt.get(Shop, "k")
        async with ref.with_id("x").stream(Shop.chat, text) as stream:
            await anext(stream)
        assert await ref.with_id("x").ask(Shop.chat, text) == f"re {text}"
        assert await get_texts(ref) == [text, f"re {text}"]


async def test_retry_does_not_repeat_side_effect_outside_commit_point(harness):
    class BillingShop(Shop):
        async def bill_order(self) -> str:
            await L.once(self.charge("a"))
            return await self.chat("thanks")

    harness.inject_failure("model thanks", Unavailable("down"))
    async with harness.open_runtime(BillingShop) as rt:
        ref = rt.get(BillingShop, "k")
        with pytest.raises(Unavailable):
            await ref.with_id("x").ask(BillingShop.bill_order)
        assert await ref.with_id("x").ask(BillingShop.bill_order) == "re thanks"
        assert (harness.read_log("charge"), await ref.ask(Shop.get_charge_count)) == (
            ["charge a"],
            1,
        )


async def test_cancelling_ask_does_not_cancel_tell_with_same_id(harness):
    async with harness.open_runtime() as rt:
        await harness.run_until_step(
            rt.get(Shop, "k").with_id("x").tell(Shop.chat, "one"), "model one"
        )
    async with harness.open_runtime() as rt:
        await harness.cancel_at_step(
            rt.get(Shop, "k").with_id("x").ask(Shop.chat, "one"), step_name="model one"
        )
        assert await get_texts(rt.get(Shop, "k")) == ["one", "re one"]


async def test_resumed_turn_does_not_repeat_ask_tell_stream_or_fork(harness):
    class DelegatingShop(Shop):
        async def delegate_order(self):
            other = self.runtime.get(Shop, "other")
            await other.tell(Shop.chat, "told")
            await self.fork(key="twin")
            streamed = "".join([text async for text in other.stream(Shop.chat, "streamed")])
            await self.chat(f"{streamed} and {await other.ask(Shop.chat, 'charge a')}")

    for step_name in "model charged a", "model re streamed and re charged a":
        async with harness.open_runtime(DelegatingShop, Shop) as rt:
            await harness.run_until_step(
                rt.get(DelegatingShop, "k").with_id("x").ask(DelegatingShop.delegate_order),
                step_name,
            )
    async with harness.open_runtime(DelegatingShop, Shop) as rt:
        assert (await get_texts(rt.get(DelegatingShop, "k")))[0] == "re streamed and re charged a"
        assert await get_texts(rt.get(Shop, "other")) == [
            *("told", "re told", "streamed", "re streamed"),
            *CHARGE_TRANSCRIPT,
        ]


async def test_resumed_turn_retains_applied_steering(harness):
    async with harness.open_runtime() as rt:
        ref, resume_event = rt.get(Shop, "k"), harness.block_step("charge a")
        harness.block_step("charge b")
        await ref.tell(Shop.chat, "charge a")
        await harness.wait_for_step("charge a")
        assert await ref.ask(Agent.steer, "charge b")
        resume_event.set()
        await harness.wait_for_step("charge b")
    async with harness.open_runtime() as rt:
        transcript = await get_texts(rt.get(Shop, "k"))
    assert (
        transcript[:3] == ["charge a", "charged a", "charge b"]
        and "outcome is unknown" in transcript[3]
    )
    assert harness.read_log("charge") == ["charge a", "charge b"]


async def test_messages_for_unregistered_class_stay_queued_without_blocking_others(harness):
    class UnregisteredShop(Shop):
        pass

    async with harness.open_runtime(UnregisteredShop, Shop) as rt:
        for key in range(3):
            await harness.run_until_step(
                rt.get(UnregisteredShop, str(key)).tell(Shop.chat, "needy"), "model needy"
            )
        await harness.run_until_step(rt.get(Shop, "k").tell(Shop.chat, "one"), "model one")
    async with harness.open_runtime(Shop) as rt:
        await wait_until_inbox_drained(rt)
        assert await get_inbox_statuses(rt, "0", UnregisteredShop) == [("ready", None)]
    async with harness.open_runtime(UnregisteredShop) as rt:
        assert await get_texts(rt.get(UnregisteredShop, "0")) == ["needy", "re needy"]


@pytest.mark.parametrize("send_mode", ["tell", "ask"])
async def test_accepted_steering_is_persisted_before_it_is_applied(harness, execute_sql, send_mode):
    async with harness.open_runtime() as rt:
        ref = rt.get(Shop, "k")
        await harness.run_until_step(getattr(ref, send_mode)(Shop.chat, "ship a"), "ship a")
        assert await ref.ask(Agent.steer, "more")
        await execute_sql(
            "UPDATE sennit_actors SET holder = NULL"
        )  # Simulate a crash of this process.
        async with harness.open_runtime() as other_runtime:
            transcript = await get_texts(other_runtime.get(Shop, "k"))
    assert transcript[2:] == (["more", "re more"] if send_mode == "tell" else ["more"])
    assert harness.read_log("model ship") == ["model ship a"]
