"""A request to an actor in another process: its wire format, and its state at both ends."""

import asyncio
import time
from dataclasses import dataclass
from typing import Literal, override

from msgspec import Struct

from sennit.runtime import ActorStopped
from sennit.runtime.lowlevel import Abandoned, BaseActor, Turn

from .errors import WorkerLost
from .rpc import Connection

type Operation = Literal["ask", "tell", "stream", "interrupt", "stop"]
type BudgetScope = Literal["usage", "tokens", "usd"]
"""What the sender tracks: only usage, token budgets too, or at least one budget in dollars."""

_MAX_RETRIES = 4


class RemoteEnvelope(Struct):
    """The wire format of a request."""

    request_id: int
    """Unique in the cluster."""
    pickled_class: bytes
    key: str | int
    """An int is the ID of a spawned actor."""
    operation: Operation
    method_name: str
    pickled_arguments: bytes
    message_id: str | None
    sender_id: int
    origin_id: int
    is_observed: bool
    """The receiver must forward the turn's events."""
    context_values: str | None
    """The sender's values of the class's `context_variables`."""
    budget_scope: BudgetScope | None = None
    retry_count: int = 0


@dataclass(eq=False, slots=True, weakref_slot=True)
class Route:
    """The routing state for one actor, which all references to it in a process share."""

    cls: type[BaseActor]
    key: str | int
    address: str
    is_stored: bool = False
    pinned_node_id: int | None = None
    """The actor's node, if the hash of its key does not determine that."""
    slot: int | None = None
    slot_count: int = 0
    """The number of slots when `slot` was computed."""
    pending_count: int = 0
    """Unfinished requests. `slot` does not change while there are any, which keeps their order."""
    stream_count: int = 0
    is_stopped: bool = False


class OutboundRequest(Turn, eq=False, kw_only=True):
    """The sender's proxy for a remote turn. It has no task: the receiver's frames complete it.

    Its `cell` is the remote reference, which has the `runtime` and `address` that waiters read.
    """

    envelope: RemoteEnvelope
    route: Route
    connection: Connection | None = None
    """None while it waits for a worker."""
    sender_task: asyncio.Task[object] | None = None
    send_time: float = 0.0
    has_received_text: bool = False
    timeout_timer: asyncio.TimerHandle | None = None
    probe_timer: asyncio.TimerHandle | None = None

    def attach_connection(self, connection: Connection) -> None:
        """Register the request as pending on the connection that is about to send it."""
        self._clear_timeout()
        self.connection, self.send_time = connection, time.time()
        connection.get_state(RequestTable).outbound[self.id] = self

    def set_timeout(self, seconds: float, error: BaseException) -> None:
        """Fail with `error` after `seconds`, unless a timeout is already set."""
        if self.timeout_timer is None:
            loop = self.cell.runtime.loop
            self.timeout_timer = loop.call_later(seconds, self.finish_request, None, error)

    def prepare_retry(self) -> bool:
        """Return whether to resend the request after its worker has died. If not, fail it."""
        self.connection = None
        if not self.route.is_stored:
            detail = "Only a keyed Agent in a store can be recovered."
        elif self.has_received_text:
            detail = "The turn resumes from the store, but its text may differ, so read it again."
        elif self.envelope.retry_count >= _MAX_RETRIES:
            detail = f"The limit of {_MAX_RETRIES} retries has been reached."
        elif self.cancel_reason is None:
            self.envelope.retry_count += 1
            return True
        else:
            detail = ""
        self.finish_request(None, WorkerLost(f"The worker that ran {self} has died. {detail}"))
        return False

    @override
    def cancel(self, reason: BaseException | None = None) -> None:
        if self.is_done:
            return
        self.cancel_reason = self.cancel_reason or reason or Abandoned(f"{self} was cancelled.")
        if self.connection is None:
            self.finish_request(None, self.cancel_reason)
            return
        self.connection.post_frame(_cancel_on_receiver, self.id)
        # An unresponsive worker must not block the cancellation indefinitely.
        self.set_timeout(self.cell.runtime.stop_timeout, self.cancel_reason)

    def finish_request(self, result: object, error: BaseException | None) -> None:
        """Set the outcome, unless there is one. `cancel_reason` takes precedence over `error`."""
        if self.is_done:
            return
        self.result, self.error = result, self.cancel_reason or error
        self.route.pending_count -= 1
        self.route.stream_count -= self.envelope.operation == "stream"
        if self.connection is not None:
            self.connection.get_state(RequestTable).outbound.pop(self.id, None)
        self._clear_timeout()
        if self.probe_timer is not None:
            self.probe_timer.cancel()
        self.mark_done()

    def _clear_timeout(self) -> None:
        if self.timeout_timer is not None:
            self.timeout_timer.cancel()
            self.timeout_timer = None


class InboundRequest(Struct):
    """A request at its receiver."""

    envelope: RemoteEnvelope
    turn: Turn
    """The proxy for the sender, which sends the message to the actor."""
    is_paused: bool = False
    """Its stream waits for the remote reader."""

    def cancel_turn(self) -> None:
        """Cancel the turn with an explicit reason, so that a failure is returned and not logged."""
        self.turn.cancel(Abandoned(f"Request {self.envelope.request_id} was cancelled."))


class RequestTable:
    """The unfinished requests of one connection, by request ID."""

    def __init__(self) -> None:
        self.outbound: dict[int, OutboundRequest] = {}
        self.inbound: dict[int, InboundRequest] = {}

    def handle_disconnect(self) -> None:
        """Cancel the dead peer's asks, except those that it can repeat with their message ID."""
        for request in list(self.inbound.values()):
            envelope, waits = request.envelope, request.turn.waits
            if envelope.operation in ("tell", "stop"):
                continue
            if envelope.message_id is None or not waits:
                request.cancel_turn()
            elif envelope.budget_scope in ("tokens", "usd"):
                # The budgets were in the dead process. `ActorStopped` leaves the message stored.
                for turn in [turn for wait in waits for turn in wait.turns]:
                    message = f"The process that sent {turn} has died."
                    turn.cancel(ActorStopped(message, begun=turn.has_started))


def _cancel_on_receiver(connection: Connection, request_id: int) -> None:
    if (request := connection.get_state(RequestTable).inbound.get(request_id)) is not None:
        request.cancel_turn()
