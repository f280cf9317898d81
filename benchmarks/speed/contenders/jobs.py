"""The jobs of the actor, strand and agent cases. All subjects of a case run the same job."""

import asyncio
import time
from collections.abc import Callable
from functools import partial

from .fixtures import ANSWER, LAYER_WIDTH, QUESTION, SYSTEM_PROMPT, make_chunks, make_history
from .trial import Operation, Trial, check_equal

CONCURRENCY = 64


async def measure_ask(trial: Trial, add_amount: Operation) -> None:
    """Measure `add_amount(amount)`, which asks a counter to add `amount` and returns the total."""
    check_equal(await add_amount(0), 0)
    with trial.measure_block(trial.iterations):
        for _ in range(trial.iterations):
            total = await add_amount(1)
    check_equal(total, trial.iterations)


async def measure_tell(trial: Trial, send_increments: Operation) -> None:
    """Measure `send_increments(count)`, which sends `count` tells and then asks for the total."""
    check_equal(await send_increments(0), 0)
    with trial.measure_block(trial.iterations):
        total = await send_increments(trial.iterations)
    check_equal(total, trial.iterations)


async def measure_spawn(trial: Trial, spawn_and_add: Operation) -> None:
    """Measure `spawn_and_add(key)`, which spawns a counter, adds 1 and does not stop it."""
    check_equal(await spawn_and_add("first"), 1)
    total = 0
    with trial.measure_block(trial.iterations):
        for key in range(trial.iterations):
            total += await spawn_and_add(str(key))
    check_equal(total, trial.iterations)


async def measure_activation(trial: Trial, activate_agent: Operation) -> None:
    """Measure `activate_agent(key)`, which activates an agent and returns its system prompt."""
    check_equal(await activate_agent("first"), SYSTEM_PROMPT)
    with trial.measure_block(trial.iterations):
        for key in range(trial.iterations):
            check_equal(await activate_agent(str(key)), SYSTEM_PROMPT)


async def measure_keyed_chat(trial: Trial, run_turn: Operation) -> None:
    """Measure `run_turn(key, text)`, a turn of a keyed agent that retains its conversation."""
    keys = map(str, range(trial.iterations + CONCURRENCY))

    async def run_next_turn() -> object:
        key = next(keys)
        return await run_turn(key, f"{QUESTION} {key}")

    await _measure_operation(trial, run_next_turn, ANSWER, concurrency=CONCURRENCY)


async def measure_call(trial: Trial, run_turn: Operation) -> None:
    """Measure concurrent calls of `run_turn(question)`, the first turn of a conversation."""
    operation, request_count = (
        partial(run_turn, QUESTION),
        trial.options.get("requests_per_turn", 1),
    )
    await _measure_operation(
        trial, operation, ANSWER, concurrency=CONCURRENCY, request_count=request_count
    )


async def measure_startup(trial: Trial, run_turn: Operation) -> None:
    """Measure the CPU time from interpreter startup until `run_turn(question)` returns."""
    check_equal(await run_turn(QUESTION), ANSWER)
    trial.value, trial.expected_request_count = time.process_time(), 1


async def measure_fork(trial: Trial, fan_out: Operation) -> None:
    """Measure `fan_out(history, questions)`, which returns one reply for each question."""
    history_length, branch_count = trial.options["history_length"], trial.options["branch_count"]
    questions = [f"{QUESTION} {index}" for index in range(branch_count)]
    operation = partial(fan_out, make_history(history_length), questions)
    expected = [str(history_length)] * branch_count
    # Warm up twice: a client with adaptive concurrency opens more connections on the second run.
    check_equal(await operation(), expected)
    trial.expected_request_count += branch_count
    await _measure_operation(
        trial, operation, expected, request_count=branch_count, unit_count=branch_count
    )


async def measure_history_fork(trial: Trial, run_fork: Operation) -> None:
    """Measure `run_fork()`, which forks a history and appends a message without a model call."""
    await _measure_operation(trial, run_fork, QUESTION, request_count=0)


async def measure_history_turn(trial: Trial, run_turn: Operation) -> None:
    """Measure `run_turn(question)` in a conversation that starts with `history_length` messages."""
    expected = str(trial.options["history_length"])
    await _measure_operation(trial, partial(run_turn, QUESTION), expected)


async def measure_mixture(trial: Trial, run_mixture: Operation) -> None:
    """Measure `run_mixture(question)`, which runs three layers and an aggregator."""
    operation = partial(run_mixture, QUESTION)
    await _measure_operation(trial, operation, ANSWER, request_count=3 * LAYER_WIDTH + 1)


async def measure_stream(trial: Trial, read_chunks: Operation) -> None:
    """Measure `read_chunks(question)`, which returns the chunks of a streamed reply."""
    operation, chunk_count = partial(read_chunks, QUESTION), trial.options["chunk_count"]
    await _measure_operation(trial, operation, make_chunks(chunk_count), unit_count=chunk_count)


async def _measure_operation(
    trial: Trial,
    operation: Operation,
    expected: object,
    *,
    concurrency: int = 1,
    request_count: int = 1,
    unit_count: int = 1,
) -> None:
    """Measure `trial.iterations` calls. `request_count` and `unit_count` are for one call."""

    async def run_worker(claim_call: Callable[[], object]) -> None:
        while claim_call():
            check_equal(await operation(), expected)

    async def run_calls(call_count: int) -> None:
        claim_call = partial(next, iter(range(call_count, 0, -1)), 0)
        await asyncio.gather(*(run_worker(claim_call) for _ in range(concurrency)))
        trial.expected_request_count += call_count * request_count

    await run_calls(concurrency)  # Open the connections before the measurement starts.
    with trial.measure_block(trial.iterations * unit_count):
        await run_calls(trial.iterations)
