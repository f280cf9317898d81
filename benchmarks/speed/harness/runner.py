"""Runs the subjects of a case in interleaved rounds and keeps the minimum of each."""

import inspect
import sys
from collections.abc import Sequence
from contextlib import AsyncExitStack, aclosing

from sennit.adapters.testing import FakeProvider, VirtualClockLoop

from .case import BenchmarkCase, Subject
from .processes import RoundError, WorkerProcess, get_installed_versions
from .provider_script import create_response
from .results import CaseResult, Measurement, evaluate_target

DEFAULT_ROUND_COUNT = 12
_QUICK_SIZE_DIVISOR = 50
_UNIT_BY_METRIC = {"retained": "B", "peak": "B", "cost": "tokens", "requests": "requests"}


class BenchmarkRunner:
    """Runs benchmark cases, with one process for each subject.

    Args:
        cases: The cases whose peers must be detected.
        peer_interpreter: The Python executable that has the peers installed. Defaults to the
            current interpreter.
        round_count: The number of rounds for each case.
        quick: Whether to run one round at a reduced size, as a smoke test.

    Raises:
        ValueError: `peer_interpreter` cannot be run, or is a different Python version.
    """

    def __init__(
        self,
        cases: Sequence[BenchmarkCase],
        *,
        peer_interpreter: str | None = None,
        round_count: int = DEFAULT_ROUND_COUNT,
        quick: bool = False,
    ) -> None:
        self._peer_interpreter = peer_interpreter or sys.executable
        self._round_count = 1 if quick else round_count
        self._quick = quick
        libraries = [subject.library for case in cases for subject in case.subjects]
        distributions = {name for library in libraries for name in library.distributions}
        self._versions = get_installed_versions(self._peer_interpreter, distributions)

    async def run_case(self, case: BenchmarkCase) -> CaseResult:
        """Measure every available subject of a case.

        Args:
            case: The case to run.

        Returns:
            The measurements and the verdict. A subject that fails has the status `failed`.
        """
        by_name = {subject.name: self._check_availability(subject) for subject in case.subjects}
        async with AsyncExitStack() as stack:
            provider = await stack.enter_async_context(FakeProvider(create_response, record=False))
            workers = {
                subject.name: await stack.enter_async_context(
                    aclosing(self._create_worker(case, subject, provider.root))
                )
                for subject in case.subjects
                if by_name[subject.name].status == "measured"
            }
            for round_index in range(self._round_count):
                for name, worker in workers.items():
                    if by_name[name].status == "measured" and case.should_run(name, round_index):
                        by_name[name] = await _measure_round(by_name[name], worker, provider)
                    if case.metric == "process":  # Startup time requires a new process each round.
                        await worker.aclose()
        measurements, unit = list(by_name.values()), _UNIT_BY_METRIC.get(case.metric, "s")
        score, verdict = evaluate_target(measurements, case.target)
        return CaseResult(case.name, case.title, unit, measurements, case.target, score, verdict)

    def _check_availability(self, subject: Subject) -> Measurement:
        """Return a measurement without a value, with status `measured` if `subject` can run."""
        library = subject.library
        if library.get_unavailable_reason and (reason := library.get_unavailable_reason()):
            return Measurement(subject.name, "unsupported", detail=reason)
        if missing := [name for name in library.distributions if name not in self._versions]:
            return Measurement(subject.name, "absent", detail=f"install {', '.join(missing)}")
        version = self._versions[library.distributions[0]] if library.distributions else ""
        return Measurement(subject.name, "measured", detail=version)

    def _create_worker(self, case: BenchmarkCase, subject: Subject, root_url: str) -> WorkerProcess:
        options = case.options | subject.options
        if self._quick:
            for size_option in options.keys() & {"iterations", "branch_count"}:
                options[size_option] = max(options[size_option] // _QUICK_SIZE_DIVISOR, 1)
        config = {
            "job": case.job,
            "setup_function": f"{subject.library.module}:{subject.setup_function}",
            "metric": case.metric,
            "root_url": root_url,
            "model": f"words-{options['chunk_count']}" if case.model == "words" else case.model,
            "clock_path": inspect.getfile(VirtualClockLoop) if case.uses_virtual_clock else None,
        }
        interpreter = self._peer_interpreter if subject.library.distributions else sys.executable
        return WorkerProcess(interpreter, config | options)


async def _measure_round(
    previous: Measurement, worker: WorkerProcess, provider: FakeProvider
) -> Measurement:
    """Run one round and return `previous` with the round's value added."""
    initial_count = provider.count
    try:
        value, expected_count = await worker.run_round()
        if (request_count := provider.count - initial_count) != expected_count:
            raise RoundError(f"expected {expected_count} requests, but got {request_count}")
    except RoundError as error:
        await worker.aclose()
        return Measurement(previous.subject_name, "failed", detail=str(error))
    values = (*previous.round_values, value)
    return Measurement(previous.subject_name, "measured", min(values), previous.detail, values)
