import asyncio
import json

import openai
import pydantic
import pytest

from sennit import actors
from sennit.actors import Aggregate, Image, L, Message, Pipeline, Propose, Reply, Usage
from sennit.adapters import OpenAIChat
from sennit.adapters.testing import FakeProvider, Scripted, Status, calls, parallel

MESSAGES = [{"role": "user", "content": "Hi"}]
WEATHER_TOOL = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": "Look it up.",
        "parameters": {"type": "object", "properties": {"city": {"type": "string"}}},
    },
}


class City(pydantic.BaseModel):
    name: str
    population: int


def create_mixture(aggregator, draft="draft"):
    proposer = Scripted(Reply(Message("assistant", draft), Usage(10, 1)), repeat=True)
    return Pipeline([Propose([proposer, proposer]), Aggregate(aggregator)])


async def test_models_are_listed_and_retrieved(start_server):
    sdk = (await start_server(m=Scripted(), **{"org/mix": create_mixture(Scripted())})).create_sdk()

    assert [model.id async for model in sdk.models.list()] == ["m", "org/mix"]
    assert (await sdk.models.retrieve("org/mix")).id == "org/mix"


async def test_pipeline_returns_one_completion_with_total_usage(start_server):
    aggregator = Scripted(Reply(Message("assistant", "Blue."), Usage(30, 5, cached_tokens=7)))
    sdk = (await start_server(m=create_mixture(aggregator))).create_sdk()

    completion = await sdk.chat.completions.create(
        model="m", messages=MESSAGES, temperature=0, max_tokens=9
    )

    assert (completion.model, completion.choices[0].message.content) == ("m", "Blue.")
    assert completion.choices[0].finish_reason == "stop"
    assert (
        completion.usage.prompt_tokens,
        completion.usage.completion_tokens,
        completion.usage.calls,
    ) == (50, 7, 3)
    assert completion.usage.prompt_tokens_details.cached_tokens == 7
    assert (aggregator.requests[0].temp, aggregator.requests[0].max_tokens) == (0, 9)


async def test_all_messages_are_passed_to_the_model(start_server):
    server = await start_server(m=(model := Scripted("ok")))
    image_part = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}

    await server.post_completion(
        messages=[
            {"role": "developer", "content": [{"type": "text", "text": text} for text in "ab"]},
            {"role": "user", "content": "Hi", "name": "ada"},
            {"role": "assistant", "content": "Hello", "refusal": None, "annotations": []},
            {"role": "user", "content": [{"type": "text", "text": "This?"}, image_part]},
        ]
    )

    assert model.requests[0].messages == [
        Message("system", "a\nb"),
        Message("user", "ada: Hi"),
        Message("assistant", "Hello"),
        Message("user", ("This?", Image("data:image/png;base64,AAAA"))),
    ]


async def test_stream_sends_text_incrementally_and_usage_last(start_server, blocking_model):
    sdk = (await start_server(m=create_mixture(blocking_model))).create_sdk()
    stream = await sdk.chat.completions.create(
        model="m", messages=MESSAGES, stream=True, stream_options={"include_usage": True}
    )

    first_delta = (await anext(stream)).choices[0].delta
    blocking_model.unblocked.set()
    text_chunk, finish_chunk, usage_chunk = [chunk async for chunk in stream]

    assert (first_delta.role, first_delta.content) == ("assistant", "First ")
    assert text_chunk.choices[0].delta.content == "last"
    assert finish_chunk.choices[0].finish_reason == "stop"
    assert (usage_chunk.choices, usage_chunk.usage.total_tokens) == ([], 25)


async def test_keep_alive_comments_are_sent_during_inner_steps(start_server, blocking_model):
    pipeline = Pipeline([Propose([blocking_model]), Aggregate(Scripted("Done"))])
    server = await start_server({"keep_alive": 0.01}, m=pipeline)

    async with server.open_completion(stream=True) as response:
        assert [await response.content.readuntil(b"\n\n") for _ in range(2)] == [
            b": keep-alive\n\n"
        ] * 2
        blocking_model.unblocked.set()
        remaining_text = await response.text()

    assert '"content":"Done"' in remaining_text
    assert "usage" not in remaining_text
    assert remaining_text.endswith("data: [DONE]\n\n")


