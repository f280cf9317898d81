"""Parsing CSV and TSV text, with detection of the header row and the delimiter."""

import csv
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from decimal import Decimal
from itertools import islice, zip_longest
from math import inf, isclose
from typing import NamedTuple

from ..errors import ParseError
from .items import Column, normalize_name
from .number_formats import parse_number

MAX_CELL_LENGTH = 1 << 26
MAX_MISSING_CELLS = 1 << 21
"""Bounds the memory for padding short rows, which the file size limit does not."""
MAX_HEADER_SEARCH_ROWS = 100

_DELIMITERS = ",;\t|"
_SINGLE_COLUMN_DELIMITER = "\x1f"
_LINE = re.compile(r".*\n|.+")
_SUMMARY_LABEL = re.compile(
    r"(?:(?P<sum>(?:grand |sub-?)?totals?|sum)|average|mean)[ :]*", re.IGNORECASE
)


class _ParsedRow(NamedTuple):
    line_number: int
    delimiter: str
    cells: list[str]


class CsvTable:
    """A table whose header is the first row that contains `columns` under some delimiter."""

    def __init__(self, text: str, columns: Sequence[Column]) -> None:
        csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL_LENGTH))
        self._text = text
        self._columns = columns
        self._header_line_number, self.delimiter, self._header = self._find_header()
        for column in columns:
            if len(matches := column.find_matches(self._header)) > 1:
                raise ParseError(self._header_line_number, column.format_ambiguity_error(matches))
            if column.required and not matches:
                message = column.format_missing_error(self._header)
                raise ParseError(self._header_line_number, message)

    def read_rows(self) -> list[tuple[int, dict[str, str]]]:
        """Return `(line_number, row)` for each data row, excluding a final row of totals."""
        header, rows, missing_count = self._header, [], 0
        data = self._iter_cells(self.delimiter, self._header_line_number, strict=True)
        for line_number, cells in data:
            if len(cells) > len(header):
                raise ParseError(
                    line_number,
                    f"The row has {len(cells)} cells, but the header has {len(header)}. "
                    f"Enclose any cell that contains {self.delimiter!r} in double quotes.",
                )
            missing_count += len(header) - len(cells)
            if missing_count > MAX_MISSING_CELLS + len(self._text):
                raise ParseError(
                    line_number,
                    f"The rows are far shorter than the header: {missing_count:,} cells are "
                    "missing. Remove the unused columns.",
                )
            if not self._is_header(cells):  # Concatenated files repeat the header.
                rows.append((line_number, dict(zip_longest(header, cells, fillvalue=""))))
        if len(rows) > 1 and _has_totals_row(rows):
            rows.pop()
        return rows

    def _is_header(self, cells: list[str]) -> bool:
        pairs = zip_longest(cells, self._header, fillvalue="")
        return all(normalize_name(cell) == normalize_name(name) for cell, name in pairs)

    def _find_header(self) -> _ParsedRow:
        """Return the header, or else the closest match, whose cells the error message lists."""
        rows: list[_ParsedRow] = []
        # `max` returns the first of equal rows, so commas in a single-column file stay text.
        for delimiter in (_SINGLE_COLUMN_DELIMITER, *_DELIMITERS):
            with suppress(ParseError):
                data = self._iter_cells(delimiter, 1, strict=False)
                for line_number, cells in islice(data, MAX_HEADER_SEARCH_ROWS):
                    rows.append(_ParsedRow(line_number, delimiter, cells))
        if not rows:
            raise ValueError("The file has no items.")

        def rank_row(row: _ParsedRow) -> tuple[int, bool, int, bool]:
            match_count = sum(bool(column.find_matches(row.cells)) for column in self._columns)
            is_multi_column = len(row.cells) > 1
            is_fallback = not match_count and is_multi_column
            return match_count, is_fallback, -row.line_number, is_multi_column

        # A single matching cell may be a title. After a multi-column match, every row is data.
        required_columns = [column for column in self._columns if column.required]
        matching_line_numbers = [
            line_number
            for line_number, _, cells in rows
            if len(cells) > 1 and all(column.find_matches(cells) for column in required_columns)
        ]
        last_line_number = min(matching_line_numbers, default=inf)
        return max((row for row in rows if row.line_number <= last_line_number), key=rank_row)

    def _iter_cells(
        self, delimiter: str, first_line_number: int, *, strict: bool
    ) -> Iterator[tuple[int, list[str]]]:
        """Yield `(line_number, cells)` for each non-empty row, without trailing empty cells."""
        line_number = first_line_number
        lines = islice((match[0] for match in _LINE.finditer(self._text)), line_number - 1, None)
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)
        try:
            for row in reader:
                cells = [cell.strip() for cell in row]
                while cells and not cells[-1]:
                    cells.pop()
                if cells:
                    yield line_number, cells
                line_number = first_line_number + reader.line_num
        except csv.Error as error:
            raise ParseError(
                line_number,
                f"A quoted cell is malformed ({error}). Enclose the entire cell in double quotes, "
                'and escape a quote inside it as "".',
            ) from None


def _has_totals_row(rows: list[tuple[int, dict[str, str]]]) -> bool:
    """Return whether the last row has a label such as "Total" and the sum of a column.

    Raises:
        ParseError: The row has a summary label and numbers, but none of them is a column's sum.
    """
    line_number, last_row = rows[-1]
    names = [name for name, cell in last_row.items() if cell]
    if not names or not (label := _SUMMARY_LABEL.fullmatch(last_row[names[0]])):
        return False
    if not all(parse_number(last_row[name]) or last_row[name][0] == "=" for name in names[1:]):
        return False
    for name in names[1:] if label["sum"] else ():
        column_values = [parse_number(row[name]) for _, row in rows[:-1]]
        for separator, total in parse_number(last_row[name]).items():
            column_sum = sum(values.get(separator, Decimal()) for values in column_values)
            # A spreadsheet's total can include floating-point rounding error.
            if any(column_values) and isclose(column_sum, total):
                return True
    raise ParseError(
        line_number,
        f"The last row, {label[0]!r}, appears to be a spreadsheet summary. "
        "Remove the row or, if it is an item, move it to an earlier line.",
    )
