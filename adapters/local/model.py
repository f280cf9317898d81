"""The `Model` adapter for local inference."""

import math
import os
from pathlib import Path
from typing import Literal, override

from sennit.actors import BadRequest, Model, Price, Reply, Request, TextSink
from sennit.runtime import Runtime

from .engine import Engine
from .protocol import EngineSettings, GenerationRequest

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_ZERO_PRICE = Price(0, 0)


class Local(Model):
    """A model that runs on this machine.

    An instance holds only settings, and can be pickled. Its engine is a child process that the
    runtime starts on first use.

    Args:
        repo_or_folder: A Hugging Face repository ID, or a directory with the same layout.
        name: The model's name in events and history. Defaults to `repo_or_folder`.
        revision: A branch, tag or commit of the repository.
        dtype: The data type of the weights.
        quantize: A quantization type, such as "Q8_0" or "Q4K", applied while the weights load.
        thinking: Whether a reasoning model generates reasoning tokens before its reply.
        temp: The temperature for requests that specify none. Small models produce incoherent
            text at the engine's default of 1.0.
        max_tokens: The output token limit for requests that specify none.
        concurrency: The maximum number of concurrent requests in the engine.
        timeout: The maximum number of seconds to wait for the next token of a reply.
        progress: Whether to write download progress to standard error.
        price: The price that budgets charge for usage.

    Raises:
        ValueError: `repo_or_folder` is blank, `dtype` is unknown, or `max_tokens`, `concurrency`
            or `timeout` is out of range.
    """

    def __init__(
        self,
        repo_or_folder: str | os.PathLike[str] = DEFAULT_MODEL,
        *,
        name: str | None = None,
        revision: str | None = None,
        dtype: Literal["f32", "f16", "bf16", "auto"] = "f32",
        quantize: str | None = None,
        thinking: bool = False,
        temp: float = 0.3,
        max_tokens: int = 2048,
        concurrency: int = 16,
        timeout: float = 600.0,
        progress: bool = True,
        price: Price = _ZERO_PRICE,
    ) -> None:
        source = os.fspath(repo_or_folder)
        if not source.strip():
            raise ValueError(
                f"`repo_or_folder` must be a repository ID or a directory, got {source!r}."
            )
        if max_tokens < 1:
            raise ValueError(f"`max_tokens` must be at least 1, got {max_tokens!r}.")
        if concurrency < 1:
            raise ValueError(f"`concurrency` must be at least 1, got {concurrency!r}.")
        if not 0 < timeout < math.inf:
            raise ValueError(f"`timeout` must be finite and greater than 0, got {timeout!r}.")
        if dtype not in ("f32", "f16", "bf16", "auto"):
            raise ValueError(f"`dtype` must be one of f32, f16, bf16, auto, got {dtype!r}.")
        self.name = name or source
        self.price = price
        self._settings = EngineSettings(source, revision, dtype, quantize, concurrency, progress)
        self._thinking = thinking
        self._temperature = temp
        self._max_tokens = max_tokens
        self._timeout = timeout

    def get_cache_key_data(self) -> dict[str, object]:
        """Return the settings that affect replies. The keys and their order are stored data."""
        data: dict[str, object] = {
            "price": self.price,
            "_settings": self._settings,
            "_thinking": self._thinking,
            "_temp": self._temperature,
            "_max_tokens": self._max_tokens,
        }
        if (directory := Path(self._settings.source)).is_dir():
            data["files"] = sorted((f.name, f.stat().st_mtime_ns) for f in directory.iterdir())
        return data

    @override
    async def complete(self, request: Request, on_text: TextSink | None = None) -> Reply:
        messages = request.messages
        if not messages:
            raise BadRequest(f"The request to {self.name} must contain at least one message.")
        if any(message.images for message in messages):
            raise BadRequest(f"{self.name} runs as a text-only model and does not accept images.")
        generation_request = GenerationRequest(
            messages,
            request.tools,
            request.output,
            self._temperature if request.temp is None else request.temp,
            self._max_tokens if request.max_tokens is None else request.max_tokens,
            self._thinking,
        )
        engine = Runtime.current().resource(Engine, self._settings)
        return await engine.generate_reply(generation_request, on_text, self._timeout)

    def __repr__(self) -> str:
        return f"Local({self._settings.source!r})"
