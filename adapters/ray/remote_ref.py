"""The reference to an actor that may be in another process. It sends each message as a request."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from contextvars import copy_context
from functools import partial
from secrets import token_hex
from typing import Any, Protocol, cast, override
from weakref import WeakValueDictionary

from sennit.runtime import ActorStopped, Deadlock, Event, Ref, Stream
from sennit.runtime.lowlevel import (
    TRANSPORT_ID_PREFIX,
    Endpoint,
    Envelope,
    Handler,
    Turn,
    context_observers,
    find_persistence,
    get_current_turn,
    serialize_variables,
    stored_as,
    validate_identifier,
)

from .deadlock_probes import schedule_probe
from .errors import WorkerLost
from .requests import Operation, OutboundRequest, RemoteEnvelope, Route
from .serialization import dump_arguments, dump_class

_INTERRUPT = Handler("interrupt", Ref.interrupt, is_system=True)
_STOP = Handler("stop", Ref.stop, is_system=True)


class Router(Protocol):
    """What a remote reference requires of its runtime."""

    loop: asyncio.AbstractEventLoop
    is_closing: bool
    routes: WeakValueDictionary[tuple[type, str | int], Route]
    next_request_id: Callable[[], int]

    def check_open(self, sender: Turn | None) -> None:
        """Raise unless the runtime accepts a message from `sender`."""

    def send_request(self, request: OutboundRequest) -> None:
        """Send the request to its actor's node, or queue it until that node is available."""


@stored_as("sennit.adapters.ray.refs:RemoteRef")
class RemoteRef[A](Endpoint[A]):
    """A reference to the actor of a route."""

    __slots__ = ("__weakref__", "_message_id", "handlers", "key", "route", "runtime")

    def __init__(self, runtime: Router, route: Route, message_id: str | None = None) -> None:
        self.runtime = runtime
        self.route = route
        self.handlers = route.cls.__sennit_handlers__
        self.key = route.key if isinstance(route.key, str) else None
        self._message_id = message_id

    def __eq__(self, other: object) -> bool:
        identity = self.route, self.message_id
        return isinstance(other, RemoteRef) and identity == (other.route, other.message_id)

    def __hash__(self) -> int:
        return hash(self.route)

    @property
    @override
    def address(self) -> str:
        return self.route.address

    @property
    @override
    def accepts_message_ids(self) -> bool:
        return self.route.is_stored

    @property
    @override
    def message_id(self) -> str | None:
        return self._message_id

    @override
    def with_id(self, id: str) -> Ref[A]:
        if not self.route.is_stored:
            return super().with_id(id)
        validate_identifier("id", id)
        if id.startswith(TRANSPORT_ID_PREFIX):
            raise ValueError(f"`id` must not start with {TRANSPORT_ID_PREFIX!r}, got {id!r}.")
        return RemoteRef(self.runtime, self.route, id)

    @override
    async def ask(self, method: Any, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return await super().ask(method, *args, **kwargs)
        except ActorStopped, WorkerLost:
            # These may be raised without suspending, so a retry loop would block the event loop.
            await asyncio.sleep(0)
            raise

    @override
    async def interrupt(self) -> bool:
        request = self._send_request("interrupt", Envelope(_INTERRUPT, (), {}))
        with suppress(Deadlock):  # The interrupted turn waits for the caller.
            return bool(await request.wait_for_result())
        return True

    @override
    async def stop(self, timeout: float | None = None) -> None:
        route = self.route
        if not route.is_stopped and not (self.runtime.is_closing and get_current_turn() is None):
            request = self._send_request("stop", Envelope(_STOP, (timeout,), {}))
            route.is_stopped = True
            if route.pinned_node_id is None:  # The next `get` returns a reference to a new actor.
                del self.runtime.routes[route.cls, route.key]
            with suppress(Deadlock):
                await request.wait_for_result()

    @override
    def deliver_ask(self, envelope: Envelope) -> Turn:
        return self._send_request("ask", envelope)

    @override
    async def deliver_tell(self, envelope: Envelope) -> None:
        await self._send_request("tell", envelope).wait_for_result()

    @override
    def open_stream(self, envelope: Envelope) -> Stream[Any]:
        return _RemoteStream(partial(self._send_request, "stream", envelope))

    def _send_request(self, operation: Operation, envelope: Envelope) -> OutboundRequest:
        runtime, route, sender = self.runtime, self.route, get_current_turn()
        runtime.check_open(sender)
        if route.is_stopped:
            raise ActorStopped(f"{self.address} stopped before this message ran.")
        id, handler = runtime.next_request_id(), envelope.handler
        observers, context = context_observers.get(), copy_context()
        remote = RemoteEnvelope(
            id,
            dump_class(route.cls),
            route.key,
            operation,
            handler.name,
            dump_arguments(envelope.args, envelope.kwargs),
            self._assign_message_id(envelope) if route.is_stored else None,
            sender.id if sender else 0,
            sender.origin_id if sender else id,
            bool(observers),
            serialize_variables(route.cls, context),
        )
        cell: Any = self
        request = OutboundRequest(
            cell, handler, (), {}, context, id, observers, True, envelope=remote, route=route
        )
        if sender is not None and operation in ("ask", "stream"):
            request.extensions = sender.derive_extensions("ask")
        for extension in envelope.extensions:
            request.set_extension(type(extension), extension)
        if sender is not None or route.stream_count:
            request.sender_task = asyncio.current_task()
            schedule_probe(request)
        if operation == "stream":
            route.stream_count += 1
            # `Stream.events` must fail once the envelope may have been sent.
            runtime.loop.call_soon(setattr, request, "has_started", True)
        route.pending_count += 1
        runtime.send_request(request)
        return request

    def _assign_message_id(self, envelope: Envelope) -> str | None:
        """Return the ID that makes a retry safe, or None if the message is idempotent."""
        handler, persistence = envelope.handler, find_persistence(self.route.cls)
        assert persistence is not None
        if handler.is_interleaved or handler.is_system or persistence.is_read_method(handler.name):
            return None
        return envelope.id or TRANSPORT_ID_PREFIX + token_hex(12)


class _RemoteStream[R](Stream[R]):
    @override
    def events(self) -> AsyncIterator[Event]:
        events = super().events()
        # The envelope is still in the connection's outbox, so this change is sent with it.
        cast(OutboundRequest, self._open_buffer().turn).envelope.is_observed = True
        return events
