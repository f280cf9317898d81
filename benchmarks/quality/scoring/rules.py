"""Rule-based scorers. Each factory validates the targets of all items before it returns a rule."""

import re
import unicodedata
from collections.abc import Callable, Sequence
from decimal import Decimal
from string import ascii_uppercase

from sennit.actors.pipelines.answer_extraction import extract_last_number

from ..datasets.items import Item
from ..datasets.number_formats import parse_number
from ..errors import EvalError

type Rule = Callable[[str, str], bool]
"""Returns whether a reply matches a target."""

MAX_CHOICES = 1000
_DECIMAL_SEPARATORS = {"point": ".", "comma": ","}
_TYPOGRAPHIC_TO_ASCII = str.maketrans("\u2018\u2019\u201c\u201d\u2212", "''\"\"-")
_STRIPPED_CHARACTERS = " *`\"'"
_TRAILING_MINUS = re.compile(r"(?<!\w)[-\u2212]$")
# Excludes U+0E00 and above, which has the scripts that do not separate words with spaces.
_WORD_CHARACTER = re.compile(r"[^\W\u0e00-\U0010ffff]")
_NUMBER_IN_TEXT = re.compile(r"(?:(?<![\w)])[-\u2212])?\d(?:[.,]?\d)*")
# Fractions, times, dates and spreadsheet errors end in a number that is not their value.
_NON_NUMERIC_TARGET = re.compile(r"-?\d+(?:\s?[/:]\s?\d+)+|\d+-\d+-\d+|#DIV/0!|Err:\d+")


def _create_exact_rule(items: Sequence[Item]) -> Rule:
    return lambda reply, target: _normalize_text(reply) == _normalize_text(target)


def _create_contains_rule(items: Sequence[Item]) -> Rule:
    return lambda reply, target: _contains_phrase(_normalize_text(reply), _normalize_text(target))


def _create_number_rule(items: Sequence[Item], notation: str | None = None) -> Rule:
    if notation not in (None, *_DECIMAL_SEPARATORS):
        raise EvalError(f"The option of `number` must be `point` or `comma`, got {notation!r}.")
    separator = _DECIMAL_SEPARATORS[notation] if notation else _detect_decimal_separator(items)
    for item in items:
        _validate_numeric_targets(item, separator)

    def is_equal(reply: str, target: str) -> bool:
        # "(5)" means -5 in a spreadsheet, but 5 in a reply.
        actual = _parse_last_number(reply.strip("() \n"), separator)
        return actual == _parse_last_number(target, separator)

    return is_equal


def _create_choice_rule(items: Sequence[Item], choices: str | None = None) -> Rule:
    """Create a rule whose labels are the comma-separated `choices`, or else all the targets."""
    item_by_label = {_normalize_label(target): item for item in items for target in item.targets}
    labels = set(map(_normalize_label, choices.split(","))) - {""} if choices else {*item_by_label}
    for label, item in item_by_label.items():
        if label not in labels:
            raise EvalError(
                f"{item.location}: The target {label!r:.60} is not one of: {choices:.200}."
            )
    if len(labels) > MAX_CHOICES:
        raise EvalError(
            f"The scorer 'choice' allows at most {MAX_CHOICES:,} distinct targets, "
            f"got {len(labels):,}. Use another --scorer."
        )
    if all(re.fullmatch("[a-z]", label) for label in labels):
        last_letter = max(*labels, "a" if choices else "e").upper()
        letters = ascii_uppercase[: ascii_uppercase.index(last_letter) + 1]
        extract_letter = _create_letter_extractor(letters)
        return lambda reply, target: extract_letter(reply) == _normalize_label(target)
    return lambda reply, target: _extract_label(reply, labels) == _normalize_label(target)


def _create_regex_rule(items: Sequence[Item], pattern: str | None = None) -> Rule:
    """Create a rule that extracts the answer with `pattern`, or else uses targets as patterns."""
    if pattern is None:
        patterns = {
            target: _compile_pattern(target, item.location)
            for item in items
            for target in item.targets
        }
        return lambda reply, target: patterns[target].search(reply) is not None
    compiled_pattern = _compile_pattern(pattern, "--scorer")

    def extract_answer(text: str) -> str | None:
        matches = list(compiled_pattern.finditer(text))
        return _normalize_text(matches[-1][matches[-1].lastindex or 0]) if matches else None

    def is_match(reply: str, target: str) -> bool:
        answer = extract_answer(reply)
        return answer is not None and answer in (_normalize_text(target), extract_answer(target))

    return is_match


RULE_FACTORIES: dict[str, Callable[..., Rule]] = {
    "exact": _create_exact_rule,
    "contains": _create_contains_rule,
    "number": _create_number_rule,
    "choice": _create_choice_rule,
    "regex": _create_regex_rule,
}


def _compile_pattern(pattern: str, location: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern, re.MULTILINE)
    except (re.error, OverflowError, RecursionError, ValueError) as error:
        raise EvalError(
            f"{location}: {pattern!r:.60} is not a regular expression: {error!s:.99}."
        ) from None


