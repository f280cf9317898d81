"""Decoding of valid and invalid responses in each protocol."""

import json

import pytest

from sennit.actors import (
    BrokenReply,
    L,
    Message,
    Price,
    Reply,
    ToolCall,
    Truncated,
    Unavailable,
    Usage,
)
from sennit.adapters.testing import FakeProvider, Raw, calls, parallel
from tests.adapters.providers.fake_responses import (
    build_json_response,
    build_stream_response,
    encode_chat_event,
)

parametrize_stream = pytest.mark.parametrize("stream", [False, True])


async def test_stream_delivers_each_text_delta(create_adapter, call_model, protocol):
    async with FakeProvider("One two three") as provider:
        chunks = []
        reply = await call_model(create_adapter(provider, protocol), chunks=chunks)
    assert chunks == ["One", " two", " three"]
    assert (reply.text, reply.stop, reply.usage.out_tokens) == ("One two three", "end", 3)


@parametrize_stream
async def test_parallel_tool_calls_keep_their_order(create_adapter, call_model, protocol, stream):
    expected = parallel(calls("add", a=1, b="é"), calls("now"), text="On it.")
    async with FakeProvider(expected) as provider:
        reply = await call_model(create_adapter(provider, protocol), chunks=[] if stream else None)
    assert (reply.message, reply.stop) == (expected, "tool")


@parametrize_stream
@pytest.mark.parametrize("stop", ["length", "refusal"])
async def test_incomplete_reply_reports_its_stop_reason(
    create_adapter, call_model, protocol, stream, stop
):
    async with FakeProvider(Reply(Message("assistant", "Well,"), Usage(9, 2), stop)) as provider:
        reply = await call_model(create_adapter(provider, protocol), chunks=[] if stream else None)
    assert (reply.text, reply.stop, reply.usage) == ("Well,", stop, Usage(9, 2))


@parametrize_stream
async def test_cached_tokens_are_priced_once(create_adapter, protocol, stream):
    async def run_conversation():
        await L.user("Hello?")
        _ = [text async for text in L.stream()] if stream else await L.assistant()
        return await L.usage()

    async with FakeProvider(Reply(Message("assistant", "Hi"), Usage(1000, 0, 900))) as provider:
        model = create_adapter(provider, protocol, price=Price(1, 5, cached=0.1))
        usage = await L.run(run_conversation, model=model)
    assert usage.usd == pytest.approx(0.00019)


async def test_truncated_output_raises_and_is_charged(create_adapter, protocol):
    async def run_conversation():
        await L.user("Count.")
        with pytest.raises(Truncated) as error_info:
            await L.assistant(list[int])
        return error_info.value.text, await L.usage()

    truncated_reply = Reply(Message("assistant", '{"value": [1,'), Usage(10, 4), "length")
    async with FakeProvider(truncated_reply) as provider:
        text, usage = await L.run(
            run_conversation, model=create_adapter(provider, protocol, price=Price(1, 1))
        )
    assert (text, usage.usd) == ('{"value": [1,', pytest.approx(14e-6))


@parametrize_stream
async def test_error_body_with_status_200_raises(create_adapter, call_model, protocol, stream):
    body = {"error": {"message": "Out of GPUs.", "code": 503}}
    async with FakeProvider(build_json_response(body)) as provider:
        with pytest.raises(Unavailable, match="Out of GPUs"):
            await call_model(
                create_adapter(provider, protocol, retries=0), chunks=[] if stream else None
            )


@parametrize_stream
@pytest.mark.parametrize(
    "body", ["", "{}", "[]", "data: [DONE]\n\n", "<p>Sign in", b"\xff{", "[" * 9999], ids=len
)
async def test_invalid_body_raises_broken_reply(create_adapter, call_model, protocol, stream, body):
    async with FakeProvider(Raw(body, content_type="text/html")) as provider:
        with pytest.raises(BrokenReply):
            await call_model(
                create_adapter(provider, protocol, retries=0), chunks=[] if stream else None
            )


@pytest.mark.parametrize(
    ("raw_text", "expected_text"),
    [
        ("\n<think>a </thi b</think>\n\nSo: <think>", "So: <think>"),
        ("<think>never closed", ""),
        (" <thin ice", " <thin ice"),
        ("<th", "<th"),
    ],
)
async def test_leading_think_block_is_removed_from_text(
    create_adapter, call_model, raw_text, expected_text
):
    async with FakeProvider(
        Raw(b"".join(map(encode_chat_event, raw_text)) + encode_chat_event("", "stop")), raw_text
    ) as provider:
        model = create_adapter(provider)
        assert (
            (await call_model(model, chunks=[])).text
            == (await call_model(model)).text
            == expected_text
        )


