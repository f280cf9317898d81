"""Completion, early exit and failure of `L.stream`."""

import asyncio

import pytest

from sennit.actors import BrokenReply, L, Message, StrandError
from sennit.adapters.testing import Scripted, calls

pytestmark = pytest.mark.virtual_clock

INTERRUPTED_MESSAGE = Message("assistant", "one", interrupted=True)


async def test_completed_stream_appends_reply_and_tool_messages():
    async def look_up_value() -> str:
        return "found"

    async def main():
        await L.tool(look_up_value)
        return [text async for text in L.stream()], [message.role for message in await L.messages()]

    chunks, roles = await L.run(main, model=Scripted(calls("look_up_value"), "one two"))
    assert (chunks, roles) == (["one", " two"], ["assistant", "tool", "assistant"])


async def exit_by_break():
    stream = L.stream()
    async for _ in stream:
        break
    return stream


async def exit_by_dropping_stream():
    await anext(L.stream())


async def exit_by_context_manager():
    async with L.stream() as stream:
        await anext(stream)


async def close_from_another_task():
    await anext(stream := L.stream())
    await asyncio.create_task(stream.aclose())


@pytest.mark.parametrize(
    "exit_stream",
    [exit_by_break, exit_by_dropping_stream, exit_by_context_manager, close_from_another_task],
)
async def test_early_exit_keeps_consumed_text_and_releases_conversation(exit_stream):
    async def main():
        retained_stream = await exit_stream()
        return await L.assistant(), await L.messages(), retained_stream

    reply, messages, _ = await L.run(main, model=Scripted("one two three", "next"))
    assert (reply, messages) == ("next", [INTERRUPTED_MESSAGE, Message("assistant", "next")])


async def test_failed_stream_raises_after_yielding_text():
    async def main():
        chunks = []
        with pytest.raises(BrokenReply):
            async for text in L.stream():
                chunks.append(text)
        return chunks, await L.messages()

    assert await L.run(main, model=Scripted(BrokenReply("cut", text="one"))) == (
        ["one"],
        [INTERRUPTED_MESSAGE],
    )


async def test_open_stream_rejects_concurrent_inference():
    async def main():
        async for _ in L.stream():
            await L.assistant()

    with pytest.raises(StrandError, match=r"L\.all"):
        await L.run(main, model=Scripted("one two", "never"))


@pytest.mark.parametrize("started", [False, True])
async def test_reading_stream_after_its_strand_ends_raises(started):
    async def main():
        return await L.stream() if started else L.stream()

    stream = await L.run(main, model=Scripted("one two", delay=1))
    with pytest.raises(StrandError, match="ended with its strand"):
        await anext(stream)


async def test_another_task_can_read_stream_while_its_strand_runs():
    async def read_stream(stream):
        return "".join([text async for text in stream])

    async def main():
        return await L.strand(read_stream(await L.stream()))

    assert await L.run(main, model=Scripted("one two")) == "one two"
