"""One MCP client session, from connect to disconnect.

This module imports the optional MCP SDK, so import it lazily.
"""

import asyncio
import math
import os
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from typing import IO, Any, TextIO, cast, override

import anyio
import httpx2
from anyio.abc import ObjectReceiveStream
from mcp import Client, StdioServerParameters
from mcp.client.stdio import stdio_client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.exceptions import ConnectionClosedError

from sennit.runtime import Runtime

from .server_config import MCPError, ServerConfig

_MAX_SSE_EVENT_BYTES = 32 << 20
_MAX_STDERR_BYTES = 1 << 20
_STDERR_TAIL_LENGTH = 400
_OUTCOME_UNKNOWN = "The outcome is unknown."


class Session:
    """Runs an SDK client in a dedicated task, because its cancel scopes are bound to one task."""

    def __init__(self, config: ServerConfig) -> None:
        self._config = config
        self._client: Client | None = None
        self._failure_reason = "The session was closed."
        self._server_diagnostic = ""
        """The last HTTP error status, or the tail of the server's standard error."""
        self._stderr_file: IO[bytes] | None = None
        self._connect_finished = asyncio.Event()
        self._close_requested = asyncio.Event()
        self._cancel_scope = anyio.CancelScope(deadline=anyio.current_time() + config.timeout)
        self._task = asyncio.Task(self._run_client(), context=Runtime.current().context.copy())

    @property
    def is_closing(self) -> bool:
        """Whether the session is closing or closed."""
        return self._close_requested.is_set()

    async def wait_for_client(self) -> Client:
        """Return the client once it has connected, or raise `MCPError` if connecting failed."""
        await self._connect_finished.wait()
        if self._client is None:
            raise self._build_error(
                f"could not be reached. {self._failure_reason} {self._server_diagnostic}"
            )
        return self._client

    async def send_request[T](self, operation: Callable[[Client], Awaitable[T]]) -> T:
        """Run `operation` with the configured timeout, and convert any failure to `MCPError`."""
        client = await self.wait_for_client()
        stderr_file, timeout = self._stderr_file, self._config.timeout
        if stderr_file is not None and stderr_file.seek(0, os.SEEK_END) > _MAX_STDERR_BYTES:
            stderr_file.truncate(0)
        try:
            with anyio.fail_after(timeout):
                return await operation(client)
        except TimeoutError:
            raise self._build_error(
                f"timed out: no answer in {timeout:g} s. {_OUTCOME_UNKNOWN}"
            ) from None
        except ConnectionClosedError as error:
            raise self._build_error(
                f"disconnected before responding. {_OUTCOME_UNKNOWN}"
            ) from error
        except Exception as error:
            raise self._build_error(f"failed: {_format_cause(error)}") from error

    def request_close(self) -> None:
        """Start closing the session, without waiting."""
        self._close_requested.set()

    async def aclose(self) -> None:
        """Close the session, cancelling a connection attempt that is in progress."""
        self.request_close()
        if self._client is None:
            self._cancel_scope.cancel()
        await asyncio.wait([self._task])

    async def _run_client(self) -> None:
        try:
            with self._cancel_scope:
                async with Client(self._open_transport(), cache=None) as client:
                    self._cancel_scope.deadline = math.inf
                    self._client = client
                    self._connect_finished.set()
                    await self._close_requested.wait()
            if self._cancel_scope.cancelled_caught:
                timeout = self._config.timeout
                self._failure_reason = f"Connecting timed out: no answer in {timeout:g} s."
        except Exception as error:
            self._failure_reason = _format_cause(error)
        finally:
            self.request_close()
            self._connect_finished.set()

    @asynccontextmanager
    async def _open_transport(self) -> AsyncIterator[tuple[Any, Any]]:
        async with AsyncExitStack() as stack:
            if self._config.command:
                transport = self._create_stdio_transport(stack)
            else:
                transport = self._create_http_transport(stack)
            read_stream, write_stream = await stack.enter_async_context(transport)
            yield _CloseDetectingStream(read_stream, self.request_close), write_stream

    def _create_stdio_transport(self, stack: AsyncExitStack) -> Any:
        program, *arguments = self._config.command
        # `stack` closes the file, which the linter does not detect.
        self._stderr_file = stack.enter_context(tempfile.TemporaryFile("a+b"))  # noqa: SIM115
        stack.callback(self._record_stderr_tail, self._stderr_file)
        parameters = StdioServerParameters(
            command=program, args=arguments, env=dict(self._config.env), cwd=self._config.cwd
        )
        return stdio_client(parameters, cast(TextIO, self._stderr_file))

    def _record_stderr_tail(self, stderr_file: IO[bytes]) -> None:
        self._stderr_file = None
        stderr_file.seek(max(stderr_file.seek(0, os.SEEK_END) - _MAX_STDERR_BYTES, 0))
        if text := self._config.redact_text(stderr_file.read().decode(errors="replace")).strip():
            self._server_diagnostic = f"Its standard error ends with: {text[-_STDERR_TAIL_LENGTH:]}"

    def _create_http_transport(self, stack: AsyncExitStack) -> Any:
        http_client = httpx2.AsyncClient(
            headers=dict(self._config.headers),
            # No read timeout, because `send_request` applies a timeout to each request.
            timeout=httpx2.Timeout(self._config.timeout, read=None),
            event_hooks={"response": [self._record_http_status]},
        )
        stack.push_async_callback(http_client.aclose)
        return streamable_http_client(
            self._config.url,
            http_client=http_client,
            max_sse_event_size=_MAX_SSE_EVENT_BYTES,
            # By default, a network error in one request would abort all other requests.
            keep_open_on_network_error=True,
        )

    async def _record_http_status(self, response: httpx2.Response) -> None:
        status = f"The response status was HTTP {response.status_code} {response.reason_phrase}."
        self._server_diagnostic = status if response.is_error else ""

    def _build_error(self, description: str) -> MCPError:
        message = f"The {self._config} {self._config.redact_text(description)}"
        return MCPError(" ".join(message.split()))


class _CloseDetectingStream(ObjectReceiveStream[Any]):
    """Calls `on_close` at end of stream, so that an idle server's exit does not fail a call."""

    def __init__(self, stream: ObjectReceiveStream[Any], on_close: Callable[[], None]) -> None:
        self._stream = stream
        self._on_close = on_close

    @override
    async def receive(self) -> Any:
        try:
            return await self._stream.receive()
        except anyio.EndOfStream, anyio.ClosedResourceError:
            self._on_close()
            raise

    @override
    async def aclose(self) -> None:
        await self._stream.aclose()


def _format_cause(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, ConnectionClosedError) and error.__cause__ is not None:
        error = error.__cause__
    return f"{str(error).rstrip('.') or type(error).__name__}."
