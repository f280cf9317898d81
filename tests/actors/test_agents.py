"""In-memory agents: turn transactions, tools, approvals, streaming, steering and forks."""

import asyncio

import anyio
import msgspec
import pytest

from sennit.actors import (
    Agent,
    Aggregate,
    ApprovalRequested,
    BadRequest,
    BrokenReply,
    L,
    Propose,
    StrandError,
    ToolEnded,
    ToolStarted,
    Unavailable,
    UnknownApproval,
    run,
    tool,
)
from sennit.adapters.testing import Scripted, calls, parallel
from sennit.runtime import Deadlock, Interrupted, Supervision, Text, interleaved

from ..pairing import are_tool_calls_paired

pytestmark = pytest.mark.virtual_clock


class Account(msgspec.Struct):
    events: list[str] = []


class SupportAgent(Agent):
    system = "Help."
    state: Account

    def __init__(self, *replies, **options):
        self.model = Scripted(*replies, **options)

    @tool
    async def record_event(self, text: str) -> str:
        self.state.events.append(text)
        return "noted"

    @tool
    async def block_until_cancelled(self) -> None:
        self.state.events.append("half done")
        try:
            await asyncio.sleep(1000)
        finally:
            await asyncio.sleep(1)
            self.cleaned_up = True

    @tool
    async def raise_error(self) -> None:
        raise OSError("boom")

    @tool(approval=True)
    async def refund(self, amount: int) -> str:
        self.state.events.append(f"refund {amount}")
        return "refunded"

    async def run_function(self, function):
        return await function(self)

    @interleaved
    def get_events(self):
        return self.state.events

    @interleaved
    def get_attribute(self, name):
        return getattr(self, name)


async def get_transcript(ref):
    return [message.text for message in await ref.ask(Agent.messages)]


async def test_second_concurrent_message_sees_first_reply(rt, echo_model):
    class EchoAgent(Agent):
        model = echo_model
        system = "S"

    ref = rt.get(EchoAgent, "k")
    replies = await asyncio.gather(ref.ask(EchoAgent.chat, "a"), ref.ask(EchoAgent.chat, "b"))
    assert replies == ["S | a", "S | a | S | a | b"]


async def test_state_is_not_shared_between_agents(rt):
    class PresetStateAgent(SupportAgent):
        state = Account(["welcome"])

    first, second = (
        await rt.spawn(PresetStateAgent, calls("record_event", text="x"), "ok"),
        await rt.spawn(PresetStateAgent),
    )
    await first.ask(Agent.chat, "hi")
    assert await first.ask(SupportAgent.get_events) == ["welcome", "x"]
    assert await second.ask(SupportAgent.get_events) == ["welcome"]


async def test_overridden_tool_still_requires_approval(rt):
    class OverridingAgent(SupportAgent):
        async def refund(self, amount: int, reason: str) -> str:
            return reason

    ref = await rt.spawn(OverridingAgent, calls("refund", amount=1, reason="broken"), "ok")
    await ref.tell(Agent.chat, "hi")
    await asyncio.sleep(1)
    [approval] = await ref.ask(Agent.approvals)
    await ref.ask(Agent.approve, approval.id)
    await asyncio.sleep(1)
    assert (await get_transcript(ref))[-2:] == ["broken", "ok"]


async def test_generator_method_can_handle_a_message(rt):
    class GeneratorAgent(SupportAgent):
        def send_greeting(self):
            yield from L.user("hello")
            return (yield from L.assistant())

    assert await (await rt.spawn(GeneratorAgent, "hi")).ask(GeneratorAgent.send_greeting) == "hi"


async def test_provider_error_rolls_back_messages_and_state(rt):
    async def run_turn(self):
        self.state.events.append("undone")
        await self.chat("lost")

    ref = await rt.spawn(SupportAgent, Unavailable("down"))
    with pytest.raises(Unavailable):
        await ref.ask(SupportAgent.run_function, run_turn)
    assert (await get_transcript(ref), await ref.ask(SupportAgent.get_events)) == (["Help."], [])


async def test_failed_turn_rolls_back_to_last_commit(rt):
    async def run_turn(self):
        state = self.state
        state.events.append("kept")
        await L.user("kept")
        await self.commit()
        state.events.append("undone")
        self.state = Account(["replaced"])
        await L.user("undone")
        raise KeyError

    ref = await rt.spawn(SupportAgent)
    with pytest.raises(KeyError):
        await ref.ask(SupportAgent.run_function, run_turn)
    assert (await get_transcript(ref), await ref.ask(SupportAgent.get_events)) == (
        ["Help.", "kept"],
        ["kept"],
    )


