"""The support chat on FastAPI.

Usage: uvicorn fastapi_app:app --workers 2 --timeout-graceful-shutdown 20
"""

from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from typing import Annotated, Any

import shop
from fastapi import Body, Cookie, Depends, FastAPI, HTTPException, Request
from fastapi.responses import HTMLResponse
from fastapi.sse import EventSourceResponse

from sennit.actors import UnknownApproval
from sennit.runtime import Ref, Runtime


@asynccontextmanager
async def manage_runtime(_: FastAPI) -> AsyncIterator[dict[str, Runtime]]:
    """Keep one `Runtime` open for the lifetime of the application."""
    async with Runtime(store=shop.STORE) as runtime:
        yield {"runtime": runtime}


app = FastAPI(lifespan=manage_runtime)


# Declared `async` because FastAPI runs synchronous dependencies in a thread pool.
async def get_agent(request: Request, user: Annotated[str, Cookie()]) -> Ref[shop.Support]:
    """Return the agent of the user that the `user` cookie identifies."""
    runtime: Runtime = request.state.runtime
    return runtime.get(shop.Support, user)


CurrentAgent = Annotated[Ref[shop.Support], Depends(get_agent)]


@app.get("/")
async def get_index(user: Annotated[str | None, Cookie()] = None) -> HTMLResponse:
    """Serve the chat page, and set the `user` cookie if it is missing."""
    return HTMLResponse(shop.INDEX_HTML, headers=shop.create_cookie_headers(user))


@app.post("/chat", response_class=EventSourceResponse)
async def post_chat(
    agent: CurrentAgent, text: Annotated[str, Body()], id: Annotated[str, Body()]
) -> AsyncIterator[dict[str, Any]]:
    """Run one turn and stream its events as server-sent events."""
    async with aclosing(shop.stream_turn(agent, text, id)) as events:
        async for event in events:
            yield event


@app.get("/history")
async def get_history(agent: CurrentAgent) -> dict[str, Any]:
    """Return the user's messages and pending approvals."""
    return await shop.get_history(agent)


@app.post("/approvals/{id}", status_code=204)
async def post_approval(
    agent: CurrentAgent, id: str, approved: Annotated[bool, Body(embed=True)]
) -> None:
    """Approve or deny a tool call. Respond with 409 if the approval is not pending."""
    try:
        await shop.resolve_approval(agent, id, approved)
    except UnknownApproval as error:
        raise HTTPException(409, str(error)) from None
