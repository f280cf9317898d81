"""Encoding a report as JSON, JSON Lines and CSV."""

import csv
import io
import re
from codecs import BOM_UTF8
from collections.abc import Iterator
from itertools import chain

import msgspec
from msgspec.structs import asdict

from .results import EvaluationResults
from .statistics import Estimate

_FORMULA_PREFIX = re.compile(r"(?!-\d+(\.\d+)?\Z)(\s*[-+=@\uff0b\uff0d\uff1d\uff20]|[\t\r])")


def encode_summary(report: EvaluationResults) -> bytes:
    """Return the statistics of `report` as indented JSON."""
    document = {
        "items": report.items,
        "repeats": report.repeats,
        "scorer": report.scorer,
        "stopped": report.stopped,
        "void": report.void,
        "models": {name: _flatten_fields(summary) for name, summary in report.models.items()},
        "pairs": [
            _flatten_fields(pair) | {"better": pair.better, "verdict": pair.verdict}
            for pair in report.pairs
        ],
        "judge": report.scorer_usage,
    }
    return msgspec.json.format(msgspec.json.encode(document)) + b"\n"


def encode_json_lines(report: EvaluationResults) -> Iterator[bytes]:
    """Yield a JSON line for each attempt in `report`."""
    return (msgspec.json.encode(row) + b"\n" for row in _iter_attempt_rows(report))


def encode_csv_lines(report: EvaluationResults) -> Iterator[bytes]:
    """Yield a CSV header, and then a row for each attempt in `report`."""
    yield BOM_UTF8  # Without a byte order mark, Excel assumes a legacy encoding.
    buffer = io.StringIO()
    writer = csv.writer(buffer, quoting=csv.QUOTE_NONNUMERIC)
    header = list(next(_iter_attempt_rows(report)))
    for cells in chain([header], (row.values() for row in _iter_attempt_rows(report))):
        writer.writerow(map(_format_cell, cells))
        yield buffer.getvalue().encode()
        buffer.seek(0)
        buffer.truncate()


def _format_cell(value: object) -> object:
    """Join multiple targets, and escape text that a spreadsheet would evaluate as a formula."""
    if isinstance(value, tuple):
        value = " | ".join(value)
    return f"'{value}" if isinstance(value, str) and _FORMULA_PREFIX.match(value) else value


def _flatten_fields(summary: msgspec.Struct) -> dict[str, object]:
    fields: dict[str, object] = {}
    for name, value in asdict(summary).items():
        if isinstance(value, Estimate):
            fields |= {name: value.value, f"{name}_interval": [value.low, value.high]}
        elif name == "usage":
            fields |= asdict(value)
        else:
            fields[name] = list(map(_flatten_fields, value)) if name == "steps" else value
    return fields


def _iter_attempt_rows(report: EvaluationResults) -> Iterator[dict[str, object]]:
    excluded_numbers = {round.number for round in report.rounds if round.scoring.judge_failed}
    for round in report.rounds:
        scores = round.scoring.scores
        for name, answer, score in zip(report.models, round.answers, scores, strict=True):
            yield {
                "item": round.number,
                "repeat": round.repeat,
                "model": name,
                "prompt": round.item.prompt,
                "target": round.item.target,
                "reply": answer.text,
                "score": None if round.number in excluded_numbers else score.value,
                "error": answer.error,
                "scorer_error": score.error,
                "reason": score.reason,
                "seconds": answer.seconds,
                "in_tokens": answer.usage.in_tokens,
                "out_tokens": answer.usage.out_tokens,
                "usd": answer.usage.usd,
            }
