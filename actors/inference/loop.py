"""An inference: calls to a strand's model and tools, until the model gives an answer."""

from collections.abc import Awaitable
from typing import Any

from msgspec.structs import replace

from sennit.runtime.lowlevel import (
    JournalScope,
    Turn,
    choose_once,
    get_journal_scope,
    reject_last_step,
)

from ..content.messages import Message
from ..content.usage import ZERO_USAGE
from ..errors import InvalidOutput, Refused, StrandError, TooManySteps, Truncated
from ..models.model import Model, Reply, Request
from ..models.output_schema import OutputSchema
from ..strands.state import StrandState
from .model_call import call, check_reply_complete
from .recorded_conversation import RecordedConversation
from .tool_calls import ToolCallBatch

_DEFAULT_RETRIES = 2
"""How often a model is told why its reply does not match the output type."""


class Inference:
    """One inference. However it ends, it leaves a conversation that a provider accepts."""

    __slots__ = ("_appends", "_conversation", "_model", "_state", "_turn")

    def __init__(self, turn: Turn, state: StrandState, *, appends: bool = True) -> None:
        """Prepare an inference. With `appends`, its messages are added to the strand."""
        if state.model is None:
            raise StrandError(
                "No model is in focus. Pass `model=` to `L.run`, call `L.focus(…)`, "
                "or set `model` on the agent class."
            )
        self._turn = turn
        self._state = state
        self._model: Model = state.model
        self._conversation = state.conversation
        self._appends = appends

    async def run(
        self,
        output_schema: OutputSchema | None,
        *,
        temp: float | None = None,
        max_tokens: int | None = None,
        max_steps: int | None = None,
        retries: int = _DEFAULT_RETRIES,
        **unknown_options: object,
    ) -> Any:
        """Return the answer's text, or its parsed value if there is an `output_schema`."""
        if unknown_options:
            raise TypeError(
                "An option must be `temp`, `max_tokens`, `max_steps` or `retries`, got "
                f"{next(iter(unknown_options))!r}. Pass other settings to the adapter in `extra`."
            )
        state, model, scope = self._state, self._model, get_journal_scope(self._turn)
        output = output_schema.schema if output_schema else state.output if self._appends else None
        tools = tuple([tool.schema for tool in state.tools.values()]) if state.tools else ()
        temp = state.temp if temp is None else temp
        max_tokens = state.max_tokens if max_tokens is None else max_tokens
        remaining_steps = max_steps = state.max_steps if max_steps is None else max_steps
        is_streaming = self._turn.stream_buffer is not None and self._appends and not output_schema
        is_steerable = state.pending_steering is not None and self._appends
        # Invalid replies and their corrections are sent to the model, but are not appended.
        retry_messages: list[Message] = []
        usage = ZERO_USAGE
        state.is_inferring, recording = True, None
        try:
            if scope is not None and scope.journal.is_actor_turn:
                recording = RecordedConversation(scope, state.replayable_prefix, self._conversation)
                if scope.journal.is_resuming:
                    self._conversation = await recording.load_conversation()
                    self._add_messages()
                # A fork's is recorded only with a tool call, since forks share most messages.
                if self._is_agent_turn:
                    recording.record_conversation(has_tool_calls=False)
            while True:
                if is_steerable and self._may_apply_steering(scope):
                    await self._apply_pending_steering()
                visible = self._conversation
                if state.memory is not None:
                    visible = await state.memory.view(visible, state)
                if retry_messages:
                    visible = visible.extend(retry_messages)
                request = Request(visible, tools, output, temp, max_tokens)
                if is_streaming:
                    reply = await self._stream_reply(request)
                else:
                    reply = await call(model, request)
                    check_reply_complete(model, request, reply)
                usage += reply.usage
                # Signed reasoning is valid only after the exact messages that preceded it.
                message = replace(reply.message, native=None) if retry_messages else reply.message
                if message.tool_calls:
                    if (remaining_steps := remaining_steps - 1) < 0:
                        raise TooManySteps(
                            f"{model.name} still requested tools after {max_steps} rounds of tool "
                            "calls. Raise `max_steps` if the task needs more.",
                            text=reply.text,
                            usage=usage,
                        )
                    retry_messages.clear()
                    if recording is not None:
                        recording.record_conversation(has_tool_calls=True)
                    await self._run_tools(message, has_streamed=is_streaming and bool(reply.text))
                    continue
                try:
                    value = reply.text if output_schema is None else output_schema.parse(reply.text)
                except ValueError as error:
                    if (retries := retries - 1) < 0:
                        raise InvalidOutput(
                            f"{model.name} gave no valid reply: {error}",
                            text=reply.text,
                            usage=usage,
                        ) from None
                    retry_messages += (reply.message, _create_correction(error))
                    continue
                self._add_messages(message)
                state.is_truncated = reply.stop == "length"
                if is_streaming:
                    self._save_streamed_text()
                may_be_steered = is_steerable and self._may_apply_steering(scope)
                if not (may_be_steered and await self._apply_pending_steering()):
                    return value
                retry_messages.clear()
        except (InvalidOutput, Refused, TooManySteps, Truncated) as error:
            if scope is not None:
                reject_last_step(scope, error)
            raise
        finally:
            state.is_inferring = False
            if recording is not None and recording.is_recorded and self._appends:
                state.replayable_prefix = self._conversation

    def _may_apply_steering(self, scope: JournalScope | None) -> bool:
        """Return whether there is input or a record of any. If not, skip that step's path."""
        if self._state.pending_steering or (scope is not None and scope.journal.is_resuming):
            return True
        if scope is not None:
            scope.skip_step()
        return False

    async def _apply_pending_steering(self) -> bool:
        """Append the input from `steer`, and return whether there was any."""
        pending, choice = self._state.pending_steering, choose_once(self._turn, "steer", int)
        assert pending is not None
        if (count := await choice.load_recorded()) is None:
            # A replay follows the recorded order, and applies new input once it has passed that.
            if not pending or (choice.scope and await choice.scope.has_later_records()):
                return False
            choice.record_value(count := len(pending))
        self._add_messages(*pending[:count])
        del pending[:count]
        return True

    async def _stream_reply(self, request: Request) -> Reply:
        turn, buffer = self._turn, self._turn.stream_buffer
        assert buffer is not None
        chunks: list[str] = []

        def emit_chunk(text: str) -> Awaitable[None]:
            chunks.append(text)
            return turn.emit_text(text)

        try:
            reply = await call(self._model, request, emit_chunk)
            check_reply_complete(self._model, request, reply)
            if buffer is self._state.stream_buffer:
                await buffer.wait_until_drained()  # `L.stream` must not run ahead of its reader.
            return reply
        except BaseException:
            text = "".join(chunks)
            if delivered := text[: max(len(text) - buffer.undelivered_length, 0)]:
                self._add_messages(Message("assistant", delivered, interrupted=True))
                self._save_streamed_text()
            raise

    async def _run_tools(self, message: Message, *, has_streamed: bool) -> None:
        state, batch = self._state, ToolCallBatch(self._state, message)
        if self._appends:
            state.get_running_tool_messages = batch.get_messages
        try:
            await batch.run()
        finally:
            # Calls and results are appended together, so that no fork sees one without the other.
            self._add_messages(*batch.get_messages())
            state.get_running_tool_messages = None
            if state.transaction and (batch.has_started or (has_streamed and self._is_agent_turn)):
                state.transaction.save_messages()

    @property
    def _is_agent_turn(self) -> bool:
        """Whether the strand is the agent itself. Text that a fork streams is no commit point."""
        return self._state.pending_steering is not None

    def _save_streamed_text(self) -> None:
        if self._state.transaction is not None and self._is_agent_turn:
            self._state.transaction.set_savepoint()

    def _add_messages(self, *messages: Message) -> None:
        self._conversation = conversation = self._conversation.extend(messages)
        if self._appends:
            self._state.conversation = conversation


def _create_correction(error: ValueError) -> Message:
    return Message("user", f"That reply is not valid: {error}\nReply again, with only the JSON.")
