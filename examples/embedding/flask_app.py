"""The support chat on Flask.

Usage: flask --app flask_app run --port 8000
"""

import json

import shop
from flask import Flask, Response, abort, request

from sennit.actors import UnknownApproval
from sennit.adapters import Portal
from sennit.runtime import Ref, Runtime

app = Flask(__name__)
portal = Portal(Runtime(store=shop.STORE, stop_timeout=shop.SHUTDOWN_TIMEOUT))


def get_agent() -> Ref[shop.Support]:
    """Return the agent of the user that the `user` cookie identifies."""
    return portal.get(shop.Support, request.cookies.get("user") or abort(401))


@app.get("/")
def get_index() -> Response:
    """Serve the chat page, and set the `user` cookie if it is missing."""
    headers = shop.create_cookie_headers(request.cookies.get("user"))
    return Response(shop.INDEX_HTML, headers=headers)


@app.post("/chat")
def post_chat() -> Response:
    """Run one turn and stream its events as server-sent events."""
    events = portal.iterate(shop.stream_turn(get_agent(), request.json["text"], request.json["id"]))
    lines = (f"data: {json.dumps(event)}\n\n" for event in events)
    response = Response(lines, content_type="text/event-stream")
    response.call_on_close(events.close)
    return response


@app.get("/history")
def get_history() -> dict[str, object]:
    """Return the user's messages and pending approvals."""
    return portal.run(shop.get_history(get_agent()))


@app.post("/approvals/<id>")
def post_approval(id: str) -> Response:
    """Approve or deny a tool call. Respond with 409 if the approval is not pending."""
    try:
        portal.run(shop.resolve_approval(get_agent(), id, request.json["approved"] is True))
    except UnknownApproval as error:
        abort(409, str(error))
    return Response(status=204)
