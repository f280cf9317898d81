"""Rendering a report as a self-contained HTML page."""

from collections.abc import Callable, Iterator

from sennit.adapters.html import format_count, format_seconds, format_usd, render_page

from .charts import SERIES_COUNT, ChartPoint, find_pareto_frontier, render_chart
from .results import EvaluationResults, Round

MAX_DISAGREEMENTS = 200
MAX_TEXT_LENGTH = 4000


def render_html(report: EvaluationResults, title: str) -> str:
    """Return the HTML page for `report`."""
    disagreements = sorted(
        filter(_get_score_range, report.rounds), key=_get_score_range, reverse=True
    )
    return render_page(
        __package__,
        "report.html",
        title=title,
        report=report,
        charts=list(_render_charts(report)),
        series_count=SERIES_COUNT,
        disagreements=disagreements[:MAX_DISAGREEMENTS],
        disagreement_count=len(disagreements),
        truncate_middle=_truncate_middle,
    )


def _render_charts(report: EvaluationResults) -> Iterator[dict[str, object]]:
    names, summaries = list(report.models), list(report.models.values())

    def create_chart(
        x_name: str, points: list[ChartPoint], x_label: str, format_x: Callable[[float], str]
    ) -> dict[str, object]:
        frontier = [names[point.candidate_index] for point in find_pareto_frontier(points)]
        svg = render_chart(points, x_label, format_x)
        return {"x_name": x_name, "svg": svg, "frontier": frontier}

    usd_costs = [summary.usage.usd for summary in summaries]
    has_prices = None not in usd_costs and any(usd_costs)
    cost_points, latency_points = [], []
    for index, summary in enumerate(summaries):
        cost = (summary.usage.usd or 0) if has_prices else summary.usage.tokens
        cost_points.append(ChartPoint(index, cost / summary.attempts, summary.accuracy))
        if summary.p50 is not None:
            latency_points.append(ChartPoint(index, summary.p50, summary.accuracy, summary.p95))
    unit, format_cost = ("dollars", format_usd) if has_prices else ("tokens", format_count)
    yield create_chart("cost", cost_points, f"{unit} an item", format_cost)
    if latency_points:
        x_label = "median latency, with a whisker to p95"
        yield create_chart("latency", latency_points, x_label, format_seconds)


def _get_score_range(round: Round) -> float:
    values = [score.value for score in round.scoring.scores]
    return 0 if round.scoring.judge_failed else max(values) - min(values)


def _truncate_middle(text: str) -> str:
    """Shorten `text` but keep its end, which usually contains the final answer."""
    if len(text) <= MAX_TEXT_LENGTH:
        return text
    half_length, omitted_count = MAX_TEXT_LENGTH // 2, len(text) - MAX_TEXT_LENGTH
    return f"{text[:half_length]}\n[… {omitted_count:,} characters …]\n{text[-half_length:]}"
