"""Evaluation items, and their construction from the columns of a row."""

import json
import re
import unicodedata
from collections.abc import Iterable, Mapping
from functools import lru_cache
from string import ascii_uppercase
from typing import Any

from msgspec import Struct, field
from msgspec.structs import fields

from sennit.actors import Message
from sennit.adapters.config.errors import format_suggestion
from sennit.runtime.lowlevel import stored_as

from ..errors import EvalError

INPUT_NAMES = "question", "input", "prompt", "query", "problem", "text", "messages"
TARGET_NAMES = (
    "answer",
    "target",
    "expected",
    "label",
    "reference",
    "ground_truth",
    "ideal",
    "output",
)

_MAX_NAME_LENGTH = 100
_NAME_SEPARATORS = re.compile(r"[\s_\ufeff\u200b-]+")
_PLACEHOLDER = re.compile(r'\{\{|\}\}|\{([^{}"\n:]+)(:letters)?\}')


@stored_as("sennit.benchmarks.quality.data.items:Item")
class Item(Struct, frozen=True, gc=False):
    """A prompt and its expected answer.

    Args:
        prompt: The text of the user message.
        target: The expected answer, or a tuple of acceptable answers.
        row: All columns of the source row, for a scorer function.
        context: The messages that precede the prompt.
        location: The file and line of the item, for error messages.
        semicolon_delimited: Whether the file's delimiter is a semicolon, in which case the
            decimal separator may be a comma.
    """

    prompt: str
    target: str | tuple[str, ...] = ()
    row: Mapping[str, Any] = {}
    context: tuple[Message, ...] = ()
    location: str = field(default="An item", name="place")
    semicolon_delimited: bool = field(default=False, name="regional")

    @property
    def targets(self) -> tuple[str, ...]:
        """`target` as a tuple."""
        return self.target if isinstance(self.target, tuple) else (self.target,)

    def get_cache_key_data(self) -> dict[str, object]:
        """Return the fields by encoded name, for a candidate that references an item."""
        return {info.encode_name: getattr(self, info.name) for info in fields(self)}


class Column(Struct, frozen=True):
    """Selects a column by name, ignoring case, spaces, underscores and hyphens."""

    names: tuple[str, ...]
    """The name that the user specified, or else the default names."""
    option: str
    """The command-line option that specifies the name."""
    required: bool = True

    def find_matches(self, headings: Iterable[str]) -> list[str]:
        """Return the matching `headings`. An exact match of a specified name takes precedence."""
        headings = list(headings)
        if len(self.names) == 1 and self.names[0] in headings:
            return [heading for heading in headings if heading == self.names[0]]
        expected_names = set(map(normalize_name, self.names))
        return [heading for heading in headings if normalize_name(str(heading)) in expected_names]

    def get_value(self, row: Mapping[str, Any]) -> object:
        """Return this column's value in `row`. A name such as `answers.text.0` is a JSON path."""
        if matches := _find_matches_cached(self, tuple(row)):
            if len(matches) > 1:
                raise ValueError(self.format_ambiguity_error(matches))
            return row[matches[0]]
        parent_name, dot, child_path = self.names[0].partition(".")
        if dot:
            parent = Column((parent_name,), self.option).get_value(row)
            if isinstance(parent, list):
                parent = {str(index): value for index, value in enumerate(parent)}
            if isinstance(parent, dict):
                return Column((child_path,), self.option).get_value(parent)
        if self.required:
            raise ValueError(self.format_missing_error(row))
        return None

    def format_missing_error(self, headings: Iterable[str]) -> str:
        """Return the error message for `headings` that do not include this column."""
        headings = [str(heading) for heading in headings if heading]
        expected = " or ".join(map(repr, self.names))
        actual = ", ".join(f"{heading!r:.40}" for heading in headings[:20]) or "none"
        hint = format_suggestion(self.names[0], headings) or f" Specify one with {self.option}."
        return f"There is no column {expected}. The columns are: {actual}.{hint}"

    def format_ambiguity_error(self, matches: list[str]) -> str:
        """Return the error message for more than one matching heading."""
        hint = "Rename one" if len(set(matches)) == 1 else f"Specify one with {self.option}"
        return f"The columns {matches[0]!r} and {matches[1]!r} both match. {hint}."


# Most rows of a file have the same keys.
_find_matches_cached = lru_cache(maxsize=256)(Column.find_matches)


def normalize_name(name: str) -> str:
    """Return `name` case-folded and without separators."""
    # Header detection passes arbitrary cells, and normalizing a long one would be slow.
    if len(name) > _MAX_NAME_LENGTH:
        return name
    return _NAME_SEPARATORS.sub("", unicodedata.normalize("NFKC", name).casefold())


