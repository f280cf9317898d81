"""A node: the runtime of one process in a cluster, which is either the driver or a worker."""

import asyncio
from collections.abc import Callable, Coroutine
from itertools import count
from typing import Any, cast, override
from weakref import WeakValueDictionary

from sennit.actors.accounting.meter import Meter
from sennit.runtime import Actor, Ref, Runtime
from sennit.runtime.lowlevel import BaseActor, Cell, log_warning, validate_identifier

from .errors import WorkerLost
from .placement import MembershipTable, PlacementDirectory, compute_slot
from .remote_ref import RemoteRef
from .requests import OutboundRequest, RemoteEnvelope, RequestTable, Route
from .rpc import Connection, InboundConnection, OutboundConnection
from .serialization import dump_class, load_class, set_ref_reducer
from .shared_budgets import export_meter

type NodeConnection = Connection[ClusterNode]
type _RequestReceiver = Callable[[NodeConnection, RemoteEnvelope], None]

DRIVER_ID = 0
"""The node ID of the user's process. Worker IDs start at 1, and are never reused."""
LOCAL_ID_BITS = 40
"""The low bits of a turn, actor or request ID. The higher bits are the node ID."""
WORKER_START_TIMEOUT = 120.0


class ClusterNode(Runtime):
    """A runtime whose `get` returns remote references, and which routes their requests.

    Args:
        node_id: This node's ID.
        receive_request: The function that a request's frame calls on the receiving node.
        **options: The arguments of `Runtime`.
    """

    owns_messages = False

    def __init__(self, node_id: int, receive_request: _RequestReceiver, **options: Any) -> None:
        super().__init__(**options)
        self.node_id = node_id
        self.next_request_id: Callable[[], int] = count((node_id << LOCAL_ID_BITS) + 1).__next__
        self.placement = PlacementDirectory()
        self.routes: WeakValueDictionary[tuple[type, str | int], Route] = WeakValueDictionary()
        self.exported_cells: WeakValueDictionary[int, Cell[Any]] = WeakValueDictionary()
        """The spawned actors whose references have been sent to another process, by actor ID."""
        self.proxy_cell: Cell[Any] = Cell(self, None, Actor.__sennit_handlers__)
        """The cell of the inbound requests' turns. It has no instance and is not in the tree."""
        self.outbound: dict[int, NodeConnection] = {node_id: Connection(self, node_id)}
        self.inbound: dict[int, InboundConnection[ClusterNode]] = {}
        self._receive_request = receive_request
        self._shared_classes: set[type] = set()
        self._pause_count = 0
        self._queued_requests: list[OutboundRequest] = []
        self._background_tasks: set[asyncio.Task[None]] = set()

    @property
    def driver(self) -> NodeConnection:
        """A worker's connection to the driver."""
        return self.inbound[DRIVER_ID]

    @override
    def get[A: BaseActor](self, cls: type[A], key: str) -> Ref[A]:
        if (route := self.routes.get((cls, key))) is None:
            self.directory.check_identity(cls, key)
            if is_stored := self.is_stored_class(cls):
                validate_identifier("key", key)
                self.share_class(cls)
            route = self.routes[cls, key] = Route(cls, key, f"{cls.__name__}:{key}", is_stored)
        return RemoteRef(self, route)

    @override
    def get_owned_cell(self, cls: type, key: str) -> Cell[Any] | None:
        slots = self.placement.membership.slots
        if slots and slots[compute_slot(cls, key, len(slots))] == self.node_id:
            return super().get_owned_cell(cls, key)
        self.get(cls, key)  # This shares the class, which the owner needs to recover the actor.
        return None

    def share_class(self, cls: type) -> None:
        """Load a stored class on every node, since any worker may have to recover its messages."""
        if cls not in self._shared_classes:
            self.directory.claim_stored_name(cls)
            self._broadcast_class(dump_class(cls))
            self._shared_classes.add(cls)

    def send_request(self, request: OutboundRequest) -> None:
        """Send the request to its actor's node, or queue it until that node is available."""
        route, membership = request.route, self.placement.membership
        if (node_id := route.pinned_node_id) is None and (slot_count := len(membership.slots)):
            if route.slot is None or (route.pending_count == 1 and route.slot_count != slot_count):
                route.slot_count = slot_count
                route.slot = compute_slot(route.cls, str(route.key), slot_count)
            node_id = membership.slots[route.slot]
        if route.pinned_node_id in membership.dead_ids:
            error = WorkerLost(f"{route.address} was on worker {node_id}, which has died.")
            request.finish_request(None, error)
        elif self._pause_count or node_id is None or not (connection := self._connect_to(node_id)):
            self._queued_requests.append(request)
            error = WorkerLost(
                f"No worker became available for {request} within {WORKER_START_TIMEOUT:g} s. "
                "Check that the Ray cluster has the resources for one."
            )
            request.set_timeout(WORKER_START_TIMEOUT, error)
        else:
            request.attach_connection(connection)
            if request.extensions and (meter := request.get_extension(Meter)):
                request.envelope.budget_scope = export_meter(connection, request.id, meter)
            connection.post_frame(self._receive_request, request.envelope)

    def update_membership(self, membership: MembershipTable) -> None:
        """Close the connections of dead workers, and resend their requests before queued ones."""
        dead_ids = membership.dead_ids - self.placement.membership.dead_ids
        self.placement.membership = membership
        retries: list[OutboundRequest] = []
        for node_id in dead_ids:
            for connection in (self.outbound.pop(node_id, None), self.inbound.pop(node_id, None)):
                if connection is not None:
                    connection.handle_disconnect()
                    requests = list(connection.get_state(RequestTable).outbound.values())
                    retries += filter(OutboundRequest.prepare_retry, requests)
        self._queued_requests[:0] = retries
        self._send_queued_requests()

    def report_unreachable(self, worker_id: int) -> None:
        """Report that a Ray call to the worker has failed permanently."""
        self.driver.post_frame(_report_on_driver, worker_id)

    def run_in_background(self, coroutine: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Run `coroutine` in the runtime's context, in a task that is referenced until it ends."""
        task = asyncio.Task(coroutine, loop=self.loop, context=self.context.copy())
        self._background_tasks.add(task)
        task.add_done_callback(self._background_tasks.discard)
        return task

    def is_idle(self) -> bool:
        """Return whether the node has no busy actor and no unfinished request."""
        connections = *self.outbound.values(), *self.inbound.values()
        tables = [connection.get_state(RequestTable) for connection in connections]
        has_requests = self._queued_requests or any(t.outbound or t.inbound for t in tables)
        return not (has_requests or self._list_busy_turns())

    def _broadcast_class(self, pickled_class: bytes) -> None:
        self.driver.post_frame(receive_class, pickled_class)

    def _send_queued_requests(self) -> None:
        requests, self._queued_requests = self._queued_requests, []
        for request in requests:
            if not request.is_done:
                self.send_request(request)

    def _connect_to(self, node_id: int) -> NodeConnection | None:
        actor_handles = self.placement.membership.actor_handles
        if node_id not in self.outbound and node_id in actor_handles:
            self.outbound[node_id] = OutboundConnection(self, node_id, actor_handles[node_id])
        return self.outbound.get(node_id) or (self.driver if node_id == DRIVER_ID else None)


def receive_class(connection: NodeConnection, pickled_class: bytes) -> None:
    """Load a stored class that another node has shared."""
    try:
        connection.node.share_class(load_class(pickled_class))
    except Exception as error:  # The sender of the class's first message gets the same error.
        log_warning("class failed to load", error=repr(error))


def _report_on_driver(connection: NodeConnection, worker_id: int) -> None:
    connection.node.report_unreachable(worker_id)


def _reduce_ref(ref: Ref[Any]) -> tuple[Any, ...]:
    if isinstance(ref, RemoteRef):
        route = ref.route
        cls, key, node_id = route.cls, route.key, route.pinned_node_id
    elif not isinstance(ref, Cell) or not isinstance(node := ref.runtime, ClusterNode):
        raise TypeError(f"{ref!r} is not a reference of this cluster")
    elif ref.key is None:
        cls, key, node_id = ref.handlers.cls, int(ref.address.rpartition("#")[2]), node.node_id
        node.exported_cells[key] = ref
    else:
        cls, key, node_id = ref.handlers.keyed_class, ref.key, None
    return _restore_ref, (cls, key, node_id, ref.address, ref.message_id)


def _restore_ref(
    cls: type[BaseActor], key: str | int, node_id: int | None, address: str, message_id: str | None
) -> Ref[Any]:
    node = cast(ClusterNode, Runtime.current())
    if isinstance(key, str):
        ref = node.get(cls, key)
        return ref if message_id is None else ref.with_id(message_id)
    route = Route(cls, key, address, pinned_node_id=node_id)
    return RemoteRef(node, node.routes.setdefault((cls, key), route))


set_ref_reducer(_reduce_ref)
