"""The HTTP server of `FakeProvider`."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from functools import lru_cache
from typing import Self

import msgspec
from aiohttp import web
from msgspec.structs import replace

from sennit.actors.content.messages import Message
from sennit.actors.content.usage import ZERO_USAGE
from sennit.actors.models.model import Reply

from ..scripted import BYTES_PER_TOKEN, Script, convert_to_reply
from .faults import Cut, Fault, Raw, Stall, Status
from .prompt_cache import PromptCache
from .protocols import ServerProtocol, find_protocol
from .request import Received

type ProviderResponse = str | Message | Reply | Fault

_JSON_CONTENT_TYPE = "application/json"
_TRUNCATED_BYTE_COUNT = 20
_convert_to_reply_cached = lru_cache(maxsize=64)(convert_to_reply)


class FakeProvider:
    """A scripted loopback server for OpenAI Chat, OpenAI Responses, Anthropic and Gemini.

    Use it as an async context manager. The request path selects the protocol. Like a real
    provider, it responds with status 400 if tool calls and tool results do not match. An exception
    from the script also results in status 400, and is re-raised when the context manager exits.

    Args:
        *answers: The responses, in order. A function, sync or async, is called with the `Received`
            request and returns the response. If it is the only item, it handles every request.
        repeat: Whether to restart the script after its last response.
        record: Whether to append each request to `requests`.
        delay: Seconds to wait before each response.
        pace: Seconds between stream events. If None, all events are sent in a single write.
        capacity: The maximum number of concurrent requests. Excess requests get status 429.
        retry_after: The `Retry-After` header of the responses to excess requests.
        cache: Whether to simulate Anthropic's prompt cache and report the resulting usage.
        port: The TCP port to listen on. 0 selects an unused port.

    Attributes:
        url: The base URL for `OpenAIChat` and `OpenAIResponses`: `root` followed by `/v1`.
        root: The base URL for `Anthropic` and `Gemini`.
        requests: The recorded requests, in order of arrival.
        count: The number of requests received, whether or not they were recorded.
        active: The number of requests in progress.
        peak: The maximum value that `active` has reached.
        usage: The total usage of all replies, excluding faults.
    """

    url: str
    root: str

    def __init__(
        self,
        *answers: ProviderResponse
        | Callable[[Received], ProviderResponse | Awaitable[ProviderResponse]],
        repeat: bool = False,
        record: bool = True,
        delay: float = 0.0,
        pace: float | None = None,
        capacity: int | None = None,
        retry_after: float | None = None,
        cache: bool = False,
        port: int = 0,
    ) -> None:
        self.requests: list[Received] = []
        self.count = 0
        self.active_request_count = 0
        self.peak = 0
        self.usage = ZERO_USAGE
        self._script = Script(answers, repeat)
        self._record = record
        self._delay = delay
        self._event_interval = pace
        self._capacity = capacity
        self._rate_limit_status = Status(
            429, "Too many concurrent requests.", "rate_limit_exceeded", retry_after
        )
        self._cache = PromptCache() if cache else None
        self._port = port
        self._script_error: Exception | None = None

    async def __aenter__(self) -> Self:
        server = web.Server(self._handle_request, handler_cancellation=True, access_log=None)
        self._runner = web.ServerRunner(server, shutdown_timeout=0.01)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", self._port, backlog=4096).start()
        self.root = f"http://127.0.0.1:{self._runner.addresses[0][1]}"
        self.url = f"{self.root}/v1"
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._runner.cleanup()
        if self._script_error is not None:
            raise self._script_error

    async def _handle_request(self, http_request: web.BaseRequest) -> web.StreamResponse:
        protocol = find_protocol(http_request.path)
        if protocol is None:
            return web.Response(status=404, text=f"No endpoint matches {http_request.path}.")
        body = await http_request.content.read()
        now = asyncio.get_running_loop().time()
        self.count += 1
        try:
            request = Received(protocol, http_request.path_qs, http_request.headers, body, now)
            if self._record:
                self.requests.append(request)
            error_message = request.find_tool_pairing_error()
        except (ValueError, LookupError, TypeError) as error:
            error_message = f"The request is malformed: {error!r}"
        if error_message:
            return _build_error_response(protocol, Status(400, error_message))
        if self._capacity is not None and self.active_request_count >= self._capacity:
            return _build_error_response(protocol, self._rate_limit_status)

        self.active_request_count += 1
        self.peak = max(self.peak, self.active_request_count)
        try:
            result = await self._run_script(request)
            return await self._send_result(http_request, protocol, request.stream, result)
        finally:
            self.active_request_count -= 1

    async def _run_script(self, request: Received) -> Reply | Fault:
        cache = self._cache if request.protocol == "anthropic" else None
        try:
            lookup = cache.look_up_request(request.json, request.time) if cache else None
        except ValueError as error:
            return Status(400, str(error))
        try:
            result: ProviderResponse = await self._script.get_next_response(request)
            if not isinstance(result, Status | Stall | Cut | Raw):
                result = _convert_to_reply_cached(result, len(request.body) // BYTES_PER_TOKEN)
        except Exception as error:
            self._script_error = self._script_error or error
            return Status(400, f"The fake provider's script failed: {error!r}")
        if self._delay:
            await asyncio.sleep(self._delay)
        if not isinstance(result, Reply):
            return result
        if cache and lookup:
            cache.store_entries(lookup, asyncio.get_running_loop().time())
            usage = replace(
                result.usage,
                in_tokens=lookup.input_tokens,
                cached_tokens=lookup.read_tokens,
                cache_write_tokens=lookup.write_tokens,
            )
            result = replace(result, usage=usage)
        self.usage += result.usage
        return result

    async def _send_result(
        self,
        http_request: web.BaseRequest,
        protocol: ServerProtocol,
        stream: bool,
        result: Reply | Fault,
    ) -> web.StreamResponse:
        match result:
            case Reply() if not stream:
                body = _encode_body(protocol, result)
                return web.Response(body=body, content_type=_JSON_CONTENT_TYPE)
            case Reply() if self._event_interval is None:
                response = await self._send_raw(http_request, Raw(()))
                if http_request.transport is not None:
                    http_request.transport.write(_encode_chunked_stream(protocol, result))
                return response
            case Reply():
                return await self._send_raw(http_request, Raw(_encode_events(protocol, result)))
            case Status():
                return _build_error_response(protocol, result)
            case Raw():
                return await self._send_raw(http_request, result)
            case Stall():
                return await asyncio.Future[web.StreamResponse]()
        response = await self._send_raw(http_request, _encode_truncated(protocol, stream, result))
        if result.then == "stall":
            await asyncio.Future()
        if result.then == "drop" and http_request.transport is not None:
            http_request.transport.close()
        return response

    async def _send_raw(self, http_request: web.BaseRequest, raw: Raw) -> web.StreamResponse:
        headers = {"Content-Type": raw.content_type, **raw.headers}
        response = web.StreamResponse(status=raw.status, headers=headers)
        body = raw.body.encode() if isinstance(raw.body, str) else raw.body
        try:
            await response.prepare(http_request)
            if isinstance(body, bytes):
                await response.write(body)
                return response
            for chunk in body:
                await response.write(chunk)
                await asyncio.sleep(self._event_interval or 0)
                # A client on this event loop needs a second iteration to read the chunk separately.
                await asyncio.sleep(0)
        except ConnectionError:
            pass  # The client may disconnect at any time.
        return response


@lru_cache(maxsize=64)
def _encode_body(protocol: ServerProtocol, reply: Reply) -> bytes:
    return msgspec.json.encode(protocol.build_response(reply))


@lru_cache(maxsize=64)
def _encode_events(protocol: ServerProtocol, reply: Reply) -> Sequence[bytes]:
    events = (*protocol.iter_text_events(reply), *protocol.iter_final_events(reply))
    return [protocol.encode_event(event) for event in events]


@lru_cache(maxsize=64)
def _encode_chunked_stream(protocol: ServerProtocol, reply: Reply) -> bytes:
    """Encode each event as one HTTP chunk, as providers do, and join them for a single write."""
    events = _encode_events(protocol, reply)
    return b"".join(b"%x\r\n%b\r\n" % (len(event), event) for event in events)


def _encode_truncated(protocol: ServerProtocol, stream: bool, fault: Cut) -> Raw:
    reply = convert_to_reply(fault.text, 0)
    error = protocol.build_error(500, "The fake provider failed during the response.", None)
    if stream:
        events = [*protocol.iter_text_events(reply), *([error] if fault.then == "error" else [])]
        return Raw([protocol.encode_event(event) for event in events])
    if fault.then == "error":
        body = msgspec.json.encode(error)
    else:
        body = _encode_body(protocol, reply)[:-_TRUNCATED_BYTE_COUNT]
    return Raw([body], content_type=_JSON_CONTENT_TYPE)


def _build_error_response(protocol: ServerProtocol, fault: Status) -> web.Response:
    retry_header = {} if fault.retry_after is None else {"Retry-After": str(fault.retry_after)}
    body = msgspec.json.encode(protocol.build_error(fault.status, fault.message, fault.code))
    headers = {"Content-Type": _JSON_CONTENT_TYPE, **retry_header, **fault.headers}
    return web.Response(status=fault.status, body=body, headers=headers)
