"""Property tests: any request or response produces a valid result or a `ModelError`."""

import json
import math
from itertools import pairwise

import msgspec
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from sennit.actors import BadRequest, Image, Message, ModelError, Price, Reply, Schema, ToolCall
from sennit.adapters.testing import FakeProvider, Raw
from tests.adapters.mutations import allow_function_fixtures, mutate_json, splice_bytes

FUNCTION = {"name": "weather", "arguments": '{"city":"Oslo"}'}
REASONING_DETAIL = {"type": "reasoning.text", "index": 0, "text": "Hm"}
CHAT_MESSAGE = {
    "content": "Hi",
    "reasoning_content": "Hm",
    "reasoning_details": [REASONING_DETAIL],
    "tool_calls": [{"index": 0, "id": "c", "function": FUNCTION, "extra_content": {"a": "b"}}],
}
CHAT_USAGE = {
    "prompt_tokens": 9,
    "completion_tokens": 4,
    "total_tokens": 13,
    "prompt_tokens_details": {"cached_tokens": 2},
    "cost": 0.1,
    "is_byok": False,
}
RESPONSES_ITEMS = [
    {"type": "reasoning", "id": "r", "encrypted_content": "U0lH"},
    {"type": "message", "phase": "final_answer", "content": [{"text": "Hi"}]},
    {"type": "function_call", "call_id": "c", **FUNCTION},
]
RESPONSES_BODY = {
    "status": "completed",
    "output": RESPONSES_ITEMS,
    "incomplete_details": {"reason": None},
    "usage": {"input_tokens": 9, "output_tokens": 4},
}
ANTHROPIC_BLOCKS = [
    {"type": "thinking", "thinking": "Hm", "signature": "U0lH"},
    {"type": "text", "text": "Hi"},
    {"type": "tool_use", "id": "c", "name": "weather", "input": {}},
]
ANTHROPIC_USAGE = {"input_tokens": 9, "output_tokens": 4, "cache_read_input_tokens": 2}
GEMINI_PARTS = [
    {"text": "Hm", "thought": True},
    {"text": "Hi"},
    {"functionCall": {"id": "c", "name": "weather", "args": {"a": 1}}, "thoughtSignature": "U0lH"},
]
GEMINI_BODY = {
    "candidates": [{"content": {"parts": GEMINI_PARTS}, "finishReason": "STOP", "index": 0}],
    "usageMetadata": {"promptTokenCount": 9, "candidatesTokenCount": 4, "thoughtsTokenCount": 1},
}
NON_STREAMING_BODIES = {
    "openai-chat": {
        "choices": [{"message": CHAT_MESSAGE, "finish_reason": "tool_calls"}],
        "usage": CHAT_USAGE,
    },
    "openai-responses": RESPONSES_BODY,
    "anthropic": {"content": ANTHROPIC_BLOCKS, "stop_reason": "tool_use", "usage": ANTHROPIC_USAGE},
    "gemini": GEMINI_BODY,
}
STREAM_EVENTS = {
    "openai-chat": [
        {
            "choices": [
                {"delta": {"content": "<think>a</think>", "reasoning_details": [REASONING_DETAIL]}}
            ]
        },
        {"choices": [{"index": 0, "delta": CHAT_MESSAGE}]},
        {"choices": [{"delta": {"tool_calls": [{"index": 0, "function": FUNCTION}]}}]},
        {"choices": [{"finish_reason": "tool_calls"}], "usage": CHAT_USAGE},
    ],
    "openai-responses": [
        {"type": "response.output_text.delta", "delta": "Hi"},
        *({"type": "response.output_item.done", "item": item} for item in RESPONSES_ITEMS),
        {"type": "response.completed", "response": RESPONSES_BODY | {"output": []}},
    ],
    "anthropic": [
        {"type": "message_start", "message": {"usage": ANTHROPIC_USAGE}},
        {"index": 0, "content_block": ANTHROPIC_BLOCKS[0]},
        {"index": 0, "delta": {"signature": "U0lH"}},
        {"index": 1, "content_block": ANTHROPIC_BLOCKS[1]},
        {"index": 1, "delta": {"text": "!"}},
        {"index": 2, "content_block": ANTHROPIC_BLOCKS[2]},
        {"index": 2, "delta": {"partial_json": "{}"}},
        {"type": "message_delta", "delta": {"stop_reason": "tool_use"}, "usage": ANTHROPIC_USAGE},
        {"type": "message_stop"},
    ],
    "gemini": [{"candidates": [{"content": {"parts": [{"text": "So"}]}}]}, GEMINI_BODY],
}
ERROR_BODY = {
    "type": "error",
    "error": {"message": "No.", "type": "overloaded", "code": 503, "metadata": {"raw": "Full."}},
}
SCHEMA = {
    "type": "object",
    "properties": {
        "when": {"type": "string", "format": "date", "description": "A day.", "maxLength": 10},
        "tags": {"type": "array", "items": {"enum": ["a", 1]}},
        "pet": {"oneOf": [{"$ref": "#/$defs/Pet", "title": "Pet"}, {"const": None}]},
    },
    "required": ["when", "tags", "pet"],
    "$defs": {"Pet": {"type": "object", "properties": {}, "additionalProperties": False}},
}


