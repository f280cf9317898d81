"""An agent as a stored record: its messages, state, usage, budgets and summary."""

from typing import Any, Self, cast, override

import msgspec
from msgspec import Struct, field
from msgspec.structs import asdict, replace

from sennit.runtime import StoreError
from sennit.runtime.lowlevel import (
    ActorRecord,
    Choice,
    DurableCell,
    JournalScope,
    PendingSignals,
    PersistentState,
    RecordUpdate,
    Series,
    Snapshot,
    Turn,
    TurnAttempt,
    decode_json,
    encode_json,
)

from ..accounting.budget import Amount, Budget
from ..content.conversation import Conversation
from ..content.messages import Message
from ..content.usage import ZERO_USAGE, Usage
from ..errors import BudgetExceeded, ModelError, StrandError, is_outage
from ..memory import create_summary
from ..middleware.approval import (
    Approval,
    ApprovalRequested,
    AwaitingApproval,
    create_awaiting_error,
)
from ..runes.effects import idempotency_key
from .charges import ChargeLedger, subtract_usage
from .definition import NO_STATE, AgentDefinition, copy_state, create_initial_state
from .session import get_session
from .state.codec import UnknownField, VersionedState, add_unknown_fields, decode_stored_state

_EMPTY_METADATA = "{}"
_decode_message = msgspec.json.Decoder(Message).decode


class _BudgetRecord(Struct, array_like=True):
    tokens: int | None
    usd: float | None
    spent_tokens: int
    spent_usd: float
    method: str = ""
    """The method that set the budget, or "" for `on_start`."""


class _AgentMetadata(Struct, omit_defaults=True):
    usage: Usage = ZERO_USAGE
    budgets: list[_BudgetRecord] = []
    summary: tuple[int, str, list[Message]] | None = None
    """The number of stored messages that it covers, its text, and its open question."""
    included_charges: Usage = ZERO_USAGE
    """The part of the record's charges that `usage` and `budgets` include."""


class TurnCheckpoint(Struct, omit_defaults=True):
    """What a turn has committed so far, which is kept if the turn never finishes."""

    turn_id: str = field(name="turn")
    messages: list[Message]
    running_tool_messages: list[Message] = field(name="running")
    replaces_log: bool = field(name="restart")
    state: str | None
    metadata: str = field(name="notes")
    steering: list[Message] = []
    """All the input from `steer` that the turn has accepted."""
    applied_steering_count: int = field(default=0, name="heeded")
    """How many of those messages are in `messages`."""

    def is_behind(self, other: Self) -> bool:
        """Return whether `other` has made more progress."""
        return self.get_progress() < other.get_progress()

    def get_progress(self) -> tuple[bool, int]:
        """Return a value that increases with each commit point of a turn."""
        message_count = len(self.messages) + len(self.running_tool_messages)
        return self.replaces_log, message_count - self.applied_steering_count

    def list_final_messages(self) -> list[Message]:
        """Return the messages that the turn adds if it never continues."""
        unapplied_steering = self.steering[self.applied_steering_count :]
        return self.messages + self.running_tool_messages + unapplied_steering


