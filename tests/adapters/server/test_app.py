import asyncio

import aiohttp
import pytest
from aiohttp import web

from sennit.adapters.server import Limits, listen, make_app

REQUEST_BODY = {"model": "m", "messages": [{"role": "user", "content": "Hi"}]}


async def test_subapp_handles_only_its_prefix_and_cancels_on_disconnect(exit_stack, blocking_model):
    parent_app = web.Application()
    parent_app.add_subapp("/llm", make_app({"m": blocking_model}))
    await (runner := web.AppRunner(parent_app)).setup()
    exit_stack.push_async_callback(runner.cleanup)
    await web.TCPSite(runner, "127.0.0.1", 0).start()

    async with aiohttp.ClientSession(f"http://127.0.0.1:{runner.addresses[0][1]}") as session:
        async with session.get("/llm/v1/models", headers={"Origin": "null"}) as response:
            assert response.status == 403
        async with session.get("/other", headers={"Origin": "null"}) as response:
            assert response.status == 404
        request_task = asyncio.ensure_future(
            session.post("/llm/v1/chat/completions", json=REQUEST_BODY)
        )
        await blocking_model.started.acquire()
        request_task.cancel()
        await asyncio.wait_for(blocking_model.cancelled.wait(), 10)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("finishes_in_time", [True, False])
async def test_shutdown_drains_request_or_reports_shutting_down(
    rt, blocking_model, finishes_in_time, stream
):
    async def post_completion(url):
        body = REQUEST_BODY | {"stream": stream}
        async with aiohttp.request("POST", f"{url}/v1/chat/completions", json=body) as response:
            return await response.text()

    async def unblock_model(_):
        blocking_model.unblocked.set()

    app = make_app({"m": blocking_model}, limits=Limits(drain=30 if finishes_in_time else 0.01))
    if finishes_in_time:
        app.on_shutdown.insert(0, unblock_model)
    async with listen(app) as url:
        request_task = asyncio.create_task(post_completion(url))
        await blocking_model.started.acquire()

    assert ('"stop"' if finishes_in_time else "shutting_down") in await request_task
    assert blocking_model.cancelled.is_set() is not finishes_in_time
