"""One attempt of a model call: an HTTP request and the decoding of its response."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

import aiohttp

from sennit.actors.content.messages import Message
from sennit.actors.errors import BadRequest, BrokenReply, ModelTimeout, Unavailable
from sennit.actors.models.model import Stop, TextSink

from ..errors import MAX_ERROR_BODY_SIZE, AttemptError, parse_error_response, parse_inline_error
from ..protocols.base import ResponseDecoder
from ..transport.http import CONNECT_TIMEOUT
from ..transport.sse import EventParser
from ..transport.timeouts import InactivityTimeout
from .endpoint import Endpoint, ResolvedProviderConfig

MAX_STREAM_SIZE = 256 * 2**20
MAX_BODY_SIZE = 16 * 2**20
_EOF_TIMEOUT = 0.25
_KEEP_ALIVE_MARKERS = (b'"ping"', b'"keepalive"')
# The exceptions that a decoder raises for malformed JSON or an unexpected structure.
_DECODE_ERRORS = (ValueError, LookupError, TypeError, AttributeError, RecursionError)


class Attempt:
    """Sends one request body, and passes the response to a decoder."""

    def __init__(
        self, endpoint: Endpoint, config: ResolvedProviderConfig, decoder: ResponseDecoder
    ) -> None:
        self.decoder = decoder
        self.accepted = False
        """Whether the provider accepted the request, and therefore may bill for it."""
        self.text_delivered = False
        """Whether `on_text` has been called."""
        self._endpoint = endpoint
        self._config = config

    async def send_request(
        self,
        body: bytes,
        stream: bool,
        on_text: TextSink | None,
        on_response_start: Callable[[], None] | None,
    ) -> tuple[Message, Stop]:
        """Post `body`, and return the reply's message and stop reason.

        Args:
            body: The encoded request.
            stream: Whether `body` requests a streaming response.
            on_text: Awaited with each text delta. Its exceptions propagate unchanged.
            on_response_start: Called after the first event, or a non-streaming body, is decoded.

        Raises:
            AttemptError: The request failed or timed out, or the response is invalid.
        """
        config, endpoint = self._config, self._endpoint
        timeout = endpoint.watchdog.start_timeout(config.timeout)
        response = None
        try:
            http_request = config.streaming_request if stream else config.non_streaming_request
            response = await http_request.post_body(endpoint.connector, body, endpoint.loop)
            content = response.content
            if response.status >= 300:
                error_body = await _read_body(content, MAX_ERROR_BODY_SIZE)
                raise parse_error_response(response.status, response.headers, error_body)
            self.accepted = True
            endpoint.limiter.record_acceptance()
            if stream or "event-stream" in response.headers.get("Content-Type", ""):
                await self._read_events(content, timeout, on_text, on_response_start)
            else:
                if content.is_eof():
                    self._decode_body(content.read_nowait())
                else:
                    self._decode_body(await _read_body(content, MAX_BODY_SIZE))
                if on_response_start is not None:
                    on_response_start()
        except asyncio.CancelledError:
            if not timeout.consume_cancellation():
                raise
            self.accepted = True
            message = f"no response data within the adapter's timeout of {config.timeout:g} s"
            raise AttemptError(ModelTimeout, message) from None
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError) as error:
            if timeout.last_activity is None:
                raise  # The timeout is suspended, so `on_text` raised this error.
            raise self._convert_http_error(error) from None
        finally:
            endpoint.watchdog.timeouts.discard(timeout)
            if response is not None:
                # If the response is incomplete, disconnecting makes the provider stop generating.
                response.connection.close()
        try:
            return self.decoder.finish_reply()
        except _DECODE_ERRORS as error:
            raise AttemptError(BrokenReply, f"the response cannot be read ({error!r})") from None

    def _decode_body(self, body: bytes) -> None:
        if len(body) > MAX_BODY_SIZE:
            message = f"the response body exceeds the limit of {MAX_BODY_SIZE >> 20} MiB"
            raise AttemptError(BrokenReply, message)
        try:
            self.decoder.decode_body(body)
        except _DECODE_ERRORS as error:
            raise _convert_decode_error(error, body) from None

    async def _read_events(
        self,
        content: aiohttp.StreamReader,
        timeout: InactivityTimeout,
        on_text: TextSink | None,
        on_response_start: Callable[[], None] | None,
    ) -> None:
        decoder, parser = self.decoder, EventParser()
        decode_event, get_time = decoder.decode_event, self._endpoint.loop.time
        stream_size, at_eof, started, text = 0, False, False, None
        while not (at_eof or decoder.done):
            chunk = await content.readany()
            at_eof = not chunk
            if (stream_size := stream_size + len(chunk)) > MAX_STREAM_SIZE:
                message = f"the response stream exceeds the limit of {MAX_STREAM_SIZE >> 20} MiB"
                raise AttemptError(BrokenReply, message)
            if not (events := parser.flush_events() if at_eof else parser.parse_chunk(chunk)):
                continue
            # Suspend the timeout, so that time spent in `on_text` does not count against it.
            last_activity, timeout.last_activity = timeout.last_activity, None
            for event in events:
                try:
                    text = decode_event(event)
                except _DECODE_ERRORS as error:
                    # If the final event is truncated, `finish_reply` reports an incomplete reply.
                    if at_eof or event.isspace():
                        continue
                    raise _convert_decode_error(error, event) from None
                if not started:
                    started = True
                    if on_response_start is not None:
                        on_response_start()
                if text and on_text is not None:
                    self.text_delivered = True
                    await on_text(text)
            is_idle = not text and _are_keep_alive_events(events)
            timeout.last_activity = last_activity if is_idle else get_time()

        if at_eof and parser.unparsed_lines and not decoder.done:
            unparsed_body = b"\n".join(parser.unparsed_lines)
            if not started:
                self._decode_body(unparsed_body)
            elif b'"error"' in unparsed_body:
                raise parse_inline_error(unparsed_body)
        elif not content.at_eof():
            # The connection is reusable only after EOF, which normally follows the final event.
            with suppress(TimeoutError, aiohttp.ClientError):
                async with asyncio.timeout(min(_EOF_TIMEOUT, self._config.timeout / 2)):
                    await content.readany()

    def _convert_http_error(self, error: Exception) -> AttemptError:
        if isinstance(error, aiohttp.ConnectionTimeoutError):
            message = f"the connection attempt timed out (limit: {CONNECT_TIMEOUT:g} s)"
            return AttemptError(ModelTimeout, message, retryable=True)
        cause = str(error) or type(error).__name__
        if self.accepted:
            message = f"the connection failed during the response: {cause}"
            return AttemptError(BrokenReply, message, retryable=True)
        if isinstance(error, aiohttp.InvalidURL):
            return AttemptError(BadRequest, f"invalid URL: {cause}")
        is_tls_error = isinstance(error, aiohttp.ClientSSLError)
        return AttemptError(Unavailable, cause, retryable=not is_tls_error)


async def _read_body(content: aiohttp.StreamReader, max_size: int) -> bytes:
    """Read until EOF, or until the result is longer than `max_size`."""
    first_chunk = await content.readany()
    if content.at_eof():
        return first_chunk
    body = bytearray(first_chunk)
    while len(body) <= max_size and (chunk := await content.readany()):
        body += chunk
    return bytes(body)


def _are_keep_alive_events(events: list[bytes]) -> bool:
    return all(
        len(event) < 64 and any(map(event.__contains__, _KEEP_ALIVE_MARKERS)) for event in events
    )


def _convert_decode_error(error: Exception, data: bytes) -> AttemptError:
    excerpt = data[:1000].decode(errors="replace")
    return AttemptError(BrokenReply, f"the response cannot be read ({error}). Data: {excerpt}")
