"""Fixtures for calling each adapter against a fake provider."""

import os

import pytest

from sennit.actors.content.conversation import EMPTY_CONVERSATION
from sennit.actors.content.messages import Message
from sennit.actors.models.model import Request
from sennit.adapters import Anthropic, Gemini, OpenAIChat, OpenAIResponses
from sennit.adapters.providers.client import retry

ADAPTERS = {
    "openai-chat": OpenAIChat,
    "openai-responses": OpenAIResponses,
    "anthropic": Anthropic,
    "gemini": Gemini,
}


@pytest.fixture(autouse=True)
def clear_environment(monkeypatch):
    """Prevent tests from using a real API key, base URL or proxy."""
    for name in list(os.environ):
        if name.upper().endswith(("_API_KEY", "_AUTH_TOKEN", "_BASE_URL", "_ENDPOINT", "_PROXY")):
            monkeypatch.delenv(name)


@pytest.fixture
def short_backoff(monkeypatch):
    monkeypatch.setattr(retry, "INITIAL_BACKOFF", 0.001)


@pytest.fixture(params=ADAPTERS)
def protocol(request):
    return request.param


@pytest.fixture
def create_adapter(rt):
    """Return a function that creates an adapter for a `FakeProvider`."""

    def create_adapter(provider, protocol="openai-chat", model="m", **options):
        url = provider.url if protocol.startswith("openai") else provider.root
        return ADAPTERS[protocol](model, base_url=url, **options)

    return create_adapter


@pytest.fixture
def call_model():
    """Return a function that makes one model call.

    A string argument is a user message. Passing a list as `chunks` requests a streaming response
    and appends each text delta to that list.
    """

    async def call_model(model, *messages, history=EMPTY_CONVERSATION, chunks=None, **options):
        async def collect_chunk(text):
            chunks.append(text)

        if not messages and history is EMPTY_CONVERSATION:
            messages = ["Hello?"]
        new_messages = (
            Message("user", message) if isinstance(message, str) else message
            for message in messages
        )
        request = Request(history.extend(new_messages), **options)
        return await model.complete(request, None if chunks is None else collect_chunk)

    return call_model
