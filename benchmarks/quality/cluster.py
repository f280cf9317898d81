"""Running attempts on Ray workers. The journal, scoring and report stay in the driver."""

import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from itertools import count

from sennit.adapters import RayRuntime, WorkerLost
from sennit.adapters.util.extras import import_extra
from sennit.runtime import Actor, interleaved

from .errors import EvalError
from .execution.attempts import Answer, Attempt, Runner, run_attempt, run_uncached_attempt

_KEYS_PER_WORKER = 64
_MAX_RETRIES = 3
_CONNECT_TIMEOUT = 5.0


class AttemptWorker(Actor):
    """Runs attempts concurrently in a Ray worker process."""

    @interleaved
    async def execute_attempt(self, attempt: Attempt) -> Answer:
        """Run `attempt` without a journal."""
        return await run_uncached_attempt(attempt)


def runner_on(cluster: RayRuntime) -> Runner:
    """Create a runner that distributes attempts over Ray workers.

    An attempt whose worker process dies is retried up to three times.

    Args:
        cluster: A running `RayRuntime`.

    Returns:
        The value for the `runner` argument of `evaluate`.
    """
    key_count, attempt_counter, generation = _KEYS_PER_WORKER * len(cluster.workers), count(), 0

    async def send_attempt(attempt: Attempt, remaining_retries: int = _MAX_RETRIES) -> Answer:
        nonlocal generation
        worker = cluster.get(AttemptWorker, f"{generation}.{next(attempt_counter) % key_count}")
        try:
            return await worker.ask(AttemptWorker.execute_attempt, attempt)
        except WorkerLost:
            generation += 1  # Use new keys, because those of the lost worker would fail again.
            if not remaining_retries:
                raise
        return await send_attempt(attempt, remaining_retries - 1)

    return partial(run_attempt, remote_runner=send_attempt)


@asynccontextmanager
async def connect_to_cluster(address: str) -> AsyncIterator[Runner]:
    """Connect to the Ray cluster at `address`, and yield a runner with one worker for each CPU."""
    ray = import_extra("ray", "ray")
    if address != "auto":
        _check_address(address)
    try:
        ray.init(address, logging_level="ERROR", log_to_driver=False)
    except ConnectionError as error:
        raise EvalError(f"Cannot connect to the Ray cluster at {address!r}: {error}") from None
    try:
        async with RayRuntime() as cluster:
            yield runner_on(cluster)
    finally:
        ray.shutdown()


def _check_address(address: str) -> None:
    """Fail fast, since `ray.init` retries for minutes, and starts a new cluster for "local"."""
    host, _, port = address.rpartition(":")
    if not (host and port.isdecimal() and int(port) < 2**16) or "/" in host:
        raise EvalError(f"The Ray address must be HOST:PORT or auto, got {address!r}.")
    try:
        socket.create_connection((host.strip("[]"), int(port)), _CONNECT_TIMEOUT).close()
    except OSError as error:
        raise EvalError(
            f"No Ray answers at {address}: {error}. Check that the head node is running."
        ) from None
