"""Entry points of the subprocesses that tests kill or run concurrently."""

import asyncio
import itertools
import os
import random
import signal
from dataclasses import dataclass

from sennit.actors import L
from sennit.runtime import Runtime
from sennit.runtime.lowlevel import Store

from .harness import Shop

KEYS = "abcd"


def kill_current_process():
    os.kill(os.getpid(), signal.SIGKILL)


@dataclass(frozen=True)
class CrashingStore(Store):
    """Sends SIGKILL at index `crash_point`, counting one point before and one after each write."""

    inner: Store
    crash_point: int

    async def connect(self, prepare):
        connection, crash_points = await self.inner.connect(prepare), itertools.count()
        submit = connection.submit

        def advance_crash_point(*_):
            if next(crash_points) == self.crash_point:
                kill_current_process()

        def submit_with_crash_points(transaction, *, write):
            if not write:
                return submit(transaction, write=False)
            advance_crash_point()
            future = submit(transaction, write=True)
            future.add_done_callback(advance_crash_point)
            return future

        connection.submit = submit_with_crash_points
        return connection


@dataclass(frozen=True)
class CrashingMigrationStore(Store):
    """Sends SIGKILL once `statement_count` statements of the migration have been executed."""

    inner: Store
    statement_count: int

    async def connect(self, prepare):
        def prepare_until_crash(table_names):
            migration, rows = prepare(table_names), None
            for _ in range(self.statement_count):
                rows = yield migration.send(rows)
            kill_current_process()

        return await self.inner.connect(prepare_until_crash)


async def crash_during_migration(store, statement_count):
    async with Runtime(store=CrashingMigrationStore(store, statement_count)):
        pass


async def crash_at_write(harness, crash_point, text, with_id):
    harness.store = CrashingStore(harness.store, crash_point)
    async with harness.open_runtime() as rt:
        ref = rt.get(Shop, str(crash_point))
        await (ref.with_id("x") if with_id else ref).ask(Shop.chat, text)


async def crash_before_first_token(harness, should_tell):
    async with harness.open_runtime() as rt:
        harness.block_step("model hello")
        if should_tell:
            await rt.get(Shop, "k").tell(Shop.chat, "hello")
        # The ask activates the agent without waiting for inbox recovery.
        read_task = asyncio.create_task(rt.get(Shop, "k").ask(Shop.messages))
        await harness.wait_for_step("model hello")
        assert not read_task.done()
        kill_current_process()


async def run_turns(harness, name, turn_count):
    async with harness.open_runtime() as rt:
        for turn_index in range(turn_count):
            await rt.get(Shop, "k").ask(Shop.count_and_chat, f"{name}{turn_index}")


async def generate_load(harness, name):
    """Send asks, tells and asks with IDs, and execute keyed runs, until the process is killed."""
    choose = random.Random(name).choice

    async def send_messages(index):
        for turn_index in itertools.count():
            ref, order = rt.get(Shop, choose(KEYS)), f"{name}-{index}-{turn_index}"
            send_mode, text = choose(["ask", "id", "tell"]), choose([order, f"charge {order}"])
            send = {"ask": ref.ask, "id": ref.with_id(order).ask, "tell": ref.tell}[send_mode]
            await send(Shop.chat, text)
            harness.log_line(f"acknowledged {send_mode} {text}")

    async def process_item(run_index, index):
        await L.user(f"item {run_index}.{index}")
        harness.log_line(f"got {await L.assistant()}")

    async def run_batch(run_index):
        async for _ in L.each((process_item(run_index, index) for index in range(30)), limit=4):
            pass

    async def run_batches():
        for run_index in itertools.count(len(set(harness.read_log("finished")))):
            await L.run(run_batch(run_index), model=harness.model, key=str(run_index))
            harness.log_line(f"finished {run_index}")

    async with harness.open_runtime() as rt:
        harness.log_line(f"started {name}")
        await asyncio.gather(run_batches(), *map(send_messages, range(4)))