async def test_completed_tool_call_is_committed_when_turn_fails(rt):
    ref = await rt.spawn(SupportAgent, calls("record_event", text="paid"), Unavailable("down"))
    with pytest.raises(Unavailable):
        await ref.ask(Agent.chat, "pay")
    assert await get_transcript(ref) == ["Help.", "pay", "", "noted"]
    assert await ref.ask(SupportAgent.get_events) == ["paid"]


async def test_tool_call_in_fork_commits_shared_state(rt):
    async def run_turn(self):
        await L.strand(L.assistant)
        raise KeyError

    ref = await rt.spawn(SupportAgent, calls("record_event", text="paid"), "ok")
    with pytest.raises(KeyError):
        await ref.ask(SupportAgent.run_function, run_turn)
    assert await ref.ask(SupportAgent.get_events) == ["paid"]


async def test_interrupted_tool_runs_cleanup_and_has_unknown_outcome(rt):
    ref = await rt.spawn(SupportAgent, calls("block_until_cancelled"), "next")
    with anyio.move_on_after(1):
        await ref.ask(Agent.chat, "go")
    assert await ref.ask(SupportAgent.get_attribute, "cleaned_up")
    assert await ref.ask(SupportAgent.get_events) == []
    assert await ref.ask(Agent.chat, "again") == "next"
    messages = await ref.ask(Agent.messages)
    assert are_tool_calls_paired(messages)
    assert "outcome is unknown" in messages[3].text


async def test_interrupt_records_results_of_failed_running_and_unapproved_tools(rt):
    tool_call_message = parallel(
        calls("raise_error"), calls("block_until_cancelled"), calls("refund", amount=5)
    )
    ref = await rt.spawn(SupportAgent, tool_call_message)
    chat_task = asyncio.create_task(ref.ask(Agent.chat, "go"))
    await asyncio.sleep(1)
    [approval] = await ref.ask(Agent.approvals)
    await ref.interrupt()
    with pytest.raises(Interrupted):
        await chat_task
    failed_result, running_result, unapproved_result = (await get_transcript(ref))[-3:]
    assert failed_result == "OSError: boom"
    assert "unknown" in running_result
    assert "did not run" in unapproved_result
    assert (len(rt.tree()), await ref.ask(Agent.approvals)) == (1, [])
    with pytest.raises(UnknownApproval):
        await ref.ask(Agent.approve, approval.id)


async def test_turn_cancelled_while_awaiting_approval_is_rolled_back(rt):
    ref = await rt.spawn(SupportAgent, calls("refund", amount=5))
    with anyio.move_on_after(1):
        await ref.ask(Agent.chat, "go")
    assert await get_transcript(ref) == ["Help."]


async def test_repeated_approval_is_idempotent_and_denial_is_final(rt):
    ref = await rt.spawn(
        SupportAgent, parallel(*(calls("refund", amount=amount) for amount in (1, 2))), "done"
    )
    chat_task = asyncio.create_task(ref.ask(Agent.chat, "go"))
    assert await asyncio.create_task(get_transcript(ref)) == ["Help.", "go"]
    await asyncio.sleep(1)
    first, second = await ref.ask(Agent.approvals)
    assert (first.tool, first.arguments) == ("refund", {"amount": 1})
    await ref.ask(Agent.deny, second.id, "Too much.")
    await ref.ask(Agent.approve, first.id)
    await ref.ask(Agent.approve, first.id)
    with pytest.raises(UnknownApproval, match="already denied"):
        await ref.ask(Agent.approve, second.id)
    assert await chat_task == "done"
    assert await ref.ask(SupportAgent.get_events) == ["refund 1"]
    assert "Too much." in (await get_transcript(ref))[-2]


async def test_any_turn_streams_text_then_returns_result(rt):
    async def run_turn(self):
        flag = await L.boolean()
        await L.strand(L.assistant)
        await L.assistant()
        return flag, [text async for text in L.stream()]

    ref = await rt.spawn(SupportAgent, "true", "a fork's text", "one two", "three")
    async with ref.stream(SupportAgent.run_function, run_turn) as stream:
        assert [text async for text in stream] == ["one", " two", "three"]
        assert await stream.result() == (True, ["three"])


