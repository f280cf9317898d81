"""A conversation as a persistent linked list of messages, so that a fork copies one reference."""

from asyncio import Lock
from collections.abc import Callable, Iterable, Iterator
from hashlib import sha256
from typing import Any, Final, Protocol

import msgspec

from .messages import Message

# Upper bounds on the tokens that a provider adds to each message and charges for each image.
_MESSAGE_OVERHEAD_TOKENS = 8
_IMAGE_TOKENS = 8192

# Up to this length, traversing the linked list is cheap enough to need no cached list.
_LIST_CACHE_THRESHOLD = 32


class SummaryCache(Protocol):
    """A summary shared by the forks of a conversation, so that it is generated only once."""

    lock: Lock
    policy: Any
    """The memory policy that generated `text`."""
    text: str


class Conversation:
    """An immutable sequence of messages. Conversations with a common prefix share its storage.

    `Conversation()` is empty, and has neither `last` nor `before`.

    Attributes:
        last: The last message.
        before: The conversation without its last message.
        length: The message count.
        size: An upper bound on the token count, assuming at most one token per byte.
        fork_count: The number of forks started from this prefix, a hint for prompt caching.
        summary_cache: The cache of the `Summarize` memory policy.
        plain_text_cache: The cache of pipelines: this conversation with tool messages converted
            to text, True if it has no tool messages, or False if not yet computed.
    """

    __slots__ = (
        "_digest",
        "_encoded_last",
        "_encoded_messages",
        "_encoder",
        "_system_prefix",
        "before",
        "fork_count",
        "last",
        "length",
        "plain_text_cache",
        "size",
        "summary_cache",
    )

    before: Conversation
    last: Message

    def __init__(self) -> None:
        self.length = 0
        self.size = 0
        self.fork_count = 0
        self.summary_cache: SummaryCache | None = None
        self.plain_text_cache: Conversation | bool = False
        # The longest proper prefix that ends with a system message.
        self._system_prefix: Conversation | None = None
        self._digest = ""
        self._encoder: object = None
        self._encoded_last: Any = None
        self._encoded_messages: list[Any] | None = None

    def add(self, message: Message) -> Conversation:
        """Return a new conversation that consists of this one followed by `message`."""
        extended = Conversation()
        extended.before = self
        extended.last = message
        extended.length = self.length + 1
        extended.size = self.size + _get_message_size(message)
        extended._system_prefix = (
            self if self.length and self.last.role == "system" else self._system_prefix
        )
        return extended

    def extend(self, messages: Iterable[Message]) -> Conversation:
        """Return a conversation that consists of this one followed by `messages`."""
        for message in messages:
            self = self.add(message)
        return self

    def extends(self, other: Conversation) -> bool:
        """Return whether `other` is this conversation or one of its prefixes, by identity."""
        while self.length > other.length:
            self = self.before
        return self is other

    def iter_prefixes(self) -> Iterator[Conversation]:
        """Yield this conversation and each of its non-empty prefixes, longest first."""
        while self.length:
            yield self
            self = self.before

    def messages(self, start: int = 0) -> list[Message]:
        """Return the messages from index `start`, in time linear in the length of the result."""
        messages = []
        while self.length > start:
            messages.append(self.last)
            self = self.before
        messages.reverse()
        return messages

    def get_system_messages(self) -> list[Message]:
        """Return the system messages, in time linear in the length of the result."""
        messages = [self.last] if self.length and self.last.role == "system" else []
        while self._system_prefix is not None:
            self = self._system_prefix
            messages.append(self.last)
        return messages[::-1]

    def get_digest(self) -> str:
        """Return a hash of all messages. The hash of each prefix is computed once and cached."""
        unhashed = []
        while self.length and not self._digest:
            unhashed.append(self)
            self = self.before
        digest = self._digest
        while unhashed:
            prefix: Conversation = unhashed.pop()
            data = digest.encode() + msgspec.json.encode(prefix.last)
            digest = prefix._digest = sha256(data).hexdigest()[:32]
        return digest

    def encode_messages[T](self, encode: Callable[[Conversation], T]) -> list[T]:
        """Return `encode(prefix)` for each non-empty prefix, shortest first.

        Each result is cached on its prefix until a different `encode` object is passed, so later
        turns and sibling forks encode only the messages that they added.
        """
        encoded = []
        prefix: Conversation = self
        while prefix.length and not (prefix._encoded_messages and prefix._encoder is encode):
            if prefix._encoder is not encode:
                prefix._encoded_last, prefix._encoded_messages = encode(prefix), None
                prefix._encoder = encode
            encoded.append(prefix._encoded_last)
            prefix = prefix.before
        encoded.reverse()
        base: Conversation = prefix
        if base._encoded_messages:
            encoded = base._encoded_messages + encoded
        if self.length > _LIST_CACHE_THRESHOLD and base is not self:
            # Sibling forks and the next turn all extend `before`, so the list is cached there.
            # The older list is released to keep memory usage linear.
            parent: Conversation = self.before
            if parent._encoded_messages is None:
                base._encoded_messages, parent._encoded_messages = None, encoded[:-1]
        return encoded

    def __reduce__(self) -> tuple[Any, ...]:
        # Default pickling would recurse through `before` once per message.
        return (
            (EMPTY_CONVERSATION.extend, (self.messages(),)) if self.length else (Conversation, ())
        )

    def __repr__(self) -> str:
        return f"<Conversation of {self.length} messages>"


EMPTY_CONVERSATION: Final = Conversation()


def _count_bytes(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode(errors="replace"))


def _get_message_size(message: Message) -> int:
    """Return an upper bound on the token count of `message`."""
    content = message.content
    if isinstance(content, str):
        size = _count_bytes(content)
    else:
        size = sum(
            _count_bytes(part) if isinstance(part, str) else _IMAGE_TOKENS for part in content
        )
    for call in message.tool_calls:
        size += _MESSAGE_OVERHEAD_TOKENS + len(call.id) + len(call.name)
        size += _count_bytes(call.arguments)
    if message.native is not None:
        size += _count_bytes(message.native.json)
    return size + _MESSAGE_OVERHEAD_TOKENS
