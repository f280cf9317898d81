"""Request encoding, validated against the types in the vendors' SDKs."""

import json
import sys
from collections.abc import Iterable, Mapping
from functools import cache

import msgspec
import pytest
from msgspec.structs import replace
from pydantic import TypeAdapter

from sennit.actors import BadRequest, Image, Message, Schema, ToolCall
from sennit.actors.content.conversation import EMPTY_CONVERSATION
from sennit.adapters.testing import FakeProvider, Raw, Status, calls

IMAGE = Image.from_bytes(b"\x89PNG", "image/png")
CITY_SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER_TOOL = Schema("weather", CITY_SCHEMA, "Look up the weather.")
TOOL_CALLS = (
    ToolCall("fn.weather:0", "weather", '{"city":"Oslo"}'),
    ToolCall("b", "weather", "{oops"),
)
HISTORY = [
    Message("system", "Be brief. " * 2000),
    Message("system", "Be kind."),
    Message("user", ("What is this?", IMAGE, Image("https://example.com/a.png"))),
    Message("assistant", "Looking.", TOOL_CALLS),
    Message("tool", ("A map", IMAGE), tool_call_id="fn.weather:0"),
    Message("tool", "Bad JSON.", tool_call_id="b", is_error=True),
    Message("system", "Hurry."),
    Message("assistant", ""),
    Message("assistant", "Rain."),
    Message("user", ""),
]


@cache
def get_vendor_type(protocol, stream):
    if protocol == "openai-chat":
        from openai.types.chat import completion_create_params as module

        name = "CompletionCreateParams"
    elif protocol == "openai-responses":
        from openai.types.responses import response_create_params as module

        name = "ResponseCreateParams"
    else:
        from anthropic.types import message_create_params as module

        name = "MessageCreateParams"
    return TypeAdapter(getattr(module, name + ("Streaming" if stream else "NonStreaming")))


def materialize_iterables(value):
    """Convert iterables to lists, because pydantic validates an `Iterable` field lazily."""
    if isinstance(value, Mapping):
        return {key: materialize_iterables(item) for key, item in value.items()}
    if isinstance(value, Iterable) and not isinstance(value, str):
        return [materialize_iterables(item) for item in value]
    return value


def assert_matches_vendor_type(request):
    body = request.json
    if request.protocol != "gemini":
        # Validation drops unknown keys, so equality proves that every key is known.
        assert (
            materialize_iterables(
                get_vendor_type(request.protocol, request.stream).validate_python(body)
            )
            == body
        )
        return
    from google.genai import types

    class Body(types.GenerateContentConfig):
        contents: list[types.Content]
        generation_config: types.GenerationConfig

    Body.model_validate_json(request.body)


@pytest.mark.parametrize("stream", [False, True])
async def test_requests_match_vendor_types(create_adapter, call_model, protocol, stream):
    options = {"tools": (WEATHER_TOOL,), "output": WEATHER_TOOL, "temp": 0.7, "max_tokens": 99}
    async with FakeProvider("Ok") as provider:
        model = create_adapter(provider, protocol, "gpt-5.6-sol")
        await call_model(model, *HISTORY, chunks=[] if stream else None, **options)
    assert_matches_vendor_type(provider.requests[0])


async def test_messages_are_sent_in_order(create_adapter, call_model, protocol):
    async with FakeProvider("Ok") as provider:
        await call_model(create_adapter(provider, protocol), *HISTORY)
    (request,) = provider.requests
    sent_text = "|".join(message.text for message in request.messages)
    offsets = [sent_text.index(message.text) for message in HISTORY if message.text]
    assert offsets == sorted(offsets)
    assert request.body.count(IMAGE.get_inline_data()[1].encode()) == 2
    assert not {"temperature", "tools", "stream"} & request.json.keys()


