"""Resumption of examples/batch.py after a kill or a change of input order."""

import asyncio
import subprocess
import sys

# Runs the example with `Scripted.complete` patched to log each model call.
LOGGING_WRAPPER_SCRIPT = """
import runpy, sys
from sennit.adapters.testing import Scripted
complete, log = Scripted.complete, open("calls.log", "a", buffering=1)
def log_and_complete(self, request, on_text=None):
    log.write(request.conversation.last.text + "\\n")
    return complete(self, request, on_text)
Scripted.complete = log_and_complete
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


async def test_resumed_batch_repeats_only_in_flight_calls(tmp_path, pytestconfig):
    log_path, example_path = tmp_path / "calls.log", pytestconfig.rootpath / "examples" / "batch.py"
    command = [sys.executable, "-W", "error", "-c", LOGGING_WRAPPER_SCRIPT, example_path, "3000"]
    log_path.touch()
    with subprocess.Popen(command, cwd=tmp_path) as first_process:
        while first_process.poll() is None and log_path.read_text().count("\n") < 1_000:
            await asyncio.sleep(0.005)
        first_process.kill()
    assert first_process.returncode < 0

    stdout = subprocess.check_output(command, cwd=tmp_path, text=True)

    assert stdout.startswith("{'billing': 1000, 'delivery': 1000, 'other': 1000} for a simulated")
    calls = log_path.read_text().splitlines()
    assert len(set(calls)) == 3_000 <= len(calls) <= 3_000 + 64


def test_reordered_tickets_keep_labels_without_new_model_calls(tmp_path, pytestconfig):
    example_path = pytestconfig.rootpath / "examples" / "batch.py"
    reversed_script = tmp_path / "backwards.py"
    reversed_script.write_text(
        example_path.read_text().replace("range(TICKET_COUNT)", "reversed(range(TICKET_COUNT))")
    )
    for script, count in (example_path, "100"), (reversed_script, "101"):
        subprocess.run(
            [sys.executable, "-c", LOGGING_WRAPPER_SCRIPT, script, count], cwd=tmp_path, check=True
        )

    labels = dict(line.split(",") for line in (tmp_path / "labels.csv").read_text().split())
    assert labels == {
        f"T{index}": ("billing", "delivery", "other")[index % 3] for index in range(101)
    }
    assert len((tmp_path / "calls.log").read_text().splitlines()) == 101
