"""The support chat on aiohttp.

Usage: python aiohttp_app.py [PORT]
"""

import json
import sys
from collections.abc import AsyncIterator
from contextlib import aclosing

import shop
from aiohttp import web

from sennit.actors import UnknownApproval
from sennit.runtime import Ref, Runtime

RUNTIME_KEY = web.AppKey("runtime", Runtime)
routes = web.RouteTableDef()


async def manage_runtime(app: web.Application) -> AsyncIterator[None]:
    """Keep one `Runtime` open for the lifetime of the application."""
    async with Runtime(store=shop.STORE) as app[RUNTIME_KEY]:
        yield


def get_agent(request: web.Request) -> Ref[shop.Support]:
    """Return the agent of the user that the `user` cookie identifies."""
    if not (user := request.cookies.get("user")):
        raise web.HTTPUnauthorized
    return request.app[RUNTIME_KEY].get(shop.Support, user)


@routes.get("/")
async def get_index(request: web.Request) -> web.Response:
    """Serve the chat page, and set the `user` cookie if it is missing."""
    headers = shop.create_cookie_headers(request.cookies.get("user"))
    return web.Response(text=shop.INDEX_HTML, content_type="text/html", headers=headers)


@routes.post("/chat")
async def post_chat(request: web.Request) -> web.StreamResponse:
    """Run one turn and stream its events as server-sent events."""
    agent, body = get_agent(request), await request.json()
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(request)
    async with aclosing(shop.stream_turn(agent, body["text"], body["id"])) as events:
        async for event in events:
            await response.write(f"data: {json.dumps(event)}\n\n".encode())
    return response


@routes.get("/history")
async def get_history(request: web.Request) -> web.Response:
    """Return the user's messages and pending approvals."""
    return web.json_response(await shop.get_history(get_agent(request)))


@routes.post("/approvals/{id}")
async def post_approval(request: web.Request) -> web.Response:
    """Approve or deny a tool call. Respond with 409 if the approval is not pending."""
    approved = (await request.json())["approved"] is True
    try:
        await shop.resolve_approval(get_agent(request), request.match_info["id"], approved)
    except UnknownApproval as error:
        raise web.HTTPConflict(text=str(error)) from None
    return web.Response(status=204)


if __name__ == "__main__":
    app = web.Application()
    app.cleanup_ctx.append(manage_runtime)
    app.add_routes(routes)
    web.run_app(
        app,
        host="127.0.0.1",
        port=int(sys.argv[1]) if sys.argv[1:] else 8000,
        handler_cancellation=True,  # Cancel the turn when its client disconnects.
        shutdown_timeout=shop.SHUTDOWN_TIMEOUT / 2,  # aiohttp applies the timeout twice.
    )