@pytest.mark.parametrize("protocol", ["anthropic", "gemini"])
@pytest.mark.parametrize("roles", ["s", "a", "sa", "uaa", "usu", "ssuas"])
async def test_turns_alternate_and_end_with_user_turn(create_adapter, call_model, protocol, roles):
    role_by_letter = {"s": "system", "u": "user", "a": "assistant"}
    async with FakeProvider("Ok") as provider:
        await call_model(
            create_adapter(provider, protocol),
            *(Message(role_by_letter[role], "Hm") for role in roles),
        )
    body = provider.requests[0].json
    user_turn_flags = [turn["role"] == "user" for turn in body.get("messages") or body["contents"]]
    assert user_turn_flags == [True, False] * (len(user_turn_flags) // 2) + [True]


@pytest.mark.parametrize("protocol", ["openai-chat", "anthropic", "gemini"])
async def test_image_in_system_message_is_rejected(create_adapter, call_model, protocol):
    async with FakeProvider() as provider:
        with pytest.raises(BadRequest, match="no image with the role 'system'"):
            await call_model(
                create_adapter(provider, protocol), "Hi", Message("system", ("Use this.", IMAGE))
            )


async def test_large_message_groups_are_sent_completely_and_not_retained(
    create_adapter, call_model, protocol
):
    call_ids = [f"c{index}" for index in range(3000)]
    messages = [
        *(Message("system", call_id) for call_id in call_ids),
        Message("user", "Go."),
        Message(
            "assistant", "", tuple(ToolCall(call_id, f"tool_{call_id}") for call_id in call_ids)
        ),
        *(Message("tool", call_id, tool_call_id=call_id) for call_id in call_ids),
    ]
    conversation = EMPTY_CONVERSATION.extend(messages)
    initial_reference_count = sys.getrefcount(conversation)
    async with FakeProvider("Ok") as provider:
        await call_model(create_adapter(provider, protocol), history=conversation)
    assert provider.requests[0].messages == messages
    assert sys.getrefcount(conversation) == initial_reference_count


def build_signed_response(protocol):
    """Return a response with signed reasoning and a tool call."""
    call = {"name": "weather", "arguments": "{}"}
    if protocol == "openai-chat":
        message = {
            "reasoning_details": [{"type": "reasoning.encrypted", "data": "U0lHTkVE"}],
            "tool_calls": [{"id": "c1", "function": call}],
        }
        body = {"choices": [{"message": message, "finish_reason": "tool_calls"}]}
    elif protocol == "openai-responses":
        reasoning = {"type": "reasoning", "id": "r", "summary": [], "encrypted_content": "U0lHTkVE"}
        output = [reasoning, {"type": "function_call", "call_id": "c1", **call}]
        body = {"status": "completed", "output": output}
    elif protocol == "anthropic":
        reasoning = {"type": "thinking", "thinking": "", "signature": "U0lHTkVE"}
        tool_use = {"type": "tool_use", "id": "c1", "name": "weather", "input": {}}
        body = {"stop_reason": "tool_use", "content": [reasoning, tool_use]}
    else:
        part = {"functionCall": {"name": "weather", "args": {}}, "thoughtSignature": "U0lHTkVE"}
        body = {"candidates": [{"content": {"parts": [part]}, "finishReason": "STOP"}]}
    return Raw(json.dumps(body), content_type="application/json")


def build_history_with_results(message):
    # Round-trip the message through JSON, as a store does.
    message = msgspec.json.decode(msgspec.json.encode(message), type=Message)
    results = (Message("tool", "Rain.", tool_call_id=call.id) for call in message.tool_calls)
    return EMPTY_CONVERSATION.extend([Message("user", "Weather?"), message, *results])


async def test_reasoning_is_sent_only_to_its_origin(create_adapter, call_model, protocol):
    recipients = [
        (name, "m") for name in ("openai-chat", "openai-responses", "anthropic", "gemini")
    ]
    recipients.append((protocol, "another"))
    async with FakeProvider(build_signed_response(protocol), *["Ok"] * 5) as provider:
        history = build_history_with_results(
            (await call_model(create_adapter(provider, protocol))).message
        )
        for recipient in recipients:
            await call_model(create_adapter(provider, *recipient), history=history)
    signature_flags = [b"U0lHTkVE" in request.body for request in provider.requests[1:]]
    assert signature_flags == [recipient == (protocol, "m") for recipient in recipients]
    for request in provider.requests:
        if b"reasoning_details" not in request.body:  # Only OpenRouter defines this field.
            assert_matches_vendor_type(request)


async def test_recorded_reasoning_is_sent_unchanged(
    data_directory, create_adapter, call_model, protocol
):
    def find_signatures(value):
        if isinstance(value, dict):
            for key in ("signature", "thoughtSignature", "encrypted_content", "data"):
                if isinstance(value.get(key), str) and len(value[key]) > 40:
                    yield value[key]
            value = list(value.values())
        for item in value if isinstance(value, list) else ():
            yield from find_signatures(item)

    checked_count = 0
    for file in sorted((data_directory / "recordings" / protocol).glob("*.json")):
        recording = json.loads(file.read_bytes())
        if not {"signature", "redacted"} & set(recording["tags"]):
            continue
        body = recording["body"]
        lines = [line[5:] for line in body.split("\n") if line.startswith("data: {")] or [body]
        if protocol == "openai-responses" and len(lines) > 1:
            lines = [line for line in lines if "output_item.done" in line]
        async with FakeProvider(Raw(body), "Ok") as provider:
            model = create_adapter(provider, protocol)
            reply = await call_model(model)
            await call_model(model, "More?", history=build_history_with_results(reply.message))
        request = provider.requests[1]
        for signature in find_signatures([json.loads(line) for line in lines]):
            assert signature.encode() in request.body, file.name
            checked_count += 1
        assistant_text = "".join(
            message.text for message in request.messages if message.role == "assistant"
        )
        assert reply.text in assistant_text, file.name
    assert checked_count >= 3


async def test_invalid_arguments_in_provider_data_are_wrapped_as_json(create_adapter, call_model):
    invalid_response = replace(
        raw := build_signed_response("openai-responses"), body=raw.body.replace('"{}"', '"{oops"')
    )
    async with FakeProvider(invalid_response, "Ok") as provider:
        model = create_adapter(provider, "openai-responses")
        await call_model(
            model, history=build_history_with_results((await call_model(model)).message)
        )
    [call] = provider.requests[1].messages[1].tool_calls
    assert json.loads(call.arguments) == {"invalid_json": "{oops"}


async def test_rejected_reasoning_is_omitted_on_retry(create_adapter, call_model):
    rejection = Status(400, "Invalid `signature` in `thinking` block")
    async with FakeProvider(build_signed_response("anthropic"), rejection, "Ok") as provider:
        model = create_adapter(provider, "anthropic")
        await call_model(
            model, history=build_history_with_results((await call_model(model)).message)
        )
    assert [b"U0lHTkVE" in request.body for request in provider.requests] == [False, True, False]


async def test_call_ids_are_normalized_for_the_provider(create_adapter, call_model):
    async with FakeProvider("Ok", repeat=True) as provider:
        await call_model(create_adapter(provider, "anthropic"), *HISTORY)
        await call_model(
            create_adapter(provider, server="mistral"),
            history=build_history_with_results(calls("weather")),
        )
    for request in provider.requests:
        call_id = next(
            message.tool_call_id for message in request.messages if message.role == "tool"
        )
        assert call_id.isalnum() and len(call_id) == 9


async def test_extra_fields_are_merged_and_headers_are_sent(create_adapter, call_model):
    extra = {"generationConfig": {"topK": 3, "temperature": None}, "tools": [{"googleSearch": {}}]}
    async with FakeProvider("Ok") as provider:
        model = create_adapter(provider, "gemini", extra=extra, headers={"X-Team": "blue"})
        await call_model(model, temp=1, max_tokens=9, tools=(WEATHER_TOOL,))
    (request,) = provider.requests
    assert request.json["generationConfig"] == {"maxOutputTokens": 9, "topK": 3}
    assert len(request.json["tools"]) == 2
    assert request.headers["X-Team"] == "blue"


async def test_openai_requests_disable_store_and_omit_temperature_for_reasoning_models(
    create_adapter, call_model
):
    async with FakeProvider("Ok", "Ok") as provider:
        for name in ("gpt-5.6-sol", "gpt-5.4"):
            await call_model(create_adapter(provider, "openai-responses", name), temp=0.7)
    fields = [
        (request.json["store"], request.json.get("temperature")) for request in provider.requests
    ]
    assert fields == [(False, None), (False, 0.7)]
