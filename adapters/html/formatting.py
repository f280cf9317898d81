"""Human-readable number formats. Each function is also a template filter."""

from math import floor, log10

_NOT_AVAILABLE = "n/a"


def format_count(value: float | None) -> str:
    """Format `value` as an integer with thousands separators, or None as "n/a"."""
    return _NOT_AVAILABLE if value is None else f"{value:,.0f}"


def format_percent(fraction: float | None) -> str:
    """Format `fraction` with one decimal place, never rounded to 0% or 100%, or None as "n/a"."""
    if fraction is None:
        return _NOT_AVAILABLE
    if 0 < fraction < 0.0005:
        return "<0.1%"
    return ">99.9%" if 0.9995 <= fraction < 1 else f"{fraction:.1%}"


def format_usd(usd: float | None) -> str:
    """Format `usd` with two decimal places (three significant digits below $1), or as "n/a"."""
    if usd is None:
        return _NOT_AVAILABLE
    if not 0 < usd < 1:
        return f"${usd:,.2f}"
    integer_part, _, decimals = f"{usd:.{2 - floor(log10(usd))}f}".partition(".")
    return f"${integer_part}.{decimals.rstrip('0'):0<2}"


def format_seconds(duration: float | None) -> str:
    """Format `duration` in milliseconds, seconds or minutes, or None as "n/a"."""
    if duration is None:
        return _NOT_AVAILABLE
    if duration < 0.00995:
        return f"{duration * 1000:.1f} ms"
    if duration < 0.9995:
        return f"{duration * 1000:.0f} ms"
    if duration < 59.95:
        return f"{duration:.1f} s"
    minutes, seconds = divmod(round(duration), 60)
    return f"{minutes} min {seconds} s"