class RowParser:
    """Converts rows to items, using the `input`, `target` and `prompt` options of `read_items`."""

    def __init__(self, input: str | None, target: str | None, prompt: str | None) -> None:
        if input is not None and prompt is not None:
            raise EvalError(
                f"--input and --prompt are mutually exclusive, got {input!r} and {prompt!r:.60}."
            )
        self._template = prompt
        self._input_column = Column((input,) if input else INPUT_NAMES, "--input")
        self._target_column = Column(
            (target,) if target else TARGET_NAMES, "--target", required=bool(target)
        )
        names = [name for name, _ in _PLACEHOLDER.findall(prompt or "") if name]
        self._template_columns = {name: Column((name.strip(),), "--prompt") for name in names}
        if prompt is not None and not names:
            raise EvalError(
                f"--prompt must contain a placeholder such as {{question}}, got {prompt!r:.60}."
            )
        prompt_columns = self._template_columns.values() or [self._input_column]
        self.columns = [*prompt_columns, self._target_column]

    def parse_rows(
        self,
        rows: Iterable[tuple[int, Mapping[str, Any]]],
        location_prefix: str,
        *,
        semicolon_delimited: bool = False,
    ) -> list[Item]:
        """Return an item for each non-empty row of the `(line_number, row)` pairs in `rows`."""
        items, previous_line_number, position_in_line = [], 0, 0
        for line_number, row in rows:
            position_in_line = position_in_line + 1 if line_number == previous_line_number else 1
            previous_line_number = line_number
            location = f"{location_prefix} {line_number}"
            if position_in_line > 1:
                location += f", item {position_in_line}"
            if not isinstance(row, Mapping):
                raise EvalError(f"{location}: A row must be a mapping, got {type(row).__name__}.")
            if all(map(_is_empty, row.values())):
                continue
            try:
                *context, prompt = self._create_messages(row)
                value = self._target_column.get_value(row)
                values = value if isinstance(value, list | tuple) else [value]
                targets = tuple(filter(None, map(_to_text, values)))
            except UnicodeEncodeError:
                raise EvalError(f"{location}: The row has an unpaired \\u surrogate.") from None
            except RecursionError:
                raise EvalError(f"{location}: The row is nested too deeply.") from None
            except (ValueError, TypeError) as error:
                raise EvalError(f"{location}: {error}") from None
            target = targets[0] if len(targets) == 1 else targets
            items.append(
                Item(prompt.text, target, row, tuple(context), location, semicolon_delimited)
            )
        return items

    def _create_messages(self, row: Mapping[str, Any]) -> list[Message]:
        if self._template is not None:
            columns = self._template_columns
            if not any(_to_text(column.get_value(row)) for column in columns.values()):
                raise ValueError(
                    f"All columns of --prompt are empty: {', '.join(columns)}. "
                    "Add a value or remove the row."
                )
            text = _PLACEHOLDER.sub(lambda match: self._render_field(match, row), self._template)
            return [Message("user", text)]
        value = self._input_column.get_value(row)
        if isinstance(value, list | dict):
            return _parse_messages(value)
        if not (text := _to_text(value)):
            raise ValueError("The input is empty. Add a value or remove the row.")
        return [Message("user", text)]

    def _render_field(self, placeholder: re.Match[str], row: Mapping[str, Any]) -> str:
        name, letters_suffix = placeholder.groups()
        if name is None:  # An escaped brace.
            return placeholder[0][0]
        value = self._template_columns[name].get_value(row)
        if not letters_suffix:
            return _to_text(value)
        if not isinstance(value, list) or len(value) > len(ascii_uppercase):
            actual = len(value) if isinstance(value, list) else type(value).__name__
            raise ValueError(
                f"{placeholder[0]} must be a list of at most 26 choices, got {actual}."
            )
        choices = zip(ascii_uppercase, value, strict=False)
        return "\n".join(f"{letter}. {_to_text(choice)}" for letter, choice in choices)


def _parse_messages(entries: list[object] | dict[str, object]) -> list[Message]:
    messages = []
    for entry in entries:
        match entry:
            case {"role": "system" | "user" | "assistant" as role, "content": str(text)}:
                messages.append(Message(role, _to_text(text)))
    if not messages or len(messages) < len(entries) or messages[-1].role != "user":
        raise ValueError(
            "The input must be text, or a list of messages that ends with a user message. "
            "Select a nested value with a path such as `--input question.text`, or use --prompt."
        )
    return messages


def _is_empty(value: object) -> bool:
    # pandas represents an empty cell as NaN.
    return value is None or (isinstance(value, str | float) and (value == "" or value != value))


def _to_text(value: object) -> str:
    if _is_empty(value):
        return ""
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        value = int(value)  # pandas converts an integer column with a missing value to floats.
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
    text.encode()  # Raise UnicodeEncodeError now instead of during the model call.
    return text.replace("\r\n", "\n").strip()
