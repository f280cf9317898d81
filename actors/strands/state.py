"""A strand's state, and the interfaces of what it refers to."""

from collections import deque
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from typing import Any, Protocol

from msgspec import Struct

from sennit.runtime import Actor
from sennit.runtime.lowlevel import JournalScope, Signals, StreamBuffer, Turn

from ..accounting.meter import Meter
from ..content.conversation import EMPTY_CONVERSATION, Conversation
from ..content.messages import Message
from ..models.model import Model, Schema
from ..tools.tool import NO_TOOLS, Tool

DEFAULT_MAX_STEPS = 25
"""The rounds of tool calls that one inference may make."""
SUMMARY_PREFIX = "[Summary of the conversation so far]\n"


class Memory(Protocol):
    """A policy that decides which part of a conversation is sent to the model."""

    async def view(self, conversation: Conversation, state: StrandState, /) -> Conversation:
        """Select the messages for one request.

        Args:
            conversation: The complete conversation.
            state: The strand's state, with its model and its current summary.

        Returns:
            The conversation to send instead.
        """


class Summary(Struct, frozen=True):
    """A summary of the start of a conversation."""

    prefix: Conversation
    """The messages that it summarizes."""
    text: str
    question: list[Message]
    """The user's message in `prefix` that the later replies still answer, if there is one."""
    replacement: Conversation
    """What is sent in place of `prefix`."""


class StateJournal(Protocol):
    """What steps require of `StateRecorder`, which documents these members."""

    change_count: int

    def track_writes[T](self, turn: Turn, code: Coroutine[Any, Any, T]) -> Awaitable[T]:
        """Run a strand's code as a writer."""

    def switch_writer(self, scope: JournalScope | None) -> None:
        """Attribute further changes to the code that runs in `scope`."""

    def record_changes(self, fork_path: str, *, is_commit_point: bool) -> None:
        """Record the changes of a step."""

    def record_loser_changes(self, fork_path: str) -> None:
        """Record the changes of a fork that has lost a race."""

    async def replay_changes(self, fork_path: str) -> None:
        """Apply the recorded changes of a fork."""

    async def wait_for_changes(self, change_count: int) -> None:
        """Wait for the changes that preceded a recorded result."""

    async def wait_for_forks(self, group_path: str) -> None:
        """Wait until a group's forks have reached their recorded changes."""

    async def prepare_step(self, fork_path: str) -> None:
        """Wait for all the recorded changes of other forks."""

    def restore_whole_state(self, state: str, time: int) -> None:
        """Set the state that a step of format 1 recorded."""


class AgentTransaction(Protocol):
    """The transaction of the agent that a strand belongs to, as its forks and tools use it."""

    approver: AgentTransaction | None
    """Whose signals decide approvals. A sub-agent uses its caller's."""
    raw_state: Any

    @property
    def agent(self) -> Actor:
        """The agent."""

    @property
    def signals(self) -> Signals:
        """The agent's signals."""

    async def commit(self) -> None:
        """Set a savepoint and, if the agent is stored, write it as a checkpoint."""

    def set_savepoint(self) -> None:
        """Make the current messages and state the point that a rollback returns to."""

    def save_messages(self) -> None:
        """Like `set_savepoint`, for the messages only."""

    @property
    def recorder(self) -> StateJournal | None:
        """What records the changes to the agent's state, during a turn that has a journal."""


class StrandState(Struct):
    """A strand's conversation and settings, as immutable values that forks can share."""

    # A fork inherits these.
    conversation: Conversation = EMPTY_CONVERSATION
    model: Model | None = None
    tools: Mapping[str, Tool] = NO_TOOLS
    """By name. The mapping is replaced and never modified, so that strands can share it."""
    temp: float | None = None
    max_tokens: int | None = None
    max_steps: int = DEFAULT_MAX_STEPS
    memory: Memory | None = None
    summary: Summary | None = None
    transaction: AgentTransaction | None = None
    locals: dict[str, Any] | None = None
    replayable_prefix: Conversation = EMPTY_CONVERSATION
    """In a stored turn: the start of the conversation, which is the same in every replay."""

    # These belong to one strand.
    is_inferring: bool = False
    stream_buffer: StreamBuffer | None = None
    """The buffer of an open `L.stream`."""
    unreceived: deque[tuple[str | None, Any]] | None = None
    """Values for `L.receive`, each with its sender's step path if that has a journal."""
    get_running_tool_messages: Callable[[], list[Message]] | None = None
    """Returns the tool calls in progress, with the results that apply if the turn ends now."""
    pending_steering: list[Message] | None = None
    """During an agent's own turn: input that the model is sent with its next call."""
    agent_meter: Meter | None = None
    """For an agent: the meter that spans all of its turns."""
    output: Schema | None = None
    """The schema that replies must match, when an agent is called as a model."""
    is_truncated: bool = False
    """The last reply was truncated by `max_tokens`."""

    def copy_for_fork(self) -> StrandState:
        """Return the state that a fork starts with."""
        return StrandState(
            self.conversation,
            self.model,
            self.tools,
            self.temp,
            self.max_tokens,
            self.max_steps,
            self.memory,
            self.summary,
            self.transaction,
            dict(self.locals) if self.locals else None,
            self.replayable_prefix,
        )

    def add_tools(self, *tools: Tool) -> None:
        """Enable tools, replacing any of the same name."""
        self.tools = {**self.tools, **{tool.name: tool for tool in tools}}
