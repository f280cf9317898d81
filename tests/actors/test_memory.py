"""The `Window` and `Summarize` memory policies."""

import asyncio

import pytest

from sennit.actors import Agent, ContextOverflow, L, Message, Summarize, Unavailable, Window
from sennit.adapters.testing import Scripted, calls, parallel

from ..pairing import are_tool_calls_paired

pytestmark = pytest.mark.virtual_clock


def make_tool_call_group(call_count):
    tool_call_message = parallel(*(calls("look") for _ in range(call_count)))
    return [
        tool_call_message,
        *(Message("tool", "seen", tool_call_id=call.id) for call in tool_call_message.tool_calls),
    ]


HISTORY = [
    *(Message("user", "q1"), *make_tool_call_group(3), Message("assistant", "a1")),
    Message("system", "later rule"),
    *(Message("user", "q2"), Message("assistant", "a2")),
    *(
        Message("user", "q3"),
        *make_tool_call_group(2),
        *make_tool_call_group(1),
        *make_tool_call_group(2),
    ),
]


class MemoryAgent(Agent):
    system = "prompt"

    def __init__(self, memory, model):
        self.memory, self.model = memory, model

    async def reply_to_history(self, history):
        for message in history:
            await L.append(message)
        return await L.assistant()


@pytest.mark.parametrize("size", range(1, len(HISTORY) + 2))
async def test_window_keeps_tool_call_groups_system_messages_and_last_user_message(rt, size):
    model = Scripted("ok")
    ref = await rt.spawn(MemoryAgent, Window(size), model)
    await ref.ask(MemoryAgent.reply_to_history, HISTORY)
    sent_messages = model.requests[0].messages
    assert are_tool_calls_paired(sent_messages)
    non_system_messages = [message for message in sent_messages if message.role != "system"]
    assert [message.text for message in sent_messages if message.role == "system"] == [
        "prompt",
        "later rule",
    ]
    assert (non_system_messages[0].role, non_system_messages[-3:]) == ("user", HISTORY[-3:])
    assert Message("user", "q3") in non_system_messages
    expected_count = max(
        valid_size for valid_size in (4, 6, 9, 11, 17) if valid_size <= max(size, 4)
    )
    assert len(non_system_messages) == expected_count
    assert len(await ref.ask(Agent.messages)) == len(HISTORY) + 2


async def test_window_can_be_limited_by_tokens(rt):
    model = Scripted("ok", repeat=True)
    ref = await rt.spawn(MemoryAgent, Window(tokens=250), model)
    for character in "abcd":
        await ref.ask(Agent.chat, character * 300)
    assert [message.text[0] for message in model.requests[-1].messages] == ["p", "c", "o", "d"]


async def spawn_summarizing_agent(rt, summarizer):
    model = Scripted("ok", repeat=True)
    ref = await rt.spawn(MemoryAgent, Summarize(after=4, keep=3, model=summarizer), model)
    for text in ("one", "two"):
        await ref.ask(Agent.chat, text)
    return ref, lambda: [message.text.splitlines()[-1] for message in model.requests[-1].messages]


async def test_summary_replaces_old_messages_and_is_input_to_next_summary(rt):
    summarizer = Scripted("S1", "S2")
    ref, get_sent_texts = await spawn_summarizing_agent(rt, summarizer)
    await ref.ask(Agent.chat, "three")
    assert get_sent_texts() == ["prompt", "S1", "two", "ok", "three"]
    await ref.ask(Agent.chat, "four")
    assert get_sent_texts() == ["prompt", "S2", "three", "ok", "four"]
    assert summarizer.requests[1].messages[1].text == "(earlier) S1\n\nuser: two\n\nassistant: ok"
    assert len(await ref.ask(Agent.messages)) == 9


async def test_message_or_clear_sent_during_summarization_is_applied_once(rt):
    ref, get_sent_texts = await spawn_summarizing_agent(rt, Scripted("S", repeat=True, delay=10))
    await ref.tell(Agent.chat, "three")
    await asyncio.sleep(1)
    await ref.ask(Agent.chat, "meanwhile")
    assert get_sent_texts().count("meanwhile") == 1
    await ref.tell(Agent.chat, "five")
    await asyncio.sleep(1)
    await ref.ask(Agent.clear)
    await ref.ask(Agent.chat, "fresh")
    assert get_sent_texts() == ["prompt", "fresh"]


async def test_failed_summary_preserves_conversation(rt):
    ref, get_sent_texts = await spawn_summarizing_agent(rt, Scripted(Unavailable("down"), "S"))
    with pytest.raises(Unavailable):
        await ref.ask(Agent.chat, "three")
    await ref.ask(Agent.chat, "three")
    assert get_sent_texts() == ["prompt", "S", "two", "ok", "three"]


def test_context_overflow_message_names_memory_policies():
    assert "Window or Summarize" in str(ContextOverflow("too long"))


async def test_forks_share_one_summary(rt):
    class DraftAgent(MemoryAgent):
        async def generate_drafts(self):
            await L.user("draft")
            return await L.all([L.assistant] * 20)

    summarizer, model = Scripted("S", delay=1), Scripted("ok", repeat=True)
    ref = await rt.spawn(DraftAgent, Summarize(after=4, keep=3, model=summarizer), model)
    for text in ("one", "two"):
        await ref.ask(Agent.chat, text)
    assert await ref.ask(DraftAgent.generate_drafts) == ["ok"] * 20
    assert len(summarizer.requests) == 1