async def test_partially_streamed_reply_is_marked_interrupted(rt):
    ref = await rt.spawn(SupportAgent, BrokenReply("cut", text="one two"), "word " * 1000, "next")
    with pytest.raises(BrokenReply):
        await ref.stream(Agent.chat, "a").result()
    async with ref.stream(Agent.chat, "b") as stream:
        await anext(stream)
    assert await ref.ask(Agent.chat, "c") == "next"
    replies = [message for message in await ref.ask(Agent.messages) if message.role == "assistant"]
    assert [(message.text, message.interrupted) for message in replies[:2]] == [
        ("one two", True),
        ("word", True),
    ]


async def test_tool_streams_under_its_own_actor_address(rt):
    class StreamingToolAgent(SupportAgent):
        @tool
        async def stream_reply(self) -> str:
            return "".join([text async for text in L.stream()])

    ref = await rt.spawn(StreamingToolAgent, calls("stream_reply"), "inner", "outer", repeat=True)
    assert [text async for text in ref.stream(Agent.chat, "go")] == ["outer"]
    async with ref.stream(Agent.chat, "go") as stream:
        events = [
            event
            async for event in stream.events()
            if isinstance(event, Text | ToolStarted | ToolEnded)
        ]
    assert [type(event) for event in events] == [ToolStarted, Text, ToolEnded, Text]
    assert [event.actor == ref.address for event in events] == [False, False, False, True]


async def test_stream_emits_approval_request(rt):
    ref = await rt.spawn(SupportAgent, calls("refund", amount=5), "done")
    async with ref.stream(Agent.chat, "go") as stream:
        async for event in stream.events():
            if isinstance(event, ApprovalRequested):
                await ref.ask(Agent.approve, event.approval.id)
        assert await stream.result() == "done"


async def test_steering_is_applied_within_the_running_turn(rt):
    ref = await rt.spawn(SupportAgent, "to Paris", "to Rome", delay=2)
    assert not await ref.ask(Agent.steer, "nobody is listening")
    chat_task = asyncio.create_task(ref.ask(Agent.chat, "plan"))
    await asyncio.sleep(1)
    assert await ref.ask(Agent.steer, "Rome instead")
    assert await chat_task == "to Rome"
    assert await get_transcript(ref) == ["Help.", "plan", "to Paris", "Rome instead", "to Rome"]


async def test_steering_is_retained_when_turn_fails(rt):
    ref = await rt.spawn(SupportAgent, "first", Unavailable("down"), delay=2)
    await ref.tell(Agent.chat, "plan")
    await asyncio.sleep(1)
    await ref.ask(Agent.steer, "more")
    assert await get_transcript(ref) == ["Help.", "more"]


async def test_invalid_unicode_never_enters_the_conversation(rt):
    class FileAgent(Agent):
        model = Scripted(calls("get_newest_file"), "done", delay=2)

        @tool
        async def get_newest_file(self) -> str:
            return b"caf\xe9.txt".decode(errors="surrogateescape")

    ref = await rt.spawn(FileAgent)
    await ref.tell(FileAgent.chat, "Which?")
    await asyncio.sleep(1)
    with pytest.raises(BadRequest, match="not valid Unicode"):
        await ref.ask(FileAgent.steer, "half a pair: \ud83d")
    texts = [message.text for message in await ref.ask(FileAgent.messages)]
    assert texts == ["Which?", "", "caf\\udce9.txt", "done"]


async def test_interleaved_method_is_read_only(rt):
    class MutatingAgent(SupportAgent):
        @interleaved
        def mutate_state(self):
            self.state.events.append("sneaked")

        @interleaved
        async def append_message(self):
            await L.user("sneaked")

    ref = await rt.spawn(MutatingAgent)
    for method in (MutatingAgent.mutate_state, MutatingAgent.append_message):
        with pytest.raises(StrandError, match="may only read"):
            await ref.ask(method)
    assert (await get_transcript(ref), await ref.ask(SupportAgent.get_events)) == (["Help."], [])


async def test_tool_that_asks_its_own_agent_returns_deadlock_error(rt):
    class RecursiveAgent(SupportAgent):
        @tool
        async def ask_self(self) -> str:
            return await self.ref.ask(Agent.chat, "again")

    ref = await rt.spawn(RecursiveAgent, calls("ask_self"), "done")
    await ref.ask(Agent.chat, "go")
    assert (await get_transcript(ref))[3].startswith(Deadlock.__name__)


class InitializedAgent(SupportAgent):
    supervision = Supervision("restart")

    async def on_start(self):
        self.scratch = []
        await L.user("example")


