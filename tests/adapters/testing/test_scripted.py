import pytest

from sennit.actors import BrokenReply, L
from sennit.adapters.testing import Scripted, ScriptEnded, calls, parallel


async def ask_model(text):
    await L.user(text)
    return await L.assistant()


async def test_responses_are_returned_in_order_until_script_ends(rt):
    model = Scripted("One", KeyError("two"), lambda request: request.messages[-1].text.upper())
    assert await L.run(ask_model("a"), model=model) == "One"
    with pytest.raises(KeyError):
        await L.run(ask_model("b"), model=model)
    assert await L.run(ask_model("c"), model=model) == "C"
    with pytest.raises(ScriptEnded, match="request 4"):
        await L.run(ask_model("d"), model=model)
    assert [request.messages[-1].text for request in model.requests] == ["a", "b", "c", "d"]


async def test_single_function_handles_every_request(rt):
    async def echo_message(request):
        return request.messages[-1].text

    forks = L.all([ask_model("a"), ask_model("b")])
    assert await L.run(forks, model=Scripted(echo_message)) == ["a", "b"]


async def test_model_error_streams_partial_text_before_raising(rt):
    chunks = []

    async def stream_reply():
        await L.user("Hello?")
        async for text in L.stream():
            chunks.append(text)

    with pytest.raises(BrokenReply):
        await L.run(stream_reply, model=Scripted(BrokenReply("Truncated.", text="So far")))
    assert "".join(chunks) == "So far"


async def test_scripted_tool_calls_are_executed(rt):
    def double_number(number: int) -> int:
        """Double a number."""
        return 2 * number

    async def ask_with_tool():
        await L.tool(double_number)
        return await ask_model("Go.")

    tool_calls = parallel(calls("double_number", number=1), calls("double_number", number=2))
    model = Scripted(tool_calls, "Done")
    assert await L.run(ask_with_tool, model=model) == "Done"
    assert [message.text for message in model.requests[1].messages[-2:]] == ["2", "4"]
