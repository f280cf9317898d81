"""A pipeline's input: the query, and the conversation that contains it."""

from collections.abc import Iterable
from itertools import takewhile
from typing import Self

from ..content.conversation import EMPTY_CONVERSATION, Conversation
from ..content.messages import Message, as_plain_text
from ..errors import BadRequest


class PipelineQuery:
    """The last user message of a conversation. Each step's prompt replaces that message.

    Attributes:
        text: The text of the query.
        conversation: The messages up to and including the query, with tool messages as text.
    """

    def __init__(self, conversation: Conversation) -> None:
        query_prefix = next(
            (prefix for prefix in conversation.iter_prefixes() if prefix.last.role == "user"), None
        )
        if query_prefix is None:
            raise BadRequest("A request to a pipeline must contain a user message, got none.")
        self.text = query_prefix.last.text
        self.conversation = _convert_tool_messages(query_prefix)
        self._images = query_prefix.last.images
        self._trailing_messages = conversation.messages(query_prefix.length)

    @classmethod
    def from_text(cls, query: str) -> Self:
        """Create a query that has no preceding messages."""
        if not isinstance(query, str):
            raise TypeError(f"`query` must be a string, got {type(query).__name__}.")
        return cls(EMPTY_CONVERSATION.add(Message("user", query)))

    def build_prompt(self, text: str, *, system: str | None = None) -> Conversation:
        """Return the conversation with the query replaced by the `system` message and `text`."""
        prefix = self.conversation.before
        if system is not None:
            prefix = prefix.add(Message("system", system))
        return prefix.add(Message("user", (text, *self._images) if self._images else text))

    def append_trailing_messages(self, prompt: Conversation, *, has_tools: bool) -> Conversation:
        """Return `prompt` plus the messages after the query, such as the caller's tool results."""
        messages: Iterable[Message] = self._trailing_messages
        return prompt.extend(messages if has_tools else map(as_plain_text, messages))


def _convert_tool_messages(conversation: Conversation) -> Conversation:
    """Return `conversation` with its tool calls and tool results converted to plain text.

    Some providers reject tool messages in a request that declares no tools.
    """
    uncached = list(
        takewhile(lambda prefix: not prefix.plain_text_cache, conversation.iter_prefixes())
    )
    base = uncached[-1].before if uncached else conversation
    result = base.plain_text_cache if isinstance(base.plain_text_cache, Conversation) else base
    for prefix in reversed(uncached):
        is_unchanged = result is prefix.before and not (
            prefix.last.tool_calls or prefix.last.role == "tool"
        )
        result = prefix if is_unchanged else result.add(as_plain_text(prefix.last))
    conversation.plain_text_cache = result is conversation or result
    return result
