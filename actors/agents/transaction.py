"""An agent's conversation and state, and the savepoint to which a failed turn is rolled back."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Final, Protocol

from msgspec import Struct

from sennit.runtime.lowlevel import (
    Signals,
    TurnAttempt,
    create_signals,
    current_turn,
    get_journal_scope,
)

from ..accounting.meter import Meter
from ..content.conversation import EMPTY_CONVERSATION
from ..content.messages import Message
from ..errors import StrandError
from ..strands.state import AgentTransaction, StrandState
from .charges import ChargeLedger
from .definition import NO_STATE, AgentDefinition, copy_state, create_initial_state, snapshot_state
from .state.codec import encode_state
from .state.recorder import StateRecorder

_BETWEEN_TURNS: Final = object()
_NOT_ACCESSED: Final = object()


class TransactionStore(Protocol):
    """What a transaction requires of a stored agent's persistence."""

    initial_state: Any
    charges: ChargeLedger

    @property
    def attempt(self) -> TurnAttempt | None:
        """The attempt that holds the lease."""

    @property
    def accepted_steering(self) -> list[Message]:
        """The input from `steer` that any attempt at the current turn has accepted."""

    async def save_steering(self, message: Message) -> None:
        """Write input from `steer` to the store."""

    def record_initial_state(self) -> None:
        """Record the state that the current turn has just created."""


class _ReadOnlyStateCopy(Struct):
    """The copy of the state that a read-only turn sees."""

    transaction: TurnTransaction
    value: Any = NO_STATE
    initial_repr: str = repr(NO_STATE)


_read_only_copy: ContextVar[_ReadOnlyStateCopy | None] = ContextVar(
    "sennit.state_copy", default=None
)