@pytest.mark.parametrize("text", ['a "b"\n\ndata: [DONE]\n\n 0} \u2028😀', "x " * 5000], ids=len)
async def test_streamed_text_round_trips(start_server, text):
    sdk = (await start_server(m=Scripted(text))).create_sdk()

    async with sdk.chat.completions.stream(model="m", messages=MESSAGES) as stream:
        message = (await stream.get_final_completion()).choices[0].message

    assert (message.role, message.content) == ("assistant", text)


@pytest.mark.parametrize("template", ["{}", "```json\n{}\n```"])
async def test_sdk_parse_returns_typed_value(start_server, template):
    aggregator = Scripted(template.format('{"name": "Oslo", "population": 7}'))
    sdk = (await start_server(m=create_mixture(aggregator))).create_sdk()

    completion = await sdk.chat.completions.parse(
        model="m", messages=MESSAGES, response_format=City
    )

    assert completion.choices[0].message.parsed == City(name="Oslo", population=7)
    assert aggregator.requests[0].output.json["required"] == ["name", "population"]


async def test_non_json_reply_in_json_mode_returns_502(start_server):
    server = await start_server(m=Scripted("Sure!"))

    status, body = await server.post_completion(response_format={"type": "json_object"})

    assert (status, body["error"]["code"]) == (502, "invalid_output")


@pytest.mark.parametrize("stream", [False, True])
async def test_client_tool_calls_round_trip(start_server, stream):
    aggregator = Scripted(
        parallel(calls("weather", city="Oslo"), calls("weather", city="Rome")), "Wet."
    )
    completions = (await start_server(m=create_mixture(aggregator))).create_sdk().chat.completions

    async def create_completion(messages):
        if not stream:
            return await completions.create(model="m", messages=messages, tools=[WEATHER_TOOL])
        async with completions.stream(model="m", messages=messages, tools=[WEATHER_TOOL]) as events:
            return await events.get_final_completion()

    [choice] = (await create_completion(MESSAGES)).choices
    tool_calls = choice.message.tool_calls
    results = [{"role": "tool", "tool_call_id": call.id, "content": "Rain"} for call in tool_calls]
    completion = await create_completion([*MESSAGES, choice.message, *results])

    assert choice.finish_reason == "tool_calls"
    assert [json.loads(call.function.arguments)["city"] for call in tool_calls] == ["Oslo", "Rome"]
    assert completion.choices[0].message.content == "Wet."
    assert [message.tool_call_id for message in aggregator.requests[1].messages[-2:]] == [
        call.id for call in tool_calls
    ]


@pytest.mark.parametrize(
    "choice", ["required", {"type": "function", "function": {"name": "weather"}}]
)
async def test_tool_choice_forces_tool_call(start_server, choice):
    sdk = (await start_server(m=(model := Scripted('{"city": "Oslo"}')))).create_sdk()

    options = {"model": "m", "messages": MESSAGES, "tools": [WEATHER_TOOL], "tool_choice": choice}
    async with sdk.chat.completions.stream(**options) as stream:
        message = (await stream.get_final_completion()).choices[0].message

    [call] = message.tool_calls
    assert (call.function.name, call.function.arguments) == ("weather", '{"city": "Oslo"}')
    assert not message.content
    assert model.requests[0].output.json == WEATHER_TOOL["function"]["parameters"]


async def test_decoded_tools_are_cached(start_server):
    server = await start_server(m=(model := Scripted("ok", repeat=True)))
    other_tool = {"function": {"name": "now"}}

    for tools in ([WEATHER_TOOL], [other_tool], [WEATHER_TOOL]):
        await server.post_completion(tools=tools)

    first, second, third = (request.tools[0] for request in model.requests)
    assert (first.name, second.name) == ("weather", "now")
    assert third is first


async def test_tools_and_parallel_tool_calls_can_be_disabled(start_server):
    server = await start_server(
        m=(model := Scripted("No.", parallel(calls("weather"), calls("weather"))))
    )

    await server.post_completion(tools=[WEATHER_TOOL], tool_choice="none")
    _, body = await server.post_completion(tools=[WEATHER_TOOL], parallel_tool_calls=False)

    assert model.requests[0].tools == ()
    assert len(body["choices"][0]["message"]["tool_calls"]) == 1


