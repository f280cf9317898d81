"""Persistent state: the extension point through which an actor class becomes durable.

A class sets `__sennit_persistence__` to a subclass of `PersistentState`. Its keyed actors are
then stored whenever the runtime has a store.
"""

from abc import ABC, abstractmethod
from typing import Any, Protocol, Self

from ..core.turn import Turn
from ..journal.scope import JournalScope
from ..storage.tables.actors import ActorRecord, RecordUpdate, Snapshot
from ..storage.tables.signals import PendingSignals


class Checkpoint(Protocol):
    """The progress of an unfinished turn. It must be encodable as JSON."""

    @property
    def turn_id(self) -> str:
        """The turn that it belongs to."""

    def is_behind(self, other: Self) -> bool:
        """Return whether `other`, a checkpoint of the same turn, has made more progress."""


class PersistentState[C: Checkpoint](ABC):
    """Converts between one actor instance and its stored record, with checkpoints of type `C`."""

    checkpoint_type: type[C]

    @abstractmethod
    def __init__(self, actor: Any) -> None:
        """Attach to an instance after its `on_start`, and before its record is loaded."""

    @abstractmethod
    def load_snapshot(self, snapshot: Snapshot) -> None:
        """Set the instance to a committed version."""

    @property
    def is_replaying(self) -> bool:
        """Whether the instance lacks changes that an earlier attempt has made."""
        return False

    def load_charges(self, charges: str) -> None:  # noqa: B027
        """Apply what was stored with `update_charges`. This follows each load or restore."""

    @abstractmethod
    def discard_changes(self) -> None:
        """Set the instance back to the version that was last loaded or committed."""

    @abstractmethod
    def get_update(self) -> RecordUpdate:
        """Return the instance's changes. Raise `TypeError` if they cannot be stored."""

    @abstractmethod
    def has_changes(self, update: RecordUpdate) -> bool:
        """Return whether committing `update` would change the record."""

    @abstractmethod
    def has_visible_changes(self) -> bool:
        """Return whether the instance has changes other than accounting data, such as usage."""

    @abstractmethod
    def mark_committed(self, update: RecordUpdate) -> None:
        """Be notified that `update` has been committed."""

    @abstractmethod
    async def begin_attempt(self, scope: JournalScope) -> None:
        """Prepare for an attempt at a turn, whose journal has this root scope."""

    @abstractmethod
    def create_checkpoint(self, turn_id: str) -> C:
        """Return the running turn's changes so far."""

    @abstractmethod
    def restore_checkpoint(self, checkpoint: C, *, is_final: bool) -> None:
        """Set the instance to a checkpoint. If `is_final`, that turn will never continue."""

    @staticmethod
    @abstractmethod
    def is_transient(error: BaseException) -> bool:
        """Return whether sending the same message ID again should retry after this error."""

    @staticmethod
    def is_outage(error: BaseException) -> bool:
        """Return whether an error is not the message's fault, so that it is retried later."""
        return False

    @staticmethod
    @abstractmethod
    def is_read_method(name: str) -> bool:
        """Return whether a queued method only reads, and so may run during a suspended turn."""

    @staticmethod
    @abstractmethod
    def create_suspension_error(address: str, pending_signals: PendingSignals) -> Exception:
        """Return the error for a message that is rejected because a turn is suspended."""

    @staticmethod  # noqa: B027
    def announce_request(turn: Turn, request: str) -> None:
        """Tell the observers of `turn` of a signal that was requested in another process."""

    @staticmethod
    @abstractmethod
    def export_record(record: ActorRecord) -> dict[str, Any]:
        """Return a record as plain JSON values, without using the class of its state."""


def find_persistence(cls: type) -> type[PersistentState[Any]] | None:
    """Return the `PersistentState` subclass that an actor class declares, or None."""
    return getattr(cls, "__sennit_persistence__", None)
