"""A cluster on PostgreSQL, while workers are added and workers and nodes die."""

import asyncio
import itertools
import os
import signal
import time
from contextvars import ContextVar

import asyncpg
import msgspec
import pytest

from sennit.actors import Agent, L
from sennit.adapters import Postgres, RayRuntime, SQLite, WorkerLost
from sennit.adapters.testing import Scripted
from sennit.runtime import Runtime, SennitError, interleaved

pytestmark = pytest.mark.ray


@pytest.fixture(scope="module")
async def rt(ray_cluster, postgres_server):
    store = Postgres(postgres_server.create_database())
    async with RayRuntime(workers=2, store=store) as runtime:
        yield runtime


class TextLog(msgspec.Struct):
    texts: list[str] = []


class Recorder(Agent):
    model = Scripted("ok", repeat=True, delay=0.02, record=False)
    state: TextLog

    async def record_text(self, text: str, replica_key: str | None = None) -> int:
        self.state.texts.append(text)
        await self.chat(text)
        if replica_key is not None:
            await self.runtime.get(Recorder, replica_key).ask(Recorder.record_text, text)
        return len(self.state.texts)

    async def wait_for_file(self, path: str, unused_argument: object = None) -> str:
        await self.say("waiting")
        while not os.path.exists(path):
            await asyncio.sleep(0.01)
        await L.user("waited")
        return "waited"

    @interleaved
    def get_pid(self) -> int:
        return os.getpid()


async def get_user_texts(ref):
    return [message.text for message in await ref.ask(Agent.messages) if message.role == "user"]


async def get_pids(refs):
    return await asyncio.gather(*(ref.ask(Recorder.get_pid) for ref in refs))


class LoadGenerator:
    """Sends consecutive numbers to each agent by tell and ask. Each forwards them to a replica."""

    def __init__(self, rt, key, agent_count):
        self.refs = [rt.get(Recorder, f"{key}{n}") for n in range(agent_count)]
        self.replicas = [rt.get(Recorder, f"{ref.key}-copy") for ref in self.refs]
        self.acknowledged_counts = dict.fromkeys(self.refs, 0)
        self._is_running = True
        self._senders = asyncio.gather(
            *map(self._send_messages, self.refs, self.replicas, strict=True)
        )

    async def _send_messages(self, ref, replica):
        for n in itertools.count(1, 2):
            await ref.tell(Recorder.record_text, str(n), replica.key)
            assert await ref.ask(Recorder.record_text, str(n + 1), replica.key) == n + 1
            self.acknowledged_counts[ref] = n + 1
            if not self._is_running:
                return

    async def wait_for_progress(self):
        initial_counts = dict(self.acknowledged_counts)
        while any(self.acknowledged_counts[ref] == count for ref, count in initial_counts.items()):
            if (await asyncio.wait([self._senders], timeout=0.01))[0]:
                self._senders.result()

    async def stop_and_verify(self):
        self._is_running = False
        await self._senders
        for ref, replica in zip(self.refs, self.replicas, strict=True):
            expected = [str(n + 1) for n in range(self.acknowledged_counts[ref])]
            assert await get_user_texts(ref) == await get_user_texts(replica) == expected


async def test_sqlite_is_rejected_for_worker_on_another_host(rt, tmp_path, monkeypatch):
    monkeypatch.setattr("socket.gethostname", lambda: "other-host")
    with pytest.raises(SennitError, match="cannot share a SQLite file"):
        async with RayRuntime(workers=1, store=SQLite(tmp_path / "agents.db")):
            pass


async def test_only_explicit_message_id_is_retained(rt, key):
    ref = rt.get(Recorder, key)
    await ref.tell(Recorder.record_text, "told")
    await ref.ask(Recorder.record_text, "asked")
    results = [await ref.with_id("explicit").ask(Recorder.record_text, "once") for _ in range(2)]
    assert results == [3, 3]
    database = await asyncpg.connect(rt.store.dsn)
    while [id for (id,) in await database.fetch("SELECT id FROM sennit_inbox")] != ["explicit"]:
        await asyncio.sleep(0.05)
    await database.close()
    assert await ref.with_id("explicit").ask(Recorder.record_text, "once") == 3


tenant_id = ContextVar("tenant_id", default="none")


