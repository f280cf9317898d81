"""The driver: the runtime of the user's process, which starts, replaces and stops the workers."""

import asyncio
import dataclasses
import os
import socket
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache
from itertools import count
from types import SimpleNamespace
from typing import Any, Self, override

from sennit.runtime import ActorStopped, OnEvent, SennitError
from sennit.runtime.lowlevel import BaseActor, Store, log_warning

from ..stores.sqlite import SQLite
from ..util.extras import import_extra
from . import worker
from .dispatcher import receive_request
from .errors import WorkerLost
from .node import DRIVER_ID, WORKER_START_TIMEOUT, ClusterNode, NodeConnection, receive_class
from .placement import MembershipTable
from .requests import RequestTable
from .rpc import OutboundConnection
from .serialization import dump_class, dump_value
from .worker import Worker, WorkerInfo

# A small CPU request excludes Ray nodes that have no CPU, and leaves capacity for a replacement.
_DEFAULT_OPTIONS = {"num_cpus": 0.01, "scheduling_strategy": "SPREAD"}
# Each peer keeps up to two calls open. An actor that Ray restarted would have lost its state.
_REQUIRED_OPTIONS = {"max_concurrency": 10_000, "max_restarts": 0}
_SHUTDOWN_GRACE_PERIOD = 3.0
_RESTART_DELAY = 1.0
_IDLE_POLL_INTERVAL = 0.01


