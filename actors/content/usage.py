"""Token usage and token prices."""

from typing import Final

from msgspec import Struct

from sennit.runtime.lowlevel import stored_as


@stored_as("sennit.actors.usage:Usage")
class Usage(Struct, frozen=True, gc=False, omit_defaults=True):
    """The token counts and cost of one or more model calls. Instances can be added with `+`.

    Args:
        in_tokens: All input tokens, including cache reads and cache writes.
        out_tokens: All output tokens, including reasoning.
        cached_tokens: The input tokens read from the provider's cache.
        cache_write_tokens: The input tokens written to the provider's cache.
        reasoning_tokens: The output tokens used for reasoning.
        usd: The cost in US dollars. None if any call had no price, because a partial sum would
            understate the cost.
        calls: The number of model calls.
        estimated: Whether the provider did not report the usage of at least one call.
    """

    in_tokens: int = 0
    out_tokens: int = 0
    cached_tokens: int = 0
    cache_write_tokens: int = 0
    reasoning_tokens: int = 0
    usd: float | None = None
    calls: int = 1
    estimated: bool = False

    @property
    def tokens(self) -> int:
        """The sum of input and output tokens."""
        return self.in_tokens + self.out_tokens

    def __add__(self, other: Usage) -> Usage:
        if self is ZERO_USAGE:
            return other
        if other is ZERO_USAGE:
            return self
        return Usage(
            self.in_tokens + other.in_tokens,
            self.out_tokens + other.out_tokens,
            self.cached_tokens + other.cached_tokens,
            self.cache_write_tokens + other.cache_write_tokens,
            self.reasoning_tokens + other.reasoning_tokens,
            None if self.usd is None or other.usd is None else self.usd + other.usd,
            self.calls + other.calls,
            self.estimated or other.estimated,
        )


ZERO_USAGE: Final = Usage(usd=0.0, calls=0)
"""The usage when no call was made, or when the provider rejected the call without billing it."""

UNREPORTED_USAGE: Final = Usage(estimated=True)
"""The usage of a call that may have been billed, but for which the provider reported no usage."""


@stored_as("sennit.actors.usage:Price")
class Price(Struct, frozen=True):
    """Token prices, in US dollars per million tokens.

    Args:
        input: The price of uncached input tokens.
        output: The price of output tokens.
        cached: The price of cache reads. Defaults to `input`.
        cache_write: The price of cache writes. Defaults to `input`.

    Raises:
        ValueError: A price is negative or NaN.
    """

    input: float
    output: float
    cached: float | None = None
    cache_write: float | None = None

    def __post_init__(self) -> None:
        if not all(rate >= 0 for rate in (self.input, self.output, *self._get_cache_rates())):
            raise ValueError(f"Each price must be at least 0, got {self!r}.")

    def compute_cost(self, usage: Usage) -> float:
        """Return the cost of `usage` in US dollars."""
        read_rate, write_rate = self._get_cache_rates()
        uncached_tokens = max(usage.in_tokens - usage.cached_tokens - usage.cache_write_tokens, 0)
        return (
            uncached_tokens * self.input
            + usage.cached_tokens * read_rate
            + usage.cache_write_tokens * write_rate
            + usage.out_tokens * self.output
        ) / 1e6

    def get_max_cost(self, in_tokens: int, out_tokens: int) -> float:
        """Return the maximum cost of these token counts, for any mix of cache reads and writes."""
        max_input_rate = max(self.input, *self._get_cache_rates())
        return (in_tokens * max_input_rate + out_tokens * self.output) / 1e6

    def _get_cache_rates(self) -> tuple[float, float]:
        return (
            self.input if self.cached is None else self.cached,
            self.input if self.cache_write is None else self.cache_write,
        )
