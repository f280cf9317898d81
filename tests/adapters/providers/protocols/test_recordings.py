"""Decoding of recorded provider responses, from pydantic-ai's test cassettes (MIT licence)."""

import json
import random
from itertools import pairwise

import pytest

from sennit.actors.errors import ModelError
from sennit.adapters.testing import FakeProvider, Raw

RECORDING_COUNTS = {"openai-chat": 72, "openai-responses": 30, "anthropic": 24, "gemini": 24}


def split_randomly(body, rng):
    offsets = sorted(rng.sample(range(1, len(body)), min(40, len(body) - 1)))
    return [body[start:end] for start, end in pairwise([0, *offsets, len(body)])]


@pytest.mark.parametrize("split_body", [False, True])
async def test_every_recording_decodes_as_expected(
    data_directory, create_adapter, call_model, protocol, split_body
):
    files = sorted((data_directory / "recordings" / protocol).glob("*.json"))
    assert len(files) == RECORDING_COUNTS[protocol]
    rng = random.Random(0)
    expected, actual = {}, {}
    async with FakeProvider(lambda _: response) as provider:
        model = create_adapter(provider, protocol, retries=0)
        for file in files:
            recording = json.loads(file.read_bytes())
            body = recording["body"].encode()
            body = split_randomly(body, rng) if split_body else body
            response = Raw(body, recording["status"], recording["content_type"])
            chunks = [] if "event-stream" in recording["content_type"] else None
            expected[file.name] = recording["expect"]
            try:
                reply = await call_model(model, chunks=chunks)
            except ModelError as error:
                assert "cannot be read" not in str(error), file.name
                actual[file.name] = {"error": True}
                continue
            assert chunks is None or "".join(chunks) == reply.text
            assert all(call.id for call in reply.message.tool_calls)
            actual[file.name] = {
                "text": reply.text,
                "tool_calls": [
                    {"name": call.name, "arguments": json.loads(call.arguments)}
                    for call in reply.message.tool_calls
                ],
                "in_tokens": reply.usage.in_tokens,
                "out_tokens": reply.usage.out_tokens,
                "stop": reply.stop,
            }
            if "cache-read" in recording["tags"]:
                assert reply.usage.cached_tokens > 0, file.name
            if "cache-write" in recording["tags"]:
                assert reply.usage.cache_write_tokens > 0, file.name
    assert actual == expected
