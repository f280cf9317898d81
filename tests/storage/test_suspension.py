"""Turns that are suspended while they wait for approval."""

import asyncio
from secrets import token_hex

import msgspec
import pytest

from sennit.actors import (
    ApprovalRequested,
    AwaitingApproval,
    GaveUp,
    L,
    Summarize,
    UnknownApproval,
    tool,
)
from sennit.adapters.testing import Scripted, calls
from sennit.runtime import Diverged, Interrupted

from ..pairing import are_tool_calls_paired
from .harness import (
    Shop,
    cancel_task,
    get_inbox_statuses,
    get_texts,
    wait_until,
    wait_until_inbox_drained,
)


async def wait_for_approvals(ref, approval_count=1):
    async def get_expected_approvals():
        approvals = await ref.ask(Shop.approvals)
        return len(approvals) == approval_count and sorted(
            approvals, key=lambda approval: str(approval.arguments)
        )

    return await wait_until(get_expected_approvals)


async def suspend_turn(rt, text, approval_count=1, cls=Shop):
    await rt.get(cls, "k").tell(Shop.chat, text)
    await wait_until_inbox_drained(rt, cls=cls)
    return await wait_for_approvals(rt.get(cls, "k"), approval_count)


async def test_only_approved_call_runs_once_across_restart(harness):
    events = []
    async with harness.open_runtime(on_event=events.append) as rt:
        first, second = await suspend_turn(rt, "refund a, refund b", 2)
    async with harness.open_runtime(on_event=events.append) as rt:
        ref = rt.get(Shop, "k")
        await ref.ask(Shop.deny, second.id, "Too much.")
        await wait_until_inbox_drained(rt)
        assert await ref.ask(Shop.approvals) == [first]
        await ref.ask(Shop.approve, first.id)
        await ref.ask(Shop.approve, first.id)
        await wait_until_inbox_drained(rt)
        await ref.ask(Shop.approve, first.id)
        for approval_id, expected_error in (
            (second.id, "already denied"),
            ("no\0such", "No call waits"),
        ):
            with pytest.raises(UnknownApproval, match=expected_error):
                await ref.ask(Shop.approve, approval_id)
        assert (await get_texts(ref))[1:3] == ["refunded a", "The call was not approved. Too much."]
    assert harness.read_log("refund") == ["refund a"]
    assert len(harness.read_log("model")) == 2
    assert sum(isinstance(event, ApprovalRequested) for event in events) == 2


async def test_suspended_agent_is_deactivated_and_allows_reads_but_no_new_turn(harness):
    async with harness.open_runtime(resident=0) as rt:
        [approval] = await suspend_turn(rt, "charge a, refund b")
        ref = rt.get(Shop, "k")
        for send in ref.ask, ref.tell, ref.with_id("x").ask:
            with pytest.raises(AwaitingApproval, match=approval.id) as exc_info:
                await send(Shop.chat, "hello")
            assert exc_info.value.approvals == [approval]
        assert await get_texts(ref) == ["charge a, refund b"]
        assert (await ref.ask(Shop.peek_counts))[0] == 1
        assert rt.tree() == []

        await ref.ask(Shop.approve, approval.id)
        assert (await get_texts(ref))[1:] == ["charged a", "refunded b", "re refunded b"]
        assert await ref.ask(Shop.get_charge_count) == 1
    assert harness.read_log("charge") == ["charge a"]


async def test_ask_waits_for_approval_from_another_runtime(harness):
    async with harness.open_runtime() as first_runtime, harness.open_runtime() as second_runtime:
        ask_task = asyncio.create_task(first_runtime.get(Shop, "k").ask(Shop.chat, "refund a"))
        [approval] = await wait_for_approvals(second_runtime.get(Shop, "k"))
        for rt in first_runtime, second_runtime:
            assert await get_texts(rt.get(Shop, "k")) == ["refund a"]
            with pytest.raises(AwaitingApproval):
                await rt.get(Shop, "k").ask(Shop.chat, "hello")
        await second_runtime.get(Shop, "k").ask(Shop.approve, approval.id)
        assert await ask_task == "re refunded a"
        assert await get_texts(second_runtime.get(Shop, "k")) == [
            "refund a",
            "refunded a",
            "re refunded a",
        ]


