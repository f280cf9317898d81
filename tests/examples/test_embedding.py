import asyncio
import json
import os
import shutil
import socket
import sys
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path

import aiohttp
import pytest
from playwright.async_api import async_playwright

from sennit.adapters.testing import Cut, FakeProvider, calls

EXAMPLE_DIRECTORY = Path(__file__).parents[2] / "examples" / "embedding"
UVICORN_COMMAND = (
    "-m uvicorn fastapi_app:app --port {port} --log-level warning --timeout-graceful-shutdown"
)
COMMANDS = {
    "fastapi on uvloop": f"{UVICORN_COMMAND} 20 --loop uvloop",
    "aiohttp": "aiohttp_app.py {port}",
    "flask": "-m flask --app flask_app run --port {port}",
}


def create_response(request):
    last_message = request.messages[-1]
    if last_message.text == "Refund":
        return calls("refund", order=7)
    if last_message.text == "Stall":
        return Cut("So far", then="stall")
    if last_message.text == "Long reply":
        return "and " * 10_000
    if last_message.role == "tool":
        return last_message.text
    return f"{last_message.text} after {len(request.messages) - 2}"


class ShopHarness:
    def __init__(self, provider, directory):
        with socket.create_server(("127.0.0.1", 0)) as listener:
            self._port = listener.getsockname()[1]
        self.url = f"http://127.0.0.1:{self._port}"
        self.provider = provider
        self.session = aiohttp.ClientSession(
            self.url, connector=aiohttp.TCPConnector(force_close=True)
        )
        self._environment = {
            "SHOP_STORE": str(directory / "shop.db"),
            "SHOP_MODEL": "openai-chat:m",
            "OPENAI_BASE_URL": provider.url,
            "OPENAI_API_KEY": "unused",
        }

    @asynccontextmanager
    async def run_server(self, command):
        """Run the server for the duration of the block, then stop it with SIGTERM."""
        arguments = command.format(port=self._port).split()
        process = await asyncio.create_subprocess_exec(
            sys.executable, *arguments, cwd=EXAMPLE_DIRECTORY, env=os.environ | self._environment
        )
        try:
            while process.returncode is None and not await self._is_ready():
                await asyncio.sleep(0.05)
            yield
        finally:
            process.terminate()
            await process.wait()

    async def _is_ready(self):
        with suppress(aiohttp.ClientError):
            async with self.session.get("/"):
                return True

    async def stream_events(self, user, text, message_id=None):
        body = {"text": text, "id": message_id or os.urandom(8).hex()}
        async with self.session.post("/chat", json=body, cookies={"user": user}) as response:
            async for line in response.content:
                if line.startswith(b"data: "):
                    yield json.loads(line[6:])

    async def send_message(self, user, text, message_id=None):
        return [event async for event in self.stream_events(user, text, message_id)]

    async def get_history(self, user):
        async with self.session.get("/history", cookies={"user": user}) as response:
            return await response.json()

    async def get_message_texts(self, user):
        return [message["text"] for message in (await self.get_history(user))["messages"]]

    async def approve_tool_call(self, user, approval_id):
        options = {"json": {"approved": True}, "cookies": {"user": user}}
        async with self.session.post(f"/approvals/{approval_id}", **options) as response:
            return response.status


@pytest.fixture
async def shop(tmp_path):
    async with (
        FakeProvider(create_response, pace=0.002) as provider,
        (shop := ShopHarness(provider, tmp_path)).session,
    ):
        yield shop


async def wait_until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.01)


@pytest.mark.parametrize("framework", COMMANDS)
async def test_application_streams_approves_cancels_and_persists_history(shop, framework):
    async with shop.run_server(COMMANDS[framework]):
        *text_events, last_event = await shop.send_message("ada", "Hi", "first")
        assert [event["text"] for event in text_events] == ["Hi", " after", " 0"]
        retry_events = await shop.send_message("ada", "Hi", "first")
        assert last_event == {"reply": "Hi after 0"} == retry_events[-1]
        assert shop.provider.count == 1

        refund_events = shop.stream_events("ada", "Refund")
        approval_id = (await anext(refund_events))["approval"]["id"]
        assert await shop.approve_tool_call("bob", approval_id) == 409
        assert await shop.approve_tool_call("ada", approval_id) == 204
        assert [event async for event in refund_events][-1] == {"reply": "Order 7 is refunded."}

        # A WSGI server detects a client disconnect only on its next write.
        unfinished_events = shop.stream_events(
            "bob", "Long reply" if framework == "flask" else "Stall"
        )
        await anext(unfinished_events)
        await unfinished_events.aclose()
        async with asyncio.timeout(10):
            await wait_until(lambda: shop.provider.active_request_count == 0)
        assert "reply" in (await shop.send_message("bob", "Again"))[-1]

        texts = await shop.get_message_texts("ada")
        assert texts == ["Hi", "Hi after 0", "Refund", "Order 7 is refunded."]