async def test_finish_reason_reports_truncation_and_refusal(start_server):
    replies = [
        Reply(Message("assistant", "So"), Usage(1, 1), stop_reason)
        for stop_reason in ("length", "refusal")
    ]
    server = await start_server(m=Scripted(*replies))

    [truncated], [refused] = [(await server.post_completion())[1]["choices"] for _ in replies]

    assert (truncated["finish_reason"], truncated["message"]["content"]) == ("length", "So")
    assert (refused["finish_reason"], refused["message"]["refusal"]) == ("content_filter", "So")


def create_image_messages(**fields):
    return [{"role": "user", "content": [{"type": "image_url", "image_url": fields}]}]


def create_response_format(value):
    return {"type": "json_schema", "json_schema": {"name": "s", "schema": value}}


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"n": 2}, "n"),
        ({"seed": 1}, "seed"),
        ({"top_p": 0.5}, "top_p"),
        ({"stop": ["\n"]}, "stop"),
        ({"logprobs": True}, "logprobs"),
        ({"temprature": 1}, "temprature"),
        ({"temperature": "hot"}, "temperature"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"messages": []}, "messages"),
        ({"messages": [{"content": "x"}]}, "messages[0].role"),
        ({"messages": [{"role": "user"}]}, "messages[0].content"),
        ({"messages": [{"role": "tool", "content": "x"}]}, "messages[0].tool_call_id"),
        (
            {"messages": [{"role": "user", "content": [{"type": "file"}]}]},
            "messages[0].content[0].type",
        ),
        (
            {"messages": create_image_messages(url="file:picture.png")},
            "messages[0].content[0].image_url.url",
        ),
        ({"tools": [{"type": "custom"}]}, "tools[0].type"),
        ({"tools": [WEATHER_TOOL, WEATHER_TOOL], "tool_choice": "required"}, "tool_choice"),
        ({"tool_choice": {"function": {"name": "absent"}}}, "tool_choice"),
        ({"response_format": {"type": "json_schema"}}, "response_format"),
        (
            {"response_format": create_response_format({"properties": 5})},
            "response_format.json_schema.schema",
        ),
        (
            {"response_format": create_response_format({"x": json.loads("[" * 200 + "]" * 200)})},
            "response_format.json_schema.schema",
        ),
    ],
)
async def test_invalid_or_unsupported_parameter_is_rejected_by_name(start_server, fields, param):
    server = await start_server(m=(model := Scripted()))

    status, body = await server.post_completion(**fields)

    assert (status, body["error"]["param"], model.requests) == (400, param, [])


async def test_no_op_parameter_values_are_accepted(start_server):
    server = await start_server(m=Scripted("ok"))

    status, _ = await server.post_completion(
        n=1, top_p=1.0, seed=None, frequency_penalty=0, user="ada"
    )

    assert status == 200


