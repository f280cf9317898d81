"""`sennit eval`: prints the report to standard output, and progress to standard error."""

import gc
import sys
from collections.abc import Iterator, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from pathlib import Path
from typing import Any

import click

from sennit import adapters
from sennit.adapters.config import Config, load_config
from sennit.adapters.config.importing import import_object
from sennit.adapters.util.extras import import_extra
from sennit.benchmarks.quality import Judge, Pairwise, Report, evaluate, read_items
from sennit.benchmarks.quality.evaluation import DEFAULT_CONCURRENCY
from sennit.benchmarks.quality.execution.attempts import Runner, run_attempt
from sennit.benchmarks.quality.scoring.registry import Scorer
from sennit.benchmarks.quality.scoring.rules import RULE_FACTORIES
from sennit.runtime import Runtime

from .common import (
    FILE_PATH,
    NON_NEGATIVE_FLOAT,
    POSITIVE_INT,
    UNICODE_TEXT,
    check_output_paths,
    collect_warnings,
    config_option,
    prepare_default_store,
    print_status,
    print_warnings,
    report_errors_briefly,
    run_command,
    to_single_line,
)
from .eval_renderer import display_progress, print_report

DEFAULT_JOURNAL_PATH = Path(".sennit/eval.db")
_STALE_ANSWERS_HINT = (
    "If a file, variable or service that a candidate reads has changed, add --fresh."
)
_JUDGE_TYPES: dict[str, type[Judge | Pairwise]] = {"judge": Judge, "pairwise": Pairwise}
_MAX_WARNINGS = 3
# At the default threshold, garbage collection dominates the CPU time with a fast model.
_GC_THRESHOLD = 50_000
_WARNINGS_IN_REPORT = "Warning: call failed", "Warning: reply truncated"


@click.command("eval")
@click.argument("data_path", metavar="DATA", type=FILE_PATH)
@click.option("-m", "--model", "names", metavar="NAME", multiple=True, help="A candidate.")
@config_option
@click.option("--input", "input_column", metavar="COLUMN", help="The column of prompts.")
@click.option("--target", metavar="COLUMN", help="The column of expected answers.")
@click.option(
    "--prompt",
    type=UNICODE_TEXT,
    metavar="TEMPLATE",
    help="Instead of --input: '{passage}\\n{question}'.",
)
@click.option("--encoding", metavar="NAME", help="For a non-Unicode file, such as cp1252.")
@click.option(
    "--scorer",
    default="exact",
    metavar="SCORER",
    help=f"{', '.join([*RULE_FACTORIES, *_JUDGE_TYPES])} or MODULE:FUNCTION.  [default: exact]",
)
@click.option("--judge", metavar="NAME", help="The judge model.")
@click.option("--rubric", type=UNICODE_TEXT, metavar="TEXT", help="The judge's grading criteria.")
@click.option(
    "-s", "--system", type=UNICODE_TEXT, metavar="TEXT", help="A system prompt for every candidate."
)
@click.option("--temp", type=NON_NEGATIVE_FLOAT, metavar="T", help="The sampling temperature.")
@click.option(
    "--max-tokens", type=POSITIVE_INT, metavar="N", help="The output token limit of each answer."
)
@click.option("--limit", type=POSITIVE_INT, metavar="N", help="Only the first N items.")
@click.option("--seed", type=int, metavar="N", help="Make --limit a sample, and seed pipelines.")
@click.option("--repeats", type=POSITIVE_INT, default=1, metavar="N", help="Run each item N times.")
@click.option(
    "--concurrency",
    type=POSITIVE_INT,
    default=DEFAULT_CONCURRENCY,
    metavar="N",
    help="Items in flight.",
)
@click.option(
    "--budget", "budget_usd", type=NON_NEGATIVE_FLOAT, metavar="USD", help="A spending limit."
)
@click.option("--budget-tokens", type=POSITIVE_INT, metavar="N", help="A spending limit in tokens.")
@click.option(
    "--journal",
    "journal_path",
    type=FILE_PATH,
    help=f"The file that stores answers.  [default: {DEFAULT_JOURNAL_PATH}]",
)
@click.option(
    "--ray", "ray_address", metavar="ADDRESS", help="Run on a Ray cluster: HOST:PORT or auto."
)
@click.option("--fresh", is_flag=True, help="Delete the stored answers first.")
@click.option("--json", "json_path", type=FILE_PATH, help="Save the statistics.")
@click.option("--html", "html_path", type=FILE_PATH, help="Save the report as HTML.")
@click.option("--items", "items_path", type=FILE_PATH, help="Save every answer, as .csv or .jsonl.")
@click.option(
    "--fail-under",
    metavar="[NAME=]SHARE",
    multiple=True,
    help="Exit with 1 if a candidate scores less, such as 0.8 or mix=80%.",
)
def command(
    data_path: Path,
    names: tuple[str, ...],
    config_path: Path | None,
    input_column: str | None,
    target: str | None,
    prompt: str | None,
    encoding: str | None,
    scorer: str,
    judge: str | None,
    rubric: str | None,
    journal_path: Path | None,
    ray_address: str | None,
    json_path: Path | None,
    html_path: Path | None,
    items_path: Path | None,
    fail_under: tuple[str, ...],
    **options: Any,
) -> None:
    """Compare models, pipelines and agents on DATA: JSON Lines, JSON, CSV or TSV.

    Pass -m for each candidate. Without -m, only the configuration's default is evaluated.
    Each answer is stored in the journal, so the same command resumes without repeating calls.
    """
    if prompt is not None and "\n" not in prompt:
        prompt = prompt.replace("\\n", "\n")
    with report_errors_briefly():
        config = load_config(config_path)
        models = {name: config.model(name) for name in names or [config.default]}
        thresholds = [
            threshold for text in fail_under for threshold in _parse_thresholds(text, list(models))
        ]
        resolved_scorer = _resolve_scorer(scorer, judge, rubric, config)
        check_output_paths(
            [json_path, html_path, items_path],
            [data_path, config.path, journal_path or DEFAULT_JOURNAL_PATH],
        )
        if html_path:
            import_extra("matplotlib", "eval")
        items = read_items(
            data_path, input=input_column, target=target, prompt=prompt, encoding=encoding
        )

    async def run_evaluation() -> Report:
        with collect_warnings() as warnings, display_progress(options["fresh"]) as update_progress:
            async with _open_runner(ray_address) as runner:
                path = journal_path or prepare_default_store(DEFAULT_JOURNAL_PATH, "--journal")
                async with Runtime(store=adapters.SQLite(path)):
                    report = await evaluate(
                        models,
                        items,
                        resolved_scorer,
                        on_progress=update_progress,
                        runner=runner,
                        **options,
                    )
        unreported = [
            (message, count)
            for message, count in warnings.most_common()
            if not message.startswith(_WARNINGS_IN_REPORT)
        ]
        print_warnings(unreported[:_MAX_WARNINGS])
        return report

    gc.set_threshold(_GC_THRESHOLD)
    report = run_command(run_evaluation())
    with report_errors_briefly():
        try:
            if json_path:
                report.save_json(json_path)
            if items_path:
                report.save_items(items_path)
            if html_path:
                report.save_html(html_path, data_path.name)
        finally:
            print_report(report)
    if cached_count := sum(
        answer.from_journal for round in report.rounds for answer in round.answers
    ):
        print_status(f"{cached_count:,} answers are from the journal. {_STALE_ANSWERS_HINT}")
    if failures := list(_iter_failures(report, thresholds)):
        raise click.ClickException(to_single_line(" ".join(failures)))