class AgentPersistence(PersistentState[TurnCheckpoint]):
    """Stores an agent, apart from its system prompt and what `on_start` adds, which are code."""

    checkpoint_type = TurnCheckpoint

    def __init__(self, actor: AgentDefinition) -> None:
        session = get_session(actor)
        session.apply_declarations(is_system_turn=False)
        self._cell = cast(DurableCell[Any], actor.__sennit_cell__)
        self._transaction = transaction = session.transaction
        self._initial_conversation = self._stored_conversation = (
            transaction.strand_state.conversation
        )
        self.initial_state = copy_state(transaction.raw_state)
        self._initial_budgets = transaction.meter.budgets
        self._initial_budget_records = self._list_budget_records()
        self._stored_state: str | None = None
        self._stored_metadata = _EMPTY_METADATA
        self._unknown_fields: list[UnknownField] = []
        self.charges = ChargeLedger(self._cell, transaction.meter)
        transaction.store = self

    # For the runtime.

    @override
    def load_snapshot(self, snapshot: Snapshot) -> None:
        try:
            messages = [_decode_message(entry) for entry in snapshot.entries]
        except msgspec.DecodeError as error:
            raise StoreError(f"The store is damaged: a message is unreadable ({error}).") from None
        prefix = self._stored_conversation if snapshot.start else self._initial_conversation
        conversation, metadata = prefix.extend(messages), snapshot.metadata or _EMPTY_METADATA
        self._restore_agent(conversation, snapshot.state, metadata)
        self._stored_conversation = conversation
        self._stored_state, self._stored_metadata = snapshot.state, metadata

    @property
    @override
    def is_replaying(self) -> bool:
        return self._transaction.recorder is not None and self._transaction.recorder.is_replaying

    @override
    def load_charges(self, charges: str) -> None:
        self.charges.load_total(charges)

    @override
    def discard_changes(self) -> None:
        self._restore_agent(self._stored_conversation, self._stored_state, self._stored_metadata)

    @override
    def get_update(self) -> RecordUpdate:
        messages, replaces_log = self._get_new_messages()
        entries = [encode_json(message) for message in messages]
        state = self._serialize_state()
        return RecordUpdate(entries, state, self._serialize_metadata(), replaces_log)

    @override
    def has_changes(self, update: RecordUpdate) -> bool:
        attempt, has_accessed_state = self.attempt, self._transaction.has_accessed_state
        if attempt and not has_accessed_state and self.is_read_method(attempt.turn.handler.name):
            # The state's encoding may differ, by a field's default, and a read writes nothing.
            return bool(update.entries) or update.replaces_log
        is_same = (update.state, update.metadata) == (self._stored_state, self._stored_metadata)
        return bool(update.entries) or update.replaces_log or not is_same

    @override
    def has_visible_changes(self) -> bool:
        transaction, initial_state = self._transaction, self.initial_state
        if transaction.strand_state.conversation is not self._stored_conversation:
            return True
        if self._stored_state is not None or transaction.raw_state is NO_STATE:
            return self._serialize_state() != self._stored_state
        if initial_state is NO_STATE:
            initial_state = create_initial_state(type(transaction.agent))
        return bool(transaction.raw_state != initial_state)

    @override
    def mark_committed(self, update: RecordUpdate) -> None:
        self._stored_conversation = self._transaction.strand_state.conversation
        self._stored_state, self._stored_metadata = update.state, update.metadata or _EMPTY_METADATA

    @override
    async def begin_attempt(self, scope: JournalScope) -> None:
        scope.journal.save_usage = self._save_usage
        # The state's defaults may hold a random ID or the time, and a replay needs the same ones.
        if self._stored_state is None:
            if scope.journal.is_resuming and (
                state := await _choose_initial_state(scope).load_recorded()
            ):
                self._restore_state(state)
            else:
                self.record_initial_state()

    @override
    def create_checkpoint(self, turn_id: str) -> TurnCheckpoint:
        strand_state, steering = self._transaction.strand_state, self.accepted_steering
        messages, replaces_log = self._get_new_messages()
        get_running = strand_state.get_running_tool_messages
        return TurnCheckpoint(
            turn_id,
            messages,
            get_running() if get_running else [],
            replaces_log,
            self._serialize_state(),
            self._serialize_metadata(),
            steering,
            len(steering) - len(strand_state.pending_steering or ()),
        )

    @override
    def restore_checkpoint(self, checkpoint: TurnCheckpoint, *, is_final: bool) -> None:
        messages = checkpoint.list_final_messages() if is_final else checkpoint.messages
        prefix = (
            self._initial_conversation if checkpoint.replaces_log else self._stored_conversation
        )
        self._restore_agent(prefix.extend(messages), checkpoint.state, checkpoint.metadata)

    @staticmethod
    @override
    def is_transient(error: BaseException) -> bool:
        return isinstance(error, ModelError | BudgetExceeded)

    @staticmethod
    @override
    def is_outage(error: BaseException) -> bool:
        # `AwaitingApproval` comes from a message to another agent, and passes with its decision.
        return is_outage(error) or isinstance(error, AwaitingApproval)

    @staticmethod
    @override
    def is_read_method(name: str) -> bool:
        return name == "messages"

    @staticmethod
    @override
    def create_suspension_error(address: str, pending_signals: PendingSignals) -> Exception:
        return create_awaiting_error(address, pending_signals)

    @staticmethod
    @override
    def announce_request(turn: Turn, request: str) -> None:
        turn.publish_event(ApprovalRequested, decode_json(request, Approval))

    @staticmethod
    @override
    def export_record(record: ActorRecord) -> dict[str, Any]:
        snapshot, unfinished_turn = record.snapshot, None
        assert snapshot is not None
        metadata = decode_json(snapshot.metadata or _EMPTY_METADATA, _AgentMetadata)
        usage = metadata.usage
        if record.charges:
            usage += subtract_usage(decode_json(record.charges, Usage), metadata.included_charges)
        if record.checkpoint:
            checkpoint = decode_json(record.checkpoint, TurnCheckpoint)
            messages = decode_json(encode_json(checkpoint.list_final_messages()), Any)
            unfinished_turn = {"messages": messages, **_export_state(checkpoint.state)}
        return {
            "messages": [decode_json(entry, Any) for entry in snapshot.entries],
            **_export_state(snapshot.state),
            "summary": metadata.summary and metadata.summary[1],
            "usage": asdict(usage),
            "budgets": [asdict(budget) for budget in metadata.budgets],
            "unfinished_turn": unfinished_turn,
            "approvals": [decode_json(request, Any) for request in record.pending_signals.values()],
        }

    # For the agent and its transaction.

    @property
    def attempt(self) -> TurnAttempt | None:
        """The attempt that holds the lease."""
        return self._cell.attempt

    @property
    def accepted_steering(self) -> list[Message]:
        """The input from `steer` that any attempt at the current turn has accepted."""
        attempt = self._cell.attempt
        return attempt.checkpoint.steering if attempt and attempt.checkpoint else []

    async def save_steering(self, message: Message) -> None:
        """Add input from `steer` to the checkpoint, without committing anything else."""
        if (attempt := self.attempt) is not None:
            checkpoint = self._get_checkpoint(attempt)
            attempt.buffer_checkpoint(replace(checkpoint, steering=[*checkpoint.steering, message]))
            await attempt.journal.flush()

    def record_initial_state(self) -> None:
        """Record the state that the agent starts with, if it has been created."""
        if (attempt := self.attempt) and (state := self._serialize_state()):
            # A `def` tool may be the first to access it, and its thread cannot start a batch.
            _choose_initial_state(attempt.scope).record_value(state, starts_batch=False)

    async def fork(self, key: str) -> None:  # The name is in the fingerprint of its `L.once`.
        """Store a new agent with this agent's messages, state, summary and methods' budgets."""
        if self.attempt is None:
            raise StrandError("A stored agent can fork onto a key only within one of its turns.")
        log_id = int((await idempotency_key())[:15], 16)
        budgets = [budget for budget in self._list_budget_records() if budget.method]
        metadata = encode_json(_AgentMetadata(budgets=budgets, summary=self._get_summary_record()))
        update = replace(self.get_update(), metadata=metadata)
        if not await self._cell.ensure_activation().create_fork(key, log_id, update):
            raise StrandError(f"The key {key!r} has a conversation already. Use another key.")

    def _get_checkpoint(self, attempt: TurnAttempt) -> TurnCheckpoint:
        checkpoint: TurnCheckpoint | None = attempt.checkpoint
        return checkpoint or TurnCheckpoint(
            attempt.turn_id, [], [], False, self._stored_state, self._stored_metadata
        )

    def _save_usage(self) -> None:
        """Keep the spending, and nothing else, in case the turn crashes and never resumes."""
        if (attempt := self.attempt) is not None:
            checkpoint, usage = self._get_checkpoint(attempt), self._transaction.meter.get_total()
            summary = decode_json(checkpoint.metadata, _AgentMetadata).summary
            metadata = _AgentMetadata(
                usage, self._list_budget_records(), summary, self.charges.get_included_total()
            )
            checkpoint = replace(checkpoint, metadata=encode_json(metadata))
            attempt.buffer_checkpoint(checkpoint, is_progress=attempt.checkpoint is not None)

    def _serialize_state(self) -> str | None:
        text = self._transaction.serialize_state()
        return (
            add_unknown_fields(text, self._unknown_fields)
            if text and self._unknown_fields
            else text
        )

    def _get_new_messages(self) -> tuple[list[Message], bool]:
        """Return the messages to write, and whether they replace the stored ones."""
        conversation = self._transaction.strand_state.conversation
        replaces_log = not conversation.extends(self._stored_conversation)
        prefix = self._initial_conversation if replaces_log else self._stored_conversation
        return conversation.messages(prefix.length), replaces_log

    def _serialize_metadata(self) -> str:
        usage, charges = self._transaction.meter.get_total(), self.charges.get_included_total()
        return encode_json(
            _AgentMetadata(usage, self._list_budget_records(), self._get_summary_record(), charges)
        )

    def _get_summary_record(self) -> tuple[int, str, list[Message]] | None:
        state = self._transaction.strand_state
        if (summary := state.summary) is None or not state.conversation.extends(summary.prefix):
            return None
        length = summary.prefix.length - self._initial_conversation.length
        return length, summary.text, summary.question

    def _list_budget_records(self) -> list[_BudgetRecord]:
        # As a crash would leave them: with each call in flight charged at its reservation.
        return [
            _BudgetRecord(
                *(b.tokens, b.usd, b.spent.tokens + b.reserved.tokens),
                *(b.spent.usd + b.reserved.usd, b.owner_method),
            )
            for b in self._transaction.meter.budgets
            if b.owner_method or b in self._initial_budgets  # Any other lasts only for a block.
        ]

    def _restore_agent(
        self, conversation: Conversation, state: str | None, metadata_json: str
    ) -> None:
        strand_state, metadata = (
            self._transaction.strand_state,
            decode_json(metadata_json, _AgentMetadata),
        )
        self._restore_state(state)
        strand_state.conversation, strand_state.summary = conversation, None
        if metadata.summary is not None:
            length, text, question = metadata.summary
            prefix = conversation
            while prefix.length > self._initial_conversation.length + length:
                prefix = prefix.before
            strand_state.summary = create_summary(prefix, text, question)
        self._transaction.meter.spent = metadata.usage if metadata.usage.calls else ZERO_USAGE
        self._restore_budgets(metadata.budgets)
        self.charges.included = metadata.included_charges

    def _restore_state(self, state: str | None) -> None:
        cls, initial_state = type(self._transaction.agent), self.initial_state
        if state is None:
            self._transaction.raw_state, self._unknown_fields = copy_state(initial_state), []
        else:
            decoded = decode_stored_state(cls, state, initial_state)
            self._transaction.raw_state, self._unknown_fields = decoded

    def _restore_budgets(self, records: list[_BudgetRecord]) -> None:
        """Restore spending. The current `on_start` decides the number and limits of its budgets."""
        defaults = self._initial_budget_records
        from_start = [record for record in records if not record.method]
        from_start = (from_start + defaults[len(from_start) :])[: len(defaults)]
        from_methods = [record for record in records if record.method]
        budgets = (
            *self._initial_budgets,
            *(Budget(each.tokens, each.usd) for each in from_methods),
        )
        for budget, record in zip(budgets, from_start + from_methods, strict=True):
            budget.spent = Amount(record.spent_tokens, record.spent_usd)
            budget.owner_method = record.method
        self._transaction.meter.budgets = budgets


def _choose_initial_state(scope: JournalScope) -> Choice[str]:
    return Choice(scope.get_child(Series.INITIAL_STATE, 0), "state", str)


def _export_state(text: str | None) -> dict[str, Any]:
    state = None if text is None else decode_json(text, VersionedState)
    return {
        "state": state and decode_json(state.value, Any),
        "state_version": state and state.version,
    }
