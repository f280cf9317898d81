"""The host-side client of the engine process.

mistral.rs holds the GIL while it loads a model, so it would block the host's event loop even from
another thread. A separate process also isolates the host from the engine's logs and crashes.
"""

import asyncio
import itertools
import os
import sys
from contextlib import suppress
from time import perf_counter
from typing import cast, override

import msgspec
from msgspec.structs import replace

from sennit.actors import BadRequest, ModelTimeout, Reply, TextSink, errors
from sennit.actors.content.usage import UNREPORTED_USAGE

from ..util.extras import MissingExtra
from .protocol import (
    LOAD_REQUEST_ID,
    EngineCommand,
    EngineEvent,
    EngineSettings,
    GenerationRequest,
    RequestCompleted,
    RequestFailed,
    TextChunk,
    encode_line,
)

# Without a spin limit, the engine's threads busy-wait at barriers, which is very slow when the
# host process competes for a CPU core.
_DEFAULT_ENV = {"CANDLE_BARRIER_POOL_SPIN_LIMIT": "100", "NO_COLOR": "1"}
_STDERR_TAIL_BYTES = 400
_decode_event = msgspec.json.Decoder(EngineEvent).decode


class Engine:
    """The runtime resource for one model. If its process exits, the next call restarts it."""

    def __init__(self, settings: EngineSettings) -> None:
        self._settings = settings
        self._concurrency_limit = asyncio.Semaphore(settings.concurrency)
        self._start_lock = asyncio.Lock()
        self._process: _EngineProcess | None = None

    async def generate_reply(
        self, request: GenerationRequest, on_text: TextSink | None, timeout: float
    ) -> Reply:
        """Generate a reply. The time spent loading the model counts towards `Reply.queued`."""
        start_time = perf_counter()
        process = await self._ensure_process()
        await process.load_finished.wait()
        async with self._concurrency_limit:
            queued = perf_counter() - start_time
            return replace(await process.generate_reply(request, on_text, timeout), queued=queued)

    async def aclose(self) -> None:
        """Kill the engine process, if there is one, and wait for it to exit."""
        if self._process is not None:
            await self._process.aclose()

    async def _ensure_process(self) -> _EngineProcess:
        async with self._start_lock:
            if self._process is None or self._process.failure is not None:
                await self.aclose()
                _, self._process = await asyncio.get_running_loop().subprocess_exec(
                    lambda: _EngineProcess(self._settings),
                    *(sys.executable, "-P", "-m", f"{__package__}.worker"),
                    msgspec.json.encode(self._settings).decode(),
                    "terminal" if sys.stderr and sys.stderr.isatty() else "file",
                    env={**_DEFAULT_ENV, **os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
                    start_new_session=True,  # Only the host process should receive SIGINT.
                )
            return self._process


class _EngineProcess(asyncio.SubprocessProtocol):
    """Multiplexes requests over the pipes of one engine process."""

    def __init__(self, settings: EngineSettings) -> None:
        self.load_finished = asyncio.Event()
        """Set when the model has loaded, or when `failure` is set."""
        self.failure: RequestFailed | None = None
        self._settings = settings
        self._exited = asyncio.Event()
        self._request_ids = itertools.count(LOAD_REQUEST_ID + 1)
        self._event_queues: dict[int, asyncio.Queue[EngineEvent]] = {}
        self._stdout_buffer = b""
        self._stderr_tail = b""

    async def generate_reply(
        self, request: GenerationRequest, on_text: TextSink | None, timeout: float
    ) -> Reply:
        """Send `request` and collect its reply. An early exit cancels the request in the engine."""
        if self.failure is not None:
            raise _build_error(self.failure, [])
        request_id = next(self._request_ids)
        self._send_command(EngineCommand(request_id, request))
        queue = self._event_queues[request_id] = asyncio.Queue()
        chunks: list[str] = []
        try:
            while isinstance(event := await self._receive_event(queue, timeout, chunks), TextChunk):
                if event.text:
                    chunks.append(event.text)
                    if on_text is not None:
                        await on_text(event.text)
        finally:
            if self._event_queues.pop(request_id, None) is not None:
                self._send_command(EngineCommand(request_id, None))
        if isinstance(event, RequestFailed):
            raise _build_error(event, chunks)
        assert event.reply is not None
        return event.reply

    async def aclose(self) -> None:
        """Kill the process, which has no state to save, and wait for it to exit."""
        self._transport.close()
        await self._exited.wait()

    @override
    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.SubprocessTransport, transport)

    @override
    def pipe_data_received(self, fd: int, data: bytes | str) -> None:
        assert isinstance(data, bytes)
        if fd == 2:
            self._stderr_tail = (self._stderr_tail + data)[-_STDERR_TAIL_BYTES:]
            return
        *lines, self._stdout_buffer = (self._stdout_buffer + data).split(b"\n")
        for event in map(_decode_event, lines):
            if event.request_id == LOAD_REQUEST_ID:
                self._handle_load_event(event)
            elif event.request_id in self._event_queues:
                self._event_queues[event.request_id].put_nowait(event)
                if not isinstance(event, TextChunk):
                    del self._event_queues[event.request_id]

    @override
    def connection_lost(self, exc: Exception | None) -> None:
        return_code = self._transport.get_returncode() or 0
        if return_code == -9:
            cause = "was killed by SIGKILL, possibly because the system ran out of memory."
        else:
            stderr = " ".join(self._stderr_tail.decode(errors="replace").split())
            cause = f"exited with status {return_code}. Its standard error ends with: {stderr}"
        message = f"The engine process for {self._settings.source} {cause}"
        self.failure = self.failure or RequestFailed(LOAD_REQUEST_ID, "Unavailable", message)
        while self._event_queues:
            self._event_queues.popitem()[1].put_nowait(self.failure)
        self._transport.close()
        self.load_finished.set()
        self._exited.set()

    async def _receive_event(
        self, queue: asyncio.Queue[EngineEvent], timeout: float, chunks: list[str]
    ) -> EngineEvent:
        try:
            async with asyncio.timeout(timeout):
                return await queue.get()
        except TimeoutError:
            raise ModelTimeout(
                f"{self._settings.source} generated no token in {timeout:g} s. Increase `timeout`.",
                text="".join(chunks),
                usage=UNREPORTED_USAGE,
            ) from None

    def _send_command(self, command: EngineCommand) -> None:
        stdin = cast(asyncio.WriteTransport | None, self._transport.get_pipe_transport(0))
        try:
            if stdin is not None and not stdin.is_closing():
                stdin.write(encode_line(command))
        except UnicodeEncodeError as error:
            raise BadRequest(f"A message is not valid Unicode: {error}.") from None

    def _handle_load_event(self, event: EngineEvent) -> None:
        if isinstance(event, TextChunk):
            if self._settings.progress and not self.load_finished.is_set():
                with suppress(OSError):
                    print(event.text, end="", file=sys.stderr, flush=True)
            return
        self.failure = None if isinstance(event, RequestCompleted) else event
        self.load_finished.set()


def _build_error(failure: RequestFailed, chunks: list[str]) -> Exception:
    if failure.error_name == "MissingExtra":
        return MissingExtra(failure.message)
    error_class: type[errors.ModelError] = getattr(errors, failure.error_name)
    error = error_class(failure.message, text="".join(chunks))
    if chunks:
        error.usage = UNREPORTED_USAGE
    return error
