"""The terminal output of `sennit eval`: a progress bar, and then the report's tables."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import monotonic

from rich import box
from rich.console import Console
from rich.progress import BarColumn, TextColumn, TimeRemainingColumn
from rich.progress import Progress as ProgressBar
from rich.table import Table
from rich.text import Text

from sennit.adapters.html import format_count, format_percent, format_seconds, format_usd
from sennit.benchmarks.quality import Progress, Report

from .common import print_status, to_single_line

_TERMINAL_UPDATE_INTERVAL = 0.1
_LOG_UPDATE_INTERVAL = 10.0


@contextmanager
def display_progress(fresh: bool) -> Iterator[Callable[[Progress], None]]:
    """Yield an `on_progress` callback that draws a bar on a terminal, or else logs periodically."""
    console = Console(stderr=True)
    is_terminal = console.is_terminal  # The property reads the environment on every access.
    columns = BarColumn(), TextColumn("{task.description}"), TimeRemainingColumn()
    bar = ProgressBar(*columns, console=console, transient=True, disable=not is_terminal)
    task_id, latest = bar.add_task("", total=None), Progress(0, 0)
    interval = _TERMINAL_UPDATE_INTERVAL if is_terminal else _LOG_UPDATE_INTERVAL
    next_update_time = monotonic() + interval

    def update_progress(progress: Progress) -> None:
        nonlocal latest, next_update_time
        latest = progress
        if monotonic() >= next_update_time or (is_terminal and not progress.done):
            next_update_time = monotonic() + interval
            status = _format_progress(progress)
            bar.update(task_id, completed=progress.done, total=progress.total, description=status)
            if not is_terminal:
                print_status(status)

    try:
        with bar:
            yield update_progress
    except BaseException:
        if latest.done:
            command = "the same command" + " without --fresh" * fresh
            print_status(f"Stopped at {_format_progress(latest)}. Run {command} to resume.")
        raise


def _format_progress(progress: Progress) -> str:
    usage = progress.usage
    parts = [f"{progress.done:,} of {progress.total:,} answers", f"{usage.tokens:,} tokens"]
    parts += [format_usd(usage.usd)] * (usage.usd is not None)
    return ", ".join(parts + [f"{progress.errors:,} failed"] * bool(progress.errors))


def print_report(report: Report) -> None:
    """Print the tables and warnings of `report` to standard output."""
    console = Console(highlight=False)
    if not console.is_terminal:
        console.width = 200
    repeats = f", {report.repeats} times each" * (report.repeats > 1)
    console.print(
        Text(to_single_line(f"Items: {report.items:,}{repeats}. Scorer: {report.scorer}."))
    )
    for headings, rows in _iter_tables(report):
        table = Table(*headings, box=box.SIMPLE_HEAD, show_edge=False, padding=(0, 1, 0, 0))
        for index, column in enumerate(table.columns):
            column.overflow = "fold"
            column.justify = "right" if index and column.header != "Verdict" else "left"
        for row in rows:
            table.add_row(*(Text(to_single_line(cell)) for cell in row))
        if rows:
            console.print("", table)
    notes = [
        f"{name}: {warning}"
        for name, summary in report.models.items()
        for warning in summary.list_warnings()
    ]
    if report.void:
        notes.append(f"Items left out, because the judge failed on them: {report.void:,}.")
    if (usage := report.scorer_usage).calls:
        cost = f"{usage.calls:,} calls, {usage.tokens:,} tokens, {format_usd(usage.usd)}"
        notes.append(f"The judge, counted apart: {cost}.")
    if notes:
        console.print(Text("\n".join(["", *map(to_single_line, notes)]), "yellow"), soft_wrap=True)


def _iter_tables(report: Report) -> Iterator[tuple[list[str], list[list[str]]]]:
    """Yield the headings and rows of the candidate, pair and step tables."""
    metric_name = report.metric_name.capitalize()
    yield (
        ["Contender", metric_name, "95% interval", "Errors", "Tokens", "Cost", "p50", "p95"],
        [
            [
                name,
                format_percent(summary.accuracy.value),
                f"{summary.accuracy.low * 100:.1f} to {summary.accuracy.high * 100:.1f}",
                format_count(summary.errors),
                format_count(summary.usage.tokens),
                format_usd(summary.usage.usd),
                format_seconds(summary.p50),
                format_seconds(summary.p95),
            ]
            for name, summary in report.models.items()
        ],
    )
    is_pairwise = report.metric_name == "win rate"
    yield (
        ["Pair", *[metric_name] * is_pairwise, "Difference", "95% interval", "Verdict"],
        [
            [
                f"{pair.a} against {pair.b}",
                *([format_percent(pair.win_rate.value)] if pair.win_rate else []),
                f"{pair.difference.value * 100:+.1f}",
                f"{pair.difference.low * 100:+.1f} to {pair.difference.high * 100:+.1f}",
                pair.verdict,
            ]
            for pair in report.pairs
        ],
    )
    yield (
        ["Step", "Calls", "Mean time", "Tokens in", "Tokens out", "Cost"],
        [
            [
                f"{name}: {step.step}",
                format_count(step.usage.calls),
                format_seconds(step.seconds),
                format_count(step.usage.in_tokens),
                format_count(step.usage.out_tokens),
                format_usd(step.usage.usd),
            ]
            for name, summary in report.models.items()
            for step in summary.steps
        ],
    )