@pytest.mark.parametrize("framework", ["aiohttp", "fastapi on uvloop"])
async def test_sigterm_drains_running_turn_and_preserves_pending_approval(shop, framework):
    async with shop.run_server(COMMANDS[framework]):
        refund_events = shop.stream_events("bob", "Refund")
        approval_id = (await anext(refund_events))["approval"]["id"]
        await refund_events.aclose()
        long_turn_events = shop.stream_events("ada", "word " * 100)
        await anext(long_turn_events)
    assert "reply" in [event async for event in long_turn_events][-1]

    async with shop.run_server(COMMANDS[framework]):
        assert len(await shop.get_message_texts("ada")) == 2
        assert "error" in (await shop.send_message("bob", "Hi"))[-1]
        assert await shop.approve_tool_call("bob", approval_id) == 204
        await wait_until(lambda: shop.provider.count == 3)
        assert await shop.get_message_texts("bob") == ["Refund", "Order 7 is refunded."]


async def test_restarting_two_workers_under_load_does_not_lose_duplicate_or_reorder_turns(shop):
    users, tabs, stop_requested = [f"user{index}" for index in range(8)], "ab", asyncio.Event()
    completed_turns = {(user, tab): [] for user in users for tab in tabs}
    failures = []

    async def send_with_retry(user, text):
        while True:
            with suppress(aiohttp.ClientError):
                events = await shop.send_message(user, text, message_id=text)
                if events and "reply" in events[-1]:
                    return events[-1]["reply"]
            failures.append(text)
            await asyncio.sleep(0.1)

    async def send_until_stopped(user, tab):
        while not stop_requested.is_set():
            text = f"{tab}{len(completed_turns[user, tab])}"
            completed_turns[user, tab].append((text, await send_with_retry(user, text)))

    async with AsyncExitStack() as stack:
        senders = asyncio.gather(*(send_until_stopped(user, tab) for user, tab in completed_turns))
        stack.callback(senders.cancel)
        async with shop.run_server(f"{UVICORN_COMMAND} 20 --workers 2"):
            await wait_until(lambda: shop.provider.count >= 100)
        failures.clear()
        async with shop.run_server(f"{UVICORN_COMMAND} 20 --workers 2"):
            target_count = shop.provider.count + 100
            await wait_until(lambda: shop.provider.count >= target_count)
            stop_requested.set()
            await senders
            stored_texts = {user: await shop.get_message_texts(user) for user in users}

    assert failures
    assert shop.provider.count == sum(map(len, completed_turns.values()))
    for (user, tab), turns in completed_turns.items():
        stored_turns = list(zip(stored_texts[user][::2], stored_texts[user][1::2], strict=True))
        assert [turn for turn in stored_turns if turn[0].startswith(tab)] == turns
        assert all(
            reply == f"{text} after {2 * index}" for index, (text, reply) in enumerate(stored_turns)
        )


@pytest.mark.skipif(not shutil.which("chromium"), reason="Chromium is not installed")
async def test_page_sends_message_approves_and_restores_history_after_reload(shop):
    async with shop.run_server(COMMANDS["aiohttp"]), async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = await browser.new_page()
        await page.goto(shop.url)
        await page.get_by_label("Message").fill("Refund")
        await page.keyboard.press("Enter")
        await page.get_by_role("button", name="Approve").click()
        await page.get_by_text("Order 7 is refunded.").wait_for()

        await page.reload()

        await page.get_by_text("Order 7 is refunded.").wait_for()
        assert await page.locator("p").all_inner_texts() == ["Refund", "Order 7 is refunded."]
        await browser.close()
