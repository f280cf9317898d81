"""The steps that reorder, filter or map responses, and the step that repeats other steps."""

import inspect
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from sennit.runtime.lowlevel import stored_as

from ... import runes as L
from ..stage import Stage, Step


@stored_as("sennit.actors.pipelines.transforms:Shuffle")
class Shuffle(NamedTuple):
    """Reorders the responses randomly."""

    async def apply(self, stage: Stage) -> list[str]:
        """Return a random permutation of the responses."""
        return stage.random.sample(stage.responses, len(stage.responses))


@stored_as("sennit.actors.pipelines.transforms:Dropout")
class Dropout(NamedTuple):
    """Drops responses randomly, but keeps at least one.

    Args:
        rate: The probability of dropping each response, from 0 to 1.
    """

    rate: float

    async def apply(self, stage: Stage) -> list[str]:
        """Return the responses that were not dropped."""
        retained = [text for text in stage.responses if stage.random.random() >= self.rate]
        return retained or stage.random.sample(stage.responses, min(1, len(stage.responses)))


@stored_as("sennit.actors.pipelines.transforms:Sample")
class Sample(NamedTuple):
    """Keeps a random sample of the responses.

    Args:
        n: The maximum number of responses to keep.
    """

    n: int

    async def apply(self, stage: Stage) -> list[str]:
        """Return up to `n` responses, sampled without replacement."""
        return stage.random.sample(stage.responses, min(self.n, len(stage.responses)))


@stored_as("sennit.actors.pipelines.transforms:Take")
class Take(NamedTuple):
    """Keeps the first responses.

    Args:
        n: The maximum number of responses to keep.
    """

    n: int

    async def apply(self, stage: Stage) -> list[str]:
        """Return the first `n` responses."""
        return stage.responses[: self.n]


class Filter(NamedTuple):
    """Keeps the responses that satisfy a predicate.

    Args:
        fn: The predicate, which may be async.
    """

    fn: Callable[[str], object]

    async def apply(self, stage: Stage) -> list[str]:
        """Return the responses for which `fn` returns a true value."""
        mask = await map_concurrently(self.fn, stage.responses)
        return [text for text, is_match in zip(stage.responses, mask, strict=True) if is_match]


class Map(NamedTuple):
    """Transforms each response.

    Args:
        fn: The function to apply to each response, which may be async.
    """

    fn: Callable[[str], str | Awaitable[str]]

    async def apply(self, stage: Stage) -> list[str]:
        """Return the result of `fn` for each response."""
        return await map_concurrently(self.fn, stage.responses)


class Repeat(NamedTuple):
    """Runs nested steps in a loop.

    Args:
        steps: The steps of one iteration.
        until: A predicate on the responses that ends the loop. It may be async.
        limit: The maximum number of iterations.
    """

    steps: Sequence[Step]
    until: Callable[[list[str]], object] | None = None
    limit: int = 3

    async def apply(self, stage: Stage) -> list[str]:
        """Return the responses of the last iteration."""
        responses = stage.responses
        for iteration in range(1, self.limit + 1):
            responses = await stage.run_steps(self.steps, responses)
            stage.notes["rounds"] = iteration
            if self.until is not None:
                [is_done] = await map_concurrently(self.until, [list(responses)])
                if is_done:
                    break
        return responses


async def map_concurrently[T](function: Callable[[T], Any], values: list[T]) -> list[Any]:
    """Apply `function` to each value. Async calls run concurrently, each in its own fork."""
    if inspect.iscoroutinefunction(function):
        return await L.all([partial(function, value) for value in values])
    results = [function(value) for value in values]
    if any(map(inspect.isawaitable, results)):
        return await L.all([partial(_await_if_needed, result) for result in results])
    return results


async def _await_if_needed(result: object) -> object:
    return await result if inspect.isawaitable(result) else result
