"""Configuration errors, with their location in the file and spelling suggestions."""

import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches

from sennit.runtime import SennitError

_CONTAINER_NAMES: dict[type, str] = {dict: "a table", list: "a list"}
_MAX_MESSAGE_LENGTH = 800
_UNKNOWN_NAME_PATTERN = re.compile(r"'(?P<name>[^']+)'\.(?P<hint> Choose from: (?P<choices>.+)\.)$")


class ConfigError(SennitError):
    """A configuration is invalid. The message is one line with the file, location and cause."""


class _LocatedError(ValueError):
    """An error and its location, which `wrap_config_errors` converts to `ConfigError`."""

    def __init__(self, message: str) -> None:
        super().__init__(message)
        self.locations: list[str] = []
        self.has_root_location = False


def require_string(value: object) -> str:
    """Return `value`, or raise `ValueError` if it is not a string."""
    if not isinstance(value, str):
        # The contents of a container are omitted, because they may include an API key.
        description = _CONTAINER_NAMES.get(type(value)) or repr(value)
        raise ValueError(f"The value must be a name in quotes, got {description}.")
    return value


def check_allowed_names(names: Iterable[str], allowed: Collection[str], category: str) -> None:
    """Raise `ValueError` for the first of `names` that is not in `allowed`."""
    for name in names:
        if name not in allowed:
            choices = f" Choose from: {', '.join(allowed)}." if allowed else ""
            raise ValueError(f"There is no {category} {name!r}.{choices}")


def format_suggestion(name: str, candidates: Iterable[str]) -> str:
    """Return " Did you mean …?" with the candidate closest to `name`, or "" if none is close."""
    by_folded_name = {candidate.casefold(): candidate for candidate in candidates}
    matches = get_close_matches(name.casefold(), by_folded_name, 1)
    return f" Did you mean {by_folded_name[matches[0]]!r}?" if matches else ""


@contextmanager
def add_error_location(location: str, *, is_root: bool = False) -> Iterator[None]:
    """Prepend `location` to the location of an error that the block raises.

    With `is_root`, enclosing blocks add nothing more. An error in a referenced entry is therefore
    located in that entry, and not in the entry that references it.
    """
    try:
        yield
    except (ValueError, TypeError, MemoryError, RecursionError) as error:
        located_error = (
            error if isinstance(error, _LocatedError) else _LocatedError(str(error) or repr(error))
        )
        if not located_error.has_root_location:
            located_error.locations.insert(0, location)
            located_error.has_root_location = is_root
        raise located_error from error.__cause__


@contextmanager
def wrap_config_errors(file_name: str) -> Iterator[None]:
    """Convert a `ValueError` from the block to a `ConfigError` that starts with `file_name`."""
    try:
        yield
    except ValueError as error:
        message = " ".join(str(error).split())
        # Matching the message text also adds suggestions to the errors of provider adapters.
        if match := _UNKNOWN_NAME_PATTERN.search(message):
            suggestion = format_suggestion(match["name"], match["choices"].split(", "))
            message = message[: match.start("hint")] + (suggestion or match["hint"])
        locations = error.locations if isinstance(error, _LocatedError) else []
        prefix = ", ".join([file_name, *locations])
        raise ConfigError(_truncate_middle(f"{prefix}: {message}")) from error.__cause__


def _truncate_middle(text: str) -> str:
    if len(text) <= _MAX_MESSAGE_LENGTH:
        return text
    half_length = _MAX_MESSAGE_LENGTH // 2
    return f"{text[:half_length]}…{text[-half_length:]}"
