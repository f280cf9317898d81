"""A cluster without a store. The tests share one runtime, which the last test closes."""

import asyncio
import os
import signal
import threading

import pytest

from sennit.actors import Agent, BudgetExceeded, L, Price
from sennit.adapters import OpenAIChat, RayRuntime, WorkerLost
from sennit.adapters.testing import FakeProvider, Scripted
from sennit.runtime import Actor, ActorStopped, SennitError, TurnFailed, interleaved

pytestmark = pytest.mark.ray

EVENTS = []


@pytest.fixture(scope="module")
async def rt(ray_cluster):
    async with RayRuntime(workers=2, on_event=EVENTS.append) as runtime:
        yield runtime


class Counter(Actor):
    total = 0

    def increment(self):
        self.total += 1
        return self.total

    async def run_function(self, function):
        return await function(self)

    @interleaved
    def get_pid(self):
        return os.getpid()


class ModelCaller(Agent):
    async def call_model(self, model):
        return await L.run(self.chat("hi"), model=model)


async def ask_all(refs, method, *args):
    return await asyncio.gather(*(ref.ask(method, *args) for ref in refs), return_exceptions=True)


async def test_keys_are_distributed_over_workers_on_both_nodes(rt, key):
    pids = await ask_all([rt.get(Counter, f"{key}{n}") for n in range(1000)], Counter.get_pid)
    assert len({worker.node for worker in rt.workers}) == 2
    assert all(400 < pids.count(worker.pid) < 600 for worker in rt.workers)


async def test_unpicklable_value_raises_error_and_actor_stays_usable(rt, key):
    async def create_lock(_):
        return threading.Lock()

    async def raise_unpicklable_error(_):
        error = KeyError("lost")
        error.lock = threading.Lock()
        raise error

    ref = rt.get(Counter, key)
    for argument in (threading.Lock(), create_lock):
        with pytest.raises(TypeError, match="cannot be sent to another process"):
            await ref.ask(Counter.run_function, argument)
    with pytest.raises(KeyError, match="lost") as raised:
        await ref.ask(Counter.run_function, raise_unpicklable_error)
    assert "in raise_unpicklable_error" in str(raised.value.__cause__)
    assert await ref.ask(Counter.increment) == 1


async def test_error_names_module_missing_on_worker(rt, key, tmp_path, monkeypatch):
    (tmp_path / "driver_only.py").write_text("def do_nothing(_): pass")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(SennitError, match=r"'driver_only'.*Install it on every node"):
        await rt.get(Counter, key).ask(Counter.run_function, __import__("driver_only").do_nothing)


async def test_remote_ref_cannot_be_watched(rt, key):
    async def watch_remote_ref(self):
        self.watch(self.runtime.get(Counter, "other"), Counter.increment)

    with pytest.raises(SennitError, match="cannot be watched"):
        await rt.get(Counter, key).ask(Counter.run_function, watch_remote_ref)


async def test_repeated_asks_to_stopped_actor_yield_to_event_loop(rt, key):
    ref = rt.get(Counter, key)
    await ref.stop()
    other_task = asyncio.create_task(asyncio.sleep(0))
    for _ in range(100):
        with pytest.raises(ActorStopped):
            await ref.ask(Counter.increment)
    assert other_task.done()


async def test_failed_tell_reaches_driver_observer_and_log(rt, key, caplog):
    ref = rt.get(Counter, key)
    await ref.tell(Counter.run_function, lambda _: 1 / 0)
    await ref.ask(Counter.increment)
    [failure_event] = [
        event for event in EVENTS if isinstance(event, TurnFailed) and event.actor == ref.address
    ]
    assert type(failure_event.error) is ZeroDivisionError
    assert f"turn failed actor={ref.address!r}" in caplog.text


async def test_concurrency_limit_applies_to_all_workers(rt, key):
    refs = [rt.get(ModelCaller, f"{key}{n}") for n in range(30)]
    async with FakeProvider("Ok", repeat=True, delay=0.05) as provider:
        model = OpenAIChat("m", base_url=provider.url, concurrency=3)
        assert await ask_all(refs, ModelCaller.call_model, model) == ["Ok"] * 30
    assert provider.peak == 3


