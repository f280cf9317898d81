"""Parameter types, terminal output and error reporting that all commands share."""

import asyncio
import io
import logging
import os
import signal
import sys
from collections import Counter
from collections.abc import Callable, Coroutine, Iterable, Iterator
from contextlib import contextmanager
from math import isfinite
from pathlib import Path
from typing import Any, override

import click

from sennit.adapters.util.extras import MissingExtra
from sennit.runtime import SennitError


class _FiniteFloatRange(click.FloatRange):
    @override
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if not isfinite(number := super().convert(value, param, ctx)):
            self.fail(f"The value must be a finite number, got {value!r}.", param, ctx)
        return number


def _validate_unicode(argument: str) -> str:
    # Undecodable bytes in `sys.argv` become lone surrogates, which a request cannot encode.
    argument.encode()
    return argument


NON_NEGATIVE_FLOAT = _FiniteFloatRange(0)
POSITIVE_INT = click.IntRange(1)
FILE_PATH = click.Path(dir_okay=False, readable=False, path_type=Path)
UNICODE_TEXT = click.types.convert_type(_validate_unicode)

config_option = click.option(
    "--config",
    "config_path",
    type=click.Path(path_type=Path),
    metavar="FILE",
    help="The configuration file to load instead of ./sennit.toml.",
)

_CONTROL_REPLACEMENTS = (
    {code: 0x2400 + code for code in range(0x20) if chr(code) not in "\t\n"}  # ESC becomes ␛.
    | dict.fromkeys(range(0x7F, 0xA0), 0xFFFD)
)
_MAX_WARNING_LENGTH = 300
_logger = logging.getLogger("sennit")


def escape_controls(text: str) -> str:
    """Replace the control characters in `text`, except tab and newline, with printable symbols."""
    return text.translate(_CONTROL_REPLACEMENTS)


def to_single_line(text: str) -> str:
    """Join the lines of `text` with spaces, and escape its control characters."""
    return escape_controls(" ".join(text.splitlines()))


def print_status(text: str) -> None:
    """Print `text` to stderr as one dimmed line."""
    click.secho(to_single_line(text), dim=True, err=True)


def check_output_paths(outputs: Iterable[Path | None], inputs: Iterable[Path | None]) -> None:
    """Raise `click.UsageError` if an output path is not writable or is already in use.

    Commands call this before any model call, so that an invalid path costs no tokens.
    """
    used_paths = {path.resolve() for path in inputs if path}
    for path in filter(None, outputs):
        if path.resolve() in used_paths:
            raise click.UsageError(f"{path} would be overwritten. Use a different output path.")
        required_paths = [path] if path.exists() else []
        # Creating or replacing a regular file requires write permission on its directory.
        if path.is_file() or not path.exists():
            required_paths.append(path.resolve().parent)
        if not all(os.access(required_path, os.W_OK) for required_path in required_paths):
            raise click.UsageError(
                f"{path} cannot be written: its directory does not exist, or permission is denied."
            )
        used_paths.add(path.resolve())


def prepare_default_store(path: Path, option: str) -> Path:
    """Create the directory of `path` with a `.gitignore`, because the store holds conversations.

    If that fails, the error suggests the command-line `option` that sets another path.
    """
    try:
        if not path.exists():
            path.parent.mkdir(exist_ok=True)
            with (path.parent / ".gitignore").open("a") as gitignore:
                gitignore.write("\n*\n")
    except OSError as error:
        message = f"Cannot create {path}: {error.strerror}. Set another path with {option}."
        raise click.ClickException(message) from None
    return path


def run_command[T](main: Coroutine[Any, Any, T]) -> T:
    """Run the coroutine `main`, and print its warnings and expected errors as single lines."""
    if isinstance(stdout := sys.stdout, io.TextIOWrapper):
        # Files and pipes get UTF-8 in every locale. A terminal keeps its own encoding.
        encoding = stdout.encoding if stdout.isatty() else "utf-8"
        stdout.reconfigure(encoding=encoding, errors="replace")
    with _redirect_warnings(print_status), report_errors_briefly():
        return asyncio.run(main)


@contextmanager
def report_errors_briefly() -> Iterator[None]:
    """Convert an expected error to one line and exit status 1. Others keep their tracebacks."""
    try:
        yield
    except KeyboardInterrupt:
        raise click.exceptions.Exit(128 + signal.SIGINT) from None
    except BrokenPipeError:
        raise  # click handles EPIPE by exiting without a message.
    except (SennitError, MissingExtra, OSError) as error:
        raise click.ClickException(to_single_line(str(error) or repr(error))) from error


@contextmanager
def collect_warnings() -> Iterator[Counter[str]]:
    """Count the warnings of the `sennit` logger by message, instead of printing them."""
    warning_counts: Counter[str] = Counter()
    with _redirect_warnings(lambda line: warning_counts.update([line])):
        yield warning_counts


def print_warnings(warning_counts: Iterable[tuple[str, int]]) -> None:
    """Print each warning once, with its count if it was repeated."""
    for warning, count in warning_counts:
        print_status(warning if count == 1 else f"{warning} ({count:,} times)")


class _WarningHandler(logging.Handler):
    def __init__(self, write_line: Callable[[str], None]) -> None:
        super().__init__(logging.WARNING)
        self._write_line = write_line

    @override
    def emit(self, record: logging.LogRecord) -> None:
        cause = f": {record.exc_info[1]!r}" if record.exc_info else ""
        line = f"Warning: {record.getMessage()}{cause}"
        if len(line) > _MAX_WARNING_LENGTH:
            line = f"{line[:_MAX_WARNING_LENGTH]}…"
        self._write_line(line)


@contextmanager
def _redirect_warnings(write_line: Callable[[str], None]) -> Iterator[None]:
    original_handlers, _logger.handlers = _logger.handlers, [_WarningHandler(write_line)]
    try:
        yield
    finally:
        _logger.handlers = original_handlers
