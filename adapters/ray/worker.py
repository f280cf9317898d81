"""The Ray actor that hosts a worker's node, and the functions that the driver calls on it."""

import asyncio
import logging
import os
import socket
from functools import partial
from typing import NoReturn, override

from msgspec import Struct

from sennit.runtime import Event
from sennit.runtime.lowlevel import log_warning, set_first_id, stored_as

from ..providers.transport.rate_limiter import RateLimiterRegistry
from ..util.extras import import_extra
from .dispatcher import receive_request
from .node import DRIVER_ID, LOCAL_ID_BITS, ClusterNode, NodeConnection
from .placement import MembershipTable
from .rpc import InboundConnection
from .serialization import dump_event, load_class, load_value
from .shared_limits import SharedLimiter


@stored_as("sennit.adapters.ray.worker:WorkerInfo")
class WorkerInfo(Struct, frozen=True):
    """A description of one worker process, as listed by `RayRuntime.workers`.

    Attributes:
        node: The ID of its Ray node.
        host: The host name of its machine.
        pid: Its process ID.
    """

    node: str
    host: str
    pid: int


class Worker:
    """The class of the Ray actor."""

    async def start_node(self, node_id: int, options: bytes, is_observed: bool) -> WorkerInfo:
        """Open the worker's runtime. If `is_observed`, forward its events to the driver."""
        set_first_id(node_id << LOCAL_ID_BITS)
        on_event = self._forward_event if is_observed else None
        node = ClusterNode(node_id, receive_request, on_event=on_event, **load_value(options))
        self._node = node
        node.inbound[DRIVER_ID] = InboundConnection(node, DRIVER_ID)
        node.resource(RateLimiterRegistry).factory = partial(SharedLimiter, node)
        await node.__aenter__()
        logging.getLogger("sennit").addHandler(_ForwardingLogHandler(node))
        ray_node_id = import_extra("ray", "ray").get_runtime_context().get_node_id()
        return WorkerInfo(ray_node_id, socket.gethostname(), os.getpid())

    async def exchange_batch(self, peer_id: int, batch_id: int, batch: bytes) -> bytes:
        """Receive a batch of frames from the node `peer_id`, and return a batch for that node."""
        node = self._node
        if peer_id in node.placement.membership.dead_ids:
            raise ConnectionRefusedError(f"Worker {peer_id} has been replaced.")
        if peer_id not in node.inbound:
            node.inbound[peer_id] = InboundConnection(node, peer_id)
        return await node.inbound[peer_id].exchange_batch(batch_id, batch)

    def _forward_event(self, event: Event) -> None:
        self._node.driver.post_frame(_publish_on_driver, dump_event(event))


class _ForwardingLogHandler(logging.Handler):
    """Forwards a worker's warnings to the driver, which has the user's logging configuration."""

    def __init__(self, node: ClusterNode) -> None:
        super().__init__()
        self._node = node

    @override
    def emit(self, record: logging.LogRecord) -> None:
        node = self._node
        node.loop.call_soon_threadsafe(node.driver.post_frame, _log_on_driver, self.format(record))


def update_membership(connection: NodeConnection, membership: MembershipTable) -> None:
    """Apply the membership table that the driver has published."""
    connection.node.update_membership(membership)


def register_factory(connection: NodeConnection, class_data: bytes, factory_data: bytes) -> None:
    """Register a factory. If it cannot be loaded, each message to the class raises that error."""
    try:
        factory = load_value(factory_data)
    except Exception as error:
        factory = partial(_raise_error, error)
    connection.node.register(load_class(class_data), factory)


async def is_node_idle(connection: NodeConnection) -> bool:
    """Return whether the worker is idle. A reply also confirms that all earlier frames have run."""
    return connection.node.is_idle()


async def close_node(connection: NodeConnection, timeout: float) -> None:
    """Close the worker's runtime, cancelling its turns after `timeout` seconds."""
    await connection.node.aclose(timeout)
    await asyncio.sleep(0)  # The outcomes of cancelled requests must be sent before this reply.


def _raise_error(error: Exception) -> NoReturn:
    raise error


def _publish_on_driver(connection: NodeConnection, pickled_event: bytes) -> None:
    event = load_value(pickled_event)
    for observer in connection.node.observers:
        observer(event)


def _log_on_driver(connection: NodeConnection, message: str) -> None:
    log_warning(message, worker=connection.peer_id)