async def test_request_rate_limit_applies_to_all_workers(rt, key):
    async with FakeProvider("Ok", repeat=True) as provider:
        model = OpenAIChat("m", base_url=provider.url, requests_per_minute=5)
        refs = [rt.get(ModelCaller, f"{key}{n}") for n in range(20)]
        ask_tasks = [asyncio.create_task(ref.ask(ModelCaller.call_model, model)) for ref in refs]
        while sum(ask.done() for ask in ask_tasks) < 5:
            await asyncio.sleep(0.01)
        _, pending_tasks = await asyncio.wait(ask_tasks, timeout=0.3)
        for ask in pending_tasks:
            ask.cancel()
        await asyncio.wait(ask_tasks)
    assert (provider.count, len(pending_tasks)) == (5, 15)


async def test_usd_budget_rejects_model_without_price(rt, key):
    async def ask_under_budget(**limit):
        await L.budget(**limit)
        return await rt.get(ModelCaller, key).ask(ModelCaller.call_model, Scripted("Ok"))

    assert await L.run(ask_under_budget(tokens=10_000)) == "Ok"
    with pytest.raises(BudgetExceeded, match="no price"):
        await L.run(ask_under_budget(usd=1))


async def test_actors_of_dead_worker_raise_worker_lost_until_stopped(rt, key):
    async def kill_process(_request):
        os.kill(os.getpid(), signal.SIGKILL)

    async def ask_under_budget(ref):
        budget = await L.budget(usd=1)
        with pytest.raises(WorkerLost, match="has died"):
            await ref.ask(ModelCaller.call_model, Scripted(kill_process, price=Price(0, 100)))
        return budget.spent_usd

    refs = [rt.get(Counter, f"{key}{n}") for n in range(40)]
    await ask_all(refs, Counter.increment)
    pids, initial_pids = await ask_all(refs, Counter.get_pid), {worker.pid for worker in rt.workers}
    # The lost call is charged at its maximum cost.
    assert await L.run(ask_under_budget(rt.get(ModelCaller, key))) == pytest.approx(0.4096)
    outcomes = await ask_all(refs, Counter.increment)
    [dead_pid] = initial_pids - {worker.pid for worker in rt.workers}
    expected = [pid == dead_pid or 2 for pid in pids]
    assert [type(outcome) is WorkerLost or outcome for outcome in outcomes] == expected

    new_refs = [rt.get(Counter, f"{key}+{n}") for n in range(40)]
    assert await ask_all(new_refs, Counter.increment) == [1] * 40
    lost_ref = refs[pids.index(dead_pid)]
    await lost_ref.stop()
    assert await rt.get(Counter, lost_ref.key).ask(Counter.increment) == 1


async def test_added_worker_gets_new_keys_and_existing_actors_keep_state(rt, key):
    class PresetCounter(Counter):
        pass

    def create_counter():
        counter = PresetCounter()
        counter.total = 10
        return counter

    rt.register(PresetCounter, create_counter)
    old_refs = [rt.get(PresetCounter, f"{key}{n}") for n in range(60)]
    await ask_all(old_refs, Counter.increment)
    await rt.add_workers(1)
    new_refs = [rt.get(PresetCounter, f"{key}+{n}") for n in range(60)]
    assert (
        await ask_all(old_refs * 3 + new_refs, Counter.increment)
        == [12] * 60 + [13] * 60 + [14] * 60 + [11] * 60
    )
    assert rt.workers[-1].pid in await ask_all(new_refs, Counter.get_pid)


async def test_close_waits_for_pending_messages_and_terminates_workers(rt, key, tmp_path):
    async def write_marker(_):
        await asyncio.sleep(0.1)
        (tmp_path / "done").touch()

    async def forward_message(self):
        await asyncio.sleep(0.1)
        await self.runtime.get(Counter, key + "next").tell(Counter.run_function, write_marker)

    workers = rt.workers
    await rt.get(Counter, key).tell(Counter.run_function, forward_message)
    await rt.aclose()
    assert (tmp_path / "done").exists()
    while any(os.path.exists(f"/proc/{worker.pid}") for worker in workers):
        await asyncio.sleep(0.01)