@pytest.fixture
async def provider():
    """Yield a provider that responds with the current value of its `next_response` attribute."""
    async with FakeProvider(lambda _: provider.next_response) as provider:
        yield provider


@pytest.fixture
def send_request(provider, create_adapter, call_model):
    """Return a function that calls a new adapter and returns the sent body, or None if rejected."""

    async def send_request(protocol, *messages, **options):
        provider.next_response = "Ok"
        provider.requests.clear()
        model = create_adapter(provider, protocol, "gpt-5.6-sol", retries=0)
        try:
            await call_model(model, *messages, **options)
        except BadRequest as error:
            assert error.status is None, "the adapter, not the provider, must reject the request"
            return None
        return provider.requests[-1].body

    return send_request


def encode_events(events):
    return b"".join(b"data: %b\n\n" % msgspec.json.encode(event) for event in events)


protocols = st.sampled_from(list(NON_STREAMING_BODIES))


def mutate_responses(samples, encode):
    return st.one_of(
        st.tuples(st.just(protocol), bodies)
        for protocol, valid_sample in samples.items()
        for bodies in (
            mutate_json(valid_sample).map(encode),
            mutate_json(valid_sample).map(encode),
            splice_bytes(encode(valid_sample)),
        )
    )


def assert_valid_usage(usage):
    values = [*msgspec.structs.astuple(usage)[:5], usage.usd or 0, Price(1, 1).compute_cost(usage)]
    assert all(0 <= value < math.inf for value in values)


@allow_function_fixtures
@given(case=mutate_responses(NON_STREAMING_BODIES, msgspec.json.encode))
async def test_mutated_body_produces_valid_reply_or_model_error(
    provider, create_adapter, call_model, send_request, case
):
    protocol, body = case
    provider.next_response = Raw(body, content_type="application/json")
    await assert_valid_reply_or_model_error(
        call_model, send_request, create_adapter, provider, protocol, None
    )


@allow_function_fixtures
@given(case=mutate_responses(STREAM_EVENTS, encode_events))
async def test_mutated_stream_produces_valid_reply_or_model_error(
    provider, create_adapter, call_model, send_request, case
):
    protocol, body = case
    provider.next_response = Raw(body)
    await assert_valid_reply_or_model_error(
        call_model, send_request, create_adapter, provider, protocol, []
    )


async def assert_valid_reply_or_model_error(
    call_model, send_request, create_adapter, provider, protocol, chunks
):
    try:
        reply = await call_model(
            create_adapter(provider, protocol, "gpt-5.6-sol", retries=0), chunks=chunks
        )
    except ModelError as error:
        assert_valid_usage(error.usage)
        assert all(isinstance(text, str) for text in (error.text, *(chunks or ())))
        return

    assert_valid_usage(reply.usage)
    assert not chunks or "".join(chunks) == reply.text
    # The reply must survive serialization, and be valid in the next request.
    assert msgspec.json.decode(msgspec.json.encode(reply), type=Reply) == reply
    call_ids = [call.id for call in reply.message.tool_calls]
    assert len(set(call_ids)) == len(call_ids)
    results = [Message("tool", "Rain.", tool_call_id=call_id) for call_id in call_ids]
    await send_request(protocol, "Hello?", reply.message, *results, "More?")


@allow_function_fixtures
@given(
    protocol=protocols,
    body=mutate_json(ERROR_BODY).map(msgspec.json.encode)
    | splice_bytes(msgspec.json.encode(ERROR_BODY)),
    status=st.sampled_from([200, 400, 403, 429, 500]),
    body_template=st.sampled_from([b"%b", b"data: %b\n\n", b"data: {}\n\n%b"]),
)
async def test_mutated_error_body_raises_single_line_model_error(
    provider, create_adapter, call_model, protocol, body, status, body_template
):
    provider.next_response = Raw(body_template % body, status)
    with pytest.raises(ModelError) as error_info:
        await call_model(create_adapter(provider, protocol, retries=0))
    assert len(str(error_info.value).encode().splitlines()) == 1


