"""The stored agent under test, and a harness whose log of executed steps survives SIGKILL."""

import asyncio
from collections import defaultdict
from contextlib import asynccontextmanager
from dataclasses import replace

import msgspec
import pytest

from sennit.actors import Agent, L, Price, tool
from sennit.adapters.testing import Scripted, calls, parallel
from sennit.runtime import Runtime, interleaved

TOOL_NAMES = "charge", "ship", "refund"

sqlite_only = pytest.mark.parametrize("store", ["sqlite"], indirect=True)
postgres_only = pytest.mark.parametrize("store", ["postgres"], indirect=True)


class StorageHarness:
    """Logs each model call and tool call as a named step that a test can block or fail."""

    def __init__(self, store, log_path):
        self.store = store
        self._log_path = log_path
        self._resume_events = {}
        self._failures = {}
        self._reached_events = defaultdict(asyncio.Event)
        self.model = Scripted(self._generate_reply, record=False, price=Price(1, 1))
        log_path.touch()

    def __reduce__(self):
        return StorageHarness, (self.store, self._log_path)

    @asynccontextmanager
    async def open_runtime(self, *classes, on_event=None, **options):
        """Open a runtime with `stop_timeout=0`, so that exiting interrupts its running turns."""
        runtime = Runtime(store=replace(self.store, **options), on_event=on_event, stop_timeout=0)
        for cls in classes or [Shop]:
            runtime.register(cls, lambda cls=cls: cls(self))
        async with runtime:
            yield runtime

    @asynccontextmanager
    async def open_default_runtime(self, cls=None, **runtime_options):
        """Open a runtime with the default `stop_timeout`, and pass it `runtime_options`."""
        runtime, cls = Runtime(store=self.store, **runtime_options), cls or Shop
        runtime.register(cls, lambda: cls(self))
        async with runtime:
            yield runtime

    def log_line(self, line):
        with self._log_path.open("a", errors="replace") as file:
            file.write(f"{line}\n")

    def read_log(self, prefix=""):
        return [line for line in self._log_path.read_text().splitlines() if line.startswith(prefix)]

    async def run_step(self, name):
        self.log_line(name)
        self._reached_events[name].set()
        if name in self._failures:
            raise self._failures.pop(name)
        if name in self._resume_events:
            await self._resume_events.pop(name).wait()

    def block_step(self, name):
        """Block the next run of step `name` until the returned event is set."""
        self._reached_events.pop(name, None)
        self._resume_events[name] = asyncio.Event()
        return self._resume_events[name]

    def inject_failure(self, name, error):
        self._failures[name] = error

    async def wait_for_step(self, name):
        await asyncio.wait_for(self._reached_events[name].wait(), 10)

    async def run_until_step(self, awaitable, step_name):
        """Run `awaitable` in a task, and return the task once it is blocked at `step_name`."""
        self.block_step(step_name)
        task = asyncio.ensure_future(awaitable)
        task.add_done_callback(lambda _: task.cancelled() or task.exception())
        await self.wait_for_step(step_name)
        return task

    async def cancel_at_step(self, awaitable, step_name):
        await cancel_task(await self.run_until_step(awaitable, step_name))

    async def _generate_reply(self, request):
        """Echo the last message, or return one tool call per order in "charge a, refund b"."""
        last_message = request.conversation.last
        await self.run_step(f"model {last_message.text}")
        if last_message.role == "user" and last_message.text.startswith(TOOL_NAMES):
            orders = [order.split() for order in last_message.text.split(", ")]
            return parallel(*(calls(name, order=order) for name, order in orders))
        return f"re {last_message.text}"


class Account(msgspec.Struct):
    charges: int = 0


class Shop(Agent):
    stored_name = "shop"
    system = "Sell."
    state: Account

    def __init__(self, harness):
        self.harness = harness
        self.model = harness.model

    @tool
    async def charge(self, order: str):
        await self.harness.run_step(f"charge {order}")
        self.state.charges += 1
        return f"charged {order}"

    @tool(idempotent=True)
    async def ship(self, order: str):
        self.harness.log_line(f"key {order} {await L.idempotency_key()}")
        await self.harness.run_step(f"ship {order}")
        return f"shipped {order}"

    @tool(approval=True)
    async def refund(self, order: str):
        await self.harness.run_step(f"refund {order}")
        return f"refunded {order}"

    async def count_and_chat(self, text: str) -> int:
        message_count = len(await L.messages())
        await self.chat(f"{text} saw {message_count}")
        return message_count

    def get_charge_count(self) -> int:
        return self.state.charges

    @interleaved
    async def peek_counts(self):
        return self.state.charges, len(await L.messages())


async def get_texts(ref):
    """Return the non-empty message texts that follow the system prompt."""
    return [message.text for message in (await ref.ask(Agent.messages))[1:] if message.text]


async def cancel_task(task):
    task.cancel()
    await asyncio.wait([task])
    assert task.cancelled()


async def wait_until(predicate):
    """Poll `predicate` until it returns a truthy value, and return that value."""
    async with asyncio.timeout(15):
        while not (result := await predicate()):
            await asyncio.sleep(0.01)
    return result


async def get_inbox_statuses(rt, key="k", cls=Shop):
    return [(row["status"], row["error"]) for row in (await rt.stored.export(cls, key))["mail"]]


async def wait_until_inbox_drained(rt, key="k", cls=Shop):
    """Wait until no inbox row has status "ready", without sending the agent a message."""

    async def is_drained():
        return all(status != "ready" for status, _ in await get_inbox_statuses(rt, key, cls))

    await wait_until(is_drained)


async def tell_until_suspended(rt, cls, method, *args):
    """Send a tell to the agent "k", and return its approvals once the turn is suspended."""
    await rt.get(cls, "k").tell(method, *args)
    await wait_until_inbox_drained(rt, cls=cls)
    return await rt.get(cls, "k").ask(Agent.approvals)


async def run_with_restarts(harness, cls, method, *args):
    """Send a tell, grant each approval in a new runtime, and return the agent's export."""
    async with harness.open_runtime(cls) as rt:
        approvals = await tell_until_suspended(rt, cls, method, *args)
        assert approvals, await get_inbox_statuses(rt, cls=cls)
    while approvals:
        async with harness.open_runtime(cls) as rt:
            await rt.get(cls, "k").ask(Agent.approve, approvals[0].id)
            await wait_until_inbox_drained(rt, cls=cls)
            granted, approvals = approvals[0], await rt.get(cls, "k").ask(Agent.approvals)
            assert granted not in approvals
            export = await rt.stored.export(cls, "k")
    assert export["mail"] == []
    return export


def run_async(function, *args):
    asyncio.run(function(*args))