async def test_turn_stays_suspended_when_ask_is_cancelled(harness):
    async with harness.open_runtime() as rt:
        ask_task = asyncio.create_task(rt.get(Shop, "k").ask(Shop.chat, "refund a"))
        [approval] = await wait_for_approvals(rt.get(Shop, "k"))
        await cancel_task(ask_task)
    async with harness.open_runtime() as rt:
        await rt.get(Shop, "k").ask(Shop.approve, approval.id)
        await harness.wait_for_step("model refunded a")
    assert harness.read_log("model refund ") == ["model refund a"]


async def test_tell_accepted_before_suspension_stays_queued(harness):
    async with harness.open_runtime() as rt:
        ref, resume_event = rt.get(Shop, "k"), harness.block_step("model refund a")
        await ref.tell(Shop.chat, "refund a")
        await ref.tell(Shop.chat, "next")
        resume_event.set()
        [approval] = await wait_for_approvals(ref)

        async def is_suspended():
            return await get_inbox_statuses(rt) == [("parked", None), ("ready", None)]

        await wait_until(is_suspended)
        await ref.ask(Shop.approve, approval.id)
        assert (await get_texts(ref))[2:] == ["re refunded a", "next", "re next"]


async def test_interrupt_cancels_turn_awaiting_approval_in_memory_or_in_store(harness):
    async with harness.open_runtime() as rt:
        ref = rt.get(Shop, "k")
        ask_task = asyncio.create_task(ref.ask(Shop.chat, "refund a"))
        [first] = await wait_for_approvals(ref)
        assert await ref.interrupt()
        with pytest.raises(Interrupted):
            await ask_task
        await ref.with_id("x").tell(Shop.chat, "charge b, refund c")
        await wait_until_inbox_drained(rt)
        [second] = await wait_for_approvals(ref)
        assert await ref.interrupt()
        assert not await ref.interrupt()

        for approval in first, second:
            with pytest.raises(UnknownApproval):
                await ref.ask(Shop.approve, approval.id)
        with pytest.raises(GaveUp):
            await ref.with_id("x").ask(Shop.chat, "charge b, refund c")
        assert await ref.ask(Shop.chat, "hello") == "re hello"
        assert are_tool_calls_paired(await ref.ask(Shop.messages))
        assert "charged b" in await get_texts(ref) and await ref.ask(Shop.get_charge_count) == 1
    assert harness.read_log("refund") == []


async def test_turn_is_not_suspended_while_another_tool_runs(harness):
    async with harness.open_runtime() as rt:
        ref, resume_event = rt.get(Shop, "k"), harness.block_step("charge a")
        await ref.tell(Shop.chat, "charge a, refund b")
        [approval] = await wait_for_approvals(ref)
        await asyncio.sleep(0.2)  # Long enough for an idle turn to be suspended.
        resume_event.set()
        await wait_until_inbox_drained(rt)
        await ref.ask(Shop.approve, approval.id)
        assert (await get_texts(ref))[1:3] == ["charged a", "refunded b"]


async def test_replayed_tool_state_does_not_overwrite_approved_tool_state(harness):
    class CountingShop(Shop):
        async def refund(self, order: str):
            self.state.charges += 10

        async def chat(self, text: str) -> str:
            await L.all(
                [self.chat_after_padding(0, "refund b"), self.chat_after_padding(20, "charge a")]
            )
            return "done"

        async def chat_after_padding(self, padding_count, text):
            for prompt in [*map(str, range(padding_count)), text]:
                await Shop.chat(self, prompt)

    async with harness.open_runtime(CountingShop) as rt:
        [approval] = await suspend_turn(rt, "go", cls=CountingShop)
        await rt.get(CountingShop, "k").ask(Shop.approve, approval.id)
        assert await rt.get(CountingShop, "k").ask(Shop.get_charge_count) == 11


