"""Measuring an attempt's latency, and the time and usage of its steps, from its events."""

import time
from bisect import bisect_right
from collections.abc import Sequence

from msgspec import Struct

from sennit.actors import BudgetExceeded, CallEnded, StepEnded, StepStarted, Usage
from sennit.actors.content.usage import ZERO_USAGE
from sennit.runtime import Event

_BUDGET_ERROR_PREFIX = f"{BudgetExceeded.__name__}("


class StepCost(Struct, frozen=True, gc=False, array_like=True):
    """The latency and usage of one pipeline step. The field order is stored in journals."""

    step: str
    seconds: float
    usage: Usage


class _CallTiming(Struct, order=True, gc=False):
    end_time: float
    request_time: float
    duration: float
    """Seconds, excluding queue time."""


class _ActiveStep(Struct):
    start_event: StepStarted
    calls: list[_CallTiming]
    usage: Usage = ZERO_USAGE


class AttemptTimingObserver:
    """Observer of one attempt. A nested step, as in `Repeat`, counts towards the outermost step."""

    def __init__(self) -> None:
        self.step_costs: list[StepCost] = []
        self.errors: list[Exception] = []
        """The errors of all calls, including those that a pipeline continued without."""
        self.failed_call_count = 0
        self.truncated = False
        self._start_time = 0.0
        self._has_replayed_calls = False
        self._calls: list[_CallTiming] = []
        self._active_step: _ActiveStep | None = None

    def __call__(self, event: Event) -> None:
        """Record `event` if it ends a call, or starts or ends a step."""
        if isinstance(event, CallEnded):
            self._record_call(event)
        elif isinstance(event, StepStarted) and self._active_step is None:
            self._active_step = _ActiveStep(event, [])
        elif isinstance(event, StepEnded):
            self._record_step(event)

    def start_timer(self) -> None:
        """Record the start time of the attempt."""
        self._start_time = time.time()

    def get_latency(self) -> float | None:
        """Return the seconds since the start without queue time, or None after a replayed call."""
        if self._has_replayed_calls:
            return None
        return _subtract_queue_time(time.time() - self._start_time, self._calls)

    def _record_step(self, event: StepEnded) -> None:
        # A call that a budget rejects publishes no events. It appears only in the step's record.
        for call in event.record["llm_calls"]:
            if (error := call.get("error", "")).startswith(_BUDGET_ERROR_PREFIX):
                self.errors.append(BudgetExceeded(error.removeprefix(_BUDGET_ERROR_PREFIX)[1:-2]))
        if (step := self._active_step) is not None and step.start_event.turn == event.turn:
            seconds = _subtract_queue_time(event.time - step.start_event.time, step.calls)
            self.step_costs.append(StepCost(step.start_event.step, seconds, step.usage))
            self._active_step = None

    def _record_call(self, event: CallEnded) -> None:
        reply = event.reply
        # The outermost call ends last, so its value is the final one.
        self.truncated = reply is not None and reply.stop == "length"
        self._has_replayed_calls |= reply is not None and reply.replayed is not None
        if isinstance(event.error, Exception):
            self.errors.append(event.error)
            self.failed_call_count += not event.composite
        if not event.composite:
            request_time = event.time - event.seconds - (reply.queued if reply else 0)
            self._calls.append(call := _CallTiming(event.time, request_time, event.seconds))
            if self._active_step is not None:
                self._active_step.calls.append(call)
                self._active_step.usage += event.usage


def _subtract_queue_time(elapsed: float, calls: Sequence[_CallTiming]) -> float:
    """Return the duration of the critical path through `calls`, plus the time outside any call."""
    calls = sorted(calls)
    end_times = [call.end_time for call in calls]
    # Element n is the duration of the longest sequential chain among the first n calls.
    chain_durations = [0.0]
    for index, call in enumerate(calls):
        preceding_duration = chain_durations[bisect_right(end_times, call.request_time, hi=index)]
        chain_durations.append(max(chain_durations[-1], preceding_duration + call.duration))
    time_in_calls, earliest_request_time = 0.0, float("inf")
    for call in reversed(calls):
        time_in_calls += max(min(call.end_time, earliest_request_time) - call.request_time, 0)
        earliest_request_time = min(earliest_request_time, call.request_time)
    return max(elapsed - time_in_calls, 0) + chain_durations[-1]
