"""95% confidence intervals. Each input value is one item's mean over its repeats."""

from collections.abc import Sequence
from math import fsum, sqrt
from statistics import NormalDist, fmean, quantiles

from msgspec import Struct

from sennit.adapters.util.extras import import_extra

_ALPHA = 0.05


class Estimate(Struct, frozen=True):
    """A sample mean and its confidence interval."""

    value: float
    low: float
    high: float


def estimate_accuracy(scores: Sequence[float]) -> Estimate:
    """Return the mean of `scores` in [0, 1], with Wilson's interval if all are 0 or 1."""
    if not set(scores) <= {0, 1}:
        return _estimate_bounded_mean(scores, 0, _ALPHA)
    mean, weight = fmean(scores), NormalDist().inv_cdf(_ALPHA / 2) ** 2 / len(scores)
    margin = sqrt(weight * (mean * (1 - mean) + weight / 4))
    return _create_estimate(mean, (mean + weight / 2) / (1 + weight), margin / (1 + weight), 0)


def estimate_difference(differences: Sequence[float], pair_count: int = 1) -> Estimate:
    """Return the mean of two candidates' paired score `differences`.

    The significance level is divided by `pair_count` (Bonferroni's correction). Without that, a
    comparison of many equal candidates would produce false positives.
    """
    return _estimate_bounded_mean(differences, -1, _ALPHA / pair_count)


def compute_percentile(values: Sequence[float], rank: int) -> float | None:
    """Return the percentile `rank` (1 to 99) of `values`, or None if there are no values."""
    if len(values) < 2:
        return values[0] if values else None
    return quantiles(values, n=100, method="inclusive")[rank - 1]


def _estimate_bounded_mean(values: Sequence[float], minimum: float, alpha: float) -> Estimate:
    """Return Student's interval for `values` padded with the two bounds, `minimum` and 1.

    Without padding, a small sample of equal values would have an interval of zero width. For
    paired binary scores this is Bonett and Price's adjustment.
    """
    padded = [*values, minimum, 1]
    size, center = len(padded), fmean(padded)
    standard_error = sqrt(fsum((value - center) ** 2 for value in padded) / (size - 1) / size)
    # Importing `scipy.stats` would take longer than a small evaluation.
    t_value = float(import_extra("scipy.special", "eval").stdtrit(size - 1, 1 - alpha / 2))
    return _create_estimate(fmean(values), center, t_value * standard_error, minimum)


def _create_estimate(mean: float, center: float, margin: float, minimum: float) -> Estimate:
    """Extend the interval to include `mean`, and clamp it to [`minimum`, 1]."""
    low, high = min(center - margin, mean), max(center + margin, mean)
    return Estimate(mean, float(max(low, minimum)), float(min(high, 1)))
