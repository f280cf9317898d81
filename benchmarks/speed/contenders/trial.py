"""The parameters, the measurement and the result checks of one round of one subject."""

import asyncio
import gc
import runpy
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Any, Literal

type Operation = Callable[..., Awaitable[Any]]
type Ready = AsyncIterator[Operation]
"""The return type of a setup function, which yields the operation to measure and then cleans up."""

type Metric = Literal["cpu", "wall", "process", "retained", "peak", "cost", "p95", "requests"]


class ResultMismatchError(Exception):
    """An operation returned an unexpected result."""


class Trial:
    """One round of one subject.

    Args:
        iterations: The number of operations to measure.
        metric: The quantity to measure.
        root_url: The fake provider's URL, without a path.
        model: The model name, which selects the fake provider's response.
        clock_path: The source file of `VirtualClockLoop`, or `None` to use the real clock.
        **options: The other options of the case and the subject.

    Attributes:
        value: The measured value, which the job sets.
        expected_request_count: The number of requests that the fake provider must have received.
    """

    def __init__(
        self,
        *,
        iterations: int,
        metric: Metric,
        root_url: str,
        model: str,
        clock_path: str | None = None,
        **options: Any,
    ) -> None:
        self.iterations = iterations
        self.metric = metric
        self.root_url = root_url
        self.openai_url = f"{root_url}/v1"
        self.model = model
        self.options = options
        self.value: float | None = None
        self.expected_request_count = 0
        self._clock_path = clock_path

    def create_event_loop(self) -> asyncio.AbstractEventLoop:
        """Return a new event loop, which uses the virtual clock if `clock_path` is set."""
        if self._clock_path is None:
            return asyncio.new_event_loop()
        # Peers cannot import Sennit, but this file depends only on the standard library.
        loop: asyncio.AbstractEventLoop = runpy.run_path(self._clock_path)["VirtualClockLoop"]()
        return loop

    @contextmanager
    def measure_block(self, unit_count: int) -> Iterator[None]:
        """Set `value` to the CPU seconds or bytes of the `with` block, divided by `unit_count`."""
        gc.collect()
        if self.metric == "cpu":
            start_time = time.process_time()
            yield
            self.value = (time.process_time() - start_time) / unit_count
            return
        import tracemalloc  # Imported lazily to exclude it from the `import` case.

        tracemalloc.start()
        yield
        gc.collect()
        retained_bytes, peak_bytes = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        self.value = (peak_bytes if self.metric == "peak" else retained_bytes) / unit_count


def check_equal(actual: object, expected: object) -> None:
    """Raise `ResultMismatchError` unless `actual` equals `expected`."""
    if actual != expected:
        raise ResultMismatchError(f"expected {expected!r:.80}, but got {actual!r:.80}")