async def test_fork_is_a_child_with_copied_conversation_and_state(rt):
    ref = await rt.spawn(InitializedAgent, calls("record_event", text="x"), "ok", repeat=True)
    await ref.ask(Agent.chat, "first")
    fork_ref = await ref.ask(Agent.fork)
    await fork_ref.ask(Agent.chat, "second")
    assert await get_transcript(fork_ref) == [
        *await get_transcript(ref),
        "second",
        "",
        "noted",
        "ok",
    ]
    assert (
        await ref.ask(SupportAgent.get_events),
        await fork_ref.ask(SupportAgent.get_events),
    ) == (["x"], ["x", "x"])
    await ref.stop()
    assert rt.tree() == []


async def test_keyed_fork_is_independent_and_rejects_existing_key(rt):
    rt.register(InitializedAgent, lambda: InitializedAgent(calls("record_event", text="x"), "ok"))
    ref = rt.get(InitializedAgent, "a")
    await ref.ask(Agent.chat, "first")
    texts = await get_transcript(ref)
    await ref.ask(Agent.fork, key="b")
    with pytest.raises(StrandError, match="has a conversation already"):
        await ref.ask(Agent.fork, key="b")
    await ref.stop()
    fork_ref = rt.get(InitializedAgent, "b")
    assert (await get_transcript(fork_ref), await fork_ref.ask(SupportAgent.get_events)) == (
        texts,
        ["x"],
    )


async def test_committed_conversation_survives_restart(rt):
    ref = await rt.spawn(InitializedAgent, calls("record_event", text="x"), Unavailable("down"))
    scratch = await ref.ask(SupportAgent.get_attribute, "scratch")
    with pytest.raises(Unavailable):
        await ref.ask(Agent.chat, "first")
    assert await get_transcript(ref) == ["Help.", "example", "first", "", "noted"]
    assert await ref.ask(SupportAgent.get_events) == ["x"]
    assert await ref.ask(SupportAgent.get_attribute, "scratch") is not scratch
    await ref.ask(Agent.clear)
    assert await get_transcript(ref) == ["Help.", "example"]


async def test_agent_used_as_tool_forwards_approvals_to_caller(rt):
    class RefundAgent(SupportAgent):
        """Handles refunds."""

    class DelegatingAgent(SupportAgent):
        tools = [RefundAgent]

    rt.register(RefundAgent, lambda: RefundAgent(calls("refund", amount=9), "it is done"))
    ref = await rt.spawn(DelegatingAgent, calls("refund_agent", task="refund 9"), "sorted")
    chat_task = asyncio.create_task(ref.ask(Agent.chat, "go"))
    await asyncio.sleep(1)
    [approval] = await ref.ask(Agent.approvals)
    await ref.ask(Agent.approve, approval.id)
    assert await chat_task == "sorted"
    assert (await get_transcript(ref))[3] == "it is done"
    tool_schema = (await ref.ask(SupportAgent.get_attribute, "model")).requests[0].tools[-1]
    assert (tool_schema.description, len(rt.tree())) == ("Handles refunds.", 1)


async def test_agent_class_works_as_model_and_in_pipeline_step(echo_model):
    class Expert(Agent):
        model = echo_model
        system = "Expert."

    async def main():
        await L.system("Caller.")
        await L.user("q")
        return [text async for text in L.stream()], await L.usage()

    chunks, usage = await L.run(main, model=Expert)
    assert (len(chunks), "".join(chunks), usage.calls) == (5, "Expert. | Caller. | q", 1)
    _, history = await run([Propose([Expert]), Aggregate(Expert)], "q")
    [call] = history[0]["llm_calls"]
    assert (history[0]["outputs"], call["model"], call["out_tokens"]) == (
        ["Expert. | q"],
        "Expert",
        3,
    )


async def test_agent_used_as_model_returns_typed_output():
    class IntegerAgent(Agent):
        model = Scripted('{"value": 3}')

    assert (
        await L.run(L.integer(), model=IntegerAgent, messages=[{"role": "user", "content": "?"}])
        == 3
    )
    assert IntegerAgent.model.requests[0].output is not None


async def test_streaming_inside_fork_does_not_commit(rt):
    async def collect_stream():
        return [text async for text in L.stream()]

    async def run_turn(self):
        await L.user("stray")
        await L.strand(collect_stream)
        raise KeyError

    ref = await rt.spawn(SupportAgent, "a thought")
    with pytest.raises(KeyError):
        await ref.ask(SupportAgent.run_function, run_turn)
    assert await get_transcript(ref) == ["Help."]


