"""Inspects interpreters and manages the worker processes that subjects run in."""

import asyncio
import os
import subprocess
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

import msgspec

ROUND_TIMEOUT = 300.0

_TELEMETRY_OPT_OUTS = {
    "AGNO_TELEMETRY": "false",
    "DO_NOT_TRACK": "1",
    "LANGSMITH_TRACING": "false",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "OTEL_SDK_DISABLED": "true",
    "PYDANTIC_AI_NO_VERSION_CHECK": "1",
}
# These environment variables could send requests or traces to a host other than the fake provider.
_EXCLUDED_PREFIXES = (
    "OPENAI_",
    "ANTHROPIC_",
    "GEMINI_",
    "LANGCHAIN_",
    "LANGSMITH_",
    "LOGFIRE_",
    "OTEL_",
)
_WORKER_SCRIPT = """
import sys
sys.path.append(sys.argv[1])
from contenders.worker import main
main(sys.argv[2])
"""
_VERSION_SCRIPT = """
import importlib.metadata as metadata, json, sys
versions = {name: d.version for name in sys.argv[1:] for d in metadata.distributions(name=name)}
print(json.dumps([sys.version_info[:2], versions]))
"""


class RoundError(Exception):
    """A round timed out, crashed or sent an unexpected number of requests."""


def get_installed_versions(interpreter: str, distributions: Iterable[str]) -> dict[str, str]:
    """Return the version of each of `distributions` that is installed in `interpreter`.

    Raises:
        ValueError: `interpreter` cannot be run, or is a different Python version.
    """
    try:
        command = [interpreter, "-c", _VERSION_SCRIPT, *distributions]
        output = subprocess.run(command, capture_output=True, check=True, timeout=60).stdout
        actual, versions = msgspec.json.decode(output, type=tuple[tuple[int, int], dict[str, str]])
    except OSError as error:
        raise ValueError(
            f"Cannot run {interpreter}: {error.strerror}. `--peers` must be a Python executable."
        ) from None
    except subprocess.SubprocessError, msgspec.DecodeError:
        raise ValueError(
            f"`--peers` must be a working Python interpreter, got {interpreter!r}."
        ) from None
    if actual != (expected := sys.version_info[:2]):
        raise ValueError(
            f"`--peers` must be Python {expected[0]}.{expected[1]} for comparable measurements, "
            f"got {interpreter!r}, which is Python {actual[0]}.{actual[1]}."
        )
    return versions


class WorkerProcess:
    """A subject's process. It starts on the first round and is idle between rounds."""

    def __init__(self, interpreter: str, config: Mapping[str, object]) -> None:
        import_directory = str(Path(__file__).parents[1])
        config_json = msgspec.json.encode(config).decode()
        self._command = interpreter, "-P", "-c", _WORKER_SCRIPT, import_directory, config_json
        self._process: asyncio.subprocess.Process | None = None

    async def run_round(self) -> tuple[float, int]:
        """Run one round and return the measured value and the expected request count.

        Raises:
            RoundError: The process exited or exceeded `ROUND_TIMEOUT`.
        """
        process = self._process or await self._start_process()
        assert process.stdin and process.stdout
        process.stdin.write(b"\n")
        try:
            async with asyncio.timeout(ROUND_TIMEOUT):
                if line := await process.stdout.readline():
                    return msgspec.json.decode(line, type=tuple[float, int])
                error_lines = (await self._stderr_task).decode(errors="replace").splitlines()
        except TimeoutError:
            raise RoundError(f"the round exceeded the timeout of {ROUND_TIMEOUT:g} s") from None
        raise RoundError(
            error_lines[-1] if error_lines else "the worker process exited with empty stderr"
        )

    async def aclose(self) -> None:
        """Kill the process, if any. A subsequent round starts a new one."""
        if (process := self._process) is not None:
            self._process = None
            with suppress(ProcessLookupError):
                process.kill()
            await self._stderr_task
            await process.wait()

    async def _start_process(self) -> asyncio.subprocess.Process:
        pipe = asyncio.subprocess.PIPE
        self._process = process = await asyncio.create_subprocess_exec(
            *self._command, stdin=pipe, stdout=pipe, stderr=pipe, env=_build_environment()
        )
        assert process.stderr
        self._stderr_task = asyncio.create_task(process.stderr.read())
        return process


def _build_environment() -> dict[str, str]:
    environment = {
        name: value
        for name, value in os.environ.items()
        if not (name.startswith(_EXCLUDED_PREFIXES) or name.lower().endswith("_proxy"))
    }
    # Without cached bytecode, the `import` case would measure compilation.
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    return environment | _TELEMETRY_OPT_OUTS
