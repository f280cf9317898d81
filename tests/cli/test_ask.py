import asyncio
import json
import os
import re
import signal
import sys
from subprocess import DEVNULL, PIPE

import pytest
from click.testing import CliRunner

from sennit.adapters.testing import Cut, FakeProvider, Status
from sennit.cli import main

CONFIG_TEMPLATE = """
[models.ours]
provider = "openai-chat"
model = "m"
base_url = "{url}"
retries = 0
price = {{ input = 1000, output = 1000 }}

[models.missing_key]
provider = "openai-chat"
model = "m"
base_url = "{url}"
api_key_env = "ABSENT_KEY"

[pipelines]
mix = [{{ step = "Propose", agents = ["ours", "ours"] }}, {{ step = "Aggregate", agent = "ours" }}]
"""


@pytest.fixture
def start_ask(tmp_path):
    async def start_ask(server, *arguments, stdin=DEVNULL, stdout=PIPE):
        if server is not None:
            (tmp_path / "sennit.toml").write_text(CONFIG_TEMPLATE.format(url=server.url))
        command = [sys.executable, "-m", "sennit.cli", "ask", *arguments]
        return await asyncio.create_subprocess_exec(
            *command, cwd=tmp_path, stdin=stdin, stdout=stdout, stderr=PIPE
        )

    return start_ask


@pytest.fixture
def run_ask(start_ask):
    async def run_ask(server, *arguments, stdin_data=None):
        process = await start_ask(server, *arguments, stdin=DEVNULL if stdin_data is None else PIPE)
        stdout, stderr = await process.communicate(stdin_data)
        return process.returncode, stdout.decode(), stderr.decode()

    return run_ask


async def test_reply_goes_to_stdout_and_statistics_to_stderr(run_ask):
    async with FakeProvider("One.", "Two.", "Both of them.") as server:
        exit_code, stdout, stderr = await run_ask(server, "Which?")
    assert (exit_code, stdout) == (0, "Both of them.\n")
    propose_line, aggregate_line, total_line = stderr.splitlines()
    assert re.match(r" +Propose +2 calls +[\d.]+ s +\d+ tokens in +2 out", propose_line)
    assert re.match(r" +Aggregate +1 call ", aggregate_line)
    usage = server.usage
    assert re.match(rf"mix +3 calls .* {usage.in_tokens} tokens in +5 out", total_line)
    assert total_line.endswith(f"${usage.tokens / 1000:.6f}")


async def test_json_contains_exact_reply_and_failed_call_is_reported(run_ask):
    async with FakeProvider("One.", Status(500, "Out of order."), "É\x1b\x9b") as server:
        exit_code, stdout, stderr = await run_ask(server, "Which?", "--json")
    report = json.loads(stdout)
    assert (exit_code, report["model"], report["answer"]) == (0, "mix", "É\x1b\x9b")
    assert stdout.rstrip().isprintable()
    assert (report["stop"], report["usage"]["out_tokens"]) == ("end", 2)
    assert [step["step"] for step in report["history"]] == ["Propose", "Aggregate"]
    assert "(1 failed)" in stderr
    assert re.search("Warning: call failed.*Out of order", stderr)


async def test_stdin_and_options_are_sent_to_model(run_ask, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "cp1252")  # The default for a pipe on Windows.
    options = ["-m", "ours", "-q", "-s", "Be brief.", "--temp", "0.5", "--max-tokens", "9"]
    async with FakeProvider("短い。") as server:
        result = await run_ask(
            server, "Sum", "up.", *options, stdin_data="Café\r\n".encode("utf-8-sig")
        )
    assert result == (0, "短い。\n", "")
    [request] = server.requests
    assert [message.text for message in request.messages] == ["Be brief.", "Café\n\nSum up."]
    assert (request.json["temperature"], request.json["max_tokens"]) == (0.5, 9)


async def test_control_characters_in_reply_are_escaped(run_ask):
    async with FakeProvider("\x1b[2J[bold]a\x9b\rb\x07\tc\r\n") as server:
        _, stdout, _ = await run_ask(server, "-m", "ours", stdin_data=b"Hi")
    assert stdout == "␛[2J[bold]a\ufffd\nb␇\tc\n"


@pytest.mark.parametrize(
    ("arguments", "stdin_data", "expected_message"),
    [
        (["Hi"], None, "127.0.0.1"),
        (["Hi", "-m", "missing_key"], None, "Set ABSENT_KEY"),
        (["Hi", "-m", "mox"], None, "Did you mean 'mix'"),
        (["Hi", "--config", "other.toml"], None, "other.toml"),
        ([], b"\xff\xfe", "not UTF-8"),
        ([], "Hi".encode("utf-16-le"), "not UTF-8"),
    ],
)
async def test_failure_prints_one_line_with_cause(run_ask, arguments, stdin_data, expected_message):
    async with FakeProvider() as stopped_server:
        pass
    exit_code, stdout, stderr = await run_ask(stopped_server, *arguments, stdin_data=stdin_data)
    assert (exit_code, stdout) == (1, "")
    [line] = stderr.splitlines()
    assert expected_message in line


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ([], "Give a question"),
        (["Hi", "--temp", "nan"], "must be a finite number"),
        (["Hi", "--trace", "sennit.toml"], "would be overwritten"),
        (["Hi", "--trace", "absent/run.html"], "cannot be written"),
        ([os.fsdecode(b"Caf\xe9")], "Invalid value"),
    ],
)
def test_invalid_arguments_are_a_usage_error(tmp_path, monkeypatch, arguments, expected_message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "sennit.toml").write_text(CONFIG_TEMPLATE.format(url="http://127.0.0.1:1"))
    result = CliRunner().invoke(main, ["ask", *arguments])
    assert result.exit_code == 2
    assert expected_message in result.stderr


async def test_truncated_stream_prints_partial_text_and_fails(run_ask):
    async with FakeProvider(Cut("Half of")) as server:
        exit_code, stdout, stderr = await run_ask(server, "Hi", "-m", "ours")
    assert (exit_code, stdout) == (1, "Half of\n")
    assert stderr.startswith("Error: ")


async def test_text_is_unbuffered_and_sigint_exits_silently(start_ask):
    async with FakeProvider(Cut("Thinking", then="stall")) as server:
        process = await start_ask(server, "Hi", "-m", "ours")
        assert await process.stdout.readexactly(8) == b"Thinking"
        process.send_signal(signal.SIGINT)
        assert await process.communicate() == (b"\n", b"")
    assert process.returncode == 130


async def test_broken_pipe_exits_silently(start_ask):
    read_fd, write_fd = os.pipe()
    os.close(read_fd)
    async with FakeProvider("Some words.", repeat=True) as server:
        process = await start_ask(server, "Hi", "-q", stdout=write_fd)
        os.close(write_fd)
        _, stderr = await process.communicate()
    assert (process.returncode, stderr) == (1, b"")
