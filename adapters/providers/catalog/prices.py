"""List prices from genai-prices (the `prices` extra), whose data is bundled and read offline."""

import time
from datetime import UTC, datetime
from functools import cache, lru_cache
from importlib.util import find_spec
from typing import Any, override

from sennit.actors.content.usage import Price, Usage
from sennit.runtime.lowlevel import stored_as

_RATE_FIELDS = ("input_mtok", "output_mtok", "cache_read_mtok", "cache_write_mtok")
_REFRESH_INTERVAL = 900  # Seconds. Some prices depend on the date or the time of day.


@stored_as("sennit.adapters.providers.prices:TieredPrice")
class TieredPrice(Price, frozen=True):
    """A price whose rates, for all tokens of a call, depend on the input token count."""

    tiers: tuple[tuple[int, Price], ...] = ()
    """Pairs of an input token threshold and the price above it, in ascending order."""

    @override
    def compute_cost(self, usage: Usage) -> float:
        return Price.compute_cost(self._select_tier(usage.in_tokens), usage)

    @override
    def get_max_cost(self, in_tokens: int, out_tokens: int) -> float:
        return Price.get_max_cost(self._select_tier(in_tokens), in_tokens, out_tokens)

    def _select_tier(self, in_tokens: int) -> Price:
        return next((price for start, price in reversed(self.tiers) if in_tokens > start), self)


@cache
def _is_extra_installed() -> bool:
    return find_spec("genai_prices") is not None


def is_price_data_loaded() -> bool:
    """Return whether `get_list_price` can return without importing the price data."""
    return _look_up_price.cache_info().currsize > 0 or not _is_extra_installed()


def get_list_price(pricing_id: str, model: str) -> Price | None:
    """Return the list price, or None if unknown. The first call blocks for up to a second."""
    if not _is_extra_installed():
        return None
    return _look_up_price(pricing_id, model, int(time.time() // _REFRESH_INTERVAL))


@lru_cache(maxsize=1024)
def _look_up_price(pricing_id: str, model: str, _refresh_period: int) -> Price | None:
    from genai_prices.data_snapshot import get_snapshot

    try:
        _, model_info = get_snapshot().find_provider_model(model, None, pricing_id, None)
    except LookupError:
        return None
    prices = model_info.get_prices(datetime.now(UTC))
    rates = [getattr(prices, field) for field in _RATE_FIELDS]
    if None in rates[:2]:
        return None

    def resolve_rates(token_count: int) -> list[Any]:
        return [_resolve_rate(rate, token_count) for rate in rates]

    thresholds = sorted({tier.start for rate in rates for tier in getattr(rate, "tiers", ())})
    tiers = tuple((threshold, Price(*resolve_rates(threshold))) for threshold in thresholds)
    base_rates = resolve_rates(-1)
    return TieredPrice(*base_rates, tiers=tiers) if tiers else Price(*base_rates)  # type: ignore[misc]


def _resolve_rate(rate: Any, token_count: int) -> float | None:
    if hasattr(rate, "tiers"):
        reached_rates = (tier.price for tier in reversed(rate.tiers) if token_count >= tier.start)
        rate = next(reached_rates, rate.base)
    return None if rate is None else float(rate)
