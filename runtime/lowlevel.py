"""The building blocks and extension points for Sennit's upper layers. They may change."""

from .core.cell import Cell, set_first_id
from .core.directory import get_stored_name
from .core.fork_group import CONCURRENT_TURN_NAME, ForkGroup, start_fork
from .core.handlers import (
    INTERNAL_METHOD_PREFIX,
    BaseActor,
    Handler,
    HandlerTable,
    TurnHandler,
    TurnInterceptor,
    call_on_turn,
    internal_method,
)
from .core.observers import context_observers
from .core.ref import Endpoint, Envelope
from .core.stream import MAX_BUFFERED_CHUNKS, StreamBuffer
from .core.turn import (
    Relation,
    Turn,
    TurnExtension,
    current_turn,
    get_current_turn,
    require_current_turn,
)
from .durability.activation import Activation
from .durability.attempt import TurnAttempt
from .durability.cell import DurableCell
from .durability.messages import (
    StoredMessage,
    restore_variables,
    serialize_message,
    serialize_variables,
)
from .durability.persistence import PersistentState, find_persistence
from .durability.signals import (
    Signals,
    create_signals,
    was_signal_requested,
    withdraw_signal_requests,
)
from .errors import Abandoned, GaveUp
from .journal.extension import (
    RECEIVED_FINGERPRINT,
    UsageAccumulator,
    choose_once,
    get_journal_scope,
    set_journal_scope,
)
from .journal.journal import Series, compute_fingerprint
from .journal.quiescence import is_quiescent
from .journal.runs import open_keyed_run
from .journal.scope import JournalScope, create_divergence_error
from .journal.steps import Choice, JournalStep, StepRecord, reject_last_step
from .storage.codec import (
    decode_json,
    describe_identity,
    encode_error,
    encode_json,
    pack_value,
    serialize_for_fingerprint,
    unpack_value,
)
from .storage.store import (
    Commit,
    Connection,
    Store,
    Transaction,
    TransactionFactory,
    validate_identifier,
)
from .storage.tables.actors import (
    ActorRecord,
    RecordUpdate,
    Snapshot,
    run_with_row_lock,
    update_charges,
)
from .storage.tables.inbox import TRANSPORT_ID_PREFIX, delete_outcome
from .storage.tables.signals import PendingSignals
from .util.backoff import compute_backoff
from .util.chain import compose_chain
from .util.futures import wait_shielded
from .util.introspection import (
    find_undefined_name,
    get_signature,
    read_annotations,
    resolve_type_alias,
    resolve_type_hints,
)
from .util.logging import log_warning
from .util.type_names import get_type_name, stored_as

__all__ = [
    "CONCURRENT_TURN_NAME",
    "INTERNAL_METHOD_PREFIX",
    "MAX_BUFFERED_CHUNKS",
    "RECEIVED_FINGERPRINT",
    "TRANSPORT_ID_PREFIX",
    "Abandoned",
    "Activation",
    "ActorRecord",
    "BaseActor",
    "Cell",
    "Choice",
    "Commit",
    "Connection",
    "DurableCell",
    "Endpoint",
    "Envelope",
    "ForkGroup",
    "GaveUp",
    "Handler",
    "HandlerTable",
    "JournalScope",
    "JournalStep",
    "PendingSignals",
    "PersistentState",
    "RecordUpdate",
    "Relation",
    "Series",
    "Signals",
    "Snapshot",
    "StepRecord",
    "Store",
    "StoredMessage",
    "StreamBuffer",
    "Transaction",
    "TransactionFactory",
    "Turn",
    "TurnAttempt",
    "TurnExtension",
    "TurnHandler",
    "TurnInterceptor",
    "UsageAccumulator",
    "call_on_turn",
    "choose_once",
    "compose_chain",
    "compute_backoff",
    "compute_fingerprint",
    "context_observers",
    "create_divergence_error",
    "create_signals",
    "current_turn",
    "decode_json",
    "delete_outcome",
    "describe_identity",
    "encode_error",
    "encode_json",
    "find_persistence",
    "find_undefined_name",
    "get_current_turn",
    "get_journal_scope",
    "get_signature",
    "get_stored_name",
    "get_type_name",
    "internal_method",
    "is_quiescent",
    "log_warning",
    "open_keyed_run",
    "pack_value",
    "read_annotations",
    "reject_last_step",
    "require_current_turn",
    "resolve_type_alias",
    "resolve_type_hints",
    "restore_variables",
    "run_with_row_lock",
    "serialize_for_fingerprint",
    "serialize_message",
    "serialize_variables",
    "set_first_id",
    "set_journal_scope",
    "start_fork",
    "stored_as",
    "unpack_value",
    "update_charges",
    "validate_identifier",
    "wait_shielded",
    "was_signal_requested",
    "withdraw_signal_requests",
]