@pytest.mark.parametrize(
    "body", [b"", b"{", b"[]", b'{"model": "\xff"}', b'{"user":' + b"[" * 99_999], ids=len
)
async def test_malformed_body_returns_400(start_server, body):
    server = await start_server(m=Scripted())

    headers = {"Content-Type": "application/json"}
    async with server.session.post("/v1/chat/completions", data=body, headers=headers) as response:
        assert response.status == 400
        assert (await response.json())["error"]["type"] == "invalid_request_error"


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fault", "sdk_error_type", "code", "adapter_error_type"),
    [
        (Status(400, "Odd."), openai.BadRequestError, "bad_request", actors.BadRequest),
        (
            Status(400, "Over the context length."),
            openai.BadRequestError,
            "context_length_exceeded",
            actors.ContextOverflow,
        ),
        (Status(429), openai.RateLimitError, "rate_limit_exceeded", actors.RateLimited),
        (Status(402), openai.RateLimitError, "insufficient_quota", actors.QuotaExceeded),
        (
            Status(401, "Bad key sk-sec***key"),
            openai.InternalServerError,
            "upstream_auth",
            actors.Unavailable,
        ),
        (
            Status(500, "sk-secret-key"),
            openai.InternalServerError,
            "upstream_error",
            actors.Unavailable,
        ),
        ("", openai.InternalServerError, "no_output", actors.Unavailable),
    ],
)
async def test_provider_error_is_mapped_and_redacted_and_not_retried(
    start_server, stream, fault, sdk_error_type, code, adapter_error_type
):
    async with FakeProvider(fault, repeat=True) as provider:
        upstream = OpenAIChat("x", base_url=provider.url, api_key="sk-secret-key", retries=0)
        server = await start_server(m=Pipeline([Propose([upstream])]) if stream else upstream)

        with pytest.raises(sdk_error_type) as exc_info:
            await server.create_sdk(retries=2).chat.completions.create(
                model="m", messages=MESSAGES, stream=stream
            )
        with pytest.raises(adapter_error_type):
            await L.run(
                L.assistant, messages=MESSAGES, model=OpenAIChat("m", base_url=f"{server.url}/v1")
            )

    assert (exc_info.value.code, provider.count) == (code, 2)
    assert "sk-" not in str(exc_info.value)
    assert "127.0.0.1" not in str(exc_info.value)


async def test_internal_error_is_logged_and_not_sent_to_client(start_server, caplog):
    server = await start_server(m=Scripted(KeyError("hunter2")))

    status, body = await server.post_completion()

    assert (status, body["error"]["type"]) == (500, "server_error")
    assert "hunter2" not in str(body)
    assert "hunter2" in caplog.text


async def test_mid_stream_failure_sends_error_event(start_server):
    server = await start_server(m=Scripted(actors.BrokenReply("truncated", text="So far")))
    stream = await server.create_sdk().chat.completions.create(
        model="m", messages=MESSAGES, stream=True
    )

    deltas = []
    with pytest.raises(openai.APIError, match="failed to answer"):
        async for chunk in stream:
            deltas.append(chunk.choices[0].delta.content)

    assert "".join(deltas) == "So far"


@pytest.mark.parametrize("name", ["absent", "openai:gpt-4o", "local:some/repo"])
async def test_unlisted_model_and_unknown_route_return_404(start_server, name):
    sdk = (await start_server(m=Scripted())).create_sdk()

    with pytest.raises(openai.NotFoundError, match="Choose from: m"):
        await sdk.chat.completions.create(model=name, messages=MESSAGES)
    with pytest.raises(openai.NotFoundError, match="/v1/embeddings"):
        await sdk.embeddings.create(model=name, input="x")


async def test_aggregator_failure_falls_back_to_proposal(start_server, caplog):
    aggregator = Scripted(actors.ModelError("Down."), repeat=True)
    create_completion = (
        (await start_server(m=create_mixture(aggregator))).create_sdk().chat.completions.create
    )

    completion = await create_completion(model="m", messages=MESSAGES)
    stream = await create_completion(model="m", messages=MESSAGES, stream=True)

    assert completion.choices[0].message.content == "draft"
    assert "".join([chunk.choices[0].delta.content or "" async for chunk in stream]) == "draft"
    assert caplog.text.count("call failed") == 2


async def test_openai_chat_adapter_can_stream_call_tools_and_get_typed_output(start_server):
    aggregator = Scripted(
        calls("weather", city="Oslo"), "Take a coat.", '{"name": "Oslo", "population": 7}'
    )
    server = await start_server(m=create_mixture(aggregator))

    def weather(city: str) -> str:
        """Look it up."""
        return f"Rain in {city}"

    async def run_conversation():
        await L.tool(weather)
        await L.user("Coat?")
        deltas = [text async for text in L.stream()]
        await L.user("Where?")
        return deltas, await L.assistant(City), await L.usage()

    model = OpenAIChat("m", base_url=f"{server.url}/v1")
    deltas, city, usage = await asyncio.wait_for(L.run(run_conversation, model=model), 20)

    assert (deltas, city.name) == (["Take", " a", " coat."], "Oslo")
    assert aggregator.requests[1].messages[-1].text == "Rain in Oslo"
    assert usage.in_tokens > 60 and not usage.estimated