def _normalize_text(text: str) -> str:
    """Case-fold `text`, collapse whitespace, and strip enclosing quotes and final punctuation."""
    text = unicodedata.normalize("NFC", text).translate(_TYPOGRAPHIC_TO_ASCII).casefold()
    text = " ".join(text.split())
    return text.rstrip(f"{_STRIPPED_CHARACTERS}.!").lstrip(_STRIPPED_CHARACTERS) or text


def _contains_phrase(text: str, phrase: str) -> bool:
    """Return whether `phrase` occurs in `text` other than as part of a longer word or number."""
    index = len(text)
    while (index := text.rfind(phrase, 0, index + len(phrase) - 1)) >= 0:
        before, after = text[max(index - 2, 0) : index], text[index + len(phrase) :][:2]
        is_negated = phrase[0].isdigit() and _TRAILING_MINUS.search(before)
        if not (
            is_negated
            or _continues_token(phrase[0], before[::-1])
            or _continues_token(phrase[-1], after)
        ):
            return True
    return False


def _continues_token(character: str, adjacent_text: str) -> bool:
    """Return whether `adjacent_text` extends the word or number that `character` is in."""
    if character.isdigit() and re.match(r"[.,]\d", adjacent_text):
        return True
    return bool(_WORD_CHARACTER.match(character) and _WORD_CHARACTER.match(adjacent_text))


def _normalize_label(text: str) -> str:
    return (text := _normalize_text(text)).strip("()[]") or text


def _extract_label(reply: str, labels: set[str]) -> str | None:
    """Return the only label after the last "answer", on the first line, or in all of `reply`."""
    text, first_line = _normalize_text(reply), _normalize_text(reply.strip().partition("\n")[0])
    for section in (text.rpartition("answer")[2], first_line, text):
        matches = [label for label in labels if _contains_phrase(section, label)]
        # Discard a label that is part of another match, as "spam" is of "not spam".
        longest_matches = [
            label
            for label in matches
            if not any(label != other and _contains_phrase(other, label) for other in matches)
        ]
        if len(longest_matches) == 1:
            return longest_matches[0]
    return None


def _create_letter_extractor(letters: str) -> Callable[[str], str | None]:
    # The lookahead excludes the English words "A" and "I".
    letter = (
        rf"(?<![\w'\u2019])(?![AI] (?!is\b|or\b|and\b|because\b)[a-z])([{letters}])(?![\w'\u2019])"
    )
    after_answer = re.compile(
        rf"(?:(?i:answer)(?: is)?|\\boxed)[\s:*(\[{{]{{1,8}}(?:(?i:option) )?{letter}(?!\)? or )"
    )
    at_line_start, anywhere = re.compile(rf"(?m)^[ *(]{{0,4}}{letter}[.):*]"), re.compile(letter)

    def extract_letter(reply: str) -> str | None:
        text = _normalize_text(reply)
        if match := re.fullmatch(r"(?:(?:the )?answer(?: is)?:? )?\(?(\w)\)?", text):
            return match[1]
        for matches in (
            after_answer.findall(reply)[-1:],
            at_line_start.findall(reply),
            anywhere.findall(reply),
        ):
            if len(set(matches)) == 1:
                return str(matches[0]).lower()
        return None

    return extract_letter


def _parse_last_number(text: str, separator: str) -> Decimal | None:
    """Return the last number in `text`, using the decimal `separator` if it is valid there."""
    values = parse_number(text.strip())
    if not values and separator == "," and (matches := _NUMBER_IN_TEXT.findall(text)):
        values = parse_number(matches[-1])
    if separator in values:
        return values[separator]
    return values["."] if "." in values else extract_last_number(text)


def _detect_decimal_separator(items: Sequence[Item]) -> str:
    """Return the decimal separator of the unambiguous targets, or a point if there are none."""
    example_by_separator: dict[str, str] = {}
    ambiguous_example = None
    for item in items:
        for target in item.targets:
            values = parse_number(target)
            if len(values) == 1:
                example = f"{item.location}: The target {target!r}"
                example_by_separator.setdefault(next(iter(values)), example)
            elif item.semicolon_delimited and len(set(values.values())) > 1:
                ambiguous_example = ambiguous_example or f"{item.location}: The target {target!r}"
    if len(example_by_separator) > 1:
        raise EvalError(
            f"{example_by_separator[',']} has a decimal comma. {example_by_separator['.']} has a "
            "decimal point. All targets must use the same decimal separator."
        )
    if ambiguous_example and not example_by_separator:
        raise EvalError(
            f"{ambiguous_example} is ambiguous, because a semicolon-delimited file can use either "
            "decimal separator. Use `--scorer number:point` or `--scorer number:comma`."
        )
    return next(iter(example_by_separator), ".")


def _validate_numeric_targets(item: Item, separator: str) -> None:
    for target in item.targets:
        values = parse_number(target)
        is_invalid = separator not in values if values else _NON_NUMERIC_TARGET.fullmatch(target)
        if is_invalid or _parse_last_number(target, separator) is None:
            raise EvalError(
                f"{item.location}: The target {target!r:.60} must end in a single decimal number. "
                "Correct the target, or use another --scorer."
            )
