"""Fuzz tests: every request either succeeds or returns a 4xx status."""

import asyncio
import json

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sennit.actors import Agent
from sennit.adapters import Anthropic, Gemini, OpenAIChat, OpenAIResponses
from sennit.adapters.testing import FakeProvider
from tests.adapters.mutations import allow_function_fixtures, mutate_json, splice_bytes

CONTENT = [
    {"type": "text", "text": "This?"},
    {"type": "image_url", "image_url": {"url": "https://example.com/a.png", "detail": "auto"}},
]
SCHEMA = {
    "type": "object",
    "properties": {"a": {"anyOf": [{"$ref": "#/$defs/A"}], "description": "An a."}},
    "required": ["a"],
    "$defs": {"A": {"type": "array", "items": {"enum": [1], "format": "x"}}},
}
TOOL_CALL = {"id": "c", "function": {"name": "f", "arguments": "{}"}}
CONVERSATION_REQUEST = {
    "messages": [
        {"role": "developer", "content": "Be brief."},
        {"role": "user", "content": CONTENT, "name": "ada"},
        {"role": "assistant", "content": None, "tool_calls": [TOOL_CALL], "audio": None},
        {"role": "tool", "tool_call_id": "c", "content": "Done."},
    ],
    "stream": True,
    "stream_options": {"include_usage": True},
    "temperature": 1,
    "max_tokens": 9,
    "n": 1,
    "user": "ada",
}
SCHEMA_REQUEST = {
    "messages": [{"role": "user", "content": "Hi"}],
    "tools": [{"type": "function", "function": {"name": "f", "parameters": SCHEMA}}],
    "tool_choice": "auto",
    "response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": SCHEMA}},
}
MODEL_NAMES = ["chat", "responses", "anthropic", "gemini"]


@pytest.fixture
async def server(start_server):
    async with FakeProvider("{}", repeat=True, record=False) as provider:
        yield await start_server(
            chat=(chat := OpenAIChat("gpt-5", base_url=provider.url)),
            responses=OpenAIResponses("m", base_url=provider.url),
            anthropic=Anthropic("m", base_url=provider.root),
            gemini=Gemini("m", base_url=provider.root),
            shop=type("Shop", (Agent,), {"model": chat}),
        )


def mutate_body(valid_body):
    return mutate_json(valid_body).map(msgspec.json.encode) | splice_bytes(
        msgspec.json.encode(valid_body)
    )


def assert_success_or_client_error(status, text):
    if status == 200:
        assert '"error"' not in text
    else:
        assert 400 <= status < 500
        assert json.loads(text)["error"]["message"]


async def post_body(server, path, body):
    headers = {"Content-Type": "application/json"}
    async with server.session.post(path, data=body, headers=headers) as response:
        return response.status, await response.text()


@allow_function_fixtures
@given(
    body=st.one_of(
        mutate_body({"model": name, **valid_body})
        for name in MODEL_NAMES
        for valid_body in (CONVERSATION_REQUEST, SCHEMA_REQUEST)
    )
)
async def test_mutated_completion_request_causes_no_server_error(server, body):
    assert_success_or_client_error(*await post_body(server, "/v1/chat/completions", body))


@allow_function_fixtures
@given(body=mutate_body({"content": CONTENT, "stream": True}), key=st.uuids())
async def test_mutated_agent_message_causes_no_server_error(server, body, key):
    assert_success_or_client_error(
        *await post_body(server, f"/v1/agents/shop/{key}/messages", body)
    )


@allow_function_fixtures
@given(
    route=st.sampled_from(
        [
            b"GET /%b",
            b"GET /v1/models/%b",
            b"GET /v1/agents/%b/ada/messages",
            b"GET /v1/agents/shop/%b/approvals",
            b"POST /v1/agents/shop/ada/approvals/%b",
        ]
    ),
    path_fragments=st.lists(
        st.sampled_from([b"a", b"/", b"%ff", b"%00", b"%ed%a0%80", b"%", b"\xff"])
    ),
)
async def test_malformed_path_causes_no_server_error(server, route, path_fragments):
    reader, writer = await asyncio.open_connection(*server.url[7:].split(":"))
    writer.write(
        route % b"".join(path_fragments) + b" HTTP/1.0\r\nHost: localhost\r\nContent-Length: 17\r\n"
        b'Content-Type: application/json\r\n\r\n{"approved":true}'
    )
    response = await reader.read()
    writer.close()
    await writer.wait_closed()
    assert response.split()[1][:1] in (b"2", b"4")
