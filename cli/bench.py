"""The `sennit bench` command."""

import click
import msgspec
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from sennit.benchmarks.speed import (
    CASES,
    DEFAULT_ROUND_COUNT,
    BenchmarkCase,
    BenchmarkRunner,
    CaseResult,
    report,
    select_cases,
)

from .common import POSITIVE_INT, print_status, run_command, to_single_line

_VERDICT_COLORS = {"met": "green", "missed": "red", "failed": "red", "not judged": "yellow"}


@click.command("bench", epilog=f"Rows: {', '.join(case.name for case in CASES)}.")
@click.argument("patterns", metavar="[ROW]...", nargs=-1)
@click.option("--peers", metavar="PYTHON", help="The interpreter that has the peers installed.")
@click.option(
    "--rounds",
    type=POSITIVE_INT,
    default=DEFAULT_ROUND_COUNT,
    show_default=True,
    help="The number of rounds. The minimum is reported.",
)
@click.option("--quick", is_flag=True, help="Run one round at a reduced size, as a smoke test.")
@click.option("--check", is_flag=True, help="Exit with 1 unless every target is met.")
@click.option("--json", "output_format", flag_value="json", help="Print JSON.")
@click.option("--markdown", "output_format", flag_value="markdown", help="Print a Markdown table.")
def command(
    patterns: tuple[str, ...],
    peers: str | None,
    rounds: int,
    quick: bool,
    check: bool,
    output_format: str | None,
) -> None:
    """Benchmark Sennit against hand-written baselines and the installed peer libraries.

    A ROW is a name or a glob pattern, such as 'growth-*'. By default, every row runs.
    """
    try:
        cases = select_cases(patterns)
        runner = BenchmarkRunner(cases, peer_interpreter=peers, round_count=rounds, quick=quick)
    except ValueError as error:
        raise click.UsageError(to_single_line(str(error))) from None
    results = run_command(_run_cases(runner, cases))
    if output_format == "json":
        document = {"machine": report.describe_machine(), "quick": quick, "rows": results}
        click.echo(msgspec.json.encode(document))
    elif output_format == "markdown":
        click.echo(report.format_markdown(results))
    else:
        _print_table(results)
    if quick:
        print_status("`--quick` reduces the workloads, so measurements and verdicts are not valid.")
    if any(not result.passed if check else result.verdict == "failed" for result in results):
        raise click.exceptions.Exit(1)


async def _run_cases(runner: BenchmarkRunner, cases: list[BenchmarkCase]) -> list[CaseResult]:
    results = []
    for case_number, case in enumerate(cases, 1):
        print_status(f"{case_number}/{len(cases)} {case.name}")
        results.append(await runner.run_case(case))
    return results


def _print_table(results: list[CaseResult]) -> None:
    table = Table(*report.HEADINGS, box=box.HORIZONTALS, show_lines=True, pad_edge=False)
    for column in table.columns:
        column.overflow = "fold"
    for result in results:
        *cells, verdict = report.format_cells(result, "\n")
        table.add_row(*map(Text, cells), Text(verdict, _VERDICT_COLORS.get(result.verdict, "")))
    console = Console()
    if not console.is_terminal:
        console.width = 160
    console.print(table)
    for footnote in report.format_footnotes(results):
        click.echo(to_single_line(footnote))
