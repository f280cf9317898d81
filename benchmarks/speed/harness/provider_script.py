"""The fake provider's script. The model name in a request selects the response."""

from functools import cache

from sennit.actors import Message
from sennit.adapters.testing import Received, calls

from ..contenders.fixtures import ANSWER, HISTORY_MARKER, ORDER_STATUS, make_chunks

_TOOL_CALL = calls("order_status", order_id=7)


def create_response(request: Received) -> str | Message:
    """Return the response for the model `plain`, `words-N`, `count` or `tool`."""
    mode, _, chunk_count = request.model.partition("-")
    body = request.body
    if mode == "words":
        return _make_streamed_text(int(chunk_count))
    if mode == "count":  # The job checks this count to detect a subject that truncates history.
        return str(body.count(HISTORY_MARKER.encode()))
    if mode == "tool" and b"order_status" in body and ORDER_STATUS.encode() not in body:
        return _TOOL_CALL
    return ANSWER


@cache
def _make_streamed_text(chunk_count: int) -> str:
    return "".join(make_chunks(chunk_count))
