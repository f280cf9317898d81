"""Journal steps and choices: the extension point for record and replay.

A `JournalStep` is work that a replay must not repeat, such as a model call. A `Choice` is a
nondeterministic value that a replay must reproduce, such as the winner of a race.
"""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, ClassVar, Literal, cast

from msgspec import Struct

from ..errors import Diverged, StoreError
from ..storage import codec
from ..storage.tables import journal as table
from ..storage.tables.journal import RecordKind
from .journal import Journal, Series
from .scope import JournalScope, create_divergence_error

_STEP_PATH_ATTRIBUTE = "_sennit_step_path"
_NOT_STARTED = "not started"
_CANCELLED_PREFIX = "cancelled after "
"""Followed by seconds, this is the record of a step that its own turn cancelled and outlived."""
_CANCELLATION_MARGIN = 30.0
"""Seconds that a replay waits for that cancellation, in addition to twice the recorded time."""


class StepRecord(Struct, kw_only=True, omit_defaults=True):
    """The base class of a step's record. With neither field set, the step has only started."""

    result: Any = None
    error: str | None = None
    inputs: str | None = None
    """The step's `inputs`. Records of format 1 have none."""


class JournalStep[T, R: StepRecord](ABC):
    """A step with result `T` and record `R`. A subclass defines how to convert between them."""

    record_type: type[R]
    kind: ClassVar[RecordKind] = "effect"
    """The kind of a successful step's record."""
    records_start: ClassVar[bool] = False
    """An effect is committed before the step runs, so that a replay knows that it started."""
    guarantee: Literal["at_least_once", "at_most_once"] = "at_least_once"
    """Whether a step that started and recorded no outcome runs again in a replay."""
    prevents_suspension: bool = True
    fingerprint: str
    """Identifies the step's inputs. A record with another fingerprint is not replayed."""
    inputs: str | None = None
    """A hash of the inputs that the fingerprint omits. It must match too, if it is recorded."""

    def __init__(self, scope: JournalScope, fingerprint: str | None = None) -> None:
        """Prepare the step. A subclass may compute `fingerprint` on first use instead."""
        self.scope = scope
        if fingerprint is not None:
            self.fingerprint = fingerprint

    async def run(self, function: Callable[[], Awaitable[T]]) -> T:
        """Replay the step if it is recorded, or else execute it."""
        record = await self.find_record() if self.scope.journal.is_resuming else None
        return await (
            self.execute_and_record(function) if record is None else self.replay_record(record)
        )

    async def find_record(self) -> R | None:
        """Return the record to replay, or None if the step must be executed."""
        scope = self.scope
        if not scope.journal.is_resuming:
            return None
        record = await self._look_up_record()
        if isinstance(record, float):
            await self._wait_for_cancellation(record)
            if self.guarantee != "at_most_once":
                return None
            # This attempt continues with an unknown outcome, and so must the next.
            scope.buffer_record(self.fingerprint, "{}", "effect")
            return self.record_type()
        if record is None:
            if self.kind == "effect":
                await self._check_other_steps()
            return None
        is_outage = scope.journal.is_outage
        if record.error is not None and is_outage and is_outage(codec.decode_error(record.error)):
            return record if await scope.has_later_effects(across_spawns=True) else None
        has_outcome = record.result is not None or record.error is not None
        return record if has_outcome or self.guarantee == "at_most_once" else None

    async def replay_record(self, record: R) -> T:
        """Restore what the step changed, and return its result or raise its error."""
        error = None if record.error is None else codec.decode_error(record.error)
        if error is not None:
            error.add_note("This error is replayed from the journal. See `retry_failures`.")
            _attach_step_path(error, self.scope)
        await self.restore_effects(record, error)
        if error is not None:
            raise error
        return self.decode_result(record)

    async def execute_and_record(self, function: Callable[[], Awaitable[T]]) -> T:
        """Run `function`, and commit its result or error before returning or raising it."""
        journal = self.scope.journal
        is_unrepeatable = self.guarantee == "at_most_once"
        if is_unrepeatable and journal.is_draining and not journal.unrepeatable_step_count:
            await asyncio.Event().wait()  # The shutdown cancels the turn, which resumes later.
        if self.kind == "value" and journal.on_remote_call is not None:
            journal.on_remote_call()
        journal.running_step_count += self.prevents_suspension
        journal.unrepeatable_step_count += is_unrepeatable
        try:
            if self.records_start:
                await self._record_start()
            result = await self._run_function(function)
            if (record := self.encode_result(result)) is not None:
                await self._write_record(record, self.kind if self.is_usable(result) else "failure")
            return result
        finally:
            journal.running_step_count -= self.prevents_suspension
            journal.unrepeatable_step_count -= is_unrepeatable

    @abstractmethod
    def encode_result(self, result: T) -> R | None:
        """Return the record of a result, or None to execute the step again in a replay."""

    @abstractmethod
    def decode_result(self, record: R) -> T:
        """Return the result that a record holds."""

    @abstractmethod
    async def restore_effects(self, record: R, error: Exception | None) -> None:
        """Reapply what executing the step did in memory, such as its usage and its events."""

    def check_record(self, record: R | None) -> None:  # noqa: B027
        """Raise `Diverged` if the record, or its absence, shows that the steps have moved."""

    async def restore_cancelled_effects(self) -> None:  # noqa: B027
        """Reapply what the step did in memory before a timeout cancelled it."""

    def encode_error(self, error: Exception) -> R:
        """Return the record of a failure."""
        return self.record_type(error=codec.encode_error(error))

    def is_recordable(self, error: Exception) -> bool:
        """Return whether an error is the step's outcome. After any other, a replay retries."""
        return not isinstance(error, StoreError | Diverged)

    def is_usable(self, result: T) -> bool:
        """Return whether a result is a success. `retry_failures` deletes any other."""
        return True

    def commit_records(self) -> Awaitable[None]:
        """Wait until the buffered records are on disk."""
        return self.scope.journal.flush()

    async def _look_up_record(self) -> R | float | None:
        """Return the matching record, or the seconds after which the step was cancelled."""
        journal, is_effect = self.scope.journal, self.kind == "effect"
        journal.lookups.add(lookup := asyncio.get_running_loop().create_future())
        try:
            body = await self.scope.find_record_or_check_divergence(
                self.fingerprint, is_effect=is_effect
            )
            if body is not None and body.startswith(_CANCELLED_PREFIX):
                return float(body.removeprefix(_CANCELLED_PREFIX))
            record: R | None = None
            if body is not None and body != _NOT_STARTED:
                record = codec.decode_json(body, self.record_type)
            if record is not None and record.inputs not in (None, self.inputs):
                if is_effect:
                    raise create_divergence_error()
                return None
            self.check_record(record)
            return record
        except Diverged:
            journal.has_diverged = True
            raise
        finally:
            journal.lookups.discard(lookup)
            lookup.set_result(None)

    async def _check_other_steps(self) -> None:
        """Raise if this effect may be recorded at another path, because the steps have moved."""
        if lookups := self.scope.journal.lookups:
            await asyncio.wait(lookups)
        if self.scope.journal.has_diverged:
            raise create_divergence_error()
        await self.scope.check_unclaimed_effects()

    async def _record_start(self) -> None:
        self.scope.buffer_record(self.fingerprint, "{}", "effect")
        try:
            await self.commit_records()
        except asyncio.CancelledError:
            # It has not started after all, so its outcome is not unknown.
            self.scope.buffer_record(self.fingerprint, _NOT_STARTED, "effect")
            raise

    async def _run_function(self, function: Callable[[], Awaitable[T]]) -> T:
        turn = self.scope.journal.lease.turn
        start_time = turn.cell.runtime.loop.time()
        try:
            return await function()
        except asyncio.CancelledError:
            if turn.cancel_reason is None:  # A timeout, for example, and the turn continues.
                body = f"{_CANCELLED_PREFIX}{turn.cell.runtime.loop.time() - start_time:.3f}"
                kind: RecordKind = "effect" if self.records_start else "value"
                self.scope.buffer_record(self.fingerprint, body, kind)
            raise
        except Exception as error:
            if self.is_recordable(error):
                await self._write_record(self.encode_error(error), "failure")
                _attach_step_path(error, self.scope)
            raise

    async def _wait_for_cancellation(self, seconds: float) -> None:
        """Let the same timeout cancel the step again, if later effects depend on that."""
        if await self.scope.has_later_effects(across_spawns=False):
            await self.restore_cancelled_effects()
            await asyncio.sleep(2 * seconds + _CANCELLATION_MARGIN)

    def _write_record(self, record: R, kind: RecordKind) -> Awaitable[None]:
        def buffer_record() -> None:
            record.inputs = self.inputs
            self.scope.buffer_record(self.fingerprint, codec.encode_json(record), kind)

        self.scope.journal.has_effects |= kind == "effect"
        self.scope.journal.defer_record(buffer_record)
        return self.commit_records()


