"""SVG charts of accuracy against cost or latency, colored by the page's CSS variables."""

import io
import re
from collections.abc import Callable, Sequence

from msgspec import Struct

from sennit.adapters.util.extras import import_extra

from .statistics import Estimate

SERIES_COUNT = 8
# Matplotlib does not support CSS variables, so placeholder colors are replaced after rendering.
_CSS_VARIABLES = ["muted", "line", "card", *(f"series-{n}" for n in range(SERIES_COUNT))]
_PLACEHOLDER_COLORS = {name: f"#abc0{index:02d}" for index, name in enumerate(_CSS_VARIABLES)}
_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "sennit",
    "text.parse_math": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    **dict.fromkeys(["axes.edgecolor", "grid.color"], _PLACEHOLDER_COLORS["line"]),
    **dict.fromkeys(
        ["xtick.color", "ytick.color", "axes.labelcolor"], _PLACEHOLDER_COLORS["muted"]
    ),
}


class ChartPoint(Struct, frozen=True):
    """One candidate's position in a chart."""

    candidate_index: int
    """The point is labeled with this number, so that the SVG contains no user-supplied text."""
    cost: float
    quality: Estimate
    whisker_cost: float | None = None
    """The cost at which a horizontal whisker ends."""


def find_pareto_frontier(points: Sequence[ChartPoint]) -> list[ChartPoint]:
    """Return the `points` that no other point dominates, in order of increasing cost."""

    def get_sort_key(point: ChartPoint) -> tuple[float, float]:
        return point.cost, -point.quality.value

    def is_dominated(point: ChartPoint) -> bool:
        return any(
            get_sort_key(other) < get_sort_key(point) and other.quality.value >= point.quality.value
            for other in points
        )

    return sorted((point for point in points if not is_dominated(point)), key=get_sort_key)


def render_chart(
    points: Sequence[ChartPoint], x_label: str, format_x: Callable[[float], str]
) -> str:
    """Return an inline SVG element that plots `points` and their Pareto frontier."""
    with import_extra("matplotlib.style", "eval").context(["default", _STYLE]):
        figure = import_extra("matplotlib.figure", "eval").Figure((5.4, 3.3), layout="constrained")
        axes = figure.subplots()
        frontier = find_pareto_frontier(points)
        costs = [
            cost
            for point in points
            for cost in (point.cost, point.whisker_cost)
            if cost is not None
        ]
        x_max = max(costs) * 1.12 or 1
        if min(costs) > 0 and max(costs) > 30 * min(costs):
            axes.set_xscale("log")
            axes.set_xlim(min(costs) / 2, x_max := max(costs) * 2)
            axes.minorticks_off()
        else:
            axes.set_xlim(-x_max / 30, x_max)
            axes.locator_params("x", nbins=5)
        axes.step(
            [*(point.cost for point in frontier), x_max],
            [*(point.quality.value for point in frontier), frontier[-1].quality.value],
            "--",
            where="post",
            color=_PLACEHOLDER_COLORS["muted"],
            linewidth=1,
        )
        for point in points:
            x, y = point.cost, point.quality
            color = _PLACEHOLDER_COLORS[f"series-{point.candidate_index % SERIES_COUNT}"]
            axes.plot([x, x], [y.low, y.high], "-_", color=color, linewidth=1.5, clip_on=False)
            if point.whisker_cost is not None:
                axes.plot([x, point.whisker_cost], [y.value] * 2, "-|", color=color, alpha=0.5)
            axes.plot(x, y.value, "o", color=color, markersize=13, zorder=3, clip_on=False)
            axes.text(
                x,
                y.value,
                point.candidate_index + 1,
                color=_PLACEHOLDER_COLORS["card"],
                ha="center",
                va="center_baseline",
                weight="bold",
                size=8,
            )
        axes.set_xlabel(x_label)
        axes.xaxis.set_major_formatter(lambda value, _: format_x(value))
        axes.yaxis.set_major_formatter(lambda value, _: f"{value * 100:.4g}%")
        y_min, y_max = axes.get_ylim()
        axes.set_ylim(max(y_min, 0), min(y_max, 1))
        buffer = io.StringIO()
        metadata = dict.fromkeys(["Creator", "Date", "Format", "Type"])
        figure.savefig(buffer, format="svg", transparent=True, metadata=metadata)
    svg = "<svg" + buffer.getvalue().partition("<svg")[2]
    for name, color in _PLACEHOLDER_COLORS.items():
        svg = svg.replace(color, f"var(--{name})")
    return re.sub(r' xmlns(:\w+)?="[^"]*"', "", svg)  # Inline SVG needs no XML namespaces.
