"""`SENNIT_SIMULATION_SEEDS=0:20000` runs more seeds, and `SENNIT_SIMULATION_SEEDS=17` only one."""

import os
import subprocess
import sys
from ast import literal_eval
from itertools import batched
from pathlib import Path
from pprint import pformat

import pytest

from .invariants import list_violations
from .scenarios import FAULT_KINDS, generate_scenario
from .simulation import run_scenario

DEFAULT_SEEDS = "0:300"
SEEDS_PER_TEST = 50
REPLAY_SEED_COUNT = 40


def list_seeds():
    start, _, stop = os.environ.get("SENNIT_SIMULATION_SEEDS", DEFAULT_SEEDS).partition(":")
    return range(int(start), int(stop or int(start) + 1))


def format_traces(seeds):
    return {seed: run_scenario(generate_scenario(seed)).history.format_trace() for seed in seeds}


@pytest.mark.parametrize(
    "seeds",
    list(batched(list_seeds(), SEEDS_PER_TEST, strict=False)),
    ids=lambda seeds: f"{seeds[0]}:{seeds[-1] + 1}",
)
def test_invariants_hold(seeds):
    for seed in seeds:
        run = run_scenario(generate_scenario(seed))
        if violations := list_violations(run):
            print(pformat(run.scenario), run.history.format_trace(), *run.log_lines, sep="\n")
            pytest.fail("\n".join([f"SENNIT_SIMULATION_SEEDS={seed}", *violations]), pytrace=False)


def test_seed_replays_exactly_in_another_process():
    # The reverse order shows that a run does not depend on the runs before it.
    script = (
        "from tests.simulation.test_simulation import format_traces\n"
        f"print(sorted(format_traces(reversed(range({REPLAY_SEED_COUNT}))).items()))"
    )
    output = subprocess.check_output(
        [sys.executable, "-c", script],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"PYTHONHASHSEED": "random"},
        text=True,
    )

    traces = format_traces(range(REPLAY_SEED_COUNT))

    assert dict(literal_eval(output)) == traces


def test_every_kind_of_fault_is_injected():
    missing_kinds = set(FAULT_KINDS)
    for scenario in map(generate_scenario, range(300)):
        if any(fault.kind in missing_kinds for fault in scenario.faults):
            events = run_scenario(scenario).history.list_events("fault")
            missing_kinds -= {event.subject for event in events}

    assert missing_kinds == set()