class Choice[T]:
    """A value that a replay must reproduce. Without a scope, nothing is loaded or recorded."""

    __slots__ = ("_name", "_value_type", "scope")

    def __init__(self, scope: JournalScope | None, name: str, value_type: type[T]) -> None:
        self.scope = scope
        self._name = name
        self._value_type = value_type

    async def load_recorded(self) -> T | None:
        """Return the value that an earlier attempt recorded, or None."""
        body = await self.scope.find_record(self._name) if self.scope else None
        return None if body is None else self._decode_value(body)

    async def load_sequence(self, limit: int) -> list[T]:
        """Return up to `limit` recorded values, of this choice and the next ones of its series."""
        bodies = await self.scope.list_records(self._name, limit) if self.scope else []
        return list(map(self._decode_value, bodies))

    def record_value(
        self, value: T, kind: RecordKind = "value", *, starts_batch: bool = True
    ) -> None:
        """Add the value to the journal's next batch, which it starts if `starts_batch` is set."""
        if self.scope is not None:
            body = cast(str, value) if self._value_type is str else codec.encode_json(value)
            self.scope.journal.buffer_row(
                self.scope.path, (self._name, kind, body), starts_batch=starts_batch
            )

    def _decode_value(self, body: str) -> T:
        return cast(
            T, body if self._value_type is str else codec.decode_json(body, self._value_type)
        )


