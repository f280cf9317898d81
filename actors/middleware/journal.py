"""Recording model calls and tool calls, so that a replay does not repeat them."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import cached_property, partial
from time import perf_counter
from typing import ClassVar, override
from weakref import WeakKeyDictionary

from msgspec import field
from msgspec.structs import replace

from sennit.runtime import SennitError, StoreError
from sennit.runtime.lowlevel import (
    Choice,
    JournalScope,
    JournalStep,
    Series,
    StepRecord,
    compute_fingerprint,
    create_divergence_error,
    decode_json,
    encode_error,
    get_journal_scope,
    require_current_turn,
)

from ..accounting.meter import Meter, get_current_meter
from ..content.conversation import Conversation
from ..content.messages import Message
from ..content.usage import ZERO_USAGE, Usage
from ..errors import ModelError
from ..events import CallEnded, CallStarted, ToolEnded, ToolStarted
from ..models.middleware import ModelCall, ModelHandler, ModelMiddleware
from ..models.model import Model, Reply, Request
from ..strands.state import SUMMARY_PREFIX
from ..strands.strand import Strand, get_current_strand
from ..tools.middleware import ToolHandler, ToolInvocation, ToolMiddleware

_known_tools: WeakKeyDictionary[object, set[str]] = WeakKeyDictionary()
"""By journal: the tools that its replayed replies call, and that existed when they were made."""


def was_tool_known(call: ToolInvocation) -> bool:
    """Return whether the process that recorded the model's reply had the tool that it calls."""
    return call.step is not None and call.call.name in _known_tools.get(call.step.scope.journal, ())


class ModelJournalMiddleware(ModelMiddleware):
    """Replays a recorded model call, or records a new one."""

    @override
    def wrap_model_call(self, call: ModelCall, call_next: ModelHandler) -> Awaitable[Reply]:
        # Not `async`: the step's path must be allocated when the call is made, not when awaited.
        scope = get_journal_scope(call.turn) if call.turn else None
        assert scope is not None
        step = _ModelCallStep(scope.allocate_child(), call)
        return step.run(partial(step.call_model, call_next))


class ToolReplayMiddleware(ToolMiddleware):
    """Returns the result of a recorded tool call, before it is validated or approved again."""

    @override
    async def wrap_tool_call(self, call: ToolInvocation, call_next: ToolHandler) -> Message:
        if (scope := get_journal_scope(require_current_turn())) is not None:
            step = _ToolCallStep(scope.allocate_child(), call)
            if (record := await step.find_record()) is not None:
                return await step.replay_record(record)
            call.step = step
        try:
            return await call_next(call)
        finally:
            call.step = None  # The step refers to the call, which would form a cycle.


class ToolCheckpointMiddleware(ToolMiddleware):
    """Makes the start and the end of a tool call commit points, and records both."""

    @override
    async def wrap_tool_call(self, call: ToolInvocation, call_next: ToolHandler) -> Message:
        if isinstance(call.step, ForkStep):  # The step commits, together with each of its records.
            await call.step.wait_for_replay()
            call.has_started = True
            result: Message = await call.step.execute_and_record(partial(call_next, call))
            return result
        call.has_started = True
        await _commit_transaction()
        result = await call_next(call)
        await _commit_transaction()
        return result


async def _commit_transaction() -> None:
    if (transaction := get_current_strand()[1].transaction) is not None:
        await transaction.commit()


class _ModelCallRecord(StepRecord, kw_only=True):
    result: Reply | None = field(default=None, name="reply")
    seconds: float
    usage: Usage
    failed_attempt_usage: Usage = field(default=ZERO_USAGE, name="wasted")
    change_count: int = 0
    """The changes that steps had made to the agent's state when the call ended."""
    known_tools: Sequence[str] = ()
    """The tools that the reply calls and that the request offered."""