def _open_runner(ray_address: str | None) -> AbstractAsyncContextManager[Runner]:
    if ray_address is None:
        return nullcontext(run_attempt)
    # Imported lazily, because it loads the Ray adapter.
    from sennit.benchmarks.quality.cluster import connect_to_cluster

    return connect_to_cluster(ray_address)


def _resolve_scorer(name: str, judge: str | None, rubric: str | None, config: Config) -> Scorer:
    if name in _JUDGE_TYPES:
        if judge is None:
            raise click.UsageError(f"--scorer {name} requires --judge NAME.")
        return _JUDGE_TYPES[name](config.model(judge), *filter(None, [rubric]))
    if judge or rubric:
        raise click.UsageError(
            f"--judge and --rubric require --scorer judge or --scorer pairwise, got {name!r}."
        )
    module_name, colon, function_name = name.partition(":")
    if not colon or module_name in RULE_FACTORIES:
        return name
    if config.path:
        sys.path.append(str(config.path.resolve().parent))
    try:
        scorer: Scorer = import_object(
            f"{module_name.removesuffix('.py')}:{function_name}", Path.cwd()
        )
    except ValueError as error:
        raise click.BadParameter(to_single_line(str(error)), param_hint="--scorer") from error
    if not callable(scorer):
        raise click.UsageError(
            to_single_line(
                f"--scorer must name a function, but {name!r} is a {type(scorer).__name__}."
            )
        )
    return scorer


def _parse_thresholds(text: str, names: Sequence[str]) -> list[tuple[str, float]]:
    """Parse a `--fail-under` value into `(candidate name, minimum score)` pairs."""
    name, _, fraction = text.rpartition("=")
    if name and name not in names:
        raise click.BadParameter(
            f"NAME must be one of {', '.join(names)}, got {name!r}.", param_hint="--fail-under"
        )
    try:
        threshold = float(fraction.removesuffix("%")) / (100 if fraction.endswith("%") else 1)
    except ValueError:
        threshold = -1
    if not 0 <= threshold <= 1:
        raise click.BadParameter(
            f"SHARE must be from 0 to 1, such as 0.8 or 80%, got {fraction!r}.",
            param_hint="--fail-under",
        )
    return [(candidate, threshold) for candidate in ([name] if name else names)]


def _iter_failures(report: Report, thresholds: list[tuple[str, float]]) -> Iterator[str]:
    """Yield each reason to exit with status 1."""
    if report.stopped:
        yield f"The budget ran out after {report.items:,} items. {report.stopped}"
    if all(summary.errors == summary.attempts for summary in report.models.values()):
        yield "Every attempt failed."
    for name, threshold in thresholds:
        # Excluded items count as 0, so that a judge outage cannot make a candidate pass.
        score = report.models[name].accuracy.value * report.items / (report.items + report.void)
        if round(score, 12) < round(threshold, 12):
            qualifier = ", counting the items left out as wrong" * bool(report.void)
            yield f"{name} scored {score:.2%}{qualifier}, which is under {threshold:.2%}."