class RayRuntime(ClusterNode):
    """A `Runtime` whose keyed actors run in worker processes on a Ray cluster.

    Args:
        workers: The number of workers to start. The default is one for each CPU of the cluster.
        store: Where keyed agents are persisted. `SQLite` requires all workers to be on this host.
        on_event: An observer of every event, from every worker.
        stop_timeout: Seconds that a stop waits for queued messages before it cancels turns.
        options: Ray's options for each worker's actor, such as `resources` or `runtime_env`.

    Raises:
        ValueError: `workers` is not an integer of at least 1.
        SennitError: On entering the block, if `ray.init` has not been called.
        WorkerLost: On entering the block, if a worker fails to start.
    """

    def __init__(
        self,
        workers: int | None = None,
        *,
        store: Store | None = None,
        on_event: OnEvent | None = None,
        stop_timeout: float = 5.0,
        options: Mapping[str, Any] | None = None,
    ) -> None:
        if workers is not None:
            _validate_worker_count(workers)
        if isinstance(store, SQLite):  # A worker may have a different working directory.
            store = dataclasses.replace(store, path=os.path.abspath(os.path.expanduser(store.path)))
        super().__init__(
            DRIVER_ID, receive_request, store=store, on_event=on_event, stop_timeout=stop_timeout
        )
        self._ray = import_extra("ray", "ray")
        self._initial_worker_count = workers
        self._actor_options = {**_DEFAULT_OPTIONS, **(options or {}), **_REQUIRED_OPTIONS}
        self._worker_ids = count(DRIVER_ID + 1)
        self._actor_handles: dict[int, Any] = {}
        """The Ray actors of the workers that are running or starting."""
        self._running_workers: dict[int, WorkerInfo] = {}
        self._setup_frames: list[tuple[Any, ...]] = []
        """The frames that each worker must receive before its first request."""
        self._is_closing_workers = False

    @property
    def workers(self) -> list[WorkerInfo]:
        """The running workers."""
        return [self._running_workers[id] for id in self._slots if id in self._running_workers]

    @property
    def _slots(self) -> tuple[int, ...]:
        return self.placement.membership.slots

    @override
    async def __aenter__(self) -> Self:
        if not self._ray.is_initialized():
            raise SennitError("RayRuntime requires a Ray cluster. Call `ray.init(…)` first.")
        await super().__aenter__()
        try:
            cpu_count = int(self._ray.cluster_resources().get("CPU", 1))
            await self.add_workers(self._initial_worker_count or max(cpu_count, 1))
        except BaseException as error:
            await self.__aexit__(type(error))
            raise
        return self

    async def add_workers(self, workers: int = 1) -> None:
        """Start more workers, which take over an even share of the keys.

        Args:
            workers: The number of workers to add.

        Raises:
            ValueError: `workers` is not an integer of at least 1.
            WorkerLost: A worker failed to start, in which case none is added.
        """
        _validate_worker_count(workers)
        self.check_open(None)
        worker_ids = [next(self._worker_ids) for _ in range(workers)]
        start_tasks = [self.run_in_background(self._start_worker(id)) for id in worker_ids]
        try:
            await asyncio.gather(*start_tasks)
            if dead_ids := self.placement.membership.dead_ids.intersection(worker_ids):
                raise WorkerLost(f"Worker {min(dead_ids)} died during startup.")
        except BaseException:
            for worker_id, task in zip(worker_ids, start_tasks, strict=True):
                task.cancel()
                self._remove_worker(worker_id)
            raise
        self._publish_membership((*self._slots, *worker_ids))

    @override
    def register[A: BaseActor](
        self, cls: type[A], factory: Callable[[], Any] | Callable[[str], Any]
    ) -> None:
        """Set how the keyed actors of a class are created, on every present and future worker.

        Args:
            cls: The actor class.
            factory: Returns an instance. It may take the key, and may be async.

        Raises:
            TypeError: `cls` or `factory` cannot be pickled.
        """
        self._add_setup_frame(worker.register_factory, dump_class(cls), dump_value(factory))
        super().register(cls, factory)
        if self.is_stored_class(cls):
            self.share_class(cls)
        if self._running_workers:
            # Otherwise a worker could send a message to one that does not have the factory yet.
            self._pause_count += 1
            self.run_in_background(self._resume_after_barrier())

    @override
    def report_unreachable(self, worker_id: int) -> None:
        if worker_id not in self.placement.membership.dead_ids:
            self._remove_worker(worker_id)
            if worker_id in self._slots and not self._is_closing_workers:
                log_warning("worker died", worker=worker_id)
                self.run_in_background(self._replace_worker(self._slots.index(worker_id)))

    @override
    def _broadcast_class(self, pickled_class: bytes) -> None:
        self._add_setup_frame(receive_class, pickled_class)

    async def _start_worker(self, worker_id: int) -> None:
        options = dump_value({"store": self.store, "stop_timeout": self.stop_timeout})
        handle = _get_actor_class().options(**self._actor_options).remote()
        self._actor_handles[worker_id] = handle
        try:
            async with asyncio.timeout(WORKER_START_TIMEOUT):
                info = await handle.start_node.remote(worker_id, options, bool(self.observers))
        except TimeoutError:
            raise WorkerLost(
                f"Worker {worker_id} did not start within {WORKER_START_TIMEOUT:g} s. "
                "Check that a Ray node has the resources for it."
            ) from None
        except self._ray.exceptions.RayError as error:
            cause = getattr(error, "cause", None)
            raise cause or WorkerLost(f"Worker {worker_id} failed to start. {error}") from None
        if isinstance(self.store, SQLite) and info.host != socket.gethostname():
            raise SennitError(
                f"A worker is on the host {info.host!r}, which cannot share a SQLite file with "
                "this host. Use `Postgres`."
            )
        self.outbound[worker_id] = OutboundConnection(self, worker_id, handle)
        self._running_workers[worker_id] = info
        for frame in self._setup_frames:
            self.outbound[worker_id].post_frame(*frame)
        await self.outbound[worker_id].call_function(worker.is_node_idle)

    async def _replace_worker(self, slot: int) -> None:
        while not self._is_closing_workers:
            try:
                await self._start_worker(worker_id := next(self._worker_ids))
            except Exception as error:
                log_warning("worker failed to start", error=repr(error))
                self._remove_worker(worker_id)
                await asyncio.sleep(_RESTART_DELAY)
                continue
            if worker_id in self._running_workers:
                self._publish_membership((*self._slots[:slot], worker_id, *self._slots[slot + 1 :]))
                return

    def _remove_worker(self, worker_id: int) -> None:
        self._running_workers.pop(worker_id, None)
        if (handle := self._actor_handles.pop(worker_id, None)) is not None:
            if self._ray.is_initialized():
                self._ray.kill(handle)
            self._publish_membership(self._slots, worker_id)

    def _publish_membership(self, slots: tuple[int, ...], *dead_ids: int) -> None:
        handles = {id: self._actor_handles[id] for id in slots if id in self._actor_handles}
        table = MembershipTable(slots, handles, self.placement.membership.dead_ids.union(dead_ids))
        # The workers first, so that each has the table before any request that was routed by it.
        for connection in self._list_worker_connections():
            connection.post_frame(worker.update_membership, table)
        self.update_membership(table)

    def _add_setup_frame(self, *frame: Any) -> None:
        self._setup_frames.append(frame)
        for connection in self._list_worker_connections():
            connection.post_frame(*frame)

    def _list_worker_connections(self) -> list[NodeConnection]:
        return [self.outbound[worker_id] for worker_id in self._running_workers]

    async def _call_all_workers(self, function: Any, *args: Any) -> list[Any]:
        calls = [each.call_function(function, *args) for each in self._list_worker_connections()]
        return await asyncio.gather(*calls, return_exceptions=True)

    async def _resume_after_barrier(self) -> None:
        await self._call_all_workers(worker.is_node_idle)
        self._pause_count -= 1
        self._send_queued_requests()

    @override
    async def _shut_down(self, deadline: float, finishes_tools: bool) -> None:
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout_at(deadline):
                    await self._wait_until_idle()
        finally:
            self._is_closing_workers = True
            # A resource closes after the local actors, whose `on_stop` may still send messages.
            self.resource(lambda: SimpleNamespace(aclose=lambda: self._close_workers(deadline)))
            await super()._shut_down(deadline, finishes_tools)

    async def _wait_until_idle(self) -> None:
        # Two consecutive polls, since a message may reach a worker just after it reported idle.
        idle_count = 0
        while idle_count < 2:
            if all(await self._call_all_workers(worker.is_node_idle)) and self.is_idle():
                idle_count += 1
            else:
                idle_count = 0
                await asyncio.sleep(_IDLE_POLL_INTERVAL)

    async def _close_workers(self, deadline: float) -> None:
        timeout = max(deadline - self.loop.time(), 0)
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout + _SHUTDOWN_GRACE_PERIOD):
                await self._call_all_workers(worker.close_node, timeout)
        tables = [connection.get_state(RequestTable) for connection in self.outbound.values()]
        sent_requests = [request for table in tables for request in table.outbound.values()]
        for request in (*sent_requests, *self._queued_requests):
            message, was_sent = f"The runtime shut down during {request}.", bool(request.connection)
            request.finish_request(None, ActorStopped(message, begun=was_sent))
        self._running_workers.clear()
        for worker_id in list(self._actor_handles):
            self._remove_worker(worker_id)
        for task in self._background_tasks:
            task.cancel()
        await asyncio.gather(*self._background_tasks, return_exceptions=True)


def _validate_worker_count(workers: int) -> None:
    if not isinstance(workers, int) or workers < 1:
        raise ValueError(f"`workers` must be an integer of at least 1, got {workers!r}.")


@cache
def _get_actor_class() -> Any:
    return import_extra("ray", "ray").remote(Worker)
