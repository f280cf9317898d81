"""Renders spans as an HTML waterfall chart with expandable rows."""

import time
from collections import defaultdict
from datetime import datetime

from msgspec import Struct

from sennit.actors import (
    CallEnded,
    CallStarted,
    Conversation,
    Message,
    ModelError,
    StepEnded,
    StepStarted,
    ToolEnded,
    ToolStarted,
    Usage,
)
from sennit.actors.content.usage import ZERO_USAGE

from .. import html
from .spans import Span

_WARNINGS_BY_STOP_REASON = {"length": "truncated", "refusal": "refused"}


class CallTotals(Struct, frozen=True):
    """The counts and total usage of a set of model calls."""

    call_count: int = 0
    failure_count: int = 0
    usage: Usage = ZERO_USAGE

    @classmethod
    def from_span(cls, span: Span) -> CallTotals:
        """Return the totals of `span`, excluding its descendants."""
        # A composite model's usage is counted in its nested calls.
        if not isinstance(span.start, CallStarted) or span.start.composite:
            return cls()
        usage = span.end.usage if isinstance(span.end, CallEnded) else ZERO_USAGE
        return cls(1, int(span.error is not None and not span.is_cancelled), usage)

    def __add__(self, other: CallTotals) -> CallTotals:
        return CallTotals(
            self.call_count + other.call_count,
            self.failure_count + other.failure_count,
            self.usage + other.usage,
        )


class _Row(Struct):
    kind: str
    name: str
    actor: str
    depth: int
    start_offset: float
    duration: float
    usage: Usage
    error: str
    warning: str


class _MessageTable:
    """Deduplicates messages and conversation prefixes, which forks share."""

    def __init__(self) -> None:
        self.messages: list[dict[str, object]] = []
        self.nodes: list[tuple[int, int]] = []
        """Conversations as linked lists: (last message's index, previous node's index or -1)."""
        self._message_indexes: dict[Message, int] = {}
        self._node_indexes: dict[Conversation, int] = {}

    def add_message(self, message: Message) -> int:
        """Add `message` if it is new, and return its index in `messages`."""
        index = self._message_indexes.setdefault(message, len(self.messages))
        if index == len(self.messages):
            self.messages.append(
                {
                    "role": "tool error" if message.is_error else message.role,
                    "text": message.text,
                    "images": [image.url for image in message.images],
                    "calls": [f"{call.name}({call.arguments})" for call in message.tool_calls],
                }
            )
        return index

    def add_conversation(self, conversation: Conversation) -> int:
        """Add the new prefixes of `conversation`, and return its index in `nodes` (-1 if empty)."""
        new_prefixes = []
        while conversation.length and conversation not in self._node_indexes:
            new_prefixes.append(conversation)
            conversation = conversation.before
        node_index = self._node_indexes.get(conversation, -1)
        for prefix in reversed(new_prefixes):
            self.nodes.append((self.add_message(prefix.last), node_index))
            node_index = self._node_indexes[prefix] = len(self.nodes) - 1
        return node_index


