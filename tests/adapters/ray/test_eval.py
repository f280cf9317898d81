"""`sennit eval --ray`."""

import asyncio
import json
import socket
import sys
from subprocess import PIPE

import pytest

from sennit.adapters.testing import FakeProvider

CONFIG = """
[models]
small = {{ provider = "openai-chat", model = "m", base_url = "{url}" }}
crashing = {{ python = "crashing:CrashingAgent" }}

[pipelines]
mix = [
  {{ step = "Propose", agents = ["small", "small"] }},
  {{ step = "Aggregate", agent = "small" }},
]
"""
CRASHING_AGENT_SOURCE = """
import os, pathlib, sys
from sennit.actors import Agent

class CrashingAgent(Agent):
    async def chat(self, text):
        pathlib.Path(__file__).with_name(f"{os.getpid()}.pid").touch()
        crash_marker = pathlib.Path(__file__).with_name("crashed")
        if text == "Is it 7?" and "ray" in sys.modules and not crash_marker.exists():
            crash_marker.touch()
            os._exit(1)
        return text
"""


@pytest.fixture
def run_eval(tmp_path):
    rows = [json.dumps({"input": f"Is it {n}?", "target": n}) for n in range(1, 21)]
    (tmp_path / "quiz.jsonl").write_text("\n".join(rows))
    (tmp_path / "crashing.py").write_text(CRASHING_AGENT_SOURCE)

    async def run_eval(url, arguments):
        (tmp_path / "sennit.toml").write_text(CONFIG.format(url=url))
        command = "-m sennit.cli eval quiz.jsonl -m small -m mix -m crashing --scorer number "
        process = await asyncio.create_subprocess_exec(
            sys.executable, *(command + arguments).split(), cwd=tmp_path, stdout=PIPE, stderr=PIPE
        )
        _, stderr = await process.communicate()
        return process.returncode, stderr.decode()

    return run_eval


def remove_timings(value):
    if isinstance(value, dict):
        timing_keys = "seconds", "p50", "p95"
        return {
            key: remove_timings(child) for key, child in value.items() if key not in timing_keys
        }
    return list(map(remove_timings, value)) if isinstance(value, list) else value


@pytest.mark.ray
async def test_report_matches_local_run_after_worker_crash(ray_cluster, run_eval, tmp_path):
    async with FakeProvider("It is 1.", repeat=True) as provider:
        ray_arguments = f"--ray {ray_cluster.address} --json ray.json"
        exit_code, stderr = await run_eval(provider.url, ray_arguments)
        assert exit_code == 0, stderr
        worker_count, request_count = len(list(tmp_path.glob("*.pid"))), provider.count
        exit_code, stderr = await run_eval(provider.url, "")
        assert (exit_code, stderr.partition(".")[0]) == (0, "60 answers are from the journal")
        assert provider.count == request_count  # A local run reads the same journal.
        assert await run_eval(provider.url, "--fresh --json local.json") == (0, "")

    ray_report, local_report = (
        json.loads((tmp_path / name).read_text()) for name in ("ray.json", "local.json")
    )
    assert remove_timings(ray_report) == remove_timings(local_report)
    assert (tmp_path / "crashed").exists() and worker_count >= 2


async def test_invalid_or_unreachable_address_fails_immediately(run_eval):
    pytest.importorskip("ray")
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{bound_socket.getsockname()[1]}"
        results = [
            await run_eval(f"http://{address}", f"--ray {ray_address}")
            for ray_address in (address, "head")
        ]
    assert [exit_code for exit_code, _ in results] == [1, 1]
    assert f"No Ray answers at {address}" in results[0][1]
    assert "HOST:PORT" in results[1][1]
