"""Concurrent model calls with an optional quorum, deadline and hedged requests."""

import asyncio
from collections.abc import Sequence
from functools import partial
from math import inf
from time import perf_counter
from typing import Any, cast

from sennit.runtime import Diverged, StoreError
from sennit.runtime.lowlevel import ForkGroup, Series, Turn, choose_once, log_warning

from ..accounting.meter import get_current_meter
from ..errors import ModelTimeout, NoOutput
from ..inference.model_call import TrackingTextSink, call, check_reply_complete
from ..models.model import Model, Reply, Request
from ..strands.state import StrandState
from ..strands.strand import Strand, run_definition
from .model_resolver import ModelSpec
from .run_state import CallRecord, CancelReason, RunState

_CallOutcome = tuple[int, bool, dict[str, Any] | None]
"""The journal entry of a call: request index, hedge flag, and its record if it was cancelled."""


class FanOut:
    """Sends one request to each agent concurrently, each from a child strand.

    Attributes:
        text_sink: Receives the streamed text of the first request, if set.
    """

    _group: ForkGroup

    def __init__(
        self,
        state: RunState,
        agents: Sequence[ModelSpec],
        requests: list[Request],
        records: list[CallRecord],
    ) -> None:
        self.text_sink: TrackingTextSink | None = None
        self._state = state
        self._requests = list(zip(agents, requests, strict=True))
        self._records = records
        self._request_indexes: list[int] = []  # One for each record that this fan-out appends.
        self._pending_calls: dict[Turn, tuple[int, CallRecord]] = {}
        self._texts: list[str | None] = [None] * len(agents)
        self._turns_by_request: list[tuple[Turn, ...]] = [()] * len(agents)
        self._reply_count = 0

    async def gather_replies(
        self, quorum: int | None, deadline: float | None, hedge: float | None
    ) -> list[str | None]:
        """Run the calls, and return each reply's text, or None for a failed or cancelled call."""
        is_timing_dependent = (quorum, deadline, hedge) != (None, None, None)
        group = self._group = ForkGroup(needs_any=is_timing_dependent)
        # Timing is not reproducible, so a replay starts only the calls that were not cancelled.
        name, first_record_index = f"fan-out of {len(self._requests)}", len(self._records)
        choice = choose_once(group, name, list[_CallOutcome], Series.COMPLETION_ORDER, 0)
        recorded = await choice.load_recorded() if is_timing_dependent else None
        reason: CancelReason = "quorum"
        try:
            if recorded is not None:
                await self._replay_calls(recorded)
            else:
                reason = await self._race_calls(quorum or len(self._requests), deadline, hedge)
        finally:
            if group.running:
                await group.aclose()
        for index, record in self._pending_calls.values():
            self._record_cancellation(record, reason if self._texts[index] is None else "hedge")
        records = self._records[first_record_index:]
        if is_timing_dependent and recorded is None:
            call_outcomes = [
                (index, "hedge" in record, dict(record) if "cancelled" in record else None)
                for index, record in zip(self._request_indexes, records, strict=True)
            ]
            choice.record_value(call_outcomes)
        # The calls are queued concurrently, so the step is delayed by the maximum, not the sum.
        self._state.queued_seconds += max([record["queued"] for record in records], default=0)
        if self.text_sink is not None and self.text_sink.has_sent_text and self._texts[0] is None:
            # Text of the failed call was already streamed, so no other response can replace it.
            assert self._state.last_error is not None
            raise self._state.last_error
        return self._texts

    async def _race_calls(
        self, quorum: int, deadline: float | None, hedge: float | None
    ) -> CancelReason:
        """Run calls until `quorum` or `deadline` is reached, and return the reason for stopping."""
        now = asyncio.get_running_loop().time()
        deadline_time = inf if deadline is None else now + deadline
        hedge_time = inf if hedge is None else now + hedge
        for index in range(len(self._requests)):
            self._start_call(index, is_hedge=False)
        group = self._group
        while group and self._reply_count < quorum:
            wake_time = min(deadline_time, hedge_time)
            turn = await (
                group.wait_for_next() if wake_time == inf else group.wait_for_next_before(wake_time)
            )
            if turn is not None:
                self._collect_result(turn)
            elif wake_time == deadline_time:
                return "deadline"
            else:
                hedge_time = inf
                for index, _ in list(self._pending_calls.values()):
                    self._start_call(index, is_hedge=True)
        return "quorum"

    async def _replay_calls(self, call_outcomes: list[_CallOutcome]) -> None:
        for index, is_hedge, cancelled_record in call_outcomes:
            if cancelled_record is None:
                self._start_call(index, is_hedge=is_hedge)
            else:
                self._records.append(cast(CallRecord, cancelled_record))
        while self._group:
            self._collect_result(await self._group.wait_for_next())

    def _start_call(self, index: int, *, is_hedge: bool) -> None:
        agent, request = self._requests[index]
        model = self._state.resolver.get_model(agent)
        record: CallRecord = {"model": agent if isinstance(agent, str) else model.name}
        if is_hedge:
            record["hedge"] = True
        self._records.append(record)
        self._request_indexes.append(index)
        request.conversation.fork_count += 1
        strand = Strand(StrandState(request.conversation))
        definition = partial(self._call_model, model, index, record)
        turn = self._group.start_fork(
            strand, run_definition, definition, index=2 * index + is_hedge
        )
        self._pending_calls[turn] = index, record
        self._turns_by_request[index] += (turn,)

    async def _call_model(self, model: Model, index: int, record: CallRecord) -> Reply:
        request = self._requests[index][1]
        on_text = self.text_sink.send if self.text_sink and index == 0 else None
        start_time, reply = perf_counter(), None
        try:
            reply = await call(model, request, on_text)
            check_reply_complete(model, request, reply)
            if not (reply.text or (reply.message.tool_calls and request.tools)):
                raise NoOutput(f"{model.name} returned an empty reply.", usage=reply.usage)
            return reply
        finally:
            # Unlike `reply.usage`, the meter includes the usage of a failed or cancelled call.
            usage = get_current_meter().get_total()
            queued = reply.queued if reply else 0.0
            record["time"] = (reply and reply.replayed) or perf_counter() - start_time - queued
            record["in_tokens"] = usage.in_tokens
            record["out_tokens"] = usage.out_tokens
            record["cached_tokens"] = usage.cached_tokens
            record["usd"] = usage.usd
            record["queued"] = queued
            if reply is not None:
                record["stop"] = reply.stop
            if usage.estimated:
                record["estimated"] = True

    def _collect_result(self, turn: Turn) -> None:
        index, record = self._pending_calls.pop(turn)
        error = turn.error
        if self._texts[index] is not None:
            self._record_cancellation(record, "hedge")
        elif isinstance(error, Exception) and not isinstance(error, StoreError | Diverged):
            self._record_failure(record, error)
        else:
            reply: Reply = turn.get_result()
            self._texts[index] = reply.text
            self._reply_count += 1
            if reply.stop == "length":
                self._state.truncated_responses.add(reply.text)
            if reply.message.tool_calls and self._requests[index][1].tools:
                self._state.tool_call_message = reply.message
            for duplicate_turn in self._turns_by_request[index]:
                duplicate_turn.cancel()

    def _record_cancellation(self, record: CallRecord, reason: CancelReason) -> None:
        record["cancelled"] = reason
        if "time" not in record:  # The call was cancelled before it started.
            record.update({"time": 0, "in_tokens": 0, "out_tokens": 0, "queued": 0})
        if reason == "deadline":
            error = ModelTimeout(f"{record['model']} did not reply before the step's deadline.")
            self._record_failure(record, error)

    def _record_failure(self, record: CallRecord, error: Exception) -> None:
        record["error"] = repr(error)
        self._state.last_error = error
        log_warning("call failed", model=record["model"], error=record["error"])
