import json
import venv

import pytest
from click.testing import CliRunner
from msgspec.structs import replace

from sennit.adapters.testing import FakeProvider
from sennit.benchmarks.speed import CASES, BenchmarkRunner, Library, Target, report, select_cases
from sennit.cli.bench import command

ABSENT_LIBRARY = Library("absent", "peers.absent", ("no-such-distribution",))
UNSUPPORTED_LIBRARY = Library(
    "unsupported", "peers.unsupported", get_unavailable_reason=lambda: "unsupported platform"
)


def remove_peers(case):
    return replace(
        case, subjects=[subject for subject in case.subjects if not subject.library.distributions]
    )


def get_case(name, **changes):
    return replace(remove_peers(select_cases([name])[0]), **changes)


async def run_quick_case(case, **options):
    return await BenchmarkRunner([case], quick=True, **options).run_case(case)


@pytest.fixture
async def quick_runner():
    return BenchmarkRunner([], quick=True)


def list_distinct_workloads():
    """Exclude the cases that repeat a workload at another size or have a dedicated test."""
    excluded_cases = select_cases(
        [
            "growth-*-time",
            "growth-*-memory",
            "sim-cache",
            "sim-hedge-p95",
            "*-async",
            "agent",
            "idle-actor",
            "import",
            "ray*",
        ]
    )
    cases = [case for case in CASES if case not in excluded_cases]
    return cases + select_cases(["growth-chunks-memory"])


@pytest.mark.parametrize("case", list_distinct_workloads(), ids=lambda case: case.name)
async def test_sennit_and_baseline_return_correct_results(case, quick_runner):
    result = await quick_runner.run_case(remove_peers(case))

    outcomes = [(measurement.status, measurement.detail) for measurement in result.measurements]
    assert outcomes == [("measured", "")] * len(outcomes)
    assert all(measurement.value > 0 for measurement in result.measurements)


def test_targets_reference_subjects_of_the_same_case():
    assert len({case.name for case in CASES}) == len(CASES)
    for case in CASES:
        names = [subject.name for subject in case.subjects]
        assert names[0] == "Sennit" and len(set(names)) == len(names)
        assert set(case.target.against if case.target else ()) <= set(names[1:])


@pytest.mark.parametrize(
    ("limit", "library", "verdict"),
    [
        (1e6, ABSENT_LIBRARY, "not judged"),
        (1e-6, ABSENT_LIBRARY, "missed"),
        (1e6, UNSUPPORTED_LIBRARY, "met"),
    ],
)
async def test_target_is_met_only_if_every_supported_reference_is_measured(limit, library, verdict):
    case = get_case("idle-actor", target=Target(limit, ("floor", library.name)))

    result = await run_quick_case(replace(case, subjects=[*case.subjects, library("set_up_spawn")]))

    assert (result.verdict, result.passed) == (verdict, verdict == "met")
    assert result.score == result.measurements[0].value / result.measurements[1].value
    assert f"{library.name} did not run" in report.format_markdown([result])


async def test_incorrect_result_fails_the_measurement():
    case = get_case("call", model="count")

    result = await run_quick_case(replace(case, subjects=case.subjects[:1]))

    assert (result.verdict, result.measurements[0].value) == ("failed", None)
    assert "but got '0'" in result.measurements[0].detail


async def test_missing_request_fails_the_measurement():
    case = get_case("call", options={"iterations": 1, "requests_per_turn": 2})

    result = await run_quick_case(replace(case, subjects=case.subjects[:1]))

    assert result.measurements[0].detail == "expected 130 requests, but got 65"


async def test_proxy_environment_variable_is_ignored(monkeypatch):
    async with FakeProvider() as proxy:
        monkeypatch.setenv("HTTP_PROXY", proxy.root)
        case = get_case("import")
        result = await run_quick_case(replace(case, subjects=case.subjects[:1]))

    assert (result.measurements[0].status, proxy.count) == ("measured", 0)


async def test_peer_runs_in_interpreter_without_sennit(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    venv.create(tmp_path, symlinks=True)
    dist_info = next(tmp_path.rglob("site-packages")) / "stub_peer-1.2.dist-info"
    dist_info.mkdir()
    (dist_info / "METADATA").write_text("Name: stub-peer\nVersion: 1.2\n")
    standalone_library = Library("standalone", "baseline_actors", ("stub-peer",))
    dependent_library = Library("dependent", "sennit_actors", ("stub-peer",))
    case = get_case("ask")
    peers = standalone_library("set_up_ask"), dependent_library("set_up_ask")
    case = replace(case, subjects=[case.subjects[0], *peers])

    result = await run_quick_case(case, peer_interpreter=str(tmp_path / "bin/python"))

    _, succeeded, failed = result.measurements
    assert (succeeded.status, succeeded.detail) == ("measured", "1.2")
    assert (failed.status, failed.detail) == (
        "failed",
        "ModuleNotFoundError: No module named 'sennit'",
    )


async def test_hedging_has_lower_p95_latency_than_mixture_llm():
    pytest.importorskip("mixture_llm")
    case = replace(select_cases(["sim-hedge-p95"])[0], options={"iterations": 200})

    hedged, unhedged, _ = (await BenchmarkRunner([case]).run_case(case)).measurements

    assert 3 < hedged.value < 15 < unhedged.value


def test_command_prints_json():
    result = CliRunner().invoke(command, ["sim-cache", "--json", "--check"])

    [row] = json.loads(result.stdout)["rows"]
    assert row["figures"][1]["value"] == 100 * 8_050
    assert (row["verdict"], result.exit_code) == ("met", 0)


@pytest.mark.parametrize(("options", "exit_code"), [([], 0), (["--check", "--markdown"], 1)])
def test_missed_target_is_printed_and_fails_only_with_check_option(options, exit_code):
    # `--quick` runs two branches, which is too few for prompt caching to meet the target.
    result = CliRunner().invoke(command, ["sim-cache", "--quick", *options])

    assert "missed: 0.68×" in result.stdout
    assert result.exit_code == exit_code


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["aks"], "No row matches 'aks'. Choose from: ask, "),
        (["ask", "--peers", "no/such/python"], "Cannot run no/such/python"),
    ],
)
def test_invalid_argument_is_a_usage_error(arguments, message):
    result = CliRunner().invoke(command, arguments)

    assert result.exit_code == 2
    assert message in result.stderr
