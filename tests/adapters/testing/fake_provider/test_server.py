import aiohttp
import pytest

from sennit.actors import L, Message, ToolCall
from sennit.adapters import OpenAIChat
from sennit.adapters.testing import FakeProvider

USER_MESSAGES = [{"role": "user", "content": "Hello?"}]
TOOL_CALL = {
    "role": "assistant",
    "tool_calls": [{"id": "a", "function": {"name": "f", "arguments": ""}}],
}
TOOL_RESULT = {"role": "tool", "tool_call_id": "a", "content": ""}


@pytest.mark.parametrize(
    ("messages", "expected_status"),
    [
        ([TOOL_CALL, TOOL_RESULT], 200),
        ([TOOL_CALL], 400),
        ([TOOL_RESULT], 400),
        ([TOOL_CALL, *USER_MESSAGES, TOOL_RESULT], 400),
        ([TOOL_CALL, TOOL_RESULT, TOOL_RESULT], 400),
    ],
)
async def test_server_validates_tool_call_pairing(messages, expected_status):
    async with FakeProvider("Ok") as provider, aiohttp.ClientSession() as session:
        url = f"{provider.url}/chat/completions"
        async with session.post(url, json={"messages": messages}) as response:
            assert response.status == expected_status


async def test_assertion_error_in_script_is_raised_on_exit(rt):
    def check_request(request):
        assert request.model == "another"

    async def ask_model():
        await L.user("Hello?")
        return await L.assistant()

    with pytest.raises(AssertionError):
        async with FakeProvider(check_request) as provider:
            await L.run(L.catch(ask_model()), model=OpenAIChat("m", base_url=provider.url))


async def test_vendor_sdks_parse_server_responses():
    from anthropic import AsyncAnthropic
    from openai import AsyncOpenAI

    scripted_message = Message("assistant", "One two", (ToolCall("c1", "add", '{"a":1}'),))
    async with (
        FakeProvider(scripted_message, repeat=True, record=False) as provider,
        AsyncOpenAI(base_url=provider.url, api_key="none") as openai,
        AsyncAnthropic(base_url=provider.root, api_key="none") as anthropic,
    ):
        async with openai.chat.completions.stream(model="m", messages=USER_MESSAGES) as stream:
            message = (await stream.get_final_completion()).choices[0].message
        assert (message.content, message.tool_calls[0].function.arguments) == ("One two", '{"a":1}')

        assert (await openai.responses.create(model="m", input="Hello?")).output_text == "One two"

        async with anthropic.messages.stream(
            model="m", messages=USER_MESSAGES, max_tokens=9
        ) as stream:
            text, tool_use = (await stream.get_final_message()).content
        assert (text.text, tool_use.input) == ("One two", {"a": 1})
    assert (provider.count, provider.requests) == (3, [])
