"""`sennit ask`: send one prompt, and print the reply to stdout and statistics to stderr."""

import json
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import click

from sennit import adapters
from sennit.actors import L, Usage
from sennit.actors.runes.replies import ReplyOptions
from sennit.adapters.config import load_config
from sennit.runtime import OnEvent, Runtime

from .ask_renderer import AskRenderer
from .common import (
    FILE_PATH,
    NON_NEGATIVE_FLOAT,
    POSITIVE_INT,
    UNICODE_TEXT,
    check_output_paths,
    collect_warnings,
    config_option,
    print_status,
    print_warnings,
    report_errors_briefly,
    run_command,
)

MAX_STDIN_SIZE = 32 << 20
_STDIN_HINT_DELAY = 3.0


@click.command("ask")
@click.argument("question", type=UNICODE_TEXT, nargs=-1)
@click.option(
    "-m", "--model", "model_name", metavar="NAME", help="A configured name, or PROVIDER:MODEL."
)
@config_option
@click.option(
    "-s", "--system", "system_prompt", type=UNICODE_TEXT, metavar="TEXT", help="A system prompt."
)
@click.option(
    "--temp", "temperature", type=NON_NEGATIVE_FLOAT, metavar="T", help="The sampling temperature."
)
@click.option("--max-tokens", type=POSITIVE_INT, metavar="N", help="The output token limit.")
@click.option("--json", "as_json", is_flag=True, help="Print the answer, usage and steps as JSON.")
@click.option("-q", "--quiet", is_flag=True, help="Omit the step statistics and the totals.")
@click.option(
    "--trace",
    "trace_path",
    type=FILE_PATH,
    metavar="FILE",
    help="Write an HTML trace of every call, with its cost and messages.",
)
def command(
    question: tuple[str, ...],
    model_name: str | None,
    config_path: Path | None,
    system_prompt: str | None,
    temperature: float | None,
    max_tokens: int | None,
    as_json: bool,
    quiet: bool,
    trace_path: Path | None,
) -> None:
    """Ask a model, a pipeline or an agent one question.

    Text from standard input is prepended to QUESTION. Without -m, the model is the configuration's
    `default`, else its first pipeline, else its first model. Without a sennit.toml, a built-in
    mixture runs on a small local model.
    """
    with report_errors_briefly():
        config = load_config(config_path)
        model = config.model(model_name)
        check_output_paths([trace_path], [config.path])
        prompt = _build_prompt(question)
    display_name = model_name or config.default
    renderer = AskRenderer(display_name, quiet)
    options = ReplyOptions(temp=temperature, max_tokens=max_tokens)

    async def run_conversation() -> tuple[str | None, Usage]:
        if system_prompt:
            await L.system(system_prompt)
        await L.user(prompt)
        if as_json:
            return await L.assistant(**options), await L.usage()
        async for text in L.stream(**options):
            renderer.write_text(text)
        return None, await L.usage()

    async def ask_question() -> None:
        # Warnings are printed only on success. After a failure they would duplicate the error.
        with collect_warnings() as warnings, _record_trace(trace_path, display_name) as trace:
            async with Runtime(on_event=trace):
                try:
                    answer, usage = await L.run(
                        run_conversation, model=model, on_event=renderer.handle_event
                    )
                finally:
                    renderer.end_line()
                if as_json:
                    click.echo(json.dumps(renderer.build_report(answer, usage), default=str))
                renderer.print_totals(usage)
        print_warnings(warnings.items())

    run_command(ask_question())


@contextmanager
def _record_trace(path: Path | None, title: str) -> Iterator[OnEvent | None]:
    """Yield a trace observer, or None without `path`. The trace is saved even after an error."""
    if path is None:
        yield None
        return
    trace = adapters.Trace(title)
    try:
        yield trace
    finally:
        trace.save(path)


def _build_prompt(arguments: tuple[str, ...]) -> str:
    question = " ".join(argument for argument in arguments if argument != "-")
    should_read_stdin = sys.stdin is not None and ("-" in arguments or not sys.stdin.isatty())
    stdin_text = _read_stdin() if should_read_stdin else ""
    prompt = "\n\n".join(part.strip("\r\n") for part in (stdin_text, question) if part.strip())
    if not prompt:
        raise click.UsageError("Give a question, as the QUESTION argument or on standard input.")
    return prompt


def _read_stdin() -> str:
    hint = "Waiting for EOF on standard input. To send no input, add: < /dev/null"
    hint_timer = threading.Timer(_STDIN_HINT_DELAY, print_status, [hint])
    hint_timer.start()
    try:
        data = sys.stdin.buffer.read(MAX_STDIN_SIZE + 1)
    finally:
        hint_timer.cancel()
    if len(data) > MAX_STDIN_SIZE:
        raise click.ClickException(
            f"Standard input exceeds the limit of {MAX_STDIN_SIZE >> 20} MiB."
        )
    if b"\0" in data:  # NUL is valid UTF-8, so decoding alone would accept UTF-16 input.
        raise click.ClickException("Standard input is not UTF-8 text: it is binary, or UTF-16.")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise click.ClickException(f"Standard input is not UTF-8 text: {error}.") from None