class TenantReader(Agent):
    context_variables = (tenant_id,)

    def get_tenant(self) -> str:
        return tenant_id.get()


async def test_declared_context_variable_reaches_the_worker(rt, key):
    ref = rt.get(TenantReader, key)
    with tenant_id.set("acme"):
        assert await ref.ask(TenantReader.get_tenant) == "acme"
    assert await ref.ask(TenantReader.get_tenant) == "none"


async def test_message_is_recovered_when_only_driver_has_its_class(rt, key):
    driver_pid = os.getpid()

    class DriverOnly(Agent):
        async def finish_on_worker(self) -> None:
            if os.getpid() == driver_pid:
                await asyncio.Event().wait()
            await L.user("recovered")

    async with Runtime(store=rt.store, stop_timeout=0) as local_runtime:
        await local_runtime.get(DriverOnly, key).tell(DriverOnly.finish_on_worker)
    async with asyncio.timeout(30):
        while not (await rt.stored.export(DriverOnly, key))["messages"]:
            await asyncio.sleep(0.05)
    assert await get_user_texts(rt.get(DriverOnly, key)) == ["recovered"]


async def test_worker_death_fails_unrepeatable_messages_and_resumes_others(rt, key, tmp_path):
    path, refs = str(tmp_path / "release"), [rt.get(Recorder, f"{key}{n}") for n in range(40)]
    pid = rt.workers[0].pid
    tell_target, stream_target, ask_target = [
        ref for ref, ref_pid in zip(refs, await get_pids(refs), strict=True) if ref_pid == pid
    ][:3]
    await tell_target.tell(Recorder.wait_for_file, path)
    unstorable_ask = asyncio.create_task(ask_target.ask(Recorder.wait_for_file, path, lambda: None))
    async with stream_target.stream(Recorder.wait_for_file, path) as reply:
        assert await anext(reply) == "waiting"
        os.kill(pid, signal.SIGKILL)
        with pytest.raises(WorkerLost, match="its text may differ"):
            await anext(reply)
    with pytest.raises(WorkerLost, match="may have run"):
        await unstorable_ask
    (tmp_path / "release").touch()
    # Recovery must resume the turn, because no further message is sent to this agent.
    while not (await rt.stored.export(Recorder, tell_target.key))["messages"]:
        await asyncio.sleep(0.05)
    texts = [await get_user_texts(ref) for ref in (tell_target, stream_target, ask_target)]
    assert texts == [["waited"], ["waited"], []]


async def test_worker_added_under_load_gets_its_share_and_no_other_key_moves(rt, key):
    idle_refs = [rt.get(Recorder, f"{key}+{n}") for n in range(150)]
    old_pids, load = await get_pids(idle_refs), LoadGenerator(rt, key, 8)
    await load.wait_for_progress()
    await rt.add_workers(1)
    await load.wait_for_progress()
    await load.stop_and_verify()
    moved_pids = [
        new_pid
        for old_pid, new_pid in zip(old_pids, await get_pids(idle_refs), strict=True)
        if new_pid != old_pid
    ]
    assert set(moved_pids) == {rt.workers[-1].pid}
    assert 25 < len(moved_pids) < 75


async def test_node_death_under_load_loses_and_duplicates_no_message(rt, ray_cluster, key):
    [node] = ray_cluster.worker_nodes
    node_pids = [worker.pid for worker in rt.workers if worker.node == node.node_id]
    load, worker_count = LoadGenerator(rt, key, 32), len(rt.workers)
    assert set(await get_pids(load.refs)) > set(node_pids) != set()
    await load.wait_for_progress()

    kill_time = time.monotonic()
    await asyncio.to_thread(ray_cluster.remove_node, node, allow_graceful=False)
    while any(worker.pid in node_pids for worker in rt.workers):
        await asyncio.sleep(0.01)
    detection_time = time.monotonic()
    while len(rt.workers) < worker_count:
        await asyncio.sleep(0.01)
    replacement_time = time.monotonic()
    await load.wait_for_progress()
    event_times = {
        "detected": detection_time,
        "replaced": replacement_time,
        "recovered": time.monotonic(),
    }
    print({name: f"{event_time - kill_time:.1f} s" for name, event_time in event_times.items()})

    await load.stop_and_verify()
    assert [worker.node for worker in rt.workers] == [ray_cluster.head_node.node_id] * worker_count
