"""Running a received request, and sending its text, events and outcome to the sender.

A request runs as a turn that sends the message to the actor as a local sender would. So
cancellation, usage and deadlock detection need no remote case in the core.
"""

import asyncio
from contextlib import suppress
from functools import partial
from typing import Any

from sennit.actors.accounting.meter import Meter
from sennit.runtime import ActorStopped, Event, StoreError, Stream, Text
from sennit.runtime.lowlevel import (
    MAX_BUFFERED_CHUNKS,
    TRANSPORT_ID_PREFIX,
    Endpoint,
    Envelope,
    Handler,
    Turn,
    compute_backoff,
    context_observers,
    delete_outcome,
    restore_variables,
    run_with_row_lock,
    serialize_message,
)

from . import serialization
from .errors import WorkerLost
from .node import ClusterNode, NodeConnection
from .remote_ref import RemoteRef
from .requests import InboundRequest, OutboundRequest, RemoteEnvelope, RequestTable, Route
from .serialization import SerializedError
from .shared_budgets import import_meter

_DELETION_DELAYS = tuple(compute_backoff(attempt, 0.5, 256.0) for attempt in range(11))
"""Seconds before each attempt to delete an assigned ID, whose turn may still be queued."""


def receive_request(connection: NodeConnection, envelope: RemoteEnvelope) -> None:
    """Start the turn that runs a request."""
    node, context = connection.node, connection.node.context.copy()
    # It has the ID of the sender's turn, so that the actor's events name the real sender.
    turn = Turn(node.proxy_cell, _HANDLER, (connection, envelope), {}, context, 0, (), True)
    turn.id, turn.origin_id, turn.on_done = envelope.sender_id, envelope.origin_id, _send_outcome
    if envelope.budget_scope is not None:
        turn.extensions = (import_meter(connection, envelope),)
    connection.get_state(RequestTable).inbound[envelope.request_id] = InboundRequest(envelope, turn)
    turn.start()


async def _run_request(
    _: None, connection: NodeConnection, envelope: RemoteEnvelope
) -> bytes | None:
    node, operation = connection.node, envelope.operation
    cls = serialization.load_class(envelope.pickled_class)
    args, kwargs = serialization.load_value(envelope.pickled_arguments)
    restore_variables(cls, envelope.context_values)
    if envelope.is_observed and operation != "stream":
        context_observers.set((partial(_forward_event, connection, envelope.request_id),))
    if operation == "stop":
        await _stop_actor(node, cls, envelope.key, *args)
        return None
    target = await _find_actor(node, cls, envelope.key)
    if operation == "interrupt":
        return serialization.dump_value(await target.interrupt())
    method = cls.__sennit_handlers__.get_method(envelope.method_name)
    if _has_assigned_id(envelope):
        try:
            serialize_message(target.handlers, Envelope(target.handlers[method], args, kwargs))
        except TypeError as error:
            # An ask with unstorable arguments runs without a message ID, so it is never retried.
            if envelope.retry_count:
                raise WorkerLost(
                    f"The worker that received this message has died, and it may have run. {error}"
                ) from None
            envelope.message_id = None
    ref = target if envelope.message_id is None else target.with_id(envelope.message_id)
    if operation == "ask":
        return serialization.dump_value(await ref.ask(method, *args, **kwargs))
    if operation == "tell":
        await ref.tell(method, *args, **kwargs)
        return None
    async with ref.stream(method, *args, **kwargs) as stream:
        await _forward_stream(connection, envelope, stream, ref.address)
        return serialization.dump_value(await stream.result())


_HANDLER = Handler("deliver", _run_request)


async def _find_actor(node: ClusterNode, cls: type, key: str | int) -> Endpoint[Any]:
    """Return the actor's cell, or a reference that forwards to the worker that owns it."""
    if isinstance(key, int):
        if (cell := node.exported_cells.get(key)) is None:
            raise ActorStopped(f"{cls.__name__}#{key} stopped before this message ran.")
        return cell
    if node.is_stored_class(cls):
        return node.directory.get_cell(cls, key)
    if (owner_id := await node.placement.claim_key(node.driver, cls, key)) == node.node_id:
        return node.directory.get_cell(cls, key)
    address = f"{cls.__name__}:{key}"
    if owner_id in node.placement.membership.dead_ids:
        raise WorkerLost(
            f"{address} was only in the memory of worker {owner_id}, which has died. Use a store, "
            "or call `await ref.stop()` to let the next message create a new actor."
        )
    return RemoteRef(node, Route(cls, key, address, pinned_node_id=owner_id))