def reject_last_step(scope: JournalScope, error: Exception) -> None:
    """Turn the last step's record into a failure, because its result caused `error`."""
    journal, last_step = scope.journal, scope.get_child(Series.STEP, scope.next_index - 1)
    if journal.is_durable and not journal.is_closed and _STEP_PATH_ATTRIBUTE not in vars(error):
        journal.add_transaction(partial(table.mark_failed, journal.lease.actor_id, last_step.path))
        _attach_step_path(error, last_step)


def list_failed_step_paths(error: BaseException | None, journal: Journal) -> list[str]:
    """Return the paths at which `error` and its causes are recorded in `journal`."""
    paths, seen, errors = [], set(), [error]
    for each in errors:
        if each is not None and id(each) not in seen:
            seen.add(id(each))
            steps = vars(each).get(_STEP_PATH_ATTRIBUTE, ())
            paths += [path for journal_name, path in steps if journal_name == journal.name]
            errors.append(each.__cause__ or each.__context__)
            errors += each.exceptions if isinstance(each, BaseExceptionGroup) else ()
    return paths


def _attach_step_path(error: Exception, scope: JournalScope) -> None:
    """Mark where an error is recorded, so that a run which it ends can retry those steps."""
    vars(error).setdefault(_STEP_PATH_ATTRIBUTE, []).append((scope.journal.name, scope.path))
