"""Interrupted streams, inactivity timeouts and the release of connections."""

import asyncio

import pytest
from aiohttp import ClientConnectionResetError

from sennit.actors import BrokenReply, L, Message, ModelTimeout, Request, Unavailable
from sennit.actors.content.conversation import EMPTY_CONVERSATION
from sennit.adapters.testing import Cut, FakeProvider, Raw, Stall
from tests.adapters.providers.fake_responses import encode_chat_event


@pytest.mark.virtual_clock
@pytest.mark.parametrize(
    ("failure_mode", "error_type"),
    [("end", BrokenReply), ("drop", BrokenReply), ("error", Unavailable), ("stall", ModelTimeout)],
)
async def test_interrupted_stream_raises_and_is_not_retried(
    create_adapter, call_model, protocol, failure_mode, error_type
):
    async with FakeProvider(Cut("So far", failure_mode)) as provider:
        model = create_adapter(provider, protocol, timeout=60)
        chunks = []
        with pytest.raises(error_type) as error_info:
            await call_model(model, chunks=chunks)
    assert "".join(chunks) == error_info.value.text == "So far"
    assert error_info.value.usage.estimated
    assert provider.count == 1


async def test_stream_interrupted_before_text_is_retried(
    create_adapter, call_model, protocol, short_backoff
):
    async with FakeProvider(Cut("", "drop"), "Complete") as provider:
        chunks = []
        reply = await call_model(create_adapter(provider, protocol), chunks=chunks)
    assert chunks == ["Complete"]
    assert reply.usage.estimated, "the first attempt may have been billed"


@pytest.mark.virtual_clock
async def test_inactivity_timeout_raises_and_uncancels_the_task(create_adapter, call_model):
    async with FakeProvider(Stall(), "Back") as provider:
        with pytest.raises(ModelTimeout) as error_info:
            await call_model(create_adapter(provider, timeout=0.1))
        assert asyncio.current_task().cancelling() == 0
        assert (await call_model(create_adapter(provider))).text == "Back"
    assert error_info.value.usage.estimated


@pytest.mark.parametrize("keep_alive", [b": still here\n\n", b'data: {"type": "ping"}\n\n'])
async def test_keep_alive_events_do_not_reset_timeout(create_adapter, call_model, keep_alive):
    async with FakeProvider(Raw([keep_alive] * 10_000), pace=0.01) as provider:
        with pytest.raises(ModelTimeout):
            await call_model(create_adapter(provider, "anthropic", timeout=0.1), chunks=[])


@pytest.mark.virtual_clock
async def test_slow_consumer_does_not_time_out_and_its_errors_propagate(create_adapter):
    async def sleep_then_raise(_):
        await asyncio.sleep(120)
        raise ClientConnectionResetError

    async with FakeProvider("One two") as provider:
        request = Request(EMPTY_CONVERSATION.add(Message("user", "Hello?")))
        with pytest.raises(ClientConnectionResetError):
            await create_adapter(provider, timeout=60).complete(request, sleep_then_raise)


async def test_call_returns_if_connection_stays_open_after_end_marker(create_adapter, call_model):
    async with FakeProvider(
        Raw([encode_chat_event("Hi") + b"data: [DONE]\n\n"]), pace=600
    ) as provider:
        assert (await call_model(create_adapter(provider), chunks=[])).text == "Hi"


async def test_abandoned_streams_release_their_connections(create_adapter, protocol):
    async def read_stream(remaining_chunks):
        await L.user("Hello?")
        async for _ in L.stream():
            if not (remaining_chunks := remaining_chunks - 1):
                break

    script = ["One two", Cut("One two", "stall")] * 5
    async with FakeProvider(*script, "Eleventh") as provider:
        model = create_adapter(provider, protocol, concurrency=2)
        for max_chunks in [99, 1] * 5:
            await L.run(read_stream(max_chunks), model=model)
        messages = [Message("user", "Hello?")]
        assert await L.run(L.assistant(), model=model, messages=messages) == "Eleventh"
        assert provider.active_request_count == 0