async def _stop_actor(node: ClusterNode, cls: type, key: str | int, timeout: float | None) -> None:
    with suppress(WorkerLost, ActorStopped):
        await (await _find_actor(node, cls, key)).stop(timeout)
    if isinstance(key, int) or node.is_stored_class(cls):
        return
    if node.directory.get_cell(cls, key).state == "dormant":
        node.placement.release_key(node.driver, cls, key)


def _has_assigned_id(envelope: RemoteEnvelope) -> bool:
    return envelope.message_id is not None and envelope.message_id.startswith(TRANSPORT_ID_PREFIX)


async def _forward_stream(
    connection: NodeConnection, envelope: RemoteEnvelope, stream: Stream[Any], address: str
) -> None:
    request_id, chunk_count = envelope.request_id, 0
    request = connection.get_state(RequestTable).inbound[request_id]
    async for item in stream.events() if envelope.is_observed else stream:
        if not isinstance(item, str):
            _forward_event(connection, request_id, item)
            if type(item) is not Text or item.actor != address:
                continue
            item = item.text
        connection.post_frame(_receive_text, request_id, item)
        if (chunk_count := chunk_count + 1) == MAX_BUFFERED_CHUNKS:
            chunk_count, request.is_paused = 0, True
            with suppress(WorkerLost):
                await connection.call_function(_wait_for_reader, request_id)
            request.is_paused = False


def _forward_event(connection: NodeConnection, request_id: int, event: Event) -> None:
    if request_id in connection.get_state(RequestTable).inbound:
        connection.post_frame(_receive_event, request_id, serialization.dump_event(event))


def _send_outcome(turn: Turn) -> None:
    connection, envelope = turn.args
    del connection.get_state(RequestTable).inbound[envelope.request_id]
    if turn.extensions and (meter := turn.get_extension(Meter)):
        meter.close()
    error = None if turn.error is None else serialization.dump_error(turn.error)
    connection.post_frame(_receive_outcome, envelope.request_id, turn.result, error)


def _receive_acknowledgement(
    connection: NodeConnection, stored_name: str, key: str, message_id: str, is_tell: bool
) -> None:
    """Delete the record of an assigned ID, which the sender will not send again."""
    delete = partial(delete_outcome, message_id=message_id, keep_error=is_tell)
    node, transaction = connection.node, partial(run_with_row_lock, stored_name, key, delete)

    async def delete_when_done() -> None:
        for delay in _DELETION_DELAYS if is_tell else (0, *_DELETION_DELAYS):
            await asyncio.sleep(delay)
            with suppress(StoreError):
                if node.is_closing or not await node.stored.database.write(transaction):
                    return

    node.run_in_background(delete_when_done())


# The remaining functions run on the sender.


def _find_request(connection: NodeConnection, request_id: int) -> OutboundRequest | None:
    return connection.get_state(RequestTable).outbound.get(request_id)


def _receive_text(connection: NodeConnection, request_id: int, text: str) -> None:
    if (request := _find_request(connection, request_id)) and request.stream_buffer:
        request.has_received_text = True
        request.stream_buffer.put(text)


async def _wait_for_reader(connection: NodeConnection, request_id: int) -> None:
    if (request := _find_request(connection, request_id)) and request.stream_buffer:
        await request.stream_buffer.wait_until_drained()


def _receive_event(connection: NodeConnection, request_id: int, pickled_event: bytes) -> None:
    if request := _find_request(connection, request_id):
        event = serialization.load_value(pickled_event)
        for observer in request.observers:
            observer(event)


def _receive_outcome(
    connection: NodeConnection, request_id: int, result: bytes | None, error: SerializedError | None
) -> None:
    if (request := _find_request(connection, request_id)) is None:
        return
    envelope = request.envelope
    # After a retry the record is kept, in case the first worker is partitioned and still running.
    if envelope.message_id and _has_assigned_id(envelope) and not envelope.retry_count:
        identity = request.cell.stored_name, str(envelope.key), envelope.message_id
        connection.post_frame(_receive_acknowledgement, *identity, envelope.operation == "tell")
    try:
        request.finish_request(
            result and serialization.load_value(result), error and serialization.load_error(error)
        )
    except Exception as load_failure:
        request.finish_request(None, load_failure)
