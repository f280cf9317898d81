"""The `sennit eval` command."""

import asyncio
import json
import signal
import sys
from subprocess import PIPE

import anyio.to_thread
import pytest
from click.testing import CliRunner

from sennit.adapters.testing import FakeProvider, Stall, Status
from sennit.cli import main

CONFIG = """
[models]
small = {{ provider = "openai-chat", model = "m", base_url = "{url}", retries = 0, price = {{ input = 0, output = 1e6 }} }}
brief = {{ model = "small", system = "Be brief." }}

[pipelines]
mix = [{{ step = "Propose", agents = ["small", "brief"] }}, {{ step = "Aggregate", agent = "small" }}]
"""  # noqa: E501
DATASET = "Quiz\r\n\r\nQ;A\r\nOne?;1\r\nUno?;1\r\nEins?;1\r\nTwo?;2\r\n"
DATASET_ARGUMENTS = "quiz.csv", "--input", "q", "--target", "a"


@pytest.fixture
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "quiz.csv").write_bytes(DATASET.encode("utf-8-sig"))
    return tmp_path


@pytest.fixture
def run_eval(working_directory):
    async def run_eval(server, arguments, config=CONFIG):
        (working_directory / "sennit.toml").write_text(config.format(url=server.url))
        command = ["eval", *DATASET_ARGUMENTS, *arguments.split()]
        return await anyio.to_thread.run_sync(CliRunner().invoke, main, command)

    return run_eval


async def test_second_run_prints_same_report_from_journal(run_eval, working_directory):
    options = "-m small -m mix --scorer number --json o.json --html o.html --items o.csv"
    (working_directory / ".sennit").mkdir()
    async with FakeProvider("It is 1.", repeat=True) as server:
        first = await run_eval(server, options)
        second = await run_eval(server, options)

    assert (first.exit_code, first.stderr, server.count) == (0, "", 16)
    assert second.stdout == first.stdout
    assert "8 answers are from the journal" in second.stderr
    assert all(part in first.stdout for part in ("75.0%", "cannot tell", "mix: Aggregate"))
    assert "*" in (working_directory / ".sennit/.gitignore").read_text().split()
    saved = json.loads((working_directory / "o.json").read_text())["models"]
    assert (saved["mix"]["correct"], saved["mix"]["out_tokens"]) == (3, 36)
    assert "quiz.csv" in (working_directory / "o.html").read_text(encoding="utf-8")
    assert len((working_directory / "o.csv").read_bytes().splitlines()) == 1 + 8


@pytest.mark.parametrize(
    ("options", "exit_code", "message"),
    [
        ("--fail-under 75%", 0, ""),
        ("--fail-under small=0.8", 1, "small scored 75.00%, which is under 80.00%"),
        ("--budget 2 --max-tokens 1", 1, "The budget ran out after 2 items"),
    ],
)
async def test_exit_code_reflects_threshold_and_budget(run_eval, options, exit_code, message):
    async with FakeProvider("1", repeat=True) as server:
        result = await run_eval(server, f"-m small {options}")
    assert result.exit_code == exit_code
    assert message in result.stderr
    assert "Accuracy" in result.stdout


async def test_config_change_reruns_only_affected_candidates(run_eval):
    async with FakeProvider("1", repeat=True) as server:
        await run_eval(server, "-m small -m brief -m mix")
        initial_count = server.count
        await run_eval(server, "-m small -m brief -m mix", CONFIG.replace("brief.", "curt."))
    assert server.count - initial_count == 4 * (1 + 3)


async def test_error_is_printed_without_escape_sequences(run_eval):
    async with FakeProvider("1", Status(500, "Down\x1b[2J[red]")) as server:
        result = await run_eval(server, "-m small --limit 2")
    assert "50.0%" in result.stdout
    assert "[2J[red]" in result.stdout
    assert "\x1b" not in result.stdout


async def test_scorer_is_imported_from_working_directory(run_eval, working_directory):
    (working_directory / "quiz_scorers.py").write_text(
        "def score_half(reply, target):\n    return 0.5\n"
    )
    async with FakeProvider("1", repeat=True) as server:
        assert (
            "50.0%" in (await run_eval(server, "-m small --scorer quiz_scorers:score_half")).stdout
        )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("-m smal", "Did you mean 'small'"),
        ("--target b", "line 3: There is no column 'b'"),
        ("--json quiz.csv", "would be overwritten"),
        ("--html absent/o.html", "cannot be written"),
        ("--scorer judge", "--judge NAME"),
        ("--scorer pairwise --judge small", "two candidates"),
        ("--scorer absent:f", "cannot be imported"),
        ("--fail-under 80", "80%"),
    ],
)
async def test_invalid_option_is_reported_before_any_call(run_eval, options, message):
    async with FakeProvider() as server:
        result = await run_eval(server, options)
    assert result.exit_code
    assert message in result.stderr
    assert server.count == 0


async def test_judge_outage_fails_threshold(run_eval, working_directory):
    verdict = '{"reasoning": "", "correct": true}'
    options = "-m brief --scorer judge --judge small --concurrency 1 --repeats 2 --items o.jsonl"
    async with FakeProvider(*["1", verdict] * 3, *["1", Status(500)] * 5) as server:
        result = await run_eval(server, f"{options} --fail-under 0.9")
    assert (result.exit_code, "scored 25.00%" in result.stderr) == (1, True)
    rows = map(json.loads, (working_directory / "o.jsonl").read_text().splitlines())
    assert [row["score"] for row in rows] == [1, 1, *[None] * 6]


async def test_zero_accuracy_shows_example_reply_and_target(run_eval):
    async with FakeProvider("It is 1.", repeat=True) as server:
        assert "It said 'It is 1.' for '1'" in (await run_eval(server, "-m small")).stdout


async def test_json_on_stdout_is_appended_to_redirected_file(working_directory):
    (log := working_directory / "log").write_text("earlier\n")
    async with FakeProvider("1", repeat=True) as server:
        (working_directory / "sennit.toml").write_text(CONFIG.format(url=server.url))
        command = [
            "-m",
            "sennit.cli",
            "eval",
            *DATASET_ARGUMENTS,
            "-m",
            "small",
            "--json",
            "/dev/stdout",
        ]
        with log.open("a") as log_file:
            await (
                await asyncio.create_subprocess_exec(sys.executable, *command, stdout=log_file)
            ).wait()
    assert all(part in log.read_text() for part in ("earlier", '"accuracy"', "75.0%"))


async def test_sigint_preserves_completed_answers(run_eval, working_directory):
    stalled = asyncio.Event()

    def stall_request(request):
        stalled.set()
        return Stall()

    async with FakeProvider("1", "1", "1", stall_request, "2") as server:
        (working_directory / "sennit.toml").write_text(CONFIG.format(url=server.url))
        command = [
            "-m",
            "sennit.cli",
            "eval",
            *DATASET_ARGUMENTS,
            "-m",
            "brief",
            "--concurrency",
            "1",
        ]
        process = await asyncio.create_subprocess_exec(sys.executable, *command, stderr=PIPE)
        await stalled.wait()
        process.send_signal(signal.SIGINT)
        _, stderr = await process.communicate()
        resumed = await run_eval(server, "-m brief")

    assert process.returncode == 130
    assert "Stopped at 3 of 4" in stderr.decode()
    assert "100.0%" in resumed.stdout
    assert server.count == 5
