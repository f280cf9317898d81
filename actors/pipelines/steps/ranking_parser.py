"""Parses a ranking of numbered responses from a model's free-form reply."""

import re
from itertools import pairwise

_NUMBER = r"(?<![\w.])\d{1,9}(?!\w|\.\d)"
_LABEL = r"(?:\b(?:responses?|answers?|options?|candidates?|number|no\.) ?#?|#)"
_SEPARATOR = r"(?> ?(?:, ?(?:and |then )?|>|;|and |then ) ?)"
_REFERENCE = rf"{_LABEL}?{_NUMBER}"

_REFERENCE_LIST = re.compile(
    rf"{_REFERENCE}(?:(?:{_SEPARATOR}| ){_REFERENCE})*+[.,]?", re.IGNORECASE
)
_HEADING_WITH_REFERENCE = re.compile(rf"[^\d:]+: ?({_REFERENCE})", re.IGNORECASE)
_LIST_ITEM = re.compile(r"(?:(\d{1,9})(?:st|nd|rd|th)?[.):]|[-•]|rank \d{1,9}[.):]) (.*)", re.I)
_LABELLED_SEQUENCE = re.compile(rf"{_LABEL}{_NUMBER}(?:{_SEPARATOR}{_REFERENCE})*", re.IGNORECASE)
_NUMBER_SEQUENCE = re.compile(rf"{_NUMBER}(?:{_SEPARATOR}{_NUMBER})+", re.IGNORECASE)
_COUNT_OR_SCORE = re.compile(
    rf"\b(?:top|best|first|of|these|all)[ -]\d+(?!\d|{_SEPARATOR}\d)"
    r"|\b\d{1,3}(?:\.\d)? ?/ ?\d+",
    re.IGNORECASE,
)
_MARKUP_REPLACEMENTS = {
    re.compile(r"^\s*[*+] "): "- ",  # Bullet.
    re.compile(r"^(\W{0,9}\d+)\)"): r"\1.",  # Ordered list marker.
    re.compile(r" \((?=[^\W\d])"): " - ",  # Parenthesized comment.
}
_MARKUP_DELETION_TABLE = str.maketrans("", "", "*_`'\"[]()")


def parse_ranking(text: str) -> list[int]:
    """Return the distinct response numbers in `text` in rank order, or [] if it is ambiguous.

    List markers ("1. Response 4"), counts ("the top 2") and scores ("9/10") are ignored.
    """
    lines = [_COUNT_OR_SCORE.sub("", _strip_markup(line)).strip() for line in text.splitlines()]
    lines = [line for line in lines if line]
    ranking = (
        _parse_number_lines(lines)
        or _parse_list_items(lines)
        or _parse_colon_suffixes(lines)
        or _parse_prose(lines)
    )
    return list(dict.fromkeys(ranking))


def _strip_markup(line: str) -> str:
    for pattern, replacement in _MARKUP_REPLACEMENTS.items():
        line = pattern.sub(replacement, line)
    return " ".join(line.translate(_MARKUP_DELETION_TABLE).split())


def _find_numbers(text: str) -> list[int]:
    return [int(number) for number in re.findall(_NUMBER, text)]


def _parse_number_lines(lines: list[str]) -> list[int]:
    """Parse the last line that has only a list of numbers, or else all single-number lines."""
    rows = []
    for previous_line, line in pairwise(["", *lines]):
        if _REFERENCE_LIST.fullmatch(line):
            # In a ranking with one number per line, the first number may follow the heading.
            if heading := _HEADING_WITH_REFERENCE.fullmatch(previous_line):
                rows.append(_find_numbers(heading[1]))
            rows.append(_find_numbers(line))
    multi_number_rows = [row for row in rows if len(row) > 1]
    return multi_number_rows[-1] if multi_number_rows else [row[0] for row in rows]


def _parse_colon_suffixes(lines: list[str]) -> list[int]:
    suffixes = [line.rpartition(":")[2].strip() for line in lines if ":" in line]
    return _parse_number_lines(suffixes)


def _parse_list_items(lines: list[str]) -> list[int]:
    # "Ranking: 4, 3" takes precedence over a list, which may only comment on each response.
    explicit_ranking = _parse_colon_suffixes([line for line in lines if not _LIST_ITEM.match(line)])
    if len(explicit_ranking) > 1:
        return explicit_ranking
    ranking = []
    for line in lines:
        if item := _LIST_ITEM.fullmatch(line):
            body = item[2]
            match = _LABELLED_SEQUENCE.search(body) or re.match(rf"{_NUMBER}(?=$|[ ]?[-:,.])", body)
            ranking += _find_numbers(match[0])[:1] if match else []
    return ranking


def _parse_prose(lines: list[str]) -> list[int]:
    text = "\n".join(line for line in lines if not _LIST_ITEM.match(line))
    if labelled := [
        number for match in _LABELLED_SEQUENCE.findall(text) for number in _find_numbers(match)
    ]:
        return labelled
    if sequences := _NUMBER_SEQUENCE.findall(text):
        return _find_numbers(sequences[-1])
    numbers = _find_numbers(re.sub(r"\b\d{1,9} (?:responses|answers|options|best)", "", text))
    return numbers if len(numbers) == 1 else []