async def test_redecorated_override_still_requires_approval(rt):
    class RedecoratedAgent(SupportAgent):
        @tool
        async def refund(self, amount: int) -> str:
            return "refunded"

        @tool
        @staticmethod
        async def double_number(number: int) -> int:
            return number * 2

    ref = await rt.spawn(
        RedecoratedAgent, calls("double_number", number=2), calls("refund", amount=1)
    )
    await ref.tell(Agent.chat, "go")
    await asyncio.sleep(1)
    assert len(await ref.ask(Agent.approvals)) == 1
    assert (await get_transcript(ref))[-1] == "4"


async def test_restart_and_fork_preserve_state_despite_lifecycle_hooks(rt):
    class HookAgent(InitializedAgent):
        async def on_start(self):
            self.state = Account(["fresh"])

        def on_restart(self, previous):
            self.state.events.append("restarted")

    ref = await rt.spawn(HookAgent, calls("record_event", text="x"), Unavailable("down"))
    with pytest.raises(Unavailable):
        await ref.ask(Agent.chat, "first")
    for agent in (ref, await ref.ask(Agent.fork)):
        assert await agent.ask(SupportAgent.get_events) == ["fresh", "x", "restarted"]
        assert (await get_transcript(agent))[-1] == "noted"


async def test_bound_method_tool_is_rebound_to_the_fork(rt):
    ref = await rt.spawn(SupportAgent, calls("log_event", text="x"), "ok")
    await ref.ask(
        SupportAgent.run_function, lambda self: L.tool(self.record_event, name="log_event")
    )
    fork_ref = await ref.ask(Agent.fork)
    await fork_ref.ask(Agent.chat, "go")
    assert (
        await ref.ask(SupportAgent.get_events),
        await fork_ref.ask(SupportAgent.get_events),
    ) == ([], ["x"])


async def test_concurrent_work_does_not_commit_changes_of_failed_turn(rt):
    class InterleavedAgent(SupportAgent):
        @interleaved
        async def query_model(self):
            return await L.strand(L.assistant)

    async def run_turn(self):
        async def mutate_after_delay():
            await asyncio.sleep(5)
            self.state.events.append("spawned")

        await L.spawn(mutate_after_delay)
        self.state.events.append("half done")
        await asyncio.sleep(2)
        raise KeyError

    ref = await rt.spawn(InterleavedAgent, calls("raise_error"), "advice")
    await ref.tell(SupportAgent.run_function, run_turn)
    await asyncio.sleep(1)
    await ref.ask(InterleavedAgent.query_model)
    await asyncio.sleep(10)
    assert await ref.ask(SupportAgent.get_events) == []


async def test_mutable_class_attribute_on_state_is_rejected(rt):
    class UnannotatedState(msgspec.Struct):
        events = []

    class SharedStateAgent(SupportAgent):
        state: UnannotatedState

    with pytest.raises(TypeError, match="events belongs to the class"):
        await (await rt.spawn(SharedStateAgent)).ask(SupportAgent.record_event, "mine")


async def test_system_prompt_that_reads_default_state_is_rejected(rt):
    class DynamicPromptAgent(SupportAgent):
        @property
        def system(self):
            return f"So far: {self.state.events}"

    with pytest.raises(StrandError, match="only the defaults"):
        await (await rt.spawn(DynamicPromptAgent)).ask(Agent.messages)


async def test_changed_class_tools_apply_to_next_agent(rt):
    def first(): ...

    def second(): ...

    class ToolAgent(Agent):
        model = Scripted("ok", repeat=True)
        tools = [first]

    await rt.get(ToolAgent, "a").ask(Agent.chat, "hello")
    ToolAgent.tools.append(second)
    await rt.get(ToolAgent, "b").ask(Agent.chat, "hello")
    tool_names = [[tool.name for tool in request.tools] for request in ToolAgent.model.requests]
    assert tool_names == [["first"], ["first", "second"]]


async def test_agent_has_no_private_member_that_a_subclass_could_replace(rt):
    class Introspective(Agent):
        model = Scripted("Hello")

        def list_private_names(self):
            return [name for name in dir(self) if name.startswith("_") and not name.endswith("__")]

    agent = rt.get(Introspective, "k")
    await agent.ask(Agent.chat, "Hi")
    assert await agent.ask(Introspective.list_private_names) == []
