"""Parsing locale-formatted numbers, in which `1,234` can mean 1234 or 1.234."""

import re
from decimal import Decimal

_MAX_LENGTH = 100
_GROUP_SEPARATORS = "'\u2019 \xa0\u202f"
_FULL_WIDTH_TO_ASCII = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)}
_NUMERIC_CELL = re.compile(
    rf"'?(?P<parenthesis>\()?[$€£]?\s?(?P<sign>[-+\u2212\u2013]?)[$€£]?\s?"
    rf"(?P<digits>[.,]?\d(?:[\d.,{_GROUP_SEPARATORS}]*\d)?)(?P<exponent>[eE][-+]?\d{{1,3}})?"
    r"\s?[^\d\s.,()-]{0,10}(?P<trailing_minus>-)?(?(parenthesis)\))"
)
_PATTERN_BY_SEPARATOR = {
    separator: re.compile(
        rf"(\d*|[1-9]\d{{0,2}}(?:(?:[{group}]\d\d)*[{group}]\d{{3}}|(?:[{group}]\d{{3}})+))"
        rf"(?:[{separator}](\d+))?"
    )
    for separator, group in {".": f",{_GROUP_SEPARATORS}", ",": f".{_GROUP_SEPARATORS}"}.items()
}


def parse_number(cell: str) -> dict[str, Decimal]:
    """Return the value of `cell` for each decimal separator that it is valid with.

    A currency symbol or a unit is ignored. The result is empty if `cell` is not a number.
    """
    if len(cell) > _MAX_LENGTH:
        return {}
    if cell.isdecimal():
        return dict.fromkeys(_PATTERN_BY_SEPARATOR, Decimal(cell))
    if not (match := _NUMERIC_CELL.fullmatch(cell.translate(_FULL_WIDTH_TO_ASCII))):
        return {}
    is_negative = match["sign"] not in ("", "+") or match["trailing_minus"] or match["parenthesis"]
    sign, exponent = "-" if is_negative else "", match["exponent"] or ""
    values = {}
    for separator, pattern in _PATTERN_BY_SEPARATOR.items():
        if parts := pattern.fullmatch(match["digits"]):
            integer_part = re.sub(r"\D", "", parts[1])
            values[separator] = Decimal(f"{sign}{integer_part}.{parts[2] or 0}{exponent}")
    return values
