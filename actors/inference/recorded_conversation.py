"""Recording the conversation that an inference of a stored turn starts from.

A replay continues from it, so a value that varies in a prompt, such as the time, cannot separate
the inference from its recorded replies, tools and approvals. But another inference may have taken
its place. So a conversation that differs is replaced only if it differs in numbers and dates, or
if the inference has called a tool and is made from the same call site of unchanged code.
"""

import inspect
import re
from functools import lru_cache
from types import CodeType
from weakref import WeakKeyDictionary

from msgspec import Struct, field

from sennit.runtime.lowlevel import (
    Choice,
    JournalScope,
    Series,
    compute_fingerprint,
    create_divergence_error,
    decode_json,
)

from ..content.conversation import EMPTY_CONVERSATION, Conversation
from ..content.messages import Message

_FINGERPRINT = "conversation"
_VARYING_TEXT = re.compile(
    r"\b(?:(?=[a-z_]*\d)\w+|[a-f]{4,}|[ap]m|(?:mon|tues?|wed(?:nes)?|thu(?:rs)?|fri|sat(?:ur)?|sun)"
    r"(?:day)?|(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6})\b",
    re.IGNORECASE,
)


class _Record(Struct, array_like=True):
    extends_base: bool
    messages: list[Message]
    code_digest: str | None = None
    """Of the agent's class and the call site. It is set once the inference has called a tool."""


class _ReplayState(Struct):
    recorded_inputs: list[list[Message]]
    """Of all the turn's inferences, before this attempt replaced any."""
    restored_inputs: list[list[Message]] = field(default_factory=list)
    is_reordered: bool = False


_replay_states: WeakKeyDictionary[object, _ReplayState] = WeakKeyDictionary()


class RecordedConversation:
    """The messages that one inference has in addition to `base`, which a replay reproduces."""

    def __init__(self, scope: JournalScope, base: Conversation, conversation: Conversation) -> None:
        self.is_recorded = False
        self._journal = scope.journal
        self._scope = scope
        self._step_index = scope.next_index
        self._base = base
        self._conversation = conversation
        self._code_digest: str | None = None

    async def load_conversation(self) -> Conversation:
        """Return the conversation of an earlier attempt, or else the current one."""
        recorded, current = await self._get_choice().load_recorded(), self._create_record()
        if recorded is None and self._journal not in _replay_states:
            return self._conversation
        if recorded is not None and recorded.messages == current.messages:
            self.is_recorded, self._code_digest = True, recorded.code_digest
            return self._conversation
        state = await self._load_replay_state()
        if current.messages in state.recorded_inputs:
            if current.messages in state.restored_inputs:
                # An earlier inference has continued from this one's record.
                raise create_divergence_error()
            state.is_reordered = True
        if recorded is None or state.is_reordered:
            return self._conversation
        is_similar = _mask_messages(recorded.messages) == _mask_messages(current.messages)
        if not (is_similar or recorded.code_digest == self._compute_code_digest()):
            return self._conversation
        self.is_recorded, self._code_digest = True, recorded.code_digest
        state.restored_inputs.append(recorded.messages)
        prefix = self._base if recorded.extends_base else EMPTY_CONVERSATION
        self._conversation = prefix.extend(recorded.messages)
        return self._conversation

    def record_conversation(self, *, has_tool_calls: bool) -> None:
        """Add the conversation to the batch of the inference's next record."""
        if not self.is_recorded or (has_tool_calls and self._code_digest is None):
            self.is_recorded = True
            self._code_digest = self._compute_code_digest() if has_tool_calls else None
            self._journal.defer_record(self._buffer_record)

    async def _load_replay_state(self) -> _ReplayState:
        if self._journal not in _replay_states:
            bodies = (await self._journal.load_by_fingerprint(_FINGERPRINT)).values()
            inputs = [decode_json(body, _Record).messages for body in bodies]
            _replay_states.setdefault(self._journal, _ReplayState(inputs))
        return _replay_states[self._journal]

    def _buffer_record(self) -> None:
        self._get_choice().record_value(self._create_record(), starts_batch=False)

    def _get_choice(self) -> Choice[_Record]:
        scope = self._scope.get_child(Series.CONVERSATION, self._step_index)
        return Choice(scope, _FINGERPRINT, _Record)

    def _create_record(self) -> _Record:
        extends_base = self._conversation.extends(self._base)
        messages = self._conversation.messages(self._base.length if extends_base else 0)
        return _Record(extends_base, messages, self._code_digest)

    def _compute_code_digest(self) -> str:
        cls: type = self._journal.lease.turn.cell.handlers.cls
        return compute_fingerprint(_compute_class_digest(cls), _list_call_sites())


def _list_call_sites() -> list[tuple[str, int]]:
    """Return the name and bytecode offset of each of the user's coroutines on the stack."""
    sites, frame = [], inspect.currentframe()
    while frame is not None:
        is_coroutine = frame.f_code.co_flags & (inspect.CO_COROUTINE | inspect.CO_GENERATOR)
        if is_coroutine and not frame.f_globals.get("__name__", "").startswith("sennit."):
            sites.append((frame.f_code.co_name, frame.f_lasti))
        frame = frame.f_back
    return sites


def _mask_messages(messages: list[Message]) -> list[tuple[str, str]]:
    return [(message.role, _VARYING_TEXT.sub("#", message.text)) for message in messages]


@lru_cache(maxsize=1024)
def _compute_class_digest(cls: type) -> str:
    """Return a hash of the bytecode of the class's methods, apart from Sennit's own."""
    user_classes = [base for base in cls.__mro__ if not base.__module__.startswith("sennit.")]
    members = [member for base in user_classes for member in vars(base).values()]
    functions = [inspect.unwrap(member) for member in members if inspect.isfunction(member)]
    return compute_fingerprint(
        *(_describe_code(f.__code__) for f in filter(inspect.isfunction, functions))
    )


def _describe_code(code: CodeType) -> object:
    """Omit line numbers, and sets, whose order differs between processes."""
    constants = [
        _describe_code(each) if isinstance(each, CodeType) else each
        for each in code.co_consts
        if not isinstance(each, frozenset)
    ]
    return code.co_code, code.co_names, constants
