"""Parsing of a TOML file, with limits on its size and nesting depth."""

import re
import tomllib
import unicodedata
from pathlib import Path
from typing import Any

MAX_FILE_SIZE = 1 << 20
MAX_DEPTH = 100

# tomllib's time and memory are quadratic in the number of parts of a dotted key.
_LONG_DOTTED_KEY_PATTERN = re.compile(
    rf"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+){{{MAX_DEPTH}}}"""
)
_DEPTH_ERROR_MESSAGE = f"Tables and lists can be nested {MAX_DEPTH} deep at most."


def load_toml(path: Path) -> dict[str, Any]:
    """Parse the file at `path`, or raise `ValueError` if it is unreadable or invalid."""
    if _LONG_DOTTED_KEY_PATTERN.search(text := _read_text(path)):
        raise ValueError(_DEPTH_ERROR_MESSAGE)
    try:
        document = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        hint = _describe_non_ascii_character(text, error)
        raise ValueError(f"The file is not valid TOML: {error}.{hint}") from None
    except RecursionError:
        raise ValueError(_DEPTH_ERROR_MESSAGE) from None
    _check_depth(document, 0)
    return document


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_SIZE + 1)
        if len(data) > MAX_FILE_SIZE:
            raise ValueError(f"The file is larger than the limit of {MAX_FILE_SIZE:,} bytes.")
        return data.decode("utf-8-sig")
    except OSError as error:
        raise ValueError(f"The file cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise ValueError("The file's encoding is invalid for TOML. Save it as UTF-8.") from None


def _check_depth(value: object, depth: int) -> None:
    if isinstance(value, dict | list):
        if depth > MAX_DEPTH:
            raise ValueError(_DEPTH_ERROR_MESSAGE)
        for child in value.values() if isinstance(value, dict) else value:
            _check_depth(child, depth + 1)


def _describe_non_ascii_character(text: str, error: tomllib.TOMLDecodeError) -> str:
    """Return a hint that names the character at the error position, or "" if it is ASCII.

    The source line is not quoted, because it may contain an API key.
    """
    if position := re.search(r"line (\d+), column (\d+)", str(error)):
        character = text.split("\n")[int(position[1]) - 1][int(position[2]) - 1 :][:1]
        if not character.isascii():
            name = unicodedata.name(character, repr(character))
            return f" The character at that position is a {name}."
    return ""
