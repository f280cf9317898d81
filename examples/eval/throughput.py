"""Measure the evaluation harness's throughput, with a stub model and the journal enabled.

Usage: python throughput.py 10000 100000
"""

import asyncio
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter, process_time

from sennit.adapters import SQLite
from sennit.adapters.testing import Scripted
from sennit.benchmarks import Item, evaluate
from sennit.runtime import Runtime


async def measure_throughput(item_count: int) -> str:
    """Evaluate `item_count` items and return a summary of the rate and the CPU time per item."""
    models = {"instant": Scripted("It is 3.", repeat=True, record=False)}
    items = [Item(f"What is {number} modulo 7?", str(number % 7)) for number in range(item_count)]
    await evaluate(models, items, limit=1)  # Warm up to exclude imports from the timing.
    with TemporaryDirectory() as directory:
        start_time, start_cpu_time = perf_counter(), process_time()
        async with Runtime(store=SQLite(Path(directory, "eval.db"))):
            report = await evaluate(models, items, "number")
        rate = item_count / (perf_counter() - start_time)
        cpu_time = (process_time() - start_cpu_time) / item_count
    return f"{report.items:,} items: {rate:,.0f} a second, {cpu_time * 1e6:.0f} µs of CPU each"


if __name__ == "__main__":
    for item_count in sys.argv[1:] or ["10000"]:
        print(asyncio.run(measure_throughput(int(item_count))))
