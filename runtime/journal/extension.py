"""The turn extension that holds a turn's journal scope, and records its outgoing messages."""

from functools import partial
from typing import Any, Self, override

from msgspec import field
from msgspec.structs import replace

from ..core.cell import Cell
from ..core.ref import Endpoint, Envelope, SendHook
from ..core.stream import Stream
from ..core.turn import (
    Extensible,
    Relation,
    Turn,
    TurnExtension,
    cancel_turns,
    require_current_turn,
)
from ..errors import ActorStopped, Deadlock, StoreError
from ..storage import codec
from .journal import Journal, Series, compute_fingerprint
from .scope import JournalScope
from .steps import Choice, JournalStep, StepRecord

RECEIVED_FINGERPRINT = "received"
"""Marks a sender's step once the receiver has recorded the message in a step of its own."""


def get_journal_scope(holder: Extensible) -> JournalScope | None:
    """Return the scope of a turn or a fork group, or None if it has no journal."""
    extension = holder.get_extension(JournalExtension)
    return None if extension is None else extension.scope


def set_journal_scope(turn: Turn, scope: JournalScope | None) -> None:
    """Record the turn's further steps under `scope`, or not at all."""
    turn.set_extension(JournalExtension, JournalExtension(scope) if scope else None)


def choose_once[T](
    holder: Extensible,
    name: str,
    value_type: type[T],
    series: Series | None = None,
    index: int | None = None,
) -> Choice[T]:
    """Return a choice of a turn or a fork group. Without a journal, it records nothing.

    Args:
        holder: The turn or group that makes the choice.
        name: Its fingerprint, which is stored.
        value_type: The type to decode it as. A `str` is stored verbatim.
        series: The series of its path. By default it is the holder's next step.
        index: Its index in `series`.
    """
    if (scope := get_journal_scope(holder)) is not None:
        scope = scope.allocate_child() if series is None else scope.get_child(series, index)
    return Choice(scope, name, value_type)


async def cancel_journaled_forks(turn: Turn, journal: Journal) -> None:
    """Cancel the forks that a replay starts again, which must not continue unrecorded."""
    await turn.close_groups()
    children = [child for child in turn.cell.children or () if _is_replayed_by(journal, child)]
    await cancel_turns([child.turn for child in children if child.turn and child.turn.stops_actor])


class UsageAccumulator(TurnExtension):
    """A turn extension that sums usage, which a replay restores for each recorded ask."""

    __slots__ = ()

    def open_child(self) -> UsageAccumulator:
        """Return an accumulator whose total is added to this one's."""
        raise NotImplementedError

    def close(self) -> None:
        """Add the total to the parent's."""
        raise NotImplementedError

    def serialize_usage(self) -> str | None:
        """Return the total as JSON, or None if it is zero."""
        raise NotImplementedError

    def restore_usage(self, usage: str) -> None:
        """Add a total that `serialize_usage` returned in an earlier attempt."""
        raise NotImplementedError


