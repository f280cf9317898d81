"""The job and the subjects of the serving and tracing cases.

A server's clients run in a subprocess, which excludes their CPU time from the measurement.
"""

import asyncio
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path

import aiohttp
from aiohttp import web

from sennit.adapters import Trace
from sennit.adapters.server import listen, make_app
from sennit.runtime import observe

from .baseline_http import Client
from .fixtures import ANSWER, API_KEY, LAYER_WIDTH, QUESTION, make_user_message
from .jobs import CONCURRENCY
from .sennit_http import create_model, set_up_mixture
from .trial import Operation, Ready, Trial, check_equal

_CLIENT_SCRIPT = """
import asyncio, sys
sys.path.append(sys.argv[1])
from contenders.serving import run_clients
asyncio.run(run_clients(*sys.argv[2:]))
"""


async def measure_calls(trial: Trial, make_calls: Operation) -> None:
    """Measure `make_calls(call_count)`, which returns the number of successful calls."""
    # Open the connections before the measurement starts.
    check_equal(await make_calls(CONCURRENCY), CONCURRENCY)
    with trial.measure_block(trial.iterations):
        check_equal(await make_calls(trial.iterations), trial.iterations)
    trial.expected_request_count = CONCURRENCY + trial.iterations


async def set_up_server(trial: Trial) -> Ready:
    """Yield an operation that sends calls through Sennit's server."""
    app = make_app({trial.model: create_model(trial)}, api_key=API_KEY)
    async with listen(app) as root_url, _start_clients(root_url, trial.model) as make_calls:
        yield make_calls


async def set_up_direct_calls(trial: Trial) -> Ready:
    """Yield an operation that calls the provider with the baseline client."""
    async with Client(trial) as client:
        yield partial(_make_calls, client)


async def set_up_minimal_proxy(trial: Trial) -> Ready:
    """Yield an operation that sends calls through a proxy with no parsing, auth or limits."""

    async def forward_request(request: web.Request) -> web.Response:
        async with session.post(request.path, data=await request.read()) as response:
            return web.Response(body=await response.read(), content_type="application/json")

    app = web.Application()
    app.router.add_post("/v1/chat/completions", forward_request)
    async with (
        aiohttp.ClientSession(trial.root_url) as session,
        listen(app) as root_url,
        _start_clients(root_url, trial.model) as make_calls,
    ):
        yield make_calls


async def set_up_traced_mixture(trial: Trial) -> Ready:
    """Yield the mixture operation with a trace recorder, then check that it recorded every call."""
    trace = Trace()
    async with asynccontextmanager(set_up_mixture)(trial) as run_mixture, observe(trace):
        yield run_mixture
    expected_call_count = (trial.iterations + 1) * (3 * LAYER_WIDTH + 1)
    check_equal(trace.html().count('class="row is-call"'), expected_call_count)


async def run_clients(root_url: str, model: str) -> None:
    """Read a call count from each line of stdin, make the calls and print how many succeeded."""
    async with Client(Trial(iterations=0, metric="cpu", root_url=root_url, model=model)) as client:
        for line in sys.stdin:
            print(await _make_calls(client, int(line)), flush=True)


@asynccontextmanager
async def _start_clients(root_url: str, model: str) -> AsyncIterator[Operation]:
    import_directory, pipe = str(Path(__file__).parents[1]), asyncio.subprocess.PIPE
    command = sys.executable, "-P", "-c", _CLIENT_SCRIPT, import_directory, root_url, model
    process = await asyncio.create_subprocess_exec(*command, stdin=pipe, stdout=pipe)
    assert process.stdin and process.stdout
    stdin, stdout = process.stdin, process.stdout

    async def make_calls(call_count: int) -> int:
        stdin.write(b"%d\n" % call_count)
        return int(await stdout.readline() or 0)

    try:
        yield make_calls
    finally:
        stdin.close()
        await process.wait()


async def _make_calls(client: Client, call_count: int) -> int:
    async def run_worker() -> int:
        completed_count = 0
        for _ in pending_calls:
            check_equal(await client.fetch_reply([make_user_message(QUESTION)]), ANSWER)
            completed_count += 1
        return completed_count

    pending_calls = iter(range(call_count))
    return sum(await asyncio.gather(*(run_worker() for _ in range(CONCURRENCY))))