class _ModelCallStep(JournalStep[Reply, _ModelCallRecord]):
    record_type = _ModelCallRecord
    kind = "value"

    def __init__(self, scope: JournalScope, call: ModelCall) -> None:
        super().__init__(scope)
        self._call = call
        self._request = call.request  # A budget replaces the call's.
        self._failed_attempt_usage = ZERO_USAGE
        self._replaced_usage: Usage | None = None
        self._start_time = 0.0
        self._recorder = None
        if call.turn is not None and isinstance(strand := call.turn.actor, Strand):
            transaction = strand.__sennit_state__.transaction
            self._recorder = transaction.recorder if transaction else None
        self._has_loaded_failed_attempts = self._has_saved_reservation = False

    # Computed on first use, because a plain ask's journal is seldom written.
    @cached_property
    def fingerprint(self) -> str:  # type: ignore[override]
        return _compute_request_fingerprint(
            self._call.model, self._request, self.scope.journal.is_actor_turn
        )

    @cached_property
    def inputs(self) -> str | None:  # type: ignore[override]
        is_actor_turn = self.scope.journal.is_actor_turn
        return _compute_input_digest(self._request.conversation) if is_actor_turn else None

    async def call_model(self, call_next: ModelHandler) -> Reply:
        call, reply = self._call, None
        if self.scope.journal.is_resuming:
            await self.restore_cancelled_effects()
        if self.scope.journal.is_actor_turn:
            call.on_reserved = self._save_reservation
        self._start_time = perf_counter()
        try:
            reply = await call_next(call)
            if self._replaced_usage is not None:
                await self._check_tools_are_new(reply)
            return reply
        finally:
            call.on_reserved = None  # It refers to this step, which would form a cycle.
            usage = ZERO_USAGE if reply and self.is_usable(reply) else call.usage
            if usage.tokens or self._has_saved_reservation:
                self._get_failed_attempts().record_value(self._failed_attempt_usage + usage)

    @override
    async def find_record(self) -> _ModelCallRecord | None:
        record = await super().find_record()
        if record is None and self.scope.journal.is_actor_turn:
            await self._discard_other_record()
        return record

    @override
    async def restore_cancelled_effects(self) -> None:
        if not self._has_loaded_failed_attempts:
            self._has_loaded_failed_attempts = True
            if usage := await self._get_failed_attempts().load_recorded():
                self._failed_attempt_usage += usage
                self._carry_over(usage)

    @override
    def is_usable(self, result: Reply) -> bool:
        return result.stop in ("end", "tool") or result.capped

    @override
    def is_recordable(self, error: Exception) -> bool:
        if self._replaced_usage is not None:
            return False  # The other record stays, since effects may follow it.
        # Sennit's other errors, such as an exceeded budget, are not the model's outcome.
        return isinstance(error, ModelError) or not isinstance(error, SennitError)

    @override
    def encode_result(self, result: Reply) -> _ModelCallRecord:
        return _ModelCallRecord(
            result=result,
            known_tools=self._list_known_tools(result) if result.message.tool_calls else (),
            seconds=perf_counter() - self._start_time - result.queued,
            usage=result.usage,
            failed_attempt_usage=self._failed_attempt_usage + (self._replaced_usage or ZERO_USAGE),
            change_count=self._recorder.change_count if self._recorder else 0,
        )

    @override
    def encode_error(self, error: Exception) -> _ModelCallRecord:
        return _ModelCallRecord(
            error=encode_error(error),
            seconds=perf_counter() - self._start_time,
            usage=error.usage if isinstance(error, ModelError) else ZERO_USAGE,
            failed_attempt_usage=self._failed_attempt_usage,
            change_count=self._recorder.change_count if self._recorder else 0,
        )

    @override
    def decode_result(self, record: _ModelCallRecord) -> Reply:
        assert record.result is not None
        return replace(record.result, queued=0.0, replayed=record.seconds)

    @override
    async def restore_effects(self, record: _ModelCallRecord, error: Exception | None) -> None:
        call, name = self._call, self._call.model.name
        assert call.turn is not None
        if record.known_tools and self.scope.journal.is_actor_turn:
            _known_tools.setdefault(self.scope.journal, set()).update(record.known_tools)
        if self._recorder is not None:
            await self._recorder.wait_for_changes(record.change_count)
        call.turn.publish_event(CallStarted, name, call.request, False)
        self._carry_over(record.usage + record.failed_attempt_usage)
        reply = None if record.result is None else self.decode_result(record)
        call.turn.publish_event(CallEnded, name, reply, error, record.usage, record.seconds, False)
        if isinstance(error, ModelError):
            error.usage = record.usage
        streamed = reply if reply is not None and reply.stop != "refusal" else error
        if call.on_text is not None and (text := getattr(streamed, "text", "")):
            await call.on_text(text)

    def _list_known_tools(self, reply: Reply) -> list[str]:
        called_names = {call.name for call in reply.message.tool_calls}
        return [tool.name for tool in self._request.tools if tool.name in called_names]

    def _get_failed_attempts(self) -> Choice[Usage]:
        # A separate record, because the record of a failure is deleted in order to retry it.
        return Choice(self.scope.get_child(Series.FAILED_ATTEMPT_USAGE), "waste", Usage)

    async def _save_reservation(self, max_usage: Usage) -> None:
        """Store the call as a crash would leave it, whether or not the turn then resumes."""
        self._has_saved_reservation, journal = True, self.scope.journal
        self._get_failed_attempts().record_value(self._failed_attempt_usage + max_usage)
        if journal.save_usage is not None:
            journal.save_usage()
        await journal.flush()

    async def _discard_other_record(self) -> None:
        """Charge a recorded call with another input, which this call is about to replace."""
        body = await self.scope.find_any_record()
        try:
            other = decode_json(body or "", _ModelCallRecord)
        except StoreError:
            return  # There is no record of a model call.
        if other.result is None:
            return  # A failure, whose usage is that of a failed attempt.
        await self._check_tools_are_new(other.result)
        self._replaced_usage = other.usage
        self._carry_over(other.usage)

    async def _check_tools_are_new(self, reply: Reply) -> None:
        """Raise if replacing one reply with another could drop or repeat a recorded tool call."""
        if reply.message.tool_calls and await self.scope.has_later_sibling_effects():
            raise create_divergence_error()

    def _carry_over(self, usage: Usage) -> None:
        if self._call.turn is not None and (meter := self._call.turn.get_extension(Meter)):
            meter.carry_over(usage)