class JournalExtension(SendHook):
    """Gives each fork a scope of its own, and keeps a replay from sending a message twice.

    An actor that was spawned under the journal is spawned again by a replay. So messages to it
    are sent again, and its turns record their own steps.
    """

    __slots__ = ("scope",)

    def __init__(self, scope: JournalScope) -> None:
        self.scope = scope

    @override
    def derive_extension(self, relation: Relation, index: int | None) -> Self | None:
        if relation in ("ask", "tell"):
            return None
        scope = self.scope
        child = scope.allocate_child() if index is None else scope.get_child(Series.STEP, index)
        child.is_group = relation == "group"
        child.is_spawned = not (child.is_group or scope.is_group)
        scope.has_concurrent_children |= child.is_spawned
        return type(self)(child)

    @override
    def register_child(self, child: Endpoint[Any]) -> None:
        self.scope.journal.spawned_actors.add(child)

    @override
    async def intercept_ask(self, target: Endpoint[Any], envelope: Envelope) -> Any:
        scope = self.scope.allocate_child()
        if _is_replayed_by(scope.journal, target):
            if await scope.find_record(RECEIVED_FINGERPRINT):
                return None
            return await target.deliver_ask(_add_scope(envelope, scope)).wait_for_result()
        parent_usage = require_current_turn().get_extension(UsageAccumulator)
        usage = parent_usage and parent_usage.open_child()
        step = _MessageStep(scope, target, envelope, usage, is_ask=True)
        try:
            return await step.run(lambda: target.deliver_ask(step.envelope).wait_for_result())
        finally:
            if usage is not None:
                usage.close()

    @override
    async def intercept_tell(self, target: Endpoint[Any], envelope: Envelope) -> None:
        scope = self.scope.allocate_child()
        if not _is_replayed_by(scope.journal, target):
            step = _MessageStep(scope, target, envelope, None, is_ask=False)
            await step.run(partial(target.deliver_tell, step.envelope))
        elif not await scope.find_record(RECEIVED_FINGERPRINT):
            await target.deliver_tell(_add_scope(envelope, scope))

    @override
    def intercept_stream(self, target: Endpoint[Any], envelope: Envelope) -> Stream[Any]:
        if target.accepts_message_ids:
            scope = self.scope.allocate_child()
            scope.buffer_record("stream", "{}", "effect")
            envelope = replace(envelope, id=envelope.id or scope.idempotency_key)
        elif _is_replayed_by(self.scope.journal, target):
            envelope = _add_scope(envelope, self.scope.allocate_child())
        return target.open_stream(envelope)


def _add_scope(envelope: Envelope, scope: JournalScope) -> Envelope:
    return replace(envelope, extensions=(JournalExtension(scope),))


def _is_replayed_by(journal: Journal, target: Endpoint[Any]) -> bool:
    """Return whether a turn under this journal forked or spawned the actor."""
    turn = target.turn if isinstance(target, Cell) else None
    if turn is not None and turn.stops_actor and (scope := get_journal_scope(turn)) is not None:
        return scope.journal is journal
    return isinstance(target, Cell) and target in journal.spawned_actors


class _MessageRecord(StepRecord, kw_only=True):
    result: str | None = None
    usage: str | None = field(default=None, name="receipt")


class _MessageStep(JournalStep[Any, _MessageRecord]):
    record_type = _MessageRecord
    records_start = True

    def __init__(
        self,
        scope: JournalScope,
        target: Endpoint[Any],
        envelope: Envelope,
        usage: UsageAccumulator | None,
        *,
        is_ask: bool,
    ) -> None:
        name = envelope.handler.name
        arguments = codec.serialize_for_fingerprint(envelope.args, envelope.kwargs)
        fingerprint = compute_fingerprint(target.stored_name, target.key, name, is_ask, arguments)
        super().__init__(scope, fingerprint)
        message_id = envelope.id or (scope.idempotency_key if scope.journal.is_durable else None)
        self.envelope = replace(envelope, id=message_id, extensions=(usage,) if usage else ())
        self._usage = usage
        self._hint = codec.get_result_hint(target.handlers.get_method(name)) if is_ask else Any

    @override
    def encode_result(self, result: Any) -> _MessageRecord | None:
        try:
            packed = codec.pack_value(result, self._hint)
        except TypeError:  # Such as a connection, which a replay must ask for again.
            return None
        return _MessageRecord(result=packed, usage=self._serialize_usage())

    @override
    def encode_error(self, error: Exception) -> _MessageRecord:
        return _MessageRecord(error=codec.encode_error(error), usage=self._serialize_usage())

    @override
    def decode_result(self, record: _MessageRecord) -> Any:
        assert record.result is not None
        return codec.unpack_value(record.result, self._hint)

    @override
    async def restore_effects(self, record: _MessageRecord, error: Exception | None) -> None:
        if self._usage is not None and record.usage is not None:
            self._usage.restore_usage(record.usage)

    @override
    def is_recordable(self, error: Exception) -> bool:
        return not isinstance(error, ActorStopped | Deadlock | StoreError)

    def _serialize_usage(self) -> str | None:
        return None if self._usage is None else self._usage.serialize_usage()
