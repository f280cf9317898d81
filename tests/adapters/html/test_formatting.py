import pytest

from sennit.adapters.html import format_count, format_percent, format_seconds, format_usd


@pytest.mark.parametrize(
    ("formatter", "value", "expected"),
    [
        (format_usd, None, "n/a"),
        (format_usd, 0, "$0.00"),
        (format_usd, 0.00019, "$0.00019"),
        (format_usd, 0.12345, "$0.123"),
        (format_usd, 0.99999, "$1.00"),
        (format_usd, 1234.5, "$1,234.50"),
        (format_percent, 0.9999, ">99.9%"),
        (format_percent, 0.5, "50.0%"),
        (format_count, 12345, "12,345"),
        (format_seconds, 0.0012, "1.2 ms"),
        (format_seconds, 0.9999, "1.0 s"),
        (format_seconds, 119.9, "2 min 0 s"),
    ],
)
def test_number_formats(formatter, value, expected):
    assert formatter(value) == expected
