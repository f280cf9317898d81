"""JSON responses, error responses and streams of server-sent events."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress

import msgspec
from aiohttp import web

from sennit.runtime.lowlevel import wait_shielded

from ..errors import ApiError
from ..limits import CLIENT_TIMEOUT

type EventSink = Callable[[bytes], Awaitable[None]]

encode_json = msgspec.json.Encoder().encode

_MAX_BUFFERED_EVENTS = 256
_END_OF_STREAM = b""
_STREAM_RESPONSE = web.RequestKey("stream", web.StreamResponse)
_STREAM_HEADERS = {
    "Content-Type": "text/event-stream; charset=utf-8",
    "Cache-Control": "no-store",
    "X-Accel-Buffering": "no",
}


def create_json_response(value: object) -> web.Response:
    """Return a 200 response whose body is `value` as JSON."""
    return web.Response(body=encode_json(value), content_type="application/json")


def encode_event(value: object) -> bytes:
    """Encode a server-sent event whose data is `value` as JSON."""
    return b"data: %b\n\n" % encode_json(value)


async def send_error(request: web.Request, error: ApiError, body: object) -> web.StreamResponse:
    """Respond with `body` and `error.status`, or send `body` as an open stream's last event."""
    stream: web.StreamResponse | None = request.get(_STREAM_RESPONSE)
    if stream is not None:
        with suppress(ConnectionError):
            await _write_events(request, stream, encode_event(body))
        return stream
    response = create_json_response(body)
    response.set_status(error.status)
    if error.is_retryable:
        response.headers["Retry-After"] = "1"
    else:
        # The adapters have already retried, and a client's retry would repeat every model call.
        response.headers["X-Should-Retry"] = "false"
    if error.status == 401:
        response.headers["WWW-Authenticate"] = "Bearer"
    return response


async def stream_events(
    request: web.Request,
    produce_events: Callable[[EventSink], Awaitable[None]],
    keep_alive_interval: float,
) -> web.StreamResponse:
    """Run `produce_events` in a task, and write the events that it sends to the response.

    Headers are sent with the first write, so an earlier error still sets the status code.
    """
    queue: asyncio.Queue[bytes] = asyncio.Queue(_MAX_BUFFERED_EVENTS)

    async def run_producer() -> Exception | None:
        failure = None
        try:
            await produce_events(queue.put)
        except Exception as error:
            failure = error
        await queue.put(_END_OF_STREAM)
        return failure

    response = web.StreamResponse(headers=_STREAM_HEADERS)
    producer = asyncio.create_task(run_producer())
    try:
        while True:
            events = await _get_event_batch(queue, keep_alive_interval)
            if events[0] != _END_OF_STREAM:
                await _write_events(request, response, b"".join(events))
            if events[-1] == _END_OF_STREAM:
                break
        if (failure := await producer) is not None:
            raise failure
        return response
    finally:
        if producer.cancel():
            await wait_shielded(producer)


async def _get_event_batch(queue: asyncio.Queue[bytes], timeout: float) -> list[bytes]:
    """Return all queued events, or a keep-alive comment if none arrives within `timeout`."""
    try:
        async with asyncio.timeout(timeout):
            first_event = await queue.get()
    except TimeoutError:
        return [b": keep-alive\n\n"]
    return [first_event, *[queue.get_nowait() for _ in range(queue.qsize())]]


async def _write_events(request: web.Request, response: web.StreamResponse, data: bytes) -> None:
    if not response.prepared:
        await response.prepare(request)
        request[_STREAM_RESPONSE] = response
    try:
        async with asyncio.timeout(CLIENT_TIMEOUT):
            await response.write(data)
    except TimeoutError:
        if request.transport is not None:
            request.transport.abort()
        message = f"Writing to the client timed out after {CLIENT_TIMEOUT:g} s."
        raise ConnectionResetError(message) from None
