"""The jobs of the simulation cases, whose values come from a simulated provider."""

import asyncio
from random import Random

from .fixtures import ANSWER, LAYER_WIDTH, QUESTION
from .trial import Operation, Trial, check_equal

LATENCY_SIGMA = 0.2
SLOW_CALL_PROBABILITY = 1 / 20
SLOW_CALL_FACTOR = 10


class TailLatencyClient:
    """A pipeline client with log-normal latency of median 1 s, and occasional slow calls."""

    def __init__(self) -> None:
        self.request_count = 0
        self._random = Random(0)

    async def __call__(self, **_: object) -> tuple[str, int, int]:
        """Sleep for a random latency, then return the answer and its token counts."""
        self.request_count += 1
        factor = SLOW_CALL_FACTOR if self._random.random() < SLOW_CALL_PROBABILITY else 1
        await asyncio.sleep(self._random.lognormvariate(0, LATENCY_SIGMA) * factor)
        return ANSWER, 10, 10


async def measure_tail_latency(trial: Trial, run_mixture: Operation) -> None:
    """Measure the p95 latency or the mean request count of `run_mixture(question, client)`."""
    client, get_time, latencies = TailLatencyClient(), asyncio.get_running_loop().time, []
    min_request_count = 2 * LAYER_WIDTH + 1
    for _ in range(trial.iterations):
        start_time, initial_count = get_time(), client.request_count
        check_equal(await run_mixture(QUESTION, client), ANSWER)
        check_equal(min(client.request_count - initial_count, min_request_count), min_request_count)
        latencies.append(get_time() - start_time)
    p95_latency = sorted(latencies)[int(0.95 * trial.iterations)]
    trial.value = p95_latency if trial.metric == "p95" else client.request_count / trial.iterations


async def measure_input_cost(trial: Trial, run_branches: Operation) -> None:
    """Measure `run_branches(prefix, questions)`, which returns the replies and the input cost."""
    # The fake provider counts four bytes as one token.
    prefix = (ANSWER * 500)[: 8_000 * 4]
    questions = [f"{index}. {QUESTION * 5}"[: 50 * 4] for index in range(trial.iterations)]
    replies, trial.value = await run_branches(prefix, questions)
    check_equal(replies, [ANSWER] * trial.iterations)
