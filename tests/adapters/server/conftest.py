import asyncio
from contextlib import AsyncExitStack

import aiohttp
import openai
import pytest

from sennit.actors import Message, Model, Reply, Usage
from sennit.adapters.server import Limits, listen, make_app


@pytest.fixture(autouse=True)
def unset_api_key(monkeypatch):
    monkeypatch.delenv("SENNIT_API_KEY", raising=False)


@pytest.fixture
async def exit_stack(rt):
    async with AsyncExitStack() as exit_stack:
        yield exit_stack


@pytest.fixture
def start_server(exit_stack):
    """Return a function that serves `**models` on loopback and returns a `ServerClient`."""

    async def start_server(limits=None, api_key=None, runtime=None, **models):
        limits = Limits(**{"drain": 0} | (limits or {}))
        app = make_app(models, api_key=api_key, runtime=runtime, limits=limits)
        return ServerClient(await exit_stack.enter_async_context(listen(app)), exit_stack)

    return start_server


class ServerClient:
    """Sends requests to the server at `url`, directly or through OpenAI's SDK."""

    def __init__(self, url, exit_stack):
        self.url = url
        self.session = aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0))
        self._exit_stack = exit_stack
        exit_stack.push_async_callback(self.session.close)

    def create_sdk(self, api_key="unused", retries=0):
        sdk = openai.AsyncOpenAI(base_url=f"{self.url}/v1", api_key=api_key, max_retries=retries)
        self._exit_stack.push_async_callback(sdk.close)
        return sdk

    def open_completion(self, headers=None, **fields):
        body = {"model": "m", "messages": [{"role": "user", "content": "Hi"}], **fields}
        return self.session.post("/v1/chat/completions", json=body, headers=headers)

    async def post_completion(self, headers=None, **fields):
        async with self.open_completion(headers, **fields) as response:
            return response.status, await response.json()

    async def request_json(self, path, body=None, headers=None):
        method = "GET" if body is None else "POST"
        async with self.session.request(method, path, json=body, headers=headers) as response:
            return response.status, await response.json()


class BlockingModel(Model):
    """Streams one text delta, and then blocks until `unblocked` is set."""

    def __init__(self):
        self.started = asyncio.Semaphore(0)
        self.cancelled = asyncio.Event()
        self.unblocked = asyncio.Event()

    async def complete(self, request, on_text=None):
        try:
            if on_text:
                await on_text("First ")
            self.started.release()
            await self.unblocked.wait()
        except asyncio.CancelledError:
            self.cancelled.set()
            raise
        if on_text:
            await on_text("last")
        return Reply(Message("assistant", "First last"), Usage(1, 2))


@pytest.fixture
def blocking_model():
    return BlockingModel()
