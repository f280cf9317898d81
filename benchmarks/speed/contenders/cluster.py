"""The job and the subjects of the Ray cases.

Each subject starts a two-node cluster in a subprocess whose only network interface is loopback.
"""

import asyncio
import sys
import time
from collections.abc import Sequence
from functools import partial

from sennit.adapters import RayRuntime
from sennit.adapters.ray import loopback
from sennit.adapters.util.extras import import_extra
from sennit.runtime import Actor

from .trial import Operation, Ready, Trial, check_equal

CONCURRENCY = 1000
_ROUND_COUNT = 5
_MODULE_NAME = "sennit.benchmarks.speed.contenders.cluster"
"""The fully qualified name, because Ray workers cannot import `contenders` as a top-level name."""


class PlainCounter:
    """The state and the handler that the Sennit actor and the Ray actor share."""

    total = 0

    def add(self, summand_count: int) -> int:
        """Sum `summand_count` integers to use CPU time, then increment and return the total."""
        sum(range(summand_count))
        self.total += 1
        return self.total


class Counter(PlainCounter, Actor):
    """`PlainCounter` as a Sennit actor."""


async def measure_asks(trial: Trial, measure_on_cluster: Operation) -> None:
    """Record `measure_on_cluster(ask_count, summand_count)`, the seconds for each ask."""
    trial.value = await measure_on_cluster(trial.iterations, trial.options["summand_count"])


async def set_up_ray_runtime(trial: Trial) -> Ready:
    """Yield an operation that measures asks on a `RayRuntime` with `worker_count` workers."""
    yield partial(_measure_in_subprocess, trial.options["worker_count"])


async def set_up_ray_actor(_: Trial) -> Ready:
    """Yield an operation that measures calls to a plain Ray actor."""
    yield partial(_measure_in_subprocess, 0)


async def _measure_in_subprocess(*arguments: int) -> float:
    script = f"from {_MODULE_NAME} import run_on_cluster; run_on_cluster{arguments}"
    process = await asyncio.create_subprocess_exec(
        *loopback.isolated([sys.executable, "-P", "-c", script]), stdout=asyncio.subprocess.PIPE
    )
    output, _ = await process.communicate()
    if process.returncode:
        sys.exit(process.returncode)  # The subprocess has written its error to the shared stderr.
    [result_line] = [line for line in output.splitlines() if line.startswith(b"seconds ")]
    return float(result_line.split()[1])


def run_on_cluster(worker_count: int, ask_count: int, summand_count: int) -> None:
    """Print the seconds for each ask. If `worker_count` is 0, use a plain Ray actor."""

    async def measure_sennit() -> float:
        async with RayRuntime(worker_count) as runtime:
            refs = [runtime.get(Counter, str(key)) for key in range(CONCURRENCY)]
            operations = [partial(ref.ask, Counter.add, summand_count) for ref in refs]
            return await _measure_fastest_round(operations, ask_count)

    async def measure_ray_actor() -> float:
        counter = import_extra("ray", "ray").remote(PlainCounter).remote()
        operations = [partial(counter.add.remote, summand_count)] * CONCURRENCY
        return await _measure_fastest_round(operations, ask_count)

    with loopback.cluster(2):
        seconds = asyncio.run(measure_sennit() if worker_count else measure_ray_actor())
        print("seconds", seconds, flush=True)


async def _measure_fastest_round(operations: Sequence[Operation], ask_count: int) -> float:
    async def repeat_operation(operation: Operation, repeat_count: int) -> None:
        previous_total = 0
        for _ in range(repeat_count):
            total = await operation()
            check_equal(total > previous_total, True)
            previous_total = total

    async def measure_round(repeat_count: int) -> float:
        start_time = time.perf_counter()
        await asyncio.gather(*(repeat_operation(op, repeat_count) for op in operations))
        return (time.perf_counter() - start_time) / (repeat_count * len(operations))

    await measure_round(1)  # Activate the actors before the measurement starts.
    repeat_count = max(ask_count // len(operations), 1)
    return min([await measure_round(repeat_count) for _ in range(_ROUND_COUNT)])
