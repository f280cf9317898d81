"""Reading a dataset file: decoding its text, detecting its format and parsing JSON."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from ..errors import EvalError, ParseError
from .csv_tables import CsvTable
from .items import Column, Item, RowParser

MAX_FILE_SIZE = 1 << 30

_JSON_PREFIX = re.compile(r'\s*(\[\s*)?\{\s*"')
_JSON_SEPARATORS = re.compile(r"(?:[\s,\ufeff\x1a\x1e]+|(?:#|//).*)*+")
# ZIP (including .xlsx), OLE (.xls), gzip and Parquet.
_BINARY_SIGNATURES = b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b", b"PAR1"


def read_items(
    source: str | PathLike[str] | Iterable[Mapping[str, Any]],
    *,
    input: str | None = None,
    target: str | None = None,
    prompt: str | None = None,
    encoding: str | None = None,
) -> list[Item]:
    """Read evaluation items from a file or from dictionaries.

    Args:
        source: The path of a JSON Lines, JSON, CSV or TSV file, or an iterable of rows.
        input: The column of prompts. By default, one with a common name such as `question`.
        target: The column of expected answers. By default, one with a common name such as
            `answer`, if there is one.
        prompt: A template to use instead of `input`, such as "{passage} Question: {question}".
        encoding: The encoding of a file that is not UTF-8, UTF-16 or UTF-32, such as "cp1252".

    Returns:
        An item for each non-empty row, in order.

    Raises:
        EvalError: The file is unreadable, malformed or empty, or a column is missing or ambiguous.
    """
    parser = RowParser(input, target, prompt)
    if not isinstance(source, str | PathLike):
        return parser.parse_rows(enumerate(source, 1), "item")
    path = Path(source)
    try:
        text = _read_text(path, encoding)
        if path.suffix.lower() in (".json", ".jsonl", ".ndjson") or _JSON_PREFIX.match(text):
            items = parser.parse_rows(_iter_json_rows(text, parser.columns[0]), f"{path}, line")
        else:
            table = CsvTable(text, parser.columns)
            items = parser.parse_rows(
                table.read_rows(), f"{path}, line", semicolon_delimited=table.delimiter == ";"
            )
    except ParseError as error:
        raise EvalError(f"{path}, line {error.line_number}: {error}") from None
    except ValueError as error:
        raise EvalError(f"{path}: {error}") from None
    if not items:
        raise EvalError(f"{path}: The file has no items.")
    return items


def _read_text(path: Path, encoding: str | None) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_SIZE + 1)
    except OSError as error:
        raise ValueError(f"The file cannot be read: {error.strerror}.") from None
    if len(data) > MAX_FILE_SIZE:
        raise ValueError(f"The file exceeds the size limit of {MAX_FILE_SIZE >> 20:,} MiB.")
    if data.startswith(_BINARY_SIGNATURES):
        raise ValueError("The file is a workbook or an archive. Export it as CSV or JSON Lines.")
    try:
        text = data.decode(encoding or json.detect_encoding(data))
    except LookupError:
        raise ValueError(f"`encoding` must be a known text encoding, got {encoding!r}.") from None
    except UnicodeDecodeError as error:
        raise ParseError(
            data.count(b"\n", 0, error.start) + 1,
            f"The file is not {error.encoding.upper()} text. Save it as UTF-8, or specify its "
            "encoding, such as `--encoding cp1252` for Excel on Western Windows.",
        ) from None
    # Writing "\r\n" to a file in Windows text mode produces "\r\r\n".
    for line_ending in ("\r\r\n", "\r\n", "\r"):
        text = text.replace(line_ending, "\n")
    text = text.lstrip("\ufeff").rstrip("\x1a")
    # Text that was copied from a chat may be inside a Markdown code fence.
    code_block = re.fullmatch(r"```\w*(\n.*)```\s*", text, re.DOTALL)
    return code_block[1] if code_block else text


def _iter_json_rows(text: str, input_column: Column) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield `(line_number, row)` from consecutive objects, an array, or an array in an object."""
    decode_value = json.JSONDecoder(object_pairs_hook=_create_object, strict=False).raw_decode
    offset, previous_offset, line_number, in_array = 0, 0, 1, False
    while (offset := _skip_separators(text, offset)) < len(text):
        line_number += text.count("\n", previous_offset, offset)
        previous_offset = offset
        if text[offset] == ("]" if in_array else "["):
            offset, in_array = offset + 1, not in_array
            continue
        try:
            value, offset = decode_value(text, offset)
            if not isinstance(value, dict):
                raise ValueError(f"An item must be a JSON object, got {value!r:.40}.")
            rows = [value] if in_array else _unwrap_rows(value, input_column)
        except json.JSONDecodeError as error:
            # The decoder detects a truncated line only on the next line, so report both.
            detail = f"{error.msg} (line {error.lineno}, column {error.colno})"
            raise ParseError(line_number, f"The text is not valid JSON: {detail}.") from None
        except RecursionError:
            raise ParseError(line_number, "The JSON value is nested too deeply.") from None
        except ValueError as error:
            raise ParseError(line_number, str(error)) from None
        for row in rows:
            yield line_number, row
    if in_array:
        raise ParseError(line_number, "The JSON array is never closed. The file may be truncated.")


def _skip_separators(text: str, offset: int) -> int:
    match = _JSON_SEPARATORS.match(text, offset)
    return match.end() if match else offset


def _create_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Return `pairs` as a dictionary, rejecting a duplicate key with a different value."""
    row = dict(pairs)
    for key, value in pairs if len(row) < len(pairs) else ():
        if row[key] != value:
            raise ValueError(f"The key {key!r} has two different values. Remove one.")
    return row


def _unwrap_rows(document: dict[str, Any], input_column: Column) -> list[dict[str, Any]]:
    """Return the rows in a `document` such as `{"data": [...]}`, or else `[document]`."""
    arrays = {
        key: value
        for key, value in document.items()
        if isinstance(value, list) and value and all(isinstance(row, dict) for row in value)
        if input_column.find_matches(value[0])
    }
    if not arrays or input_column.find_matches(document):
        return [document]
    if len(arrays) > 1:
        raise ValueError(f"The object must have one array of items, got {', '.join(arrays)}.")
    return arrays.popitem()[1]
