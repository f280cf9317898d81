"""The entry point of a subject's process."""

import asyncio
import json
import sys
from contextlib import asynccontextmanager
from importlib import import_module
from typing import Any

from .trial import Trial


def main(config_json: str) -> None:
    """Run one round for each line on stdin, and write its result to stdout as a JSON line."""
    config = json.loads(config_json)
    job = _import_function(config.pop("job"))
    setup_function = _import_function(config.pop("setup_function"))
    # Some peers print to stdout, which would corrupt the results.
    result_stream, sys.stdout = sys.stdout, sys.stderr

    async def run_trial(trial: Trial) -> None:
        async with asynccontextmanager(setup_function)(trial) as operation:
            await job(trial, operation)

    for _ in sys.stdin:
        trial = Trial(**config)
        with asyncio.Runner(loop_factory=trial.create_event_loop) as runner:
            runner.run(run_trial(trial))
        result = [trial.value, trial.expected_request_count]
        print(json.dumps(result), file=result_stream, flush=True)


def _import_function(qualified_name: str) -> Any:
    module_name, _, function_name = qualified_name.partition(":")
    return getattr(import_module(f".{module_name}", __package__), function_name)
