"""The engine process: loads one model, then executes the commands on its standard input."""

import ctypes
import io
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import redirect_stderr
from typing import Any, cast, override

import msgspec

from sennit.actors import BadRequest, Message, Reply, Stop, ToolCall, Unavailable, Usage

from ..util.extras import MissingExtra, import_extra
from .chat_template import ChatTemplateEncoder
from .model_files import resolve_model_directory
from .protocol import (
    LOAD_REQUEST_ID,
    EngineCommand,
    EngineEvent,
    EngineSettings,
    ErrorName,
    GenerationRequest,
    RequestCompleted,
    RequestFailed,
    TextChunk,
    encode_line,
)

_PR_SET_PDEATHSIG = 1
_STOP_REASONS: dict[str, Stop] = {"stop": "end", "length": "length", "tool_calls": "tool"}
_DTYPE_NAMES = {"f32": "F32", "f16": "F16", "bf16": "BF16", "auto": "Auto"}


class HostPipe(io.TextIOBase):
    """The pipe to the host process. Text written to it is forwarded as progress output."""

    encoding = "utf-8"

    def __init__(self, *, is_terminal: bool) -> None:
        self._is_terminal = is_terminal
        self._pipe = os.fdopen(os.dup(1), "wb")
        self._lock = threading.Lock()
        os.dup2(2, 1)  # mistral.rs logs to standard output, which would corrupt the protocol.

    def send_event(self, event: EngineEvent) -> None:
        """Write `event` to the host. This method is thread-safe."""
        with self._lock:
            self._pipe.write(encode_line(event))
            self._pipe.flush()

    @override
    def write(self, text: str) -> int:
        self.send_event(TextChunk(LOAD_REQUEST_ID, text))
        return len(text)

    @override
    def isatty(self) -> bool:
        return self._is_terminal


class Worker:
    """Loads a model on construction, and runs each request in a separate thread."""

    def __init__(self, settings: EngineSettings, pipe: HostPipe) -> None:
        self._model_name = settings.source
        self._pipe = pipe
        self._mistralrs = import_extra("mistralrs", "local")
        with redirect_stderr(pipe):
            directory = resolve_model_directory(settings.source, settings.revision)
        self._encoder = ChatTemplateEncoder(settings.source, directory)
        dtype = getattr(self._mistralrs.ModelDType, _DTYPE_NAMES[settings.dtype])
        self._runner = self._mistralrs.Runner(
            self._mistralrs.Which.Plain(str(directory), dtype=dtype),
            max_seqs=settings.concurrency,
            in_situ_quant=settings.quantize,
            token_source="none",
        )
        self._context_length = self._runner.max_sequence_length()
        self._submit_lock = threading.Lock()  # The runner is not thread-safe.
        self._active_request_ids: set[int] = set()

    def serve_commands(self) -> None:
        """Execute the commands on standard input until end of file."""
        for command in map(msgspec.json.Decoder(EngineCommand).decode, sys.stdin.buffer):
            if command.request is None:
                self._active_request_ids.discard(command.request_id)
            else:
                self._active_request_ids.add(command.request_id)
                arguments = command.request_id, command.request
                threading.Thread(target=self._run_request, args=arguments).start()

    def _run_request(self, request_id: int, request: GenerationRequest) -> None:
        try:
            reply = self._generate_reply(request_id, request)
            self._pipe.send_event(RequestCompleted(request_id, reply))
        except BaseException as error:  # A Rust panic is not a subclass of `Exception`.
            self._pipe.send_event(self._classify_error(request_id, error))
        finally:
            self._active_request_ids.discard(request_id)

    def _generate_reply(self, request_id: int, request: GenerationRequest) -> Reply | None:
        text_chunks: list[str] = []
        calls: list[ToolCall] = []
        for chunk in self._submit_request(request):
            if request_id not in self._active_request_ids:
                return None  # The engine aborts a sequence when its stream is dropped.
            [choice] = chunk.choices
            text_chunks.append(choice.delta.content or "")
            self._pipe.send_event(TextChunk(request_id, text_chunks[-1]))
            for call in choice.delta.tool_calls or ():
                calls.append(ToolCall(call.id, call.function.name, call.function.arguments))
        if choice.finish_reason not in _STOP_REASONS:
            raise RuntimeError(f"Unexpected finish_reason {choice.finish_reason!r}.")
        return Reply(
            Message("assistant", "".join(text_chunks), tuple(calls)),
            Usage(chunk.usage.prompt_tokens, chunk.usage.completion_tokens),
            _STOP_REASONS[choice.finish_reason],
        )

    def _submit_request(self, request: GenerationRequest) -> Iterator[Any]:
        chat_request = self._mistralrs.ChatCompletionRequest(
            model="default",
            stream=True,
            temperature=request.temperature,
            max_tokens=request.max_tokens,
            tool_choice=self._mistralrs.ToolChoice.Auto if request.tools else None,
            **self._encoder.encode_request(request),
        )
        with self._submit_lock:
            return cast(Iterator[Any], self._runner.send_chat_completion_request(chat_request))

    def _classify_error(self, request_id: int, error: BaseException) -> RequestFailed:
        name, cause = self._model_name, _get_first_line(error)
        if "sequence length is greater" in cause:
            message = f"The prompt exceeds {name}'s context of {self._context_length:,} tokens."
            return RequestFailed(request_id, "ContextOverflow", message)
        if cause.startswith("Invalid grammar"):
            message = f"{name} does not support the output schema. {cause}"
            return RequestFailed(request_id, "BadRequest", message)
        return _build_failure(request_id, error, f"{name} failed")


def _build_failure(request_id: int, error: BaseException, prefix: str) -> RequestFailed:
    if isinstance(error, BadRequest | Unavailable | MissingExtra):
        return RequestFailed(request_id, cast(ErrorName, type(error).__name__), str(error))
    return RequestFailed(request_id, "Unavailable", f"{prefix}: {_get_first_line(error)}")


def _get_first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or repr(error)


def main() -> None:
    """Run the engine process. The arguments are the JSON settings, and "terminal" or "file"."""
    if sys.platform == "linux":
        # Exit when the host does. Other platforms detect that as end of file on standard input,
        # which is read only after the model has loaded.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    settings = msgspec.json.decode(sys.argv[1], type=EngineSettings)
    pipe = HostPipe(is_terminal=sys.argv[2] == "terminal")
    try:
        worker = Worker(settings, pipe)
    except BaseException as error:
        prefix = f"{settings.source} could not be loaded"
        pipe.send_event(_build_failure(LOAD_REQUEST_ID, error, prefix))
    else:
        pipe.send_event(RequestCompleted(LOAD_REQUEST_ID))
        worker.serve_commands()
    finally:
        os._exit(0)  # Do not join the request threads: the host no longer reads their replies.


if __name__ == "__main__":
    main()
