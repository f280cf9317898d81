"""Memory policies, which shorten what is sent to the model and leave the conversation complete."""

import asyncio

from msgspec import Struct

from sennit.runtime.lowlevel import (
    Choice,
    JournalScope,
    Series,
    get_journal_scope,
    require_current_turn,
    set_journal_scope,
)

from .content.conversation import EMPTY_CONVERSATION, Conversation
from .content.messages import Message, as_plain_text
from .errors import NoOutput
from .inference.model_call import call, check_reply_complete
from .models.model import ModelLike, Request, as_model
from .strands.state import SUMMARY_PREFIX, StrandState, Summary

P_SUMMARY = (
    "Summarize the conversation below for the assistant that will continue it. Keep every fact, "
    "name, number, decision and open request. Reply with the summary alone."
)

_BYTES_PER_TOKEN = 3


class _SummaryCache(Struct):
    lock: asyncio.Lock
    policy: Summarize | None = None
    text: str = ""


class Window(Struct, frozen=True):
    """A memory policy that sends the system messages and the most recent other messages.

    The current question and the latest group of tool calls are sent even if they exceed a limit.

    Args:
        messages: The maximum number of messages.
        tokens: The maximum number of tokens, estimated at three bytes each.

    Raises:
        ValueError: Neither limit is given, or one is less than 1.
    """

    messages: int | None = None
    tokens: int | None = None

    def __post_init__(self) -> None:
        limits = [limit for limit in (self.messages, self.tokens) if limit is not None]
        if not limits or min(limits) < 1:
            raise ValueError(f"`messages`, `tokens` or both must be at least 1, got {self!r}.")

    async def view(self, conversation: Conversation, state: StrandState, /) -> Conversation:
        """Return the messages within the window."""
        prefix, question = _find_omitted_prefix(conversation, self.messages, self.tokens)
        if not prefix.length:
            return conversation
        recent = conversation.messages(prefix.length)
        return EMPTY_CONVERSATION.extend([*prefix.get_system_messages(), *question, *recent])


class Summarize(Struct, frozen=True):
    """A memory policy that replaces older messages with a summary that a model writes.

    Args:
        after: The number of messages after the summary above which it is renewed.
        keep: The number of recent messages that a new summary leaves out.
        model: The model that writes the summary. The default is the strand's model.
        prompt: The system prompt for that model.

    Raises:
        ValueError: `keep` is less than 1, or is not less than `after`.
    """

    after: int = 40
    keep: int = 10
    model: ModelLike | None = None
    prompt: str = P_SUMMARY

    def __post_init__(self) -> None:
        if not 1 <= self.keep < self.after:
            raise ValueError(
                f"`keep` must be at least 1 and less than after={self.after!r}, got {self.keep!r}."
            )

    async def view(self, conversation: Conversation, state: StrandState, /) -> Conversation:
        """Return the summary and the messages after it, renewing the summary if it is due."""
        # After a rollback or `clear`, the summary may describe messages that no longer exist.
        if state.summary is not None and not conversation.extends(state.summary.prefix):
            state.summary = None
        summarized_length = state.summary.prefix.length if state.summary else 0
        if conversation.length - summarized_length > self.after:
            prefix, question = _find_omitted_prefix(conversation, self.keep, None)
            if prefix.length > summarized_length:
                text = await self._get_summary_text(prefix, state)
                state.summary = create_summary(prefix, text, question)
        if (summary := state.summary) is None:
            return conversation
        return summary.replacement.extend(conversation.messages(summary.prefix.length))

    async def _get_summary_text(self, prefix: Conversation, state: StrandState) -> str:
        # Timing decides which fork generates a shared summary, so each fork records the text.
        # It has its own series, so that a deploy which adds this policy moves no other step.
        turn_scope = get_journal_scope(require_current_turn())
        scope = turn_scope.get_child(Series.SUMMARY) if turn_scope else None
        name = prefix.get_digest() if scope and not scope.journal.is_actor_turn else "summary"
        choice = Choice(scope, name, str)
        if text := await choice.load_recorded():
            return text
        cache = prefix.summary_cache = prefix.summary_cache or _SummaryCache(asyncio.Lock())
        async with cache.lock:
            if cache.policy != self:
                cache.text = await self._generate_summary(prefix, state, scope)
                cache.policy = self
            text = cache.text
        choice.record_value(text)
        return text

    async def _generate_summary(
        self, prefix: Conversation, state: StrandState, scope: JournalScope | None
    ) -> str:
        model, previous = as_model(self.model) if self.model else state.model, state.summary
        assert model is not None
        new_messages = prefix.messages(previous.prefix.length if previous else 0)
        lines = [f"(earlier) {previous.text}"] if previous else []
        lines += [f"{m.role}: {as_plain_text(m).text}" for m in new_messages if m.role != "system"]
        prompt = [Message("system", self.prompt), Message("user", "\n\n".join(lines))]
        request, turn = Request(EMPTY_CONVERSATION.extend(prompt)), require_current_turn()
        turn_scope = get_journal_scope(turn)
        set_journal_scope(turn, scope.allocate_child() if scope else None)
        try:
            reply = await call(model, request)
        finally:
            set_journal_scope(turn, turn_scope)
        check_reply_complete(model, request, reply)
        if not reply.text.strip():
            raise NoOutput(f"{model.name} returned an empty summary.", usage=reply.usage)
        return reply.text


def create_summary(prefix: Conversation, text: str, question: list[Message]) -> Summary:
    """Return the summary of `prefix`, with the messages that replace it in a request."""
    # A user message: it derives from user input, and must not gain a system prompt's authority.
    message = Message("user", SUMMARY_PREFIX + text)
    replacement = EMPTY_CONVERSATION.extend([*prefix.get_system_messages(), message, *question])
    return Summary(prefix, text, question, replacement)


def _find_omitted_prefix(
    conversation: Conversation, max_messages: int | None, max_tokens: int | None
) -> tuple[Conversation, list[Message]]:
    """Return the prefix to omit and, if the rest does not start with a question, its last one."""
    before_question = before_reply = None
    message_count = 0
    for prefix in conversation.iter_prefixes():
        role, before = prefix.last.role, prefix.before
        message_count += role != "system"
        # A window that starts with a reply also needs room for that reply's question.
        is_within_limits = (
            max_messages is None or message_count + (role != "user") <= max_messages
        ) and (
            max_tokens is None or conversation.size - before.size <= max_tokens * _BYTES_PER_TOKEN
        )
        if role == "user":
            if is_within_limits or (before_question is None and before_reply is None):
                before_question = before
            if not is_within_limits:
                if before_question is None:
                    assert before_reply is not None
                    return before_reply, [prefix.last]
                return before_question, []
        elif role == "assistant" and (is_within_limits or before_reply is None):
            before_reply = before
    return EMPTY_CONVERSATION, []
