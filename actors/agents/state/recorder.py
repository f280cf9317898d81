"""Recording the changes that tools and `L.once` make to `state`, and replaying them.

A replay runs a turn's own code again, but not its recorded steps. So each step's changes must be
told from those of the code that runs concurrently. Whenever another writer resumes or accesses the
state, the difference since the last such switch belongs to the previous writer.

A replay applies the changes in their original order, each when its step is reached and the state
has the value that it replaced. Only if no fork can continue otherwise, a change is merged.
"""

import asyncio
from collections.abc import Callable, Coroutine, Generator
from contextlib import suppress
from functools import partial
from itertools import count
from threading import RLock, get_ident
from types import coroutine
from typing import Any, Protocol

from msgspec import Struct
from msgspec.structs import replace

from sennit.runtime.lowlevel import (
    Commit,
    JournalScope,
    Series,
    Turn,
    compute_backoff,
    current_turn,
    decode_json,
    encode_json,
    get_journal_scope,
    is_quiescent,
)

from ..definition import NO_STATE, AgentDefinition, create_initial_state
from .codec import VersionedState, decode_state, dump_state
from .in_place import find_rebindings, list_containers, update_in_place
from .merge import Change, apply_change, is_applicable, iter_changes

_FINGERPRINT = "state change"
_MIN_POLL_INTERVAL, _MAX_POLL_INTERVAL = 0.001, 0.05
_ORDER_TIMEOUT = 30.0
"""Seconds that a change waits for forks that are in an await which is not recorded."""


class StateHolder(Protocol):
    """What the recorder requires of an agent's transaction."""

    agent: AgentDefinition
    raw_state: Any

    def track_access(self) -> None:
        """Prepare for a change that a rollback must undo."""

    def serialize_state(self) -> str | None:
        """Return the state as JSON, or raise `TypeError` if it cannot be stored."""


class _Transition(Struct, eq=False):
    """What one step did to the state between two switches."""

    sequence: int
    step_path: str
    before: str | None
    after: str | None
    """None if the step has run again, or the change has a new sequence number."""
    rebindings: dict[str, str | None] = {}
    is_commit_point: bool = False


