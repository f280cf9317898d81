"""Construction and portability of the adapter classes."""

import asyncio
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest

from sennit.adapters import OpenAIChat
from sennit.adapters.testing import FakeProvider


async def test_adapter_works_in_any_loop_thread_or_process(call_model):
    def call_in_new_loop(model):
        return asyncio.run(call_model(model)).text

    def call_in_each_context(model):
        texts = [call_in_new_loop(model), call_in_new_loop(model)]
        with ThreadPoolExecutor(4) as executor:
            texts += executor.map(call_in_new_loop, [model] * 4)
        return [*texts, call_in_new_loop(pickle.loads(pickle.dumps(model)))]

    async with FakeProvider("Ok", repeat=True) as provider:
        model = OpenAIChat("m", base_url=provider.url)
        assert await asyncio.to_thread(call_in_each_context, model) == ["Ok"] * 7
    assert provider.count == 7


@pytest.mark.parametrize(
    "options",
    [
        {"base_url": "localhost:8000"},
        {"timeout": 0},
        {"retries": -1},
        {"concurrency": 0},
        {"server": "grok"},
        {"extra": {"stream": True}},
        {"headers": {"X": "two\nlines"}},
    ],
)
def test_invalid_option_is_rejected_by_the_constructor(options):
    with pytest.raises(ValueError, match=next(iter(options)).removesuffix("s")):
        OpenAIChat("m", **options)