def _compute_input_digest(conversation: Conversation) -> str:
    """Return a hash of the messages since the model's last reply. A summary may precede them."""
    contents = []
    for prefix in conversation.iter_prefixes():
        message = prefix.last
        if message.role in ("assistant", "system") or message.text.startswith(SUMMARY_PREFIX):
            break
        contents.append(message.content)
    return (
        compute_fingerprint(*contents[1:]) if contents[1:] else ""
    )  # The fingerprint has the last.


def _compute_request_fingerprint(model: Model, request: Request, is_actor_turn: bool) -> str:
    conversation, output = request.conversation, request.output
    if is_actor_turn:
        # The stored history cannot have changed, and a deploy with a new system prompt or model
        # must not invalidate a suspended turn.
        last_content = conversation.last.content if conversation.length else None
        return compute_fingerprint(last_content, output and output.name)
    return compute_fingerprint(
        model.identity,
        conversation.get_digest(),
        [tool.digest for tool in request.tools],
        output and output.digest,
        request.temp,
        request.max_tokens,
    )


class ForkRecord(StepRecord, kw_only=True):
    """The record of a step that runs user code in a fork."""

    usage: Usage = ZERO_USAGE
    state: str | None = None
    """Only in format 1: the agent's whole state after the step, if the step changed it."""
    time: int = 0


