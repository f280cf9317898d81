"""The runtime's extension points, each used here without the `actors` layer."""

import asyncio

import pytest
from msgspec import Struct

from sennit.adapters import SQLite
from sennit.runtime import Actor, Runtime
from sennit.runtime.lowlevel import (
    JournalStep,
    PersistentState,
    RecordUpdate,
    StepRecord,
    TurnExtension,
    call_on_turn,
    choose_once,
    get_journal_scope,
    open_keyed_run,
    require_current_turn,
)


async def test_interceptors_wrap_each_turn_outside_on_turn(rt):
    log = []

    async def log_turn(turn, call_next):
        log.append(f"before {turn.method_name}")
        result = await call_next(turn)
        log.append(f"after {turn.method_name}")
        return result

    class Doubler(Actor):
        __sennit_interceptors__ = (log_turn, call_on_turn)

        async def on_turn(self, handle):
            log.append("on_turn")
            return await super().on_turn(handle)

        def double(self, number):
            return 2 * number

    assert await rt.get(Doubler, "k").ask(Doubler.double, 21) == 42
    assert log == ["before double", "on_turn", "after double"]


async def test_extension_decides_which_turns_inherit_it(rt):
    class FollowsAsks(TurnExtension):
        def derive_extension(self, relation, index):
            return self if relation == "ask" else None

    has_extension = []

    class Node(Actor):
        async def record_extension(self):
            has_extension.append(require_current_turn().get_extension(FollowsAsks) is not None)

        async def send_to(self, other):
            require_current_turn().set_extension(FollowsAsks, FollowsAsks())
            await other.tell(Node.record_extension)
            await other.ask(Node.record_extension)

    await rt.get(Node, "a").ask(Node.send_to, rt.get(Node, "b"))
    assert has_extension == [False, True]


class NumberStep(JournalStep):
    record_type = StepRecord

    def encode_result(self, result):
        return StepRecord(result=result)

    def decode_result(self, record):
        return record.result

    async def restore_effects(self, record, error):
        pass


async def test_custom_step_and_choice_are_replayed(tmp_path):
    numbers = iter(range(1, 10))

    async def take_number():
        return next(numbers)

    class Job(Actor):
        async def run_steps(self):
            turn = require_current_turn()
            async with open_keyed_run(self.runtime.stored.leases, "job", turn):
                step = NumberStep(get_journal_scope(turn).allocate_child(), "number")
                step_result, choice = await step.run(take_number), choose_once(turn, "pick", int)
                if (chosen := await choice.load_recorded()) is None:
                    choice.record_value(chosen := next(numbers))
                return step_result, chosen

    for _ in range(2):
        async with Runtime(store=SQLite(tmp_path / "store.db")) as rt:
            assert await rt.get(Job, "k").ask(Job.run_steps) == (1, 2)
    assert next(numbers) == 3


class CounterCheckpoint(Struct):
    turn_id: str
    total: int

    def is_behind(self, other):
        return self.total < other.total


class CounterPersistence(PersistentState):
    checkpoint_type = CounterCheckpoint

    def __init__(self, actor):
        self.actor, self.stored_total = actor, 0

    def load_snapshot(self, snapshot):
        self.actor.total = self.stored_total = int(snapshot.state or 0)

    def discard_changes(self):
        self.actor.total = self.stored_total

    def get_update(self):
        return RecordUpdate([], str(self.actor.total), None)

    def has_changes(self, update):
        return self.has_visible_changes()

    def has_visible_changes(self):
        return self.actor.total != self.stored_total

    def mark_committed(self, update):
        self.stored_total = int(update.state)

    async def begin_attempt(self, scope):
        pass

    def create_checkpoint(self, turn_id):
        return CounterCheckpoint(turn_id, self.actor.total)

    def restore_checkpoint(self, checkpoint, *, is_final):
        self.actor.total = checkpoint.total

    is_transient = is_read_method = staticmethod(lambda _: False)
    create_suspension_error = staticmethod(lambda address, _: RuntimeError(address))
    export_record = staticmethod(lambda record: {"total": int(record.snapshot.state)})


class Counter(Actor):
    __sennit_persistence__ = CounterPersistence

    def add(self, amount: int) -> int:
        self.total += amount
        return self.total


async def test_plain_actor_becomes_durable_through_persistent_state(tmp_path):
    store = SQLite(tmp_path / "store.db")
    async with Runtime(store=store) as rt:
        await asyncio.gather(*(rt.get(Counter, "k").tell(Counter.add, n) for n in range(4)))
        assert await rt.get(Counter, "k").with_id("x").ask(Counter.add, 10) == 16

    async with Runtime(store=store) as rt:
        assert await rt.get(Counter, "k").with_id("x").ask(Counter.add, 10) == 16
        assert await rt.get(Counter, "k").ask(Counter.add, 1) == 17
        assert (await rt.stored.export(Counter, "k"))["total"] == 17


@pytest.mark.parametrize("name", ["_cell", "_handlers", "_on_turn", "storable"])
async def test_user_attribute_does_not_replace_runtime_state(rt, name):
    class Custom(Actor):
        async def set_attribute(self):
            setattr(self, name, None)
            setattr(type(self), name, None)

        async def get_key(self):
            return self.key

    await rt.get(Custom, "a").ask(Custom.set_attribute)
    assert [await rt.get(Custom, key).ask(Custom.get_key) for key in "ab"] == ["a", "b"]