def render_report(
    title: str, spans: list[Span], dropped_count: int, dropped_totals: dict[Span | None, CallTotals]
) -> str:
    """Render `spans` as an HTML page.

    Args:
        title: The title of the page.
        spans: The recorded spans in start order. Each span's `observer_data` is its parent.
        dropped_count: The number of spans that were not recorded.
        dropped_totals: The totals of the unrecorded calls, by nearest recorded ancestor.
    """
    # The key None represents the root. Child lists are reversed, so the stack pops them in order.
    children_by_parent: defaultdict[Span | None, list[Span]] = defaultdict(list)
    totals = defaultdict(CallTotals, dropped_totals)
    for span in reversed(spans):
        totals[span] += CallTotals.from_span(span)
        children_by_parent[span.observer_data].append(span)
        totals[span.observer_data] += totals[span]

    now, table, rows, details = time.time(), _MessageTable(), [], []
    start_time = spans[0].start.time if spans else now
    stack = [(span, 0) for span in children_by_parent[None]]
    while stack:
        span, depth = stack.pop()
        children = children_by_parent[span]
        if _is_redundant_strand(span, children, children_by_parent[span.observer_data]):
            stack += [(child, depth) for child in children]
            continue
        end_time = now if span.end is None else span.end.time
        timing = span.start.time - start_time, max(end_time - span.start.time, 0)
        label, status = _get_kind_and_name(span), _get_error_and_warning(span)
        rows.append(_Row(*label, span.start.actor, depth, *timing, totals[span].usage, *status))
        details.append(_build_details(span, table))
        stack += [(child, depth + 1) for child in children]

    return html.render_page(
        __package__,
        "trace.html",
        script="trace.js",
        title=title,
        timestamp=f"{datetime.fromtimestamp(start_time).astimezone():%Y-%m-%d %H:%M:%S %Z}",
        rows=rows,
        total_duration=max([row.start_offset + row.duration for row in rows], default=0) or 1e-6,
        totals=totals[None],
        dropped_count=dropped_count,
        data={"messages": table.messages, "nodes": table.nodes, "details": details},
    )


def _is_redundant_strand(span: Span, children: list[Span], siblings: list[Span]) -> bool:
    """Return whether `span` is a strand that has one child or is its parent's only child."""
    if not span.is_strand:
        return False
    if len(children) == 1 and span.error in (None, children[0].error):
        return True
    parent: Span | None = span.observer_data
    if parent is None or parent.is_strand or len(siblings) > 1:
        return False
    return span.error in (None, parent.error)


def _get_kind_and_name(span: Span) -> tuple[str, str]:
    match start := span.start:
        case CallStarted():
            return "model" if start.composite else "call", start.model
        case ToolStarted():
            return "tool", start.call.name
        case StepStarted():
            return "step", start.step
    return ("strand", "") if span.is_strand else ("turn", start.method)


def _get_error_and_warning(span: Span) -> tuple[str, str]:
    end = span.end
    if end is None or span.is_cancelled:
        return "", "unfinished" if end is None else "cancelled"
    if span.error is not None:
        return f"{type(span.error).__name__}: {span.error}", ""
    if isinstance(end, ToolEnded) and end.result.is_error:
        return end.result.text, ""
    if isinstance(end, CallEnded) and end.reply:
        return "", _WARNINGS_BY_STOP_REASON.get(end.reply.stop, "")
    return "", ""


def _build_details(span: Span, table: _MessageTable) -> dict[str, object]:
    """Return the JSON data that `trace.js` displays when the span's row is expanded."""
    start, end = span.start, span.end
    attributes, input_node, outputs = {"actor": start.actor}, -1, []
    if isinstance(start, CallStarted):
        request = start.request
        input_node = table.add_conversation(request.conversation)
        settings = {
            "model": start.model,
            "temperature": request.temp,
            "max tokens": request.max_tokens,
            "tools": ", ".join(tool.name for tool in request.tools) or None,
            "output": request.output and request.output.name,
        }
        attributes |= {name: str(value) for name, value in settings.items() if value is not None}
    elif isinstance(start, ToolStarted):
        attributes["arguments"] = start.call.arguments
    if isinstance(end, CallEnded):
        if end.usage.cached_tokens:
            attributes["cached tokens"] = html.format_count(end.usage.cached_tokens)
        if end.reply is not None:
            outputs = [end.reply.message]
            if end.reply.queued >= 0.001:
                attributes["queued"] = html.format_seconds(end.reply.queued)
        elif isinstance(end.error, ModelError) and end.error.text:
            outputs = [Message("assistant", end.error.text)]
    elif isinstance(end, ToolEnded):
        outputs = [end.result]
    elif isinstance(end, StepEnded):
        outputs = [Message("assistant", str(text)) for text in end.record["outputs"]]
    return {
        "attributes": [*attributes.items()],
        "inputNode": input_node,
        "outputIndexes": [*map(table.add_message, outputs)],
    }
