"""Formats results as table cells, footnotes and Markdown."""

# ruff: noqa: RUF001 (the multiplication sign is intentional)

import os
import platform
from collections.abc import Sequence

from .results import CaseResult, Measurement

HEADINGS = "Row", "Each", "Sennit", "Beside it (Sennit ÷ it)", "Target", "Verdict"


def describe_machine() -> str:
    """Return the Python version, the platform and the CPU count."""
    python = f"{platform.python_implementation()} {platform.python_version()}"
    return f"{python} on {platform.system()} {platform.machine()}, {os.cpu_count()} cores"


def format_cells(result: CaseResult, separator: str) -> list[str]:
    """Return one cell for each of `HEADINGS`, joining the comparisons with `separator`."""
    sennit, *others = result.measurements
    return [
        result.name,
        result.title,
        sennit.status if sennit.value is None else _format_value(sennit.value, result.unit),
        separator.join(_format_comparison(other, sennit, result.unit) for other in others),
        _format_target(result),
        _format_verdict(result),
    ]


def format_footnotes(results: Sequence[CaseResult]) -> list[str]:
    """Return lines that state the machine, the peer versions and why any value is missing."""
    versions, problems = set(), []
    for result in results:
        for measurement in result.measurements:
            name, detail = measurement.subject_name, measurement.detail
            if measurement.status == "failed":
                problems.append(f"{name} failed in {result.name}: {detail}")
            elif measurement.value is None:
                problems.append(f"{name} did not run: {detail}.")
            elif detail:
                versions.add(f"{name} {detail}")
    version_lines = [f"Peers: {', '.join(sorted(versions, key=str.lower))}."] if versions else []
    return [f"{describe_machine()}.", *version_lines, *dict.fromkeys(problems)]


def format_markdown(results: Sequence[CaseResult]) -> str:
    """Return a Markdown table of `results`, followed by the footnotes."""
    delimiter_row = "---", "---", "--:", "---", "---", "---"
    table = [HEADINGS, delimiter_row, *(format_cells(result, "<br>") for result in results)]
    lines = [f"| {' | '.join(row)} |" for row in table]
    return "\n".join([*lines, "", *(f"- {footnote}" for footnote in format_footnotes(results))])


def _format_comparison(other: Measurement, sennit: Measurement, unit: str) -> str:
    if other.value is None:
        return f"{other.subject_name} {other.status}"
    ratio = "" if sennit.value is None else f" ({_format_ratio(sennit.value / other.value)})"
    return f"{other.subject_name}: {_format_value(other.value, unit)}{ratio}"


def _format_target(result: CaseResult) -> str:
    if (target := result.target) is None:
        return ""
    if not target.against:
        return f"≤ {_format_value(target.limit, result.unit)}"
    prefix = "best of " if len(target.against) > 1 else ""
    return f"≤ {target.limit:g}× {prefix}{', '.join(target.against)}"


def _format_verdict(result: CaseResult) -> str:
    reference_names = result.target.against if result.target else ()
    if result.verdict == "not judged":
        reasons = [
            f"{other.subject_name} {other.status}"
            for other in result.measurements
            if other.subject_name in reference_names and other.status in ("absent", "failed")
        ]
        return f"not judged: {', '.join(reasons)}"
    if result.score is not None and reference_names:
        return f"{result.verdict}: {_format_ratio(result.score)}"
    return result.verdict


def _format_ratio(ratio: float) -> str:
    return f"{ratio:.2f}×" if ratio >= 0.1 else f"{ratio:.2g}×"


def _format_value(value: float, unit: str) -> str:
    if unit == "s" and value < 1:
        value, unit = (value * 1e3, "ms") if value >= 1e-3 else (value * 1e6, "µs")
    return f"{value:,.0f} {unit}" if value >= 100 else f"{value:.3g} {unit}"