async def test_tool_calls_without_ids_or_distinct_indexes_are_not_merged(
    create_adapter, call_model
):
    def build_call_event(city):
        function = {"name": "weather", "arguments": json.dumps({"city": city})}
        return {"choices": [{"delta": {"tool_calls": [{"index": 0, "function": function}]}}]}

    final_event = {"choices": [{"finish_reason": "stop"}]}
    async with FakeProvider(
        build_stream_response(build_call_event("Oslo"), build_call_event("Rome"), final_event)
    ) as provider:
        first, second = (await call_model(create_adapter(provider), chunks=[])).message.tool_calls
    assert (first.arguments, second.arguments) == ('{"city": "Oslo"}', '{"city": "Rome"}')
    assert first.id and first.id != second.id


@pytest.mark.parametrize("call_identifier", [{"index": 0}, {"id": "c"}])
async def test_tool_name_may_arrive_late_and_repeat_in_every_delta(
    create_adapter, call_model, call_identifier
):
    chunks = ["", '{"tex": "a{b}', "{c}", '"}']
    call_deltas = [
        {"id": "c"},
        *({"function": {"name": "show", "arguments": chunk}} for chunk in chunks),
    ]
    deltas = (
        {"choices": [{"delta": {"tool_calls": [{**call_identifier, **call}]}}]}
        for call in call_deltas
    )
    async with FakeProvider(
        build_stream_response(*deltas, {"choices": [{"finish_reason": "stop"}]})
    ) as provider:
        reply = await call_model(create_adapter(provider), chunks=[])
    assert reply.message.tool_calls == (ToolCall("c", "show", "".join(chunks)),)


async def test_tool_call_without_input_has_empty_arguments(create_adapter, call_model):
    body = {"content": [{"type": "tool_use", "id": "c", "name": "now"}], "stop_reason": "tool_use"}
    async with FakeProvider(build_json_response(body)) as provider:
        reply = await call_model(create_adapter(provider, "anthropic"))
    assert (reply.message.tool_calls, reply.stop) == ((ToolCall("c", "now", "{}"),), "tool")


@pytest.mark.parametrize("token_count", [-1, 2**50])
async def test_out_of_range_token_count_is_treated_as_unreported(
    create_adapter, call_model, protocol, token_count
):
    async with FakeProvider(Reply(Message("assistant", "Hi"), Usage(9, token_count))) as provider:
        reply = await call_model(create_adapter(provider, protocol))
    assert (reply.text, reply.usage) == ("Hi", Usage(estimated=True))


@pytest.mark.parametrize(
    ("protocol", "body"),
    [
        ("openai-chat", {"choices": [{"message": {"refusal": "No."}, "finish_reason": "stop"}]}),
        (
            "openai-responses",
            {
                "status": "completed",
                "output": [{"type": "message", "content": [{"type": "refusal", "refusal": "No."}]}],
            },
        ),
    ],
)
async def test_refusal_field_sets_refusal_stop(create_adapter, call_model, protocol, body):
    async with FakeProvider(build_json_response(body)) as provider:
        reply = await call_model(create_adapter(provider, protocol))
    assert (reply.stop, reply.text) == ("refusal", "No.")


def build_gemini_body(reason):
    return {"candidates": [{"content": {"parts": [{"text": "Hm"}]}, "finishReason": reason}]}


@pytest.mark.parametrize(
    ("protocol", "body", "reason"),
    [
        ("openai-chat", {"choices": [{"finish_reason": "aborted"}]}, "aborted"),
        ("anthropic", {"content": [], "stop_reason": "pause_turn"}, "pause_turn"),
        ("anthropic", {"stop_reason": "schema_enforcement_failed"}, "schema_enforcement"),
        ("gemini", build_gemini_body("MALFORMED_FUNCTION_CALL"), "MALFORMED_FUNCTION_CALL"),
        ("gemini", build_gemini_body("CONTINUATION"), "CONTINUATION"),
        ("openai-responses", {"status": "cancelled"}, "cancelled"),
    ],
)
async def test_unsupported_stop_reason_raises(create_adapter, call_model, protocol, body, reason):
    async with FakeProvider(build_json_response(body)) as provider:
        with pytest.raises(BrokenReply, match=reason):
            await call_model(create_adapter(provider, protocol))


async def test_failed_response_reports_its_usage(create_adapter, call_model):
    response = {
        "status": "failed",
        "error": {"code": "server_error", "message": "It broke."},
        "usage": {"input_tokens": 5, "output_tokens": 1},
    }
    async with FakeProvider(
        build_stream_response({"type": "response.failed", "response": response})
    ) as provider:
        with pytest.raises(Unavailable, match="It broke") as error_info:
            await call_model(create_adapter(provider, "openai-responses", retries=0), chunks=[])
    assert error_info.value.usage == Usage(5, 1)


async def test_gemini_plain_json_error_after_events_raises(create_adapter, call_model):
    error = json.dumps({"error": {"code": 503, "message": "Overloaded."}}, indent=2)
    async with FakeProvider(
        Raw(build_stream_response(build_gemini_body(None)).body + error)
    ) as provider:
        with pytest.raises(Unavailable, match="Overloaded") as error_info:
            await call_model(create_adapter(provider, "gemini"), chunks=[])
    assert error_info.value.text == "Hm"