@allow_function_fixtures
@given(
    texts=st.lists(st.text(min_size=1).map("A{}".format), min_size=1, max_size=4),
    preamble=st.sampled_from([b"", b"\xef\xbb\xbf", b": hello\n", b"\n\n", b"data\n\n"]),
    ignored_line=st.sampled_from(
        [b"", b": ping\n", b"id: 7\n", b"event: x\n", b"data:\n", b"odd\n"]
    ),
    newline=st.sampled_from([b"\n", b"\r\n", b"\r"]),
    indent=st.sampled_from([-1, 1]),
    split_offsets=st.sets(st.integers(1, 300), max_size=8),
)
async def test_event_framing_does_not_change_text(
    provider,
    create_adapter,
    call_model,
    texts,
    preamble,
    ignored_line,
    newline,
    indent,
    split_offsets,
):
    choices = [{"delta": {"content": text}} for text in texts] + [{"finish_reason": "stop"}]
    body = preamble
    for choice in choices:
        lines = msgspec.json.format(msgspec.json.encode({"choices": [choice]}), indent=indent)
        body += (
            b"".join(b"data: %b\n%b" % (line, ignored_line) for line in lines.split(b"\n")) + b"\n"
        )
    body = body.replace(b"\n", newline)
    boundaries = sorted({0, len(body), *(offset for offset in split_offsets if offset < len(body))})
    provider.next_response = Raw([body[start:end] for start, end in pairwise(boundaries)])

    await call_model(create_adapter(provider, retries=0), chunks=(chunks := []))

    assert chunks == texts


texts = st.text(max_size=5) | st.sampled_from(["", " ", '"]},{', "\\", "%b", "long " * 1000])
possibly_invalid_texts = st.one_of(*[texts] * 9, st.just("\ud800"))
images = st.builds(
    "{}{}PICTURE".format,
    st.sampled_from(["data:image/png;base64,", "https://", "https://["]),
    texts,
).map(Image)
contents = possibly_invalid_texts | st.lists(texts | images, max_size=3).map(tuple)
arguments = possibly_invalid_texts | st.sampled_from(
    ["{}", ' {"a": 1e999}\n', '{"a":"\\ud800"}', '{"a":NaN}', '{"a":"\n"}', "[]", '{"a":' * 9999]
)


@st.composite
def generate_turn(draw):
    role = draw(st.sampled_from(["system", "user", "assistant"]))
    call_ids = draw(st.lists(texts, unique=True, max_size=3)) if role == "assistant" else []
    calls = tuple(ToolCall(call_id, draw(texts), draw(arguments)) for call_id in call_ids)
    results = [
        Message("tool", draw(contents), (), call_id, draw(st.booleans())) for call_id in call_ids
    ]
    return [Message(role, draw(contents), calls), *draw(st.permutations(results))]


@allow_function_fixtures
@given(protocol=protocols, conversation=st.lists(generate_turn(), min_size=1, max_size=4))
@example(protocol="gemini", conversation=[[Message("user", (Image("https://[PICTURE"),))]])
async def test_any_conversation_is_encoded_completely_or_rejected(
    send_request, protocol, conversation
):
    messages = [message for turn in conversation for message in turn]
    if body := await send_request(protocol, *messages, tools=(Schema("weather", SCHEMA),)):
        assert json.loads(body.decode(), parse_constant=pytest.fail)
        assert body.count(b"PICTURE") == sum(len(message.images) for message in messages)


def build_nested_schema(depth):
    schema = {}
    for _ in range(depth):
        schema = {"type": "array", "items": schema}
    return schema


keyword_values = st.sampled_from([None, True, 7, "x", "\ud800", [], [7], [[]], {}, {"x": 7}])
keyword_values |= st.sampled_from([50, 600, 3000]).map(build_nested_schema)


@allow_function_fixtures
@given(protocol=protocols, schema=mutate_json(SCHEMA, keyword_values))
async def test_mutated_schema_is_encoded_as_json_or_rejected(send_request, protocol, schema):
    for options in ({"tools": (Schema("s", schema),)}, {"output": Schema("s", schema)}):
        if body := await send_request(protocol, "Hello?", **options):
            assert msgspec.json.decode(body, type=dict[str, msgspec.Raw])