class StateRecorder:
    """The changes to one agent's state during one attempt at a turn."""

    def __init__(self, holder: StateHolder, scope: JournalScope) -> None:
        self._holder = holder
        self._scope = scope
        self._lock = RLock()  # A `def` tool accesses the state from a thread.
        self._writer = scope
        self._step_path: str | None = None
        """The writer's enclosing step, or None for code that a replay runs again."""
        self._loop_thread_id = get_ident()
        self._thread_step_path: str | None = None
        """The last step that accessed the state from a thread, which may still be running."""
        self._has_untracked_tasks = self._has_race = False
        self._baseline: str | None = None
        self._containers: dict[str, Any] = {}
        self._transitions: list[_Transition] = []
        """Those of the steps that are running."""
        self._recorded: list[_Transition] = []
        self._pending: list[_Transition] = []
        """Those of earlier attempts that this one has not applied yet, in order."""
        self._repeated_changes: list[tuple[Change, JournalScope]] = []
        self._conditions: list[Callable[[], bool]] = []
        self._progress = asyncio.Event()
        self._first_gap = 0
        """The sequence number of the first change that is in later ones, but is not replayed."""
        self._applied: list[tuple[_Transition, int]] = []
        """The applied changes of earlier attempts, each with a sequence number of this one."""
        self._whole_state_time = 0
        self.change_count = 0

    @property
    def is_replaying(self) -> bool:
        """Whether the state lacks changes that an earlier attempt recorded."""
        return bool(self._pending)

    async def load_changes(self) -> None:
        """Load the changes of earlier attempts."""
        prefix = self._scope.path + Series.STATE_CHANGE
        bodies = await self._scope.journal.load_by_fingerprint(_FINGERPRINT, prefix)
        transitions = [decode_json(bodies[path], _Transition) for path in sorted(bodies)]
        self._pending = [transition for transition in transitions if transition.after]
        self.change_count = transitions[-1].sequence + 1 if transitions else 0
        gaps = (index for index, each in enumerate(self._pending) if each.sequence != index)
        self._first_gap = next(gaps, self.change_count)
        self.reset_baseline()

    # Recording.

    @coroutine
    def track_writes[T](self, turn: Turn, code: Coroutine[Any, Any, T]) -> Generator[Any, Any, T]:
        """Run a strand's code, which becomes the writer each time that it resumes."""
        resume: Callable[[Any], Any] = code.send
        value: Any = None
        while True:
            self.switch_writer(get_journal_scope(turn))
            try:
                future = resume(value)
            except StopIteration as stop:
                return stop.value  # type: ignore[no-any-return]
            finally:
                value = None  # An exception's traceback refers to this frame.
            self._end_slice(future)
            try:
                resume, value = code.send, (yield future)
            except BaseException as error:
                resume, value = code.throw, error

    def switch_writer(self, scope: JournalScope | None) -> None:
        """Attribute further changes to the code that runs in `scope`."""
        if scope is None or scope.journal is not self._scope.journal:
            return
        # A step that encloses the whole turn, as a sub-agent's tool does, does not count.
        if scope.effect_path != self._scope.effect_path:
            step_path = scope.effect_path
        else:  # A fork of a race is like a step, in case it loses.
            step_path = scope.path if scope.race_path != self._scope.race_path else None
        self._has_race |= scope.race_path is not None
        if get_ident() != self._loop_thread_id:
            self._thread_step_path = step_path
        elif step_path is None and (turn := current_turn.get()):
            self._has_untracked_tasks |= asyncio.current_task() is not turn.task
        if step_path != self._step_path or (self._pending and scope is not self._writer):
            with self._lock:
                self._collect_changes()
                self._writer, self._step_path = scope, step_path

    def _end_slice(self, future: object) -> None:
        """Keep a suspended step from being the writer for the turn's tasks that are no strands."""
        awaits_tasks = future is not None and type(future) is not asyncio.Future
        if self._step_path is None:
            self._has_untracked_tasks |= awaits_tasks and not isinstance(future, Commit)
        elif self._has_untracked_tasks and not awaits_tasks:
            with self._lock:
                if self._thread_step_path != self._step_path:
                    self._collect_changes()
                    self._writer, self._step_path = self._scope, None

    def reset_baseline(self) -> None:
        """Attribute the changes since the last switch to no writer."""
        state = self._holder.raw_state
        # A state that cannot be encoded fails the turn when it is committed.
        with suppress(TypeError, ValueError, RuntimeError):
            self._baseline = (
                None if state is NO_STATE else dump_state(type(self._holder.agent), state)
            )
            self._containers = list_containers(state)

    def record_changes(self, fork_path: str, *, is_commit_point: bool) -> None:
        """Add the changes of the step that runs in this fork to the journal's next batch."""
        with self._lock:
            self._collect_changes()
            own = [each for each in self._transitions if each.step_path.startswith(fork_path)]
            if own:
                self._holder.serialize_state()  # Raises unless a replay could decode it.
            for transition in own:
                transition.is_commit_point = is_commit_point
                self._transitions.remove(transition)
                self._write_transition(transition)
            self._recorded += own
            if self._step_path == fork_path:
                self._writer, self._step_path = self._scope, None

    def record_loser_changes(self, fork_path: str) -> None:
        """Record all the changes of a fork that has lost a race, in this attempt's order."""
        for transition, sequence in self._applied:
            if transition.step_path.startswith(fork_path):
                self._void_transition(transition)
                self._write_transition(replace(transition, sequence=sequence))
        self._applied = [
            each for each in self._applied if not each[0].step_path.startswith(fork_path)
        ]
        self.record_changes(fork_path, is_commit_point=False)

    def _void_transition(self, transition: _Transition) -> None:
        self._write_transition(replace(transition, before=None, after=None))

    def _collect_changes(self) -> None:
        before, containers = self._baseline, self._containers
        self.reset_baseline()
        if self._step_path is not None:
            rebindings = find_rebindings(containers, self._containers) if before else {}
            if before != self._baseline or rebindings:
                self._transitions.append(
                    _Transition(
                        self.change_count, self._step_path, before, self._baseline, rebindings
                    )
                )
                self.change_count += 1
        is_repeated = self._writer.effect_path == self._scope.effect_path
        if self._pending and is_repeated and before != self._baseline:
            changes = iter_changes(_parse_state(before), _parse_state(self._baseline))
            self._repeated_changes += [(change, self._writer) for change in changes]

    def _write_transition(self, transition: _Transition) -> None:
        def buffer_record() -> None:
            scope = self._scope.get_child(Series.STATE_CHANGE, transition.sequence)
            scope.buffer_record(_FINGERPRINT, encode_json(transition))

        self._scope.journal.defer_record(buffer_record)

    # Replaying.

    async def replay_changes(self, fork_path: str) -> None:
        """Apply the changes that were recorded in this fork and its descendants."""
        for transition in [each for each in self._pending if each.step_path.startswith(fork_path)]:
            await self._wait_until(partial(self._is_ready, transition))
            if transition in self._pending:
                self._apply_transition(transition)

    async def wait_for_changes(self, change_count: int) -> None:
        """Wait for the changes that preceded a step's result in an earlier attempt."""
        # The count may include changes that were never recorded, whose numbers must not be reused.
        self.change_count = max(self.change_count, change_count)
        await self._wait_until(
            lambda: not self._pending or self._pending[0].sequence >= change_count
        )

    async def wait_for_forks(self, group_path: str) -> None:
        """Wait until the running forks of a group have reached their recorded changes."""
        await self._wait_until(
            lambda: not any(t.step_path.startswith(group_path) for t in self._pending)
        )

    async def prepare_step(self, fork_path: str) -> None:
        """Wait until a step that will really run sees all the recorded changes of other forks."""
        for transition in [each for each in self._pending if each.step_path == fork_path]:
            self._pending.remove(transition)
            self._first_gap = min(self._first_gap, transition.sequence)
            self._void_transition(transition)
        await self._wait_until(
            lambda: all(t.step_path.startswith(fork_path) for t in self._pending)
        )

    def apply_remaining(self, *, only_commit_points: bool) -> None:
        """Apply the changes of the steps that the replay has not reached."""
        for transition in list(self._pending):
            if transition.is_commit_point or not only_commit_points:
                self._apply_transition(transition)

    def restore_whole_state(self, state: str, time: int) -> None:
        """Set the state that a step of format 1 recorded, unless a later step's has been set."""
        if time > self._whole_state_time:
            self._whole_state_time = time
            for transition in (_Transition(0, "", None, state), *self._recorded):
                self._apply_transition(transition)

    async def _wait_until(self, condition: Callable[[], bool]) -> None:
        journal, get_time = self._scope.journal, asyncio.get_running_loop().time
        deadline, poll_counts = get_time() + _ORDER_TIMEOUT, count()
        self._conditions.append(condition)
        try:
            while not condition():
                interval = compute_backoff(
                    next(poll_counts), _MIN_POLL_INTERVAL, _MAX_POLL_INTERVAL
                )
                with journal.mark_waiting("replay"):
                    with suppress(TimeoutError):
                        await asyncio.wait_for(self._progress.wait(), interval)
                        continue
                    is_stuck = get_time() > deadline or is_quiescent(journal, ("input", "replay"))
                if is_stuck and not any(each() for each in self._conditions):
                    self._apply_transition(self._pending[0])
        finally:
            self._conditions.remove(condition)

    def _is_ready(self, transition: _Transition) -> bool:
        if not self._pending or self._pending[0] is not transition:
            return transition not in self._pending
        root = [self._get_current_value()]
        return all(is_applicable(change, root) for change in self._list_changes(transition))

    def _apply_transition(self, transition: _Transition) -> None:
        holder, cls = self._holder, type(self._holder.agent)
        with self._lock:
            self._collect_changes()
            root = [self._get_current_value()]
            for change in self._list_changes(transition):
                is_concurrent = transition.before is not None and self._has_concurrent_writer(
                    change, transition
                )
                apply_change(change, root, is_concurrent=is_concurrent)
            text = encode_json({"version": cls.state_version, "value": root[0]})
            new_state = decode_state(cls, text, holder.raw_state)
            holder.track_access()
            holder.raw_state = update_in_place(holder.raw_state, new_state, transition.rebindings)
            self.reset_baseline()
        if transition in self._pending:
            self._pending.remove(transition)
            if self._has_race:
                self._applied.append((transition, self.change_count))
                self.change_count += 1
        self._progress.set()
        self._progress = asyncio.Event()

    def _get_current_value(self) -> Any:
        if self._holder.raw_state is NO_STATE:
            with suppress(TypeError):  # It has no default, so the step has assigned it.
                self._holder.raw_state = create_initial_state(type(self._holder.agent))
        state = self._holder.raw_state
        return None if state is NO_STATE else decode_json(encode_json(state), Any)

    def _list_changes(self, transition: _Transition) -> list[Change]:
        def migrate_state(text: str | None) -> Any:
            state = text and decode_state(type(self._holder.agent), text, self._holder.raw_state)
            return decode_json(encode_json(state), Any)

        after = migrate_state(transition.after)
        if transition.before is None:
            return [Change((0,), self._get_current_value(), after)]
        return list(iter_changes(migrate_state(transition.before), after))

    def _has_concurrent_writer(self, change: Change, transition: _Transition) -> bool:
        """Return False if the value has been set only by code that always precedes the step."""
        if transition.sequence > self._first_gap:
            return True
        writers = [scope for other, scope in self._repeated_changes if other.overlaps(change)]
        return not writers or any(_is_concurrent(scope, transition.step_path) for scope in writers)


def _is_concurrent(scope: JournalScope, step_path: str) -> bool:
    while not step_path.startswith(scope.path) and scope.parent is not None:
        scope = scope.parent
    return scope.is_group or scope.has_concurrent_children


def _parse_state(text: str | None) -> Any:
    return text and decode_json(decode_json(text, VersionedState).value, Any)
