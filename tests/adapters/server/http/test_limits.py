import asyncio
import gzip
import io

import openai
import pytest

from sennit.actors import Model
from sennit.adapters.testing import Scripted

JSON_HEADERS = {"Content-Type": "application/json"}
REQUEST_BODY = {"model": "m", "messages": [{"role": "user", "content": "Hi"}]}


async def test_non_json_content_type_returns_415(start_server):
    server = await start_server(m=Scripted())

    async with server.session.post("/v1/chat/completions", data="{}") as response:
        assert response.status == 415


@pytest.mark.parametrize("encoding", ["identity", "chunked", "compressed"])
async def test_body_over_size_limit_returns_413(start_server, encoding):
    server = await start_server({"body": 10_000}, m=Scripted())
    body, headers = b" " * 500_000, JSON_HEADERS
    if encoding == "compressed":
        body, headers = gzip.compress(body), JSON_HEADERS | {"Content-Encoding": "gzip"}

    options = {
        "data": io.BytesIO(body),
        "headers": headers,
        "chunked": encoding == "chunked" or None,
    }
    async with server.session.post("/v1/chat/completions", **options) as response:
        assert response.status == 413
        assert "10,000 bytes" in (await response.json())["error"]["message"]


@pytest.mark.filterwarnings("ignore:Sending a large body")
async def test_large_body_under_size_limit_is_read_completely(start_server):
    server = await start_server(m=Scripted(lambda request: str(len(request.messages[0].text))))

    _, body = await server.post_completion(messages=[{"role": "user", "content": "x" * 5_000_000}])

    assert body["choices"][0]["message"]["content"] == "5000000"


async def test_concurrency_limit_returns_429_until_a_slot_is_released(start_server, blocking_model):
    server = await start_server({"runs": 1}, m=blocking_model)
    first_request = asyncio.create_task(server.post_completion())
    await blocking_model.started.acquire()

    with pytest.raises(openai.RateLimitError) as exc_info:
        await server.create_sdk().chat.completions.create(**REQUEST_BODY)
    assert exc_info.value.response.headers["Retry-After"] == "1"
    assert (await server.request_json("/v1/models"))[0] == 200

    blocking_model.unblocked.set()
    assert [(await first_request)[0], (await server.post_completion())[0]] == [200, 200]


@pytest.mark.parametrize("stream", [False, True])
async def test_client_disconnect_cancels_model_call(start_server, blocking_model, stream, caplog):
    server = await start_server(m=blocking_model)
    request_task = asyncio.create_task(
        server.post_completion(stream=stream) if not stream else read_stream(server)
    )
    await blocking_model.started.acquire()

    request_task.cancel()

    await asyncio.wait_for(blocking_model.cancelled.wait(), 10)
    assert caplog.text == ""


async def test_stalled_client_applies_backpressure_and_times_out(start_server, monkeypatch):
    monkeypatch.setattr("sennit.adapters.server.http.responses.CLIENT_TIMEOUT", 0.05)
    bytes_written = asyncio.Future()

    class InfiniteModel(Model):
        async def complete(self, request, on_text=None):
            try:
                for size in range(0, 1 << 30, 1024):  # noqa: B007
                    await on_text("x" * 1024)
            finally:
                bytes_written.set_result(size)

    async with (await start_server(m=InfiniteModel())).open_completion(stream=True):
        assert await bytes_written < 64 << 20


async def test_body_read_timeout_returns_408(start_server, monkeypatch):
    monkeypatch.setattr("sennit.adapters.server.http.requests.CLIENT_TIMEOUT", 0.01)
    server = await start_server(m=Scripted())

    async def generate_incomplete_body():
        yield b"{"
        await asyncio.Future()

    async with server.session.post(
        "/v1/chat/completions", data=generate_incomplete_body(), headers=JSON_HEADERS
    ) as response:
        assert response.status == 408


async def read_stream(server):
    async with server.open_completion(stream=True) as response:
        await response.read()
