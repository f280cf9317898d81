import asyncio
import gc
import json
import sys

import psutil
import pytest

from sennit.adapters import OpenAIChat
from sennit.adapters.testing import Cut, FakeProvider

STREAM_COUNT = 500
REQUEST_BODY = json.dumps(
    {"model": "m", "stream": True, "messages": [{"role": "user", "content": "Hi"}]}
)
RAW_REQUEST = (
    "POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
    f"Content-Length: {len(REQUEST_BODY)}\r\n\r\n{REQUEST_BODY}"
).encode()


@pytest.fixture
def raised_file_limit():
    resource = pytest.importorskip("resource")
    original_limits = soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft_limit, 5 * STREAM_COUNT), hard_limit))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, original_limits)


async def wait_until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.02)


def count_tasks_and_fds():
    return len(asyncio.all_tasks()), psutil.Process().num_fds()


def count_allocated_blocks():
    gc.collect()
    return sys.getallocatedblocks()


async def test_closed_streams_cancel_their_calls_without_leaks(start_server, raised_file_limit):
    async with FakeProvider(Cut("So far", then="stall"), repeat=True, record=False) as provider:
        server = await start_server(
            m=OpenAIChat("x", base_url=provider.url, concurrency=STREAM_COUNT)
        )

        async def open_stream():
            reader, writer = await asyncio.open_connection(*server.url[7:].split(":"))
            writer.write(RAW_REQUEST)
            await reader.readuntil(b" far")
            return writer

        async def close_streams(writers, remaining_count):
            while len(writers) > remaining_count:
                writers.pop().close()
            await wait_until(lambda: provider.active_request_count == remaining_count)

        idle_counts = count_tasks_and_fds()
        await close_streams([await open_stream()], 0)  # Warm up lazy imports and caches.
        await wait_until(lambda: count_tasks_and_fds() == idle_counts)
        baseline_blocks = count_allocated_blocks()

        writers = await asyncio.gather(*(open_stream() for _ in range(STREAM_COUNT)))
        assert provider.active_request_count == STREAM_COUNT
        stream_blocks = count_allocated_blocks() - baseline_blocks
        task_count, fd_count = count_tasks_and_fds()

        await close_streams(writers, STREAM_COUNT // 2)
        expected_counts = (task_count + idle_counts[0]) // 2, (fd_count + idle_counts[1]) // 2
        await wait_until(lambda: count_tasks_and_fds() == expected_counts)

        await close_streams(writers, 0)
        await wait_until(lambda: count_tasks_and_fds() == idle_counts)
        # The event loop frees cancelled timers lazily, so the block count needs time to fall.
        await wait_until(lambda: count_allocated_blocks() - baseline_blocks < 0.02 * stream_blocks)
        assert provider.count == STREAM_COUNT + 1
