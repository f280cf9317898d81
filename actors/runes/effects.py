"""Runes that make side effects safe in a run that may be replayed."""

from collections.abc import Sequence
from functools import partial
from secrets import token_hex
from typing import Any, override

from sennit.runtime.lowlevel import (
    ForkGroup,
    JournalScope,
    Series,
    encode_error,
    get_journal_scope,
    pack_value,
    unpack_value,
)

from ..awaitables import Definition, discard_definition, rune, to_awaitable
from ..middleware.journal import ForkRecord, ForkStep
from ..strands.strand import get_current_strand, wait_for_strand_idle
from .forks import fork_strand, strand
from .once_identity import OnceIdentity


@rune
async def once[T](definition: Definition[T], type_: Any = Any, /) -> T:
    """Run a definition in a fork and record its outcome, which a replay returns without running it.

    After a crash before the record is written, it runs again with the same `L.idempotency_key()`.

    Args:
        definition: The definition. Its name and arguments identify the record.
        type_: The type of the result, if JSON alone does not determine it.

    Returns:
        The definition's result.

    Raises:
        TypeError: The result cannot be stored.
        Diverged: Another step is recorded at this point.
        Exception: Whatever the definition raised.
    """
    try:
        turn, state = await wait_for_strand_idle()
        if (scope := get_journal_scope(turn)) is None:
            return await strand(definition)
        # The group's path comes first, so that the record sorts after the steps inside it.
        group_scope = get_journal_scope(group := ForkGroup())
        assert group_scope is not None
        fork_path = group_scope.get_child(Series.STEP, 0).path
        step = _OnceStep(scope.allocate_child(), fork_path, definition, type_)
        if (record := await step.find_record()) is not None:
            return await step.replay_record(record)
        await step.wait_for_replay()
        fork_strand(
            group, state, partial(step.execute_and_record, partial(to_awaitable, definition)), 0
        )
        try:
            result: T = (await group.wait_for_next()).get_result()
            return result
        finally:
            await group.aclose()
    finally:
        discard_definition(definition)


@rune
async def idempotency_key() -> str:
    """Create a key for an external service, to make a repeated request harmless.

    Returns:
        A key that is unique to this step, and the same in every attempt at it.
    """
    if (scope := get_journal_scope(get_current_strand()[0])) is None:
        return token_hex(12)
    scope.journal.has_effects = True  # The key is reproducible only while the attempt is stored.
    key = scope.allocate_child().idempotency_key
    await scope.journal.flush()  # Under `asyncio.gather`, the path depends on earlier records.
    return key


class _OnceRecord(ForkRecord, kw_only=True):
    result: str | None = None
    object_digests: Sequence[str] = ()
    row_indexes: Sequence[int] = ()


class _OnceStep[T](ForkStep[T, _OnceRecord]):
    record_type = _OnceRecord

    def __init__(
        self, scope: JournalScope, fork_path: str, definition: Definition[T], hint: Any
    ) -> None:
        transaction = get_current_strand()[1].transaction
        self._identity = OnceIdentity(definition, scope, transaction and transaction.raw_state)
        super().__init__(scope, self._identity.fingerprint, fork_path)
        self.inputs = self._identity.inputs
        self._hint = hint

    @override
    def check_record(self, record: _OnceRecord | None) -> None:
        known = record or _OnceRecord()
        self._identity.check_objects(known.object_digests, known.row_indexes)

    @override
    def create_record(self, result: object = None, error: str | None = None) -> _OnceRecord:
        record, identity = super().create_record(result, error), self._identity
        record.object_digests, record.row_indexes = identity.object_digests, identity.row_indexes
        return record

    @override
    def encode_result(self, result: T) -> _OnceRecord:
        return self.create_record(pack_value(result, self._hint))

    @override
    def encode_error(self, error: Exception) -> _OnceRecord:
        return self.create_record(error=encode_error(error))

    @override
    def decode_result(self, record: _OnceRecord) -> T:
        assert record.result is not None
        result: T = unpack_value(record.result, self._hint)
        return result
