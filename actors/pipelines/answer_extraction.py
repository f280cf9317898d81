"""The built-in extractors, which reduce a response to the answer that a majority vote counts."""

import re
from collections.abc import Callable, Hashable
from decimal import Decimal
from typing import Literal

type Extractor = Callable[[str], Hashable] | Literal["text", "number"]

_NUMBER_PATTERN = re.compile(
    r"(?:(?<![\w)])([-\u2212])[$€£]?)?(\d{1,3}(?:,\d{3})+(?!\d)(?:\.\d+)?|\d+(?:\.\d+)?|\.\d+)"
)


def extract_last_number(text: str) -> Decimal | None:
    """Return the last number in `text`, parsing its sign, thousands separators and decimals."""
    if not (matches := _NUMBER_PATTERN.findall(text)):
        return None
    sign, digits = matches[-1]
    return Decimal(("-" if sign else "") + digits.replace(",", ""))


def normalize_text(text: str) -> str | None:
    """Return `text` case-folded, without extra whitespace or trailing periods, or None if empty."""
    return " ".join(text.casefold().split()).rstrip(".") or None


EXTRACTORS: dict[str, Callable[[str], Hashable]] = {
    "text": normalize_text,
    "number": extract_last_number,
}
