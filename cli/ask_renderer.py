"""The output of `sennit ask`: the streamed reply, and one line of statistics for each step."""

import io
import sys
from time import perf_counter
from typing import Any

import msgspec

from sennit.actors import CallEnded, StepEnded, Usage
from sennit.runtime import Event

from .common import escape_controls, print_status


class AskRenderer:
    """Writes the reply to stdout and status lines to stderr.

    Both streams may be the same terminal, so status lines are buffered while the reply streams.
    """

    def __init__(self, model_name: str, quiet: bool) -> None:
        self._model_name = model_name
        self._quiet = quiet
        self._start_time = perf_counter()
        self._history: list[dict[str, Any]] = []
        self._pending_status_lines: list[str] = []
        self._stop_reason: str | None = None
        self._last_character = ""
        self._newline_decoder = io.IncrementalNewlineDecoder(None, translate=True)

    def handle_event(self, event: Event) -> None:
        """Record the stop reason of a model call, or the statistics of a pipeline step."""
        if isinstance(event, CallEnded) and event.reply is not None:
            self._stop_reason = event.reply.stop  # The outermost call ends last.
        elif isinstance(event, StepEnded):
            self._history.append(event.record)
            self._pending_status_lines.append(_format_step(event.record))
            # A step without outputs usually fails the run, and then only the error is printed.
            if event.record["outputs"] and not self._last_character:
                self._flush_status_lines()

    def write_text(self, text: str) -> None:
        """Write a text delta to stdout, with newlines normalized and control characters escaped."""
        if text := escape_controls(self._newline_decoder.decode(text)):
            self._last_character = text[-1]
            sys.stdout.write(text)
            sys.stdout.flush()

    def end_line(self) -> None:
        """Write a newline if the reply's last line is unterminated."""
        if self._last_character not in ("", "\n"):
            self.write_text("\n")

    def print_totals(self, usage: Usage) -> None:
        """Print the buffered status lines, followed by the totals of the run."""
        statistics = _format_statistics(
            usage.calls,
            perf_counter() - self._start_time,
            usage.in_tokens,
            usage.out_tokens,
            usage.usd,
        )
        suffix = "  (estimated)" if usage.estimated else ""
        self._pending_status_lines.append(f"{self._model_name:<16}{statistics}{suffix}")
        self._flush_status_lines()

    def build_report(self, answer: str | None, usage: Usage) -> dict[str, object]:
        """Return the object that `--json` prints."""
        return {
            "model": self._model_name,
            "answer": answer,
            "stop": self._stop_reason,
            "seconds": perf_counter() - self._start_time,
            "usage": msgspec.structs.asdict(usage),
            "history": self._history,
        }

    def _flush_status_lines(self) -> None:
        if not self._quiet:
            for line in self._pending_status_lines:
                print_status(line)
        self._pending_status_lines.clear()


def _format_step(record: dict[str, Any]) -> str:
    calls = record["llm_calls"]
    costs = [call.get("usd") for call in calls]
    statistics = _format_statistics(
        len(calls),
        record["step_time"],
        sum(call["in_tokens"] for call in calls),
        sum(call["out_tokens"] for call in calls),
        None if None in costs else sum(costs),
    )
    failure_count = sum("error" in call for call in calls)
    suffix = f"  ({failure_count} failed)" if failure_count else ""
    return f"  {record['step']:<14}{statistics}{suffix}"


def _format_statistics(
    call_count: int, seconds: float, input_tokens: int, output_tokens: int, usd: float | None
) -> str:
    calls = f"{call_count:>2} {'call ' if call_count == 1 else 'calls'}"
    tokens = f"{input_tokens:>6,} tokens in {output_tokens:>6,} out"
    cost = f"  ${usd:.6f}" if usd else ""
    return f" {calls} {seconds:6.2f} s {tokens}{cost}"