class TurnTransaction:
    """Holds an agent's conversation and state, and rolls both back if a turn fails."""

    __slots__ = (
        "_accepted_steering",
        "_saved_conversation",
        "_saved_state",
        "_signals",
        "_validated_json",
        "agent",
        "approver",
        "has_accessed_state",
        "raw_state",
        "recorder",
        "store",
        "strand_state",
    )

    def __init__(self, agent: AgentDefinition) -> None:
        self.agent = agent
        self.approver: AgentTransaction | None = self
        self.strand_state: StrandState = StrandState(transaction=self, agent_meter=Meter())
        self.store: TransactionStore | None = None
        self.raw_state: Any = NO_STATE
        """The state, without the tracking that `state` does."""
        self._saved_state: Any = _BETWEEN_TURNS
        """One of the two markers, or the function that restores the savepoint's state."""
        self._saved_conversation = EMPTY_CONVERSATION
        self._accepted_steering: list[Message] | None = None
        self._validated_json: str | None = None
        self.recorder: StateRecorder | None = None
        self.has_accessed_state = False
        self._signals: Signals | None = None

    @property
    def is_active(self) -> bool:
        """Whether a turn is in progress."""
        return self._saved_state is not _BETWEEN_TURNS

    @property
    def meter(self) -> Meter:
        """The meter that spans all of the agent's turns."""
        assert self.strand_state.agent_meter is not None
        return self.strand_state.agent_meter

    @property
    def signals(self) -> Signals:
        """The agent's signals."""
        if self._signals is None:
            self._signals = create_signals(self.agent.__sennit_cell__, type(self.agent).messages)
        return self._signals

    @property
    def state(self) -> Any:
        """The state as the agent's own code sees it."""
        if self.raw_state is NO_STATE:
            self.raw_state = create_initial_state(type(self.agent))
            if self.is_active and self.store is not None:
                self.store.record_initial_state()
            if self.recorder is not None:
                self.recorder.reset_baseline()
        if (copy := self._get_read_only_copy()) is not None:
            if copy.value is NO_STATE:
                copy.value = copy_state(self.raw_state)
                copy.initial_repr = repr(copy.value)
            return copy.value
        self._track_writer()
        return self.raw_state

    @state.setter
    def state(self, value: Any) -> None:
        if self._get_read_only_copy() is not None:
            raise self._create_read_only_error()
        self._track_writer()
        self.raw_state = value

    def track_access(self) -> None:
        """Copy the state on its first access, so that its size costs nothing in other turns."""
        if self._saved_state is _NOT_ACCESSED:
            self._saved_state, self.has_accessed_state = snapshot_state(self.raw_state), True

    def begin_turn(self) -> None:
        """Set the first savepoint."""
        if _read_only_copy.get() is not None:
            _read_only_copy.set(None)  # An interleaved method sent this message.
        self._saved_state, self.has_accessed_state = _NOT_ACCESSED, False
        self._saved_conversation = self.strand_state.conversation
        self.strand_state.replayable_prefix = self._saved_conversation
        self._accepted_steering = [*self.store.accepted_steering] if self.store else []
        self.strand_state.pending_steering = self._accepted_steering.copy()

    async def commit(self) -> None:
        """Set a savepoint and, if the agent is stored, write it as a checkpoint."""
        self.set_savepoint()
        if self.store is not None and (attempt := self.store.attempt) and self._can_commit():
            await attempt.save_progress()

    def set_savepoint(self) -> None:
        """Make the current messages and state the point that a rollback returns to."""
        if self._can_commit():
            self._saved_conversation = self.strand_state.conversation
            if self._saved_state is not _NOT_ACCESSED:
                self._saved_state = snapshot_state(self.raw_state)

    def save_messages(self) -> None:
        """Like `set_savepoint`, for the messages only."""
        if self._can_commit():
            self._saved_conversation = self.strand_state.conversation

    def roll_back(self) -> None:
        """Restore the last savepoint."""
        self.strand_state.conversation = self._saved_conversation
        if accepted := self._accepted_steering:
            # Each `steer` was a message of its own, so this turn's failure does not undo it.
            saved_ids = {id(message) for message in self._saved_conversation.messages()}
            self.strand_state.pending_steering = [m for m in accepted if id(m) not in saved_ids]
        if self._saved_state is not _NOT_ACCESSED:
            self.raw_state = self._saved_state()

    def end_turn(self) -> None:
        """Append any input from `steer` that the model has not seen, and drop the savepoint."""
        state = self.strand_state
        if state.pending_steering:
            state.conversation = state.conversation.extend(state.pending_steering)
        state.pending_steering = state.stream_buffer = self._accepted_steering = None
        state.replayable_prefix = EMPTY_CONVERSATION
        self._saved_state, self.recorder = _BETWEEN_TURNS, None

    async def add_steering(self, message: Message) -> None:
        """Queue input for the running turn's next model call."""
        assert (
            self.strand_state.pending_steering is not None and self._accepted_steering is not None
        )
        self.strand_state.pending_steering.append(message)
        self._accepted_steering.append(message)
        if self.store is not None:
            await self.store.save_steering(message)

    def serialize_state(self) -> str | None:
        """Return the agent's state as JSON, or None if it has not been used."""
        if self.raw_state is NO_STATE:
            return None
        initial_state = self.raw_state if self.store is None else self.store.initial_state
        # After an access, equal JSON proves nothing: the check is for changes that JSON omits.
        validated_json = self._validated_json if self._saved_state is _NOT_ACCESSED else None
        text = encode_state(type(self.agent), self.raw_state, initial_state, validated_json)
        self._validated_json = text
        return text

    @contextmanager
    def enforce_read_only(self) -> Iterator[None]:
        """Give the current turn a copy of the state, and raise if the turn modifies it."""
        _read_only_copy.set(copy := _ReadOnlyStateCopy(self))
        yield
        if repr(copy.value) != copy.initial_repr:
            raise self._create_read_only_error()

    def _track_writer(self) -> None:
        self.track_access()
        if self.recorder is not None and (turn := current_turn.get()) is not None:
            self.recorder.switch_writer(get_journal_scope(turn))

    def _get_read_only_copy(self) -> _ReadOnlyStateCopy | None:
        copy = _read_only_copy.get()
        return copy if copy is not None and copy.transaction is self else None

    def _can_commit(self) -> bool:
        """An interleaved method's tools must not commit the turn that runs concurrently."""
        return self.is_active and self._get_read_only_copy() is None

    def _create_read_only_error(self) -> StrandError:
        return StrandError(
            f"{type(self.agent).__name__} may only read `state` in an @interleaved method, or in "
            "`on_stop` when it is stored, so this change was discarded."
        )
