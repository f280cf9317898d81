"""Several runtimes on one store, and the faults that are injected into them."""

import asyncio
from contextvars import Context
from itertools import count
from random import Random

from sennit.adapters.testing.memory_store import MemoryConnection, MemoryDatabase, MemoryStore
from sennit.runtime import Runtime, StoreError

from .agents import NewAgent, OldAgent
from .scenarios import Delay, walk_steps

STORE_LATENCIES = (0, 0, 0.001, 0.005)
DELAYS = (0, 0.001, 0.01, 0.1)
RESTART_DELAY = 0.2


class Cluster:
    def __init__(self, scenario, history):
        self.scenario = scenario
        self.history = history
        self.random = Random(f"cluster {scenario.seed}")
        self.loop = asyncio.get_running_loop()
        self.database = MemoryDatabase()
        self.jobs = {job.id: job for job in scenario.jobs}
        self.steps = {
            step.label: step
            for job in scenario.jobs
            for step in walk_steps(job.program)
            if not isinstance(step, Delay)
        }
        self.processes = []
        """The processes that accept requests."""
        self.are_defects_fixed = False
        self.is_upgraded = False
        self.is_stopping = False
        self.token_numbers = count()
        self._process_numbers = count()
        self._commit_numbers = count(1)
        self._pending_faults = list(scenario.faults)
        self._fault_end_times = {}
        self._supervisors = []

    def start_processes(self):
        roles = [(version, True) for version in self.scenario.worker_versions]
        roles += [(2, False)] * self.scenario.has_client_process
        self._supervisors = [
            asyncio.create_task(self._supervise_process(*role), context=Context()) for role in roles
        ]

    async def choose_process(self, *, needs_new_version=False):
        while not (
            candidates := [p for p in self.processes if p.version == 2 or not needs_new_version]
        ):
            await asyncio.sleep(RESTART_DELAY)
        return self.random.choice(candidates)

    async def end_faults(self):
        """Inject no more faults, wait for the active ones to end, and finish the deploy."""
        self._pending_faults.clear()
        end_time = max(self._fault_end_times.values(), default=0)
        await asyncio.sleep(end_time - self.loop.time() + 0.01)
        self.is_upgraded = True
        for process in [process for process in self.processes if process.version == 1]:
            process.stop()

    async def aclose(self):
        self.is_stopping = True
        for process in list(self.processes):
            process.crash()
        await asyncio.gather(*self._supervisors)
        self.database.close()

    def is_active(self, fault_kind, process=None):
        return self.get_end_time(fault_kind, process) > self.loop.time()

    def get_end_time(self, fault_kind, process=None):
        return self._fault_end_times.get((fault_kind, process), 0)

    def inject_faults(self, process):
        """Begin the faults that are due at the commit that `process` has just made."""
        commit_index = next(self._commit_numbers)
        self.history.record_event("commit", process.name, commit_index)
        faults = [fault for fault in self._pending_faults if fault.commit_index == commit_index]
        for fault in faults:
            self._begin_fault(fault, process)
        if any(fault.kind in ("crash", "lost_acknowledgement") for fault in faults):
            raise StoreError("The connection was lost, and the commit's outcome is unknown.")

    def _begin_fault(self, fault, process):
        self.history.record_event("fault", fault.kind, (process.name, round(fault.duration, 4)))
        is_local = fault.kind in ("process_stall", "late_acknowledgement")
        scope = fault.kind, process if is_local else None
        self._fault_end_times[scope] = max(
            self.get_end_time(*scope), self.loop.time() + fault.duration
        )
        match fault.kind:
            case "crash":
                process.crash()
            case "restart":
                process.stop()
            case "rollback":
                self._schedule_rollback(fault.duration)

    def _schedule_rollback(self, delay):
        """Fail over, after `delay`, to a standby that has replicated nothing from now on."""
        sqlite = self.database.sqlite
        snapshot, first_lost_index = sqlite.serialize(), len(self.history.events)

        def restore_snapshot():
            sqlite.deserialize(snapshot)
            states = str(sqlite.execute("SELECT state FROM sennit_actors").fetchall())
            for job_id in self.jobs:
                if self.history.list_events("sent", job_id) and f"{job_id}.end" not in states:
                    self.history.record_event("unreplicated", job_id, first_lost_index)

        self.loop.call_later(delay, restore_snapshot)

    async def _supervise_process(self, version, is_worker):
        while not self.is_stopping:
            name = f"process{next(self._process_numbers)}"
            await Process(self, name, 2 if self.is_upgraded else version, is_worker).run()
            if not self.is_stopping:
                await asyncio.sleep(RESTART_DELAY)