class ForkStep[T, R: ForkRecord](JournalStep[T, R]):
    """A step that runs user code in a fork. A replay restores its usage and state changes."""

    is_commit_point: ClassVar[bool] = False

    def __init__(self, scope: JournalScope, fingerprint: str, fork_path: str) -> None:
        super().__init__(scope, fingerprint)
        self.transaction = get_current_strand()[1].transaction
        self._recorder = self.transaction.recorder if self.transaction else None
        self._fork_path = fork_path

    async def wait_for_replay(self) -> None:
        """Wait until the agent's state has the changes of all the recorded steps."""
        if self._recorder is not None and self.scope.journal.is_resuming:
            await self._recorder.prepare_step(self._fork_path)

    @override
    async def execute_and_record(self, function: Callable[[], Awaitable[T]]) -> T:
        scope = get_journal_scope(require_current_turn())
        assert scope is not None
        scope.effect_path = self._fork_path
        if self._recorder is not None:
            self._recorder.switch_writer(scope)
        try:
            return await super().execute_and_record(function)
        except asyncio.CancelledError:
            if self.guarantee == "at_most_once":  # No replay makes its changes again.
                with suppress(TypeError):
                    self._record_changes()
            raise

    def create_record(self, result: object = None, error: str | None = None) -> R:
        """Return the record of an outcome, and add any changes of state to the same batch."""
        self._record_changes()
        return self.record_type(result=result, error=error, usage=get_current_meter().get_total())

    @override
    async def restore_effects(self, record: R, error: Exception | None) -> None:
        get_current_meter().carry_over(record.usage)
        await self.restore_cancelled_effects()
        if self._recorder is not None and record.state is not None:
            self._recorder.restore_whole_state(record.state, record.time)

    @override
    async def restore_cancelled_effects(self) -> None:
        if self._recorder is not None:
            await self._recorder.replay_changes(self._fork_path)

    def _record_changes(self) -> None:
        if (scope := get_journal_scope(require_current_turn())) and scope.parent:
            scope.effect_path = scope.parent.effect_path  # The user's code has ended.
        if self._recorder is not None:
            self._recorder.record_changes(self._fork_path, is_commit_point=self.is_commit_point)


class _ToolCallRecord(ForkRecord, kw_only=True):
    result: Message | None = None


class _ToolCallStep(ForkStep[Message, _ToolCallRecord]):
    record_type = _ToolCallRecord
    records_start = is_commit_point = True

    def __init__(self, scope: JournalScope, invocation: ToolInvocation) -> None:
        assert scope.parent is not None
        fingerprint = compute_fingerprint(invocation.call.name, invocation.call.arguments)
        super().__init__(scope, fingerprint, scope.parent.path)
        self._invocation = invocation
        is_idempotent = invocation.tool is not None and invocation.tool.idempotent
        self.guarantee = "at_least_once" if is_idempotent else "at_most_once"
        self.prevents_suspension = not is_idempotent

    @override
    async def commit_records(self) -> None:
        await _commit_transaction()
        await super().commit_records()

    @override
    def is_recordable(self, error: Exception) -> bool:
        return False  # A tool's own exception has already become its result.

    @override
    def encode_result(self, result: Message) -> _ToolCallRecord:
        return self.create_record(result)

    @override
    def decode_result(self, record: _ToolCallRecord) -> Message:
        return self._invocation.get_current_result()

    @override
    async def restore_cancelled_effects(self) -> None:
        self._invocation.has_started = True
        await super().restore_cancelled_effects()

    @override
    async def restore_effects(self, record: _ToolCallRecord, error: Exception | None) -> None:
        invocation, turn = self._invocation, require_current_turn()
        invocation.result = record.result
        await super().restore_effects(record, error)
        if self.transaction is not None:
            self.transaction.set_savepoint()
        turn.publish_event(ToolStarted, invocation.call)
        turn.publish_event(ToolEnded, invocation.call, invocation.get_current_result())
