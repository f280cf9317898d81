"""Ordered, batched remote procedure calls between two processes.

A frame is a function that pickle can import, and its arguments. The receiver calls the function
with its own `Connection` to the sender as the first argument. Only a worker can be called through
Ray, so the calling side always keeps one Ray call open, whose result carries the worker's frames.
"""

import asyncio
import pickle
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine
from contextvars import Context
from itertools import count
from typing import Any, Concatenate, Protocol, override

from sennit.runtime.lowlevel import log_warning

from ..util.extras import import_extra
from .errors import WorkerLost
from .serialization import SerializedError, dump_error, load_error

type Release = Callable[..., None]
"""Releases a resource. It is called with the holder's value, or with none if the holder died."""

_RECONNECT_DELAY = 0.1
_POLL_DELAY = 0.001
"""Seconds to wait for an outgoing frame before sending an empty batch as a long poll."""


class RpcHost(Protocol):
    """What a connection requires of the local node."""

    node_id: int
    loop: asyncio.AbstractEventLoop
    context: Context

    def run_in_background(self, coroutine: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Run `coroutine` in a task that the node references until it ends."""

    def report_unreachable(self, worker_id: int) -> None:
        """Report that a Ray call to the worker has failed permanently."""


class ConnectionState(Protocol):
    """State that a higher layer keeps for each connection."""

    def handle_disconnect(self) -> None:
        """Clean up after the peer has died."""


class Connection[N: RpcHost = Any]:
    """A connection from the local `node` to the node `peer_id`.

    This base class is the loopback connection. Subclasses override `_flush_frames` to use Ray.
    """

    def __init__(self, node: N, peer_id: int) -> None:
        self.node = node
        self.peer_id = peer_id
        self._is_disconnected = False
        self._states: dict[type, Any] = {}
        self._outbox: list[tuple[Callable[..., None], tuple[Any, ...]]] = []
        self._next_call_id = count().__next__
        self._outbound_calls: dict[int, asyncio.Future[Any]] = {}
        self._inbound_calls: dict[int, asyncio.Task[None]] = {}
        self._peer_resources: dict[int, Release] = {}

    def get_state[S: ConnectionState](self, cls: type[S]) -> S:
        """Return this connection's one instance of `cls`, creating it on first use."""
        state: S = self._states.get(cls) or self._states.setdefault(cls, cls())
        return state

    def post_frame[**P](
        self, function: Callable[Concatenate[Connection[N], P], None], *args: P.args, **_: P.kwargs
    ) -> None:
        """Call `function` on the peer without waiting. After a disconnect, do nothing."""
        if not self._is_disconnected:
            if not self._outbox:
                self.node.loop.call_soon(self._flush_frames, context=self.node.context.copy())
            self._outbox.append((function, args))

    async def call_function[**P, T](
        self,
        function: Callable[Concatenate[Connection[N], P], Awaitable[T]],
        *args: P.args,
        **_: P.kwargs,
    ) -> T:
        """Await `function` on the peer, and return its result. Raise `WorkerLost` if it dies."""
        result: T = await self._send_call(self._next_call_id(), function, args, False)
        return result

    async def acquire_resource[**P](
        self,
        function: Callable[Concatenate[Connection[N], P], Awaitable[Release]],
        *args: P.args,
        **_: P.kwargs,
    ) -> Callable[[Any], None]:
        """Acquire a resource on the peer with `function`, and return a function that releases it.

        The peer also releases it if this call is cancelled or this process dies.
        """
        call_id = self._next_call_id()

        def release_resource(value: Any) -> None:
            self.post_frame(Connection._release_resource, call_id, value)

        try:
            await self._send_call(call_id, function, args, True)
        except BaseException:
            release_resource(None)
            raise
        return release_resource

    def handle_disconnect(self) -> None:
        """End the pending calls in both directions, and release the dead peer's resources."""
        self._is_disconnected = True
        self._outbox.clear()
        for state in list(self._states.values()):
            state.handle_disconnect()
        for task in self._inbound_calls.values():
            task.cancel()
        for future in self._outbound_calls.values():
            if not future.done():
                future.set_exception(self._create_lost_error())
        while self._peer_resources:
            self._peer_resources.popitem()[1]()

    async def _send_call(self, call_id: int, function: Any, args: Any, is_acquire: bool) -> Any:
        if self._is_disconnected:
            raise self._create_lost_error()
        future = self._outbound_calls[call_id] = self.node.loop.create_future()
        self.post_frame(Connection._start_call, call_id, function, args, is_acquire)
        try:
            return await future
        except asyncio.CancelledError:
            self.post_frame(Connection._cancel_call, call_id)
            raise
        finally:
            del self._outbound_calls[call_id]

    def _create_lost_error(self) -> WorkerLost:
        return WorkerLost(f"Worker {self.peer_id} has died.")

    def _flush_frames(self) -> None:
        self._receive_batch(self._take_batch())

    def _take_batch(self) -> bytes:
        frames, self._outbox = self._outbox, []
        return pickle.dumps(frames, pickle.HIGHEST_PROTOCOL)

    def _receive_batch(self, batch: bytes) -> None:
        for function, args in () if self._is_disconnected else pickle.loads(batch):
            try:
                function(self, *args)
            except Exception as error:
                log_warning("cluster frame failed", frame=function.__name__, exc_info=error)

    # The peer posts the remaining methods as frames.

    def _start_call(self, call_id: int, function: Any, args: Any, is_acquire: bool) -> None:
        async def run_call() -> None:
            try:
                result = await function(self, *args)
            except Exception as error:
                self.post_frame(Connection._finish_call, call_id, None, dump_error(error))
                return
            if is_acquire:
                self._peer_resources[call_id], result = result, None
            self.post_frame(Connection._finish_call, call_id, result, None)

        task = self._inbound_calls[call_id] = self.node.run_in_background(run_call())
        task.add_done_callback(lambda _: self._inbound_calls.pop(call_id))

    def _finish_call(self, call_id: int, result: Any, error: SerializedError | None) -> None:
        if (future := self._outbound_calls.get(call_id)) is not None and not future.done():
            if error is None:
                future.set_result(result)
            else:
                future.set_exception(load_error(error))

    def _cancel_call(self, call_id: int) -> None:
        if (task := self._inbound_calls.get(call_id)) is not None:
            task.cancel()

    def _release_resource(self, call_id: int, value: Any) -> None:
        if (release := self._peer_resources.pop(call_id, None)) is not None:
            release(value)


class OutboundConnection[N: RpcHost](Connection[N]):
    """A connection to a worker's Ray actor. While two Ray calls are open, frames accumulate."""

    def __init__(self, node: N, peer_id: int, actor_handle: Any) -> None:
        super().__init__(node, peer_id)
        self._exchange_method = actor_handle.exchange_batch
        self._exchanges: deque[asyncio.Task[None]] = deque()
        self._next_batch_id = count().__next__

    @override
    def _flush_frames(self) -> None:
        exchanges = self._exchanges
        if (self._outbox or not exchanges) and len(exchanges) < 2 and not self._is_disconnected:
            previous = exchanges[-1] if exchanges else None
            exchange = self._send_batch(self._next_batch_id(), self._take_batch(), previous)
            exchanges.append(self.node.run_in_background(exchange))

    async def _send_batch(
        self, batch_id: int, batch: bytes, previous: asyncio.Task[None] | None
    ) -> None:
        ray_errors, node = import_extra("ray.exceptions", "ray"), self.node
        while not self._is_disconnected:
            try:
                reply = await self._exchange_method.remote(node.node_id, batch_id, batch)
            except ray_errors.ActorUnavailableError:  # Retry until Ray declares the actor dead.
                await asyncio.sleep(_RECONNECT_DELAY)
                continue
            except ray_errors.RayError:
                node.report_unreachable(self.peer_id)
                return
            if previous is not None:
                await previous
            if self._exchanges[0] is asyncio.current_task():  # Otherwise `previous` has failed.
                self._exchanges.popleft()
                self._receive_batch(reply)
                node.loop.call_later(0 if self._outbox else _POLL_DELAY, self._flush_frames)
            return


class InboundConnection[N: RpcHost](Connection[N]):
    """A connection from a process that calls this worker. Its calls may be reordered or retried."""

    def __init__(self, node: N, peer_id: int) -> None:
        super().__init__(node, peer_id)
        self._expected_id = 0
        self._reorder_buffer: dict[int, bytes] = {}
        self._replies: dict[int, asyncio.Future[bytes]] = {}

    async def exchange_batch(self, batch_id: int, batch: bytes) -> bytes:
        """Run each batch once, in order. Reply when a frame is posted or the next batch arrives."""
        if batch_id >= self._expected_id and batch_id not in self._replies:
            self._replies[batch_id] = self.node.loop.create_future()
            self._reorder_buffer[batch_id] = batch
            while (next_batch := self._reorder_buffer.pop(self._expected_id, None)) is not None:
                self._send_reply()
                self._replies.pop(self._expected_id - 2, None)
                self._expected_id += 1
                self.node.context.copy().run(self._receive_batch, next_batch)
            self.node.loop.call_soon(self._flush_frames)
        reply = self._replies.get(batch_id)
        return b"" if reply is None else await asyncio.shield(reply)

    @override
    def _flush_frames(self) -> None:
        if self._outbox:
            self._send_reply()

    def _send_reply(self) -> None:
        if (reply := self._replies.get(self._expected_id - 1)) is not None and not reply.done():
            reply.set_result(self._take_batch())
