"""Records the spans of a run for an HTML report."""

from collections import defaultdict
from os import PathLike
from typing import NamedTuple, override

from ..util.atomic_write import save_file
from .html_report import CallTotals, render_report
from .spans import Span, SpanObserver

DEFAULT_SPAN_LIMIT = 50_000


class _DroppedSpan(NamedTuple):
    """The `observer_data` of a span that exceeds the limit. A recorded span's is its parent."""

    recorded_ancestor: Span | None


class Trace(SpanObserver):
    """An observer that records a run as an HTML report, including its prompts and replies.

    Pass it as `on_event`, and call `save` after the run.

    Args:
        title: The title of the report.
        limit: The maximum number of turns, steps, model calls and tool calls to record. Later
            spans are included only in the totals.
    """

    def __init__(self, title: str = "Trace", *, limit: int = DEFAULT_SPAN_LIMIT) -> None:
        super().__init__()
        self._title = title
        self._span_limit = limit
        self._spans: list[Span] = []
        self._dropped_count = 0
        self._dropped_totals: defaultdict[Span | None, CallTotals] = defaultdict(CallTotals)
        """The totals of the dropped calls, by nearest recorded ancestor."""

    def html(self) -> str:
        """Render the spans that have been recorded so far.

        Returns:
            A self-contained HTML page.
        """
        return render_report(
            self._title, self._spans.copy(), self._dropped_count, self._dropped_totals.copy()
        )

    def save(self, path: str | PathLike[str]) -> None:
        """Write the result of `html` to a file.

        Args:
            path: The output file. An existing file is replaced atomically.

        Raises:
            OSError: The file could not be written.
        """
        save_file(path, [self.html().encode()])

    @override
    def _on_span_start(self, span: Span, parent: Span | None) -> None:
        if len(self._spans) < self._span_limit:
            span.observer_data = parent
            self._spans.append(span)
            return
        self._dropped_count += 1
        if parent and type(parent.observer_data) is _DroppedSpan:
            span.observer_data = parent.observer_data
        else:
            span.observer_data = _DroppedSpan(parent)

    @override
    def _on_span_end(self, span: Span) -> None:
        if type(span.observer_data) is _DroppedSpan:
            self._dropped_totals[span.observer_data.recorded_ancestor] += CallTotals.from_span(span)