class Process:
    """A runtime. After a crash it writes nothing, and nothing that it does is recorded."""

    def __init__(self, cluster, name, version, is_worker):
        self.cluster = cluster
        self.name = name
        self.version = version
        self.agent_class = NewAgent if version == 2 else OldAgent
        self.has_crashed = False
        self.connection = FaultyConnection(self)
        store = MemoryStore(self.connection, **cluster.scenario.store_options)
        self.runtime = Runtime(store=store, worker=is_worker)
        self.runtime.register(self.agent_class, lambda: self.agent_class(self))
        self._is_worker = is_worker
        self._exit_requested = asyncio.Event()

    async def run(self):
        async with self.runtime:
            self.record_event("process_started", self.name, (self.version, self._is_worker))
            self.cluster.processes.append(self)
            await self._exit_requested.wait()
            if self.has_crashed:
                await self.runtime.aclose(0)

    def stop(self):
        if not self._exit_requested.is_set():
            self.record_event("process_stopped", self.name)
            self._exit_requested.set()
            self.cluster.processes.remove(self)

    def crash(self):
        self.record_event("process_crashed", self.name)
        self.has_crashed, self.connection.is_open = True, False
        self.stop()

    def record_event(self, kind, subject, value=None):
        if not self.has_crashed:
            self.cluster.history.record_event(kind, subject, value)

    def create_token(self, prefix):
        return f"{prefix}#{next(self.cluster.token_numbers)}"

    async def sleep_randomly(self):
        await asyncio.sleep(self.cluster.random.choice(DELAYS))


class FaultyConnection(MemoryConnection):
    """Like a pool of connections, it may run concurrent transactions in any order."""

    def __init__(self, process):
        super().__init__(process.cluster.database)
        self.process = process
        self.cluster = process.cluster

    def schedule_transaction(self, transaction, future, *, write):
        cluster = self.cluster

        def run_unless_stalled():
            stall_end_time = max(
                cluster.get_end_time("store_stall"),
                cluster.get_end_time("process_stall", self.process),
            )
            if self.is_open and stall_end_time > cluster.loop.time() + 1e-6:
                cluster.loop.call_at(stall_end_time, run_unless_stalled)
            elif write:
                self.commit_transaction(transaction, future)
            else:
                self.complete_future(transaction, future, write=False)

        if latency := cluster.random.choice(STORE_LATENCIES):
            cluster.loop.call_later(latency, run_unless_stalled)
        else:
            cluster.loop.call_soon(run_unless_stalled)

    def commit_transaction(self, transaction, future):
        """Commit now, and acknowledge once the adapter would have looked up a lost response."""
        outcome = asyncio.Future()
        self.complete_future(transaction, outcome, write=True)
        if error := outcome.exception():
            future.set_exception(error)
        elif self.cluster.is_active("late_acknowledgement", self.process):
            end_time = self.cluster.get_end_time("late_acknowledgement", self.process)
            self.cluster.loop.call_at(end_time, future.set_result, outcome.result())
        else:
            future.set_result(outcome.result())

    def run_transaction(self, transaction, *, write):
        if self.cluster.is_active("store_error"):
            raise StoreError("The store is unavailable.")
        result = super().run_transaction(transaction, write=write)
        if write:
            self.cluster.inject_faults(self.process)
        return result
