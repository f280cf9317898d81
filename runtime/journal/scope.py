"""Scopes: the paths that identify a journal's steps.

Each step takes the next path of its turn's scope, and each fork has a scope of its own. So a path
identifies the same step in every attempt, in whatever order the forks finish.
"""

import asyncio
from typing import Any

from ..core.turn import current_turn
from ..errors import Diverged
from ..storage import codec
from ..storage.store import Transaction
from ..storage.tables import journal as table
from ..storage.tables.journal import PATH_UPPER_BOUND, PathRange, RecordKind
from .allocator import StepAllocator
from .journal import TASK_FINGERPRINT, Journal, Series, compute_fingerprint


class JournalScope:
    """A path in a journal. It holds either one record, or the steps of a turn or a group."""

    # Defaults on the class, since a turn creates many scopes and few of them differ.
    next_index = 0
    is_group = False
    """Its children are forks, which do not depend on each other."""
    has_concurrent_children = False
    """Some of its children run while it continues, as a spawned fork does."""
    is_spawned = False
    is_reordered = False
    """Its index says nothing about its order, because several tasks share its parent."""
    is_new_task = False
    """It is reordered, and no earlier attempt saw the task that took it."""
    effect_path: str | None = None
    """The path of the innermost enclosing fork whose code a replay does not run again."""
    race_path: str | None = None
    """The path of the innermost enclosing group whose losers a replay does not start."""
    allocator: StepAllocator | None = None

    def __init__(
        self, journal: Journal, parent: JournalScope | None = None, path: str = ""
    ) -> None:
        self.journal = journal
        self.parent = parent
        self.path = path
        if parent is not None and (parent.effect_path or parent.race_path):
            self.effect_path, self.race_path = parent.effect_path, parent.race_path
        if path in journal.task_assignments:
            self.allocator = StepAllocator(journal.task_assignments[path])

    @property
    def idempotency_key(self) -> str:
        """A key that is unique to this step, and the same in every attempt at it."""
        return compute_fingerprint(self.journal.name, self.path)

    def allocate_child(self) -> JournalScope:
        """Return the scope of the next step. Call this before the step's first await."""
        task = None if self.is_group else _find_child_task()
        if self.allocator is None and task is not None:
            self.allocator = StepAllocator({})
        if not (step := self.allocator and self.allocator.allocate_index(task, self.next_index)):
            self.next_index += 1
            return self.get_child(Series.STEP, self.next_index - 1)
        key, index, is_new_task = step
        self.next_index, self.has_concurrent_children = max(self.next_index, index + 1), True
        body = codec.encode_json((self.path, key, index))
        self.get_child(Series.TASK_ASSIGNMENT, index).buffer_record(TASK_FINGERPRINT, body)
        child = self.get_child(Series.STEP, index)
        child.is_reordered, child.is_new_task = True, is_new_task
        return child

    def skip_step(self) -> None:
        """Use up the path of a step that has nothing to record or to replay."""
        if self.allocator is None and _find_child_task() is None:
            self.next_index += 1
        else:
            self.allocate_child()

    def get_child(self, series: Series, index: int | None = None) -> JournalScope:
        """Return a child without advancing the step count. `index` defaults to that count."""
        digits = f"{self.next_index if index is None else index:x}"
        # A letter gives the number of digits, so that paths sort in the order of their indexes.
        path = f"{self.path}{series}{chr(96 + len(digits))}{digits}."
        return JournalScope(self.journal, self, path)

    def buffer_record(self, fingerprint: str, body: str, kind: RecordKind = "value") -> None:
        """Add this path's record to the journal's next batch."""
        self.journal.buffer_row(self.path, (fingerprint, kind, body))

    async def find_record(self, fingerprint: str) -> str | None:
        """Return the body of this path's record, if it has this fingerprint."""
        if not self.journal.is_resuming:
            return None
        record = await self.journal.read(table.read_record, self.path)
        return record[1] if record and record[0] == fingerprint else None

    async def find_any_record(self) -> str | None:
        """Return the body of this path's record, whatever its fingerprint."""
        record = await self.journal.read(table.read_record, self.path)
        return record and record[1]

    async def list_records(self, fingerprint: str, limit: int) -> list[str]:
        """Return the bodies from this path to the end of the parent's last series."""
        if not self.journal.is_resuming:
            return []
        rows = await self.journal.read(table.read_records, self._get_remaining_range(), limit)
        return [body for recorded, body in rows if recorded == fingerprint]

    async def has_later_records(self) -> bool:
        """Return whether an earlier attempt continued past this step."""
        if not self.journal.is_resuming:
            return False
        return await self.journal.read(table.has_records, self._list_later_ranges())

    async def has_later_effects(self, *, across_spawns: bool) -> bool:
        """Return whether an earlier attempt had an effect after this step had ended.

        Args:
            across_spawns: Include the effects of the turn that spawned this step's fork, which
                may have preceded the step.
        """
        (_, end), *outer_ranges = self._list_later_ranges(across_spawns)
        ranges = [(self.path + PATH_UPPER_BOUND, end), *outer_ranges]
        return await self.journal.read(table.has_effects, ranges)

    async def has_later_sibling_effects(self) -> bool:
        """Return whether a later step of the same task and fork has had an effect."""
        ranges = [] if self.is_reordered else [self._get_remaining_range()]
        return await self.journal.read(table.has_effects, ranges)

    async def find_record_or_check_divergence(
        self, fingerprint: str, *, is_effect: bool
    ) -> str | None:
        """Like `find_record`, but raise `Diverged` if running the step could repeat an effect."""
        if not self.journal.is_resuming:
            return None
        body, has_diverged = await self.journal.read(self._query_record, fingerprint, is_effect)
        if has_diverged:
            raise create_divergence_error()
        return body

    async def check_unclaimed_effects(self) -> None:
        """Raise if this step's task may be a recorded one whose arguments have changed."""
        scope = self
        while (parent := scope.parent) is not None:
            if scope.is_new_task and parent.allocator is not None:
                unclaimed = await parent.allocator.wait_for_claims()
                paths = [parent.get_child(Series.STEP, index).path for index in unclaimed]
                ranges = [(path, path + PATH_UPPER_BOUND) for path in paths]
                if await self.journal.read(table.has_effects, ranges):
                    raise create_divergence_error()
            scope = parent

    def _query_record(
        self, actor_id: int, fingerprint: str, is_effect: bool
    ) -> Transaction[tuple[str | None, bool]]:
        record = yield from table.read_record(actor_id, self.path)
        if record and record[0] == fingerprint:
            return record[1], False
        own_range = self.path, self.path + PATH_UPPER_BOUND
        if record and not is_effect and self.journal.is_actor_turn:
            # A call replaces a call, which moves no later step. Each effect has its own check.
            return None, (yield from table.has_effects(actor_id, [own_range]))
        # A record at the path of the enclosing group means that a step was there instead.
        if not record and (group := self.parent and self.parent.parent) and group.path:
            record = yield from table.read_record(actor_id, group.path)
        if record:
            ranges = self._list_later_ranges()
        else:
            ranges = [own_range if self.is_reordered else self._get_remaining_range()]
        return None, (yield from table.has_effects(actor_id, ranges))

    def _get_remaining_range(self) -> PathRange:
        assert self.parent is not None
        return self.path, self.parent.path + PATH_UPPER_BOUND

    def _list_later_ranges(self, across_spawns: bool = True) -> list[PathRange]:
        """Return the paths from this step on, in its turn and in the turns that awaited that."""
        ranges, scope = [self._get_remaining_range()], self.parent
        while scope is not None and (parent := scope.parent) is not None:
            if scope.is_spawned and not across_spawns:
                break
            if not parent.is_group:
                ranges.append((scope.path + PATH_UPPER_BOUND, parent.path + PATH_UPPER_BOUND))
            scope = parent
        return ranges


def create_divergence_error() -> Diverged:
    """Return the error for a replay that could repeat an effect, or give it to another step."""
    return Diverged(
        "The replay does not match the journal, which records a tool call, an approval request or "
        "a message at or after this step. Obtain values that vary, such as the time, with "
        "`L.once`. If the code, prompts, arguments or order of inputs have changed, restore them, "
        "or use a new key."
    )


def _find_child_task() -> asyncio.Task[Any] | None:
    """Return the current task if its turn has created it, as `asyncio.gather` does."""
    turn, task = current_turn.get(), asyncio.current_task()
    return None if turn is None or task is turn.task else task