async def test_suspended_turn_resumes_after_system_prompt_change(harness):
    class UpgradedShop(Shop):
        stored_name = "shop"
        system = "Sell more."

    async with harness.open_runtime() as rt:
        [approval] = await suspend_turn(rt, "refund a")
    async with harness.open_runtime(UpgradedShop) as rt:
        await rt.get(UpgradedShop, "k").ask(Shop.approve, approval.id)
        assert await get_texts(rt.get(UpgradedShop, "k")) == [
            "refund a",
            "refunded a",
            "re refunded a",
        ]


async def test_spawned_fork_is_stopped_when_turn_is_suspended(harness):
    class SpawningShop(Shop):
        async def chat(self, text: str) -> str:
            self.child = await L.spawn(L.receive)
            return await super().chat(text)

    async with harness.open_runtime(SpawningShop) as rt:
        await suspend_turn(rt, "refund a", cls=SpawningShop)
        assert len(rt.tree()) == 1


async def test_agent_used_as_tool_suspends_callers_turn(harness):
    def generate_reply(request):
        last_message = request.conversation.last
        return (
            calls("shop", task="charge a, refund b")
            if last_message.role == "user"
            else last_message.text
        )

    class DelegatingShop(Shop):
        tools = [Shop]

        def __init__(self, harness):
            self.model = Scripted(generate_reply)

    async with harness.open_runtime(DelegatingShop, Shop) as rt:
        [approval] = await suspend_turn(rt, "go", cls=DelegatingShop)
    async with harness.open_runtime(DelegatingShop, Shop) as rt:
        await rt.get(DelegatingShop, "k").ask(Shop.approve, approval.id)
        assert (await get_texts(rt.get(DelegatingShop, "k")))[-1] == "re refunded b"
    assert (harness.read_log("charge"), harness.read_log("refund")) == (["charge a"], ["refund b"])


async def test_steering_is_stored_with_suspended_turn(harness):
    async with harness.open_runtime() as rt:
        ref = rt.get(Shop, "k")
        ask_task = asyncio.create_task(ref.ask(Shop.chat, "refund a"))
        [approval] = await wait_for_approvals(ref)
        assert await ref.ask(Shop.steer, "more")
        await cancel_task(ask_task)
    async with harness.open_runtime() as rt:
        await rt.get(Shop, "k").ask(Shop.approve, approval.id)
        assert await get_texts(rt.get(Shop, "k")) == ["refund a", "refunded a", "more", "re more"]


async def test_replay_that_diverges_before_approved_call_keeps_the_approval(harness):
    class NondeterministicShop(Shop):
        async def chat(self, text: str) -> str:
            if harness.read_log("diverge"):
                await L.once(harness.run_step("new step"))
            return await super().chat(text)

    async with harness.open_runtime(NondeterministicShop) as rt:
        ref = rt.get(NondeterministicShop, "k")
        [approval] = await suspend_turn(rt, "refund a", cls=NondeterministicShop)
        harness.log_line("diverge")
        with pytest.raises(Diverged, match=r"L\.once"):
            await ref.ask(Shop.approve, approval.id)
        assert await ref.ask(Shop.approvals) == [approval]
    assert harness.read_log() == ["model refund a", "diverge"]


async def test_suspended_turn_resumes_after_summarization_is_enabled(harness):
    class UpgradedShop(Shop):
        stored_name = "shop"
        memory = Summarize(after=3, keep=1)

    async with harness.open_runtime() as rt:
        for text in "one", "two":
            await rt.get(Shop, "k").ask(Shop.chat, text)
        [approval] = await suspend_turn(rt, "refund a")
    async with harness.open_runtime(UpgradedShop) as rt:
        await rt.get(UpgradedShop, "k").ask(Shop.approve, approval.id)
        assert (await get_texts(rt.get(UpgradedShop, "k")))[-2:] == ["refunded a", "re refunded a"]


