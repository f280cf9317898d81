"""Repeated POST requests to one URL, using aiohttp's connector, writer and parser directly.

`ClientSession.post` rebuilds the request on every call, and sets up redirects, cookies, timers and
a task for the body. That would be a third of a model call's CPU time, and none of it is needed.
The internals used here change in aiohttp 4, hence the upper bound on that dependency.
"""

import asyncio

import aiohttp
from aiohttp.connector import Connection
from aiohttp.http import StreamWriter
from msgspec import Struct
from multidict import CIMultiDict, CIMultiDictProxy
from yarl import URL

CONNECT_TIMEOUT = 15.0
# No other timeout is needed: the connector never queues, and the watchdog times the response.
_CLIENT_TIMEOUT = aiohttp.ClientTimeout(total=None, sock_connect=CONNECT_TIMEOUT)
_READ_BUFFER_SIZE = 2**18


class Response(Struct):
    """An HTTP response whose body has not been read."""

    status: int
    headers: CIMultiDictProxy[str]
    content: aiohttp.StreamReader
    connection: Connection
    """Returns to the pool at the end of `content`. Closing it before then disconnects."""


class PreparedRequest:
    """A request line and headers that are built once and sent with many bodies."""

    def __init__(self, url: URL, headers: CIMultiDict[str], proxy_url: URL | None) -> None:
        self._url = url
        self._headers = headers
        self._proxy_url = proxy_url
        self._request: aiohttp.ClientRequest | None = None
        use_absolute_form = proxy_url is not None and url.scheme == "http"
        target = url.with_user(None) if use_absolute_form else url.raw_path_qs
        self._request_line = f"POST {target} HTTP/1.1"

    async def post_body(
        self, connector: aiohttp.BaseConnector, body: bytes, loop: asyncio.AbstractEventLoop
    ) -> Response:
        """Send `body` and wait for the response headers. Socket errors become `ClientError`."""
        if (request := self._request) is None:
            request = self._request = aiohttp.ClientRequest(
                "POST", self._url, headers=self._headers, proxy=self._proxy_url, loop=loop
            )
        connection = None
        try:
            connection = await connector.connect(request, [], _CLIENT_TIMEOUT)
            protocol, transport = connection.protocol, connection.transport
            if protocol is None or transport is None:
                raise aiohttp.ServerDisconnectedError
            protocol.set_response_params(read_until_eof=True, read_bufsize=_READ_BUFFER_SIZE)
            headers = request.headers.copy()
            headers["Content-Length"] = str(len(body))
            writer = StreamWriter(protocol, loop)
            await writer.write_headers(self._request_line, headers)
            # Do not drain: the server may reject the request before it has read the entire body.
            await writer.write(body, drain=False)
            message, content = await protocol.read()
            while 100 <= message.code < 200:
                message, content = await protocol.read()
        except BaseException as error:
            if connection is not None:
                connection.close()
            elif isinstance(error, TimeoutError):
                raise aiohttp.ConnectionTimeoutError from error
            if isinstance(error, OSError) and not isinstance(error, aiohttp.ClientError):
                raise aiohttp.ClientOSError(*error.args) from error
            raise
        # Unsent bytes of `body` would corrupt the next request on a reused connection.
        if not transport.get_write_buffer_size():
            content.on_eof(connection.release)
        return Response(message.code, message.headers, content, connection)
