"""Builders of raw HTTP responses for `FakeProvider`."""

import json

from sennit.adapters.testing import Raw


def encode_chat_event(text, finish_reason=None):
    """Encode one Chat Completions text delta as a server-sent event."""
    choice = {"delta": {"content": text}, "finish_reason": finish_reason}
    return b"data: %b\n\n" % json.dumps({"choices": [choice]}, ensure_ascii=False).encode()


def build_stream_response(*events):
    """Return a streaming response with one server-sent event for each JSON value."""
    return Raw("".join(f"data: {json.dumps(event)}\n\n" for event in events))


def build_json_response(body):
    """Return a non-streaming response with status 200."""
    return Raw(json.dumps(body), content_type="application/json")


def build_google_quota_error(*details):
    """Return a 429 response in Google's error format."""
    body = {"error": {"code": 429, "message": "You exceeded your quota.", "details": details}}
    return Raw(json.dumps(body), 429)