async def test_reconnecting_stream_receives_pending_approval_request(harness):
    events = []
    async with harness.open_runtime(on_event=events.append) as rt:
        for _ in range(2):
            async with rt.get(Shop, "k").with_id("x").stream(Shop.chat, "refund a") as stream:
                async for event in stream.events():
                    if isinstance(event, ApprovalRequested):
                        break
            assert await rt.get(Shop, "k").ask(Shop.approvals) == [event.approval]
    assert sum(isinstance(event, ApprovalRequested) for event in events) == 1


class CaseState(msgspec.Struct):
    id: str = msgspec.field(default_factory=token_hex)


@pytest.mark.parametrize("created_in_on_start", [False, True])
async def test_suspended_turn_resumes_with_its_initial_state(harness, created_in_on_start):
    class CaseShop(Shop):
        state: CaseState

        async def on_start(self):
            if created_in_on_start:
                self.state = CaseState()

        async def chat(self, text: str) -> str:
            harness.log_line(f"case {self.state.id}")
            return await super().chat(text)

        @tool
        async def refund(self, order: str):
            harness.log_line(f"case {self.state.id}")

    async with harness.open_runtime(CaseShop) as rt:
        [approval] = await suspend_turn(rt, "refund a", cls=CaseShop)
    async with harness.open_runtime(CaseShop) as rt:
        await rt.get(CaseShop, "k").ask(Shop.approve, approval.id)
        await wait_until_inbox_drained(rt, cls=CaseShop)
    assert (len(harness.read_log("case")), len(set(harness.read_log("case")))) == (3, 1)


async def test_changed_signature_of_approved_tool_is_reported_to_the_approver(harness):
    class UpgradedShop(Shop):
        stored_name = "shop"

        async def refund(self, order_id: str):
            raise NotImplementedError

    async with harness.open_runtime() as rt:
        [approval] = await suspend_turn(rt, "refund a")
    async with harness.open_runtime(UpgradedShop) as rt:
        with pytest.raises(Diverged, match="unknown field `order`"):
            await rt.get(UpgradedShop, "k").ask(Shop.approve, approval.id)
    async with harness.open_runtime() as rt:
        await rt.get(Shop, "k").ask(Shop.approve, approval.id)
        assert (await get_texts(rt.get(Shop, "k")))[-1] == "re refunded a"


async def test_denial_applies_after_approval_requirement_is_removed(harness):
    class UpgradedShop(Shop):
        stored_name = "shop"

        @tool(approval=False)
        async def refund(self, order: str):
            return "refunded"

    async with harness.open_runtime() as rt:
        [approval] = await suspend_turn(rt, "refund a")
    async with harness.open_runtime(UpgradedShop) as rt:
        await rt.get(UpgradedShop, "k").ask(Shop.deny, approval.id, "No.")
        assert (await get_texts(rt.get(UpgradedShop, "k")))[1] == "The call was not approved. No."


async def test_told_turn_waits_for_another_agents_approval(harness):
    class RelayShop(Shop):
        async def relay_text(self, text: str) -> None:
            await L.user(await self.runtime.get(Shop, "k").ask(Shop.chat, text))

    async with harness.open_runtime(Shop, RelayShop) as rt:
        [approval] = await suspend_turn(rt, "refund a")
        relay = rt.get(RelayShop, "r")
        await relay.tell(RelayShop.relay_text, "hello")
        with pytest.raises(AwaitingApproval):
            await relay.ask(Shop.get_charge_count)
        await rt.get(Shop, "k").ask(Shop.approve, approval.id)
        await relay.ask(Shop.get_charge_count)
        assert await get_texts(relay) == ["re hello"]
