"""The transaction that starts a turn: it takes the lease, and decides whose message is next."""

from collections.abc import Callable, Container

from msgspec import Struct
from msgspec.structs import replace

from ..schema import FORMAT, RUN_KIND
from ..store import Transaction
from . import actors, inbox, logs, signals
from .actors import ActorRecord, RecordVersion, Snapshot
from .inbox import InboxRow

_MAX_STALL = 600
"""Seconds after its expiry at which a lease is taken without being contested first."""


class LeaseRequest(Struct, frozen=True):
    """The actor to acquire a lease on, and the message to start under it."""

    kind: str
    key: str
    loaded_version: RecordVersion = RecordVersion()
    message: InboxRow | None = None
    is_in_inbox: bool = False
    """The message was accepted earlier, so a missing row means that it has already run."""
    later_message_ids: Container[str] = ()
    """Messages that are in the inbox, although they were sent after this one."""
    owner: str = ""
    """The worker that will own the message."""
    ticket_id: str = ""
    """If set, a request that must wait keeps its position with this ticket."""
    has_ticket: bool = False
    """An earlier request may have inserted that ticket."""
    expedites: bool = False
    """Another worker's deferred message is made due, since an asker waits behind it."""


class Requester(Struct, frozen=True):
    """Who requests a lease."""

    holder: str
    seconds: float
    is_foreign: Callable[[str | None], bool]
    """Returns whether a message's owner is another worker, which may be alive."""
    dead_holder: str = ""
    """A holder whose lease can be taken before it expires."""


def acquire_lease(request: LeaseRequest, requester: Requester) -> Transaction[ActorRecord]:
    """Take the lease unless another worker has it or is next. Start the message if it is next."""
    message, holder, new_id = request.message, requester.holder, logs.generate_id()
    rows = yield (
        "INSERT INTO sennit_actors (id, kind, key, format, holder, expires)"
        " VALUES (?, ?, ?, ?, ?, {now} + ?) ON CONFLICT (kind, key) DO UPDATE"
        " SET holder = excluded.holder, expires = excluded.expires, is_contested = 0"
        " WHERE sennit_actors.holder IS NULL OR sennit_actors.holder = ?"
        " OR sennit_actors.expires + ? * (1 - sennit_actors.is_contested) < {now}"
        " RETURNING id, version, tail, charges",
        (
            *(new_id, request.kind, request.key, FORMAT, holder, requester.seconds),
            *(requester.dead_holder, _MAX_STALL),
        ),
    )
    if not rows:
        return (yield from _contest_lease(request, requester.seconds))
    [(actor_id, version, checkpoint, charges)] = rows
    if actor_id == new_id:
        if message and not request.is_in_inbox:
            yield from inbox.insert_message(actor_id, message, request.owner, is_running=True)
        return ActorRecord(actor_id, holder, Snapshot(RecordVersion(actor_id, 0)))

    first = own = None
    if request.is_in_inbox or (
        yield from inbox.has_rows(actor_id, message.id if message else None)
    ):
        first = yield from inbox.find_first_open(actor_id, request.ticket_id)
        own = (yield from inbox.find_message(actor_id, message)) if message else None
    has_journal = bool(first or request.kind == RUN_KIND) and bool(
        (yield "SELECT 1 FROM sennit_journal WHERE actor = ? LIMIT 1", (actor_id,))
    )
    # A request that found a dead holder has just taken a ticket.
    has_ticket = request.has_ticket or bool(requester.dead_holder)
    if first and first.id == request.ticket_id:
        first, has_ticket = None, True
    elif first and first.id in request.later_message_ids and not (own or has_journal or checkpoint):
        first = None
    has_ended = own.status == "done" if own else request.is_in_inbox
    if first and not has_ended and not (own and own.id == first.id):
        if first.status == "ticket" or (
            first.status == "ready" and requester.is_foreign(first.live_owner)
        ):
            yield from actors.release_lease(actor_id, holder)
            if request.expedites and first.status == "ready" and first.is_delayed:
                yield from inbox.expedite_message(actor_id, first.id)
            return (yield from _enqueue_request(request, actor_id, None, own, first))
    elif has_ticket:
        yield from inbox.delete_row(actor_id, request.ticket_id)

    if message and not request.is_in_inbox and first is None and own is None:
        yield from inbox.insert_message(actor_id, message, request.owner, is_running=True)
    elif own and first and own.id == first.id:
        # The requester is alive, so an attempt of its own that did not end in order was no crash.
        was_own_attempt = own.is_running and own.owner == request.owner
        first = own = replace(own, attempts=own.attempts - was_own_attempt)
        yield from inbox.start_attempt(actor_id, own.id, own.attempts + 1, request.owner)
    snapshot = yield from actors.read_snapshot(actor_id, version, request.loaded_version)
    pending, decided_ids = {}, []
    if first and has_journal:
        pending = yield from signals.list_pending(actor_id)
        decided_ids = yield from signals.list_decided_ids(actor_id)
    return ActorRecord(
        actor_id,
        holder,
        snapshot,
        checkpoint,
        charges,
        pending,
        first,
        own,
        has_journal,
        decided_ids,
    )


def _contest_lease(request: LeaseRequest, seconds: float) -> Transaction[ActorRecord]:
    """Give the holder of an expired lease time to renew it, since the store may have stalled."""
    [(actor_id, holder, has_expired)] = yield (
        "SELECT id, holder, expires < {now} FROM sennit_actors WHERE kind = ? AND key = ?",
        (request.kind, request.key),
    )
    if has_expired:
        yield (
            "UPDATE sennit_actors SET is_contested = 1, expires = {now} + ?"
            " WHERE id = ? AND is_contested = 0",
            (seconds / 4, actor_id),
        )
    own = (yield from inbox.find_message(actor_id, request.message)) if request.message else None
    return (yield from _enqueue_request(request, actor_id, holder, own, None))


def _enqueue_request(
    request: LeaseRequest,
    actor_id: int,
    holder: str | None,
    own: InboxRow | None,
    first: InboxRow | None,
) -> Transaction[ActorRecord]:
    pending = yield from signals.list_pending(actor_id)
    if request.ticket_id and own is None and not pending:
        yield from inbox.renew_ticket(actor_id, request.ticket_id)
    return ActorRecord(
        actor_id, holder, pending_signals=pending, first_message=first, own_message=own
    )
