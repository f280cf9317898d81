"""The jobs of the storage cases: SQLite in WAL mode with `synchronous=FULL`, and a stub model.

The operation `run_turn(key, text)` runs one turn and commits it to disk before returning.
"""

import asyncio
import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from .fixtures import ANSWER, QUESTION
from .jobs import CONCURRENCY
from .trial import Operation, Trial, check_equal

MESSAGE_BYTES = 500
"""The size of each question and each reply."""

_PADDED_QUESTION = (QUESTION * MESSAGE_BYTES)[:MESSAGE_BYTES]


def make_reply(message_count: int) -> str:
    """Return the stub model's reply. It includes `message_count` so that jobs detect data loss."""
    return f"{message_count}. {ANSWER * 7}"[:MESSAGE_BYTES]


@contextmanager
def create_database_path(trial: Trial) -> Iterator[Path]:
    """Yield a temporary database path, and record it in `trial.options` for the job."""
    with TemporaryDirectory() as directory:
        trial.options["database_path"] = path = Path(directory, "agents.db")
        yield path


async def measure_turn_time(trial: Trial, run_turn: Operation) -> None:
    """Measure the wall-clock time of a turn, because CPU time excludes waiting for disk I/O."""
    keys, turn_count = list(map(str, range(CONCURRENCY))), max(trial.iterations // CONCURRENCY, 1)
    await asyncio.gather(*(_run_turns(run_turn, key, range(1)) for key in keys))
    start_time = time.perf_counter()
    await asyncio.gather(*(_run_turns(run_turn, key, range(1, turn_count + 1)) for key in keys))
    trial.value = (time.perf_counter() - start_time) / (turn_count * CONCURRENCY)


async def measure_disk_usage(trial: Trial, run_turn: Operation) -> None:
    """Measure the bytes for each message, using the database size as of a WAL checkpoint."""
    await _run_turns(run_turn, "only", range(turn_count := trial.options["turn_count"]))
    with closing(sqlite3.connect(trial.options["database_path"])) as connection:
        query = "SELECT * FROM pragma_page_count, pragma_page_size"
        [(page_count, page_size)] = connection.execute(query)
    trial.value = page_count * page_size / (2 * turn_count)


async def measure_memory_usage(trial: Trial, run_turn: Operation) -> None:
    """Measure the total retained memory after one turn of each of `trial.iterations` agents."""

    async def run_worker() -> None:
        for key in keys:
            await _run_turns(run_turn, key, range(1))

    await _run_turns(run_turn, "first", range(1))
    keys = map(str, range(trial.iterations))
    with trial.measure_block(1):
        await asyncio.gather(*(run_worker() for _ in range(CONCURRENCY)))


async def _run_turns(run_turn: Operation, key: str, turn_indexes: range) -> None:
    for turn_index in turn_indexes:
        check_equal(await run_turn(key, _PADDED_QUESTION), make_reply(2 * turn_index + 1))
