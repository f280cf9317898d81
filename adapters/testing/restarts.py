"""Checking that an agent's turn has the same outcome wherever its process is restarted."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import closing, suppress
from contextvars import ContextVar
from itertools import count
from typing import Any, Concatenate, override

from sennit.actors import Agent, ApprovalRequested, ToolEnded
from sennit.runtime import Event, Ref, Runtime, StoreError
from sennit.runtime.lowlevel import TransactionFactory

from .memory_store import MemoryConnection, MemoryDatabase, MemoryStore

type _Outcome = dict[str, Any]

_KEY = _MESSAGE_ID = "check_restarts"
_LEASE = 3600.0
"""So long that it is never renewed, and so each commit is a step of the turn."""

_current_connection: ContextVar[_CrashingConnection] = ContextVar("sennit.testing.connection")


async def check_restarts[A: Agent, **P](
    factory: Callable[[], A],
    method: Callable[Concatenate[A, P], object],
    /,
    *args: P.args,
    **kwargs: P.kwargs,
) -> None:
    """Check that a restart at any step of a turn does not change its outcome.

    The turn runs on a new agent in an in-memory store: first uninterrupted, then once for each of
    its commits, with a crash after that commit. Every approval is granted. A run in which the crash
    leaves a tool's outcome unknown is not compared.

    Args:
        factory: The agent class, or a function that returns an instance. It is called again after
            each restart, so the model's response must depend only on the request.
        method: The method to call.
        *args: Its positional arguments.
        **kwargs: Its keyword arguments.

    Raises:
        AssertionError: The result, messages, state or usage differ. The message lists each
            difference.
        Exception: Whatever the uninterrupted turn raised.
    """

    async def run_turn(crash_step: int | None) -> _Run:
        run = _Run(factory, lambda ref: ref.ask(method, *args, **kwargs))
        await run.execute(crash_step)
        return run

    logging.getLogger("sennit").addFilter(_is_from_live_process)
    expected = (await run_turn(None)).outcome
    if isinstance(expected["result"], Exception):
        raise expected["result"]
    if differences := _list_differences(expected, (await run_turn(None)).outcome):
        raise AssertionError("\n".join(["Two uninterrupted runs differ:", *differences]))
    for step in count(1):
        if not (run := await run_turn(step)).has_crashed:
            break
        if not run.has_unknown_outcome and (lines := _list_differences(expected, run.outcome)):
            differences += [f"After a restart at step {step}:", *lines]
    if differences:
        raise AssertionError("\n".join(differences))


class _CrashingConnection(MemoryConnection):
    """Closes after a number of commits, without acknowledging the last."""

    def __init__(self, database: MemoryDatabase, commit_limit: int | None) -> None:
        super().__init__(database)
        self.crashed = asyncio.Event()
        self._commit_limit = commit_limit
        self._commit_count = 0

    @override
    def run_transaction[T](self, transaction: TransactionFactory[T], *, write: bool) -> T:
        result = super().run_transaction(transaction, write=write)
        self._commit_count += write
        if self._commit_count == self._commit_limit:
            self.is_open = False
            self.crashed.set()
            raise StoreError("`check_restarts` simulated a crash.")
        return result


class _Run:
    """One execution of the turn, in a store of its own."""

    def __init__(self, factory: Callable[[], Agent], ask: Callable[[Ref[Any]], Any]) -> None:
        self.outcome: _Outcome = {}
        self.has_crashed = False
        self.has_unknown_outcome = False
        self._factory = factory
        self._class = type(factory())
        self._ask = ask
        self._approval_requested = asyncio.Event()

    async def execute(self, crash_step: int | None) -> None:
        with closing(MemoryDatabase()) as database:
            await self._run_process(_CrashingConnection(database, crash_step))
            if self.has_crashed:
                database.clock_offset += 2 * _LEASE
                await self._run_process(_CrashingConnection(database, None))

    async def _run_process(self, connection: _CrashingConnection) -> None:
        store = MemoryStore(connection, lease=_LEASE)
        runtime = Runtime(store=store, on_event=self._observe_event, stop_timeout=0)
        runtime.register(self._class, self._factory)
        with _current_connection.set(connection):
            async with runtime:
                first = await _wait_for_first(connection.crashed.wait(), self._get_outcome(runtime))
                if connection.crashed.is_set():
                    self.has_crashed = True
                else:
                    self.outcome = first.result()

    async def _get_outcome(self, runtime: Runtime) -> _Outcome:
        ref = runtime.get(self._class, _KEY)
        first = await _wait_for_first(
            self._ask(ref.with_id(_MESSAGE_ID)), self._grant_approvals(ref)
        )
        outcome = {"result": first.exception() or first.result()}
        with suppress(LookupError):  # The turn failed before anything was stored.
            export = await runtime.stored.export(self._class, _KEY)
            outcome["messages"] = [_remove_call_ids(message) for message in export["messages"]]
            outcome |= {"state": export["state"], "usage": export["usage"]}
        return outcome

    async def _grant_approvals(self, ref: Ref[Agent]) -> None:
        while True:
            self._approval_requested.clear()
            for approval in await ref.ask(Agent.approvals):
                await ref.ask(Agent.approve, approval.id)
            await self._approval_requested.wait()

    def _observe_event(self, event: Event) -> None:
        if isinstance(event, ApprovalRequested):
            self._approval_requested.set()
        elif isinstance(event, ToolEnded) and event.result.is_error:
            self.has_unknown_outcome |= event.result.text.endswith("Its outcome is unknown.")


async def _wait_for_first(*awaitables: Awaitable[Any]) -> asyncio.Future[Any]:
    """Return the task of the first awaitable that ends, once the others have been cancelled."""
    tasks = [asyncio.ensure_future(awaitable) for awaitable in awaitables]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return next(task for task in tasks if task.done())
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


def _is_from_live_process(_record: logging.LogRecord) -> bool:
    """Drop the warnings of a runtime that is torn down after its simulated crash."""
    connection = _current_connection.get(None)
    return connection is None or not connection.crashed.is_set()


def _remove_call_ids(message: dict[str, Any]) -> dict[str, Any]:
    """Return an exported message without the IDs of tool calls, which are random."""
    message = {name: value for name, value in message.items() if name != "tool_call_id"}
    if "tool_calls" in message:
        message["tool_calls"] = [(c["name"], c["arguments"]) for c in message["tool_calls"]]
    return message


def _list_differences(expected: _Outcome, actual: _Outcome) -> list[str]:
    return [
        f"  {name}: expected {value!r}, got {actual.get(name)!r}"
        for name, value in expected.items()
        if actual.get(name) != value
    ]
