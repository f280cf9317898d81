"""Events that the runtime sends to observers. None is constructed unless there is an observer."""

from typing import Any

from msgspec import Struct


class Event(Struct, frozen=True):
    """The base class of all events.

    Attributes:
        actor: The address of the actor in which the event occurred.
        turn: The ID of the turn, which is unique in this process, or 0 between turns.
        time: Seconds since the epoch.
    """

    actor: str
    turn: int
    time: float


class ActorStarted(Event, frozen=True):
    """An actor started.

    Attributes:
        parent: The address of its parent, or None for a top-level actor.
    """

    parent: str | None


class ActorRestarted(Event, frozen=True):
    """Supervision replaced an actor's instance.

    Attributes:
        error: The failure that caused the restart.
    """

    error: BaseException


class ActorEnded(Event, frozen=True):
    """An actor stopped or was deactivated.

    Attributes:
        error: The failure that stopped it, or None.
    """

    error: BaseException | None


class TurnStarted(Event, frozen=True):
    """A turn started on its own task. An inline `def` turn has no events.

    Attributes:
        method: The name of the handler.
        sender: The ID of the turn that sent the message or forked, or 0 outside any actor.
    """

    method: str
    sender: int


class TurnEnded(Event, frozen=True):
    """A turn ended.

    Attributes:
        error: The exception that ended it, or None.
    """

    error: BaseException | None


class TurnFailed(Event, frozen=True):
    """A handler raised an exception that no asker receives.

    Attributes:
        method: The name of the handler.
        error: The exception.
    """

    method: str
    error: BaseException


class DeadLetter(Event, frozen=True):
    """A message was accepted by `tell` and will never be handled.

    Attributes:
        method: The name of the handler.
        args: The positional arguments of the message.
        kwargs: The keyword arguments of the message.
        error: The reason why it is not handled.
    """

    method: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    error: BaseException


class Text(Event, frozen=True):
    """A turn streamed text.

    Attributes:
        text: One chunk of the text.
    """

    text: str


class Dropped(Event, frozen=True):
    """The observer's backlog was full, so events were dropped.

    Attributes:
        count: The number of dropped events.
    """

    count: int
