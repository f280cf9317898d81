import asyncio
import os
import re
import signal
import socket
import sys
from contextlib import asynccontextmanager
from subprocess import DEVNULL, PIPE

import aiohttp
import openai
import pytest

from sennit.adapters.testing import FakeProvider, Stall, Status

CONFIG_TEMPLATE = """
[models]
ours = {{ provider = "openai-chat", model = "m", base_url = "{url}", retries = 0 }}
helper = {{ model = "ours", system = "Help." }}

[pipelines]
mix = [{{ step = "Propose", agents = ["ours", "ours"] }}, {{ step = "Aggregate", agent = "ours" }}]
"""
MESSAGES = [{"role": "user", "content": "Hi"}]


def generate_reply(request):
    faults = {"Stall": Stall(), "Fail": Status(500, "Down for repairs.")}
    return faults.get(request.messages[-1].text, f"Seen {len(request.messages)}")


@pytest.fixture
async def provider(tmp_path):
    async with FakeProvider(generate_reply) as provider:
        (tmp_path / "sennit.toml").write_text(CONFIG_TEMPLATE.format(url=provider.url))
        yield provider


@pytest.fixture
def start_cli(provider, tmp_path):
    @asynccontextmanager
    async def start_cli(*arguments):
        env = {name: value for name, value in os.environ.items() if "SENNIT" not in name}
        process = await asyncio.create_subprocess_exec(
            *[sys.executable, "-m", "sennit.cli", *arguments],
            cwd=tmp_path, env=env, stdin=DEVNULL, stdout=DEVNULL, stderr=PIPE,
        )  # fmt: skip
        try:
            yield process
        finally:
            if process.returncode is None:
                process.terminate()
            await process.communicate()

    return start_cli


async def read_server_url(process):
    return re.search(r"http://\S+", (await process.stderr.readline()).decode())[0]


async def send_message(url, content):
    path = f"{url}/agents/helper/ada/messages"
    async with aiohttp.request("POST", path, json={"content": content}) as response:
        body = await response.json()
    return body["choices"][0]["message"]["content"] if response.ok else body["error"]["code"]


async def test_serves_configuration_and_drains_on_sigterm(start_cli, provider):
    async with start_cli("serve", "--port", "0", "--drain", "0.1") as process:
        async with openai.AsyncOpenAI(
            base_url=(url := await read_server_url(process)), api_key="x"
        ) as sdk:
            names = [model.id async for model in sdk.models.list()]
            completion = await sdk.chat.completions.create(model="mix", messages=MESSAGES)
        stalled_request = asyncio.create_task(send_message(url, "Stall"))
        while provider.count < 4:
            await asyncio.sleep(0.01)

        process.send_signal(signal.SIGTERM)

        assert (await stalled_request, await process.wait()) == ("shutting_down", 0)
    assert (names, completion.usage.calls) == (["ours", "helper", "mix"], 3)


async def send_before_and_after_restart(start_cli, first_arguments, second_arguments):
    replies = []
    for arguments in (first_arguments, second_arguments):
        async with start_cli("serve", "--port", "0", "-m", "helper", *arguments) as process:
            replies.append(await send_message(await read_server_url(process), "Hi"))
    return replies


async def test_default_store_is_in_configuration_directory(start_cli, tmp_path):
    (config_directory := tmp_path / "shop").mkdir()
    config_arguments = [
        "--config",
        (tmp_path / "sennit.toml").rename(config_directory / "sennit.toml"),
    ]

    replies = await send_before_and_after_restart(
        start_cli, config_arguments, [*config_arguments, "--store", "shop/.sennit/agents.db"]
    )

    assert replies == ["Seen 2", "Seen 4"]
    assert (config_directory / ".sennit/.gitignore").read_text().split() == ["*"]


async def test_postgres_store_persists_conversation_across_restart(start_cli, postgres_dsn):
    store_arguments = ["--store", postgres_dsn]
    assert await send_before_and_after_restart(start_cli, store_arguments, store_arguments) == [
        "Seen 2",
        "Seen 4",
    ]


@pytest.mark.parametrize("arguments", [["--store", ":memory:"], ["-m", "ours"]], ids=str)
async def test_no_store_file_is_created_in_memory_mode_or_without_agents(
    start_cli, tmp_path, arguments
):
    async with start_cli("serve", "--port", "0", *arguments) as process:
        assert await send_message(await read_server_url(process), "Hi") in (
            "Seen 2",
            "agent_not_found",
        )
    assert os.listdir(tmp_path) == ["sennit.toml"]


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["--host", "0.0.0.0"], "SENNIT_API_KEY"),
        (["--store", "sennit.toml"], "sennit.toml"),
        (["-m", "mixx"], "Did you mean 'mix'"),
        ([], "already in use"),
    ],
)
async def test_startup_error_prints_one_line(start_cli, arguments, expected_message):
    with socket.create_server(("127.0.0.1", 0)) as occupied_socket:
        async with start_cli(
            "serve", "--port", str(occupied_socket.getsockname()[1]), *arguments
        ) as process:
            [line] = (await process.stderr.read()).decode().splitlines()
            assert (await process.wait(), expected_message in line) == (1, True)


@pytest.mark.parametrize(
    ("question", "exit_code", "expected_text"), [("Hi", 0, "Seen 2"), ("Fail", 1, "repairs")]
)
async def test_ask_writes_trace_on_success_and_failure(
    start_cli, tmp_path, question, exit_code, expected_text
):
    async with start_cli("ask", "--trace", "run.html", question) as process:
        assert await process.wait() == exit_code

    assert expected_text in (tmp_path / "run.html").read_text(encoding="utf-8")


async def test_ask_makes_no_model_call_if_trace_path_is_not_writable(start_cli, provider):
    async with start_cli("ask", "--trace", "absent/run.html", "Hi") as process:
        assert (await process.wait(), provider.count) == (2, 0)


async def test_agent_classes_with_same_stored_name_are_rejected(start_cli, tmp_path):
    for team in "shop", "hr":
        source = "from sennit.actors import Agent\nclass Support(Agent): pass"
        (tmp_path / f"{team}_team.py").write_text(source)
    entries = [f'{team} = {{ python = "{team}_team:Support" }}' for team in ("shop", "hr")]
    (tmp_path / "sennit.toml").write_text("\n".join(["[models]", *entries]))
    async with start_cli("serve", "--port", "0", "-m", "shop") as process:
        assert b"would both be stored as 'Support'" in await process.stderr.read()
