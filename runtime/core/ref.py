"""References to actors: the typed interface for users, and the base class that implements it."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Coroutine, Generator
from functools import partial
from typing import Any, Concatenate, NoReturn, Self, overload, override

from msgspec import Struct

from ..errors import SennitError
from .directory import get_stored_name
from .handlers import Handler, HandlerTable
from .stream import Stream
from .turn import Turn, TurnExtension, get_current_turn


class Ref[A](ABC):
    """A reference to an actor of class `A`. A message names a method and gives its arguments.

    Attributes:
        key: The key that was given to `Runtime.get`, or None for a spawned actor.
    """

    __slots__ = ()

    key: str | None

    @property
    @abstractmethod
    def address(self) -> str:
        """The actor's name in events, logs and errors."""

    @property
    @abstractmethod
    def stored_name(self) -> str:
        """The name by which a store identifies the actor's class."""

    @abstractmethod
    def with_id(self, id: str) -> Ref[A]:
        """Return a reference whose message runs once, however often it is sent.

        Args:
            id: The message ID: 1 to 512 characters, without NUL.

        Raises:
            SennitError: The actor is not a keyed agent in a store.
            ValueError: `id` is empty, too long or contains NUL.
        """

    @overload
    async def ask[**P, R](
        self,
        method: Callable[Concatenate[A, P], Coroutine[Any, Any, R] | Generator[Any, Any, R]],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> R: ...
    @overload
    async def ask[**P, R](
        self, method: Callable[Concatenate[A, P], R], /, *args: P.args, **kwargs: P.kwargs
    ) -> R: ...
    @abstractmethod
    async def ask(self, method: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Run a method as a turn. Cancelling the call cancels the turn.

        Args:
            method: The unbound method, such as `Counter.add`.
            *args: Its positional arguments.
            **kwargs: Its keyword arguments.

        Returns:
            What the method returned.

        Raises:
            ActorStopped: The actor stopped before it replied.
            Deadlock: The actor waits, directly or indirectly, for the caller.
            Interrupted: The turn was cancelled by `interrupt`.
            Exception: Whatever the method raised.
        """

    @abstractmethod
    async def tell[**P](
        self, method: Callable[Concatenate[A, P], object], /, *args: P.args, **kwargs: P.kwargs
    ) -> None:
        """Enqueue a message, waiting if the mailbox is full. A failure of its turn is logged.

        Args:
            method: The unbound method, such as `Counter.add`.
            *args: Its positional arguments.
            **kwargs: Its keyword arguments.

        Raises:
            ActorStopped: The actor does not accept messages.
            Deadlock: The mailbox is full, and the actor waits for the caller.
        """

    @overload
    def stream[**P, R](
        self,
        method: Callable[Concatenate[A, P], Coroutine[Any, Any, R] | Generator[Any, Any, R]],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> Stream[R]: ...
    @overload
    def stream[**P, R](
        self, method: Callable[Concatenate[A, P], R], /, *args: P.args, **kwargs: P.kwargs
    ) -> Stream[R]: ...
    @abstractmethod
    def stream(self, method: Any, /, *args: Any, **kwargs: Any) -> Stream[Any]:
        """Run a method as a turn, and read its text as it is produced.

        Args:
            method: The unbound method, such as `Agent.chat`.
            *args: Its positional arguments.
            **kwargs: Its keyword arguments.

        Returns:
            A stream of the text. Reading it raises what `ask` would raise.
        """

    @abstractmethod
    async def interrupt(self) -> bool:
        """Cancel the running turn, whose asker gets `Interrupted`.

        Returns:
            False if no turn was running.
        """

    @abstractmethod
    async def stop(self, timeout: float | None = None) -> None:
        """Reject new messages, handle the queued ones, stop the children and run `on_stop`.

        Args:
            timeout: Seconds until turns are cancelled. The default is the runtime's `stop_timeout`.
        """

    def __deepcopy__(self, _: object) -> Self:
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"{self!r} cannot be pickled. Store its key, and call `Runtime.get`.")

    def __repr__(self) -> str:
        return f"<Ref {self.address}>"


class Envelope(Struct, frozen=True):
    """A message that has not been delivered yet."""

    handler: Handler
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    id: str | None = None
    """For an endpoint that `accepts_message_ids`: the message runs once for this ID."""
    extensions: tuple[TurnExtension, ...] = ()
    """For the receiving turn, in place of any derived extension of the same type."""


class SendHook(TurnExtension):
    """A turn extension through which all of the turn's outgoing messages pass."""

    __slots__ = ()

    def intercept_ask(self, target: Endpoint[Any], envelope: Envelope) -> Awaitable[Any]:
        """Deliver an ask, and return its result."""
        raise NotImplementedError

    def intercept_tell(self, target: Endpoint[Any], envelope: Envelope) -> Awaitable[None]:
        """Deliver a tell."""
        raise NotImplementedError

    def intercept_stream(self, target: Endpoint[Any], envelope: Envelope) -> Stream[Any]:
        """Return the stream for a message."""
        raise NotImplementedError

    def register_child(self, child: Endpoint[Any]) -> None:
        """Be notified that the turn has spawned an actor."""
        raise NotImplementedError


def find_send_hook() -> SendHook | None:
    """Return the send hook of the current turn, or None."""
    turn = get_current_turn()
    return None if turn is None else turn.get_extension(SendHook)


class Endpoint[A](Ref[A]):
    """A reference that delivers envelopes, to an actor in this process or in another."""

    __slots__ = ()

    handlers: HandlerTable

    @property
    def accepts_message_ids(self) -> bool:
        """Whether the actor runs a message only once for each ID."""
        return False

    @property
    def message_id(self) -> str | None:
        """The ID that `with_id` gave to this reference."""
        return None

    @property
    @override
    def stored_name(self) -> str:
        return get_stored_name(self.handlers.keyed_class)

    @abstractmethod
    def deliver_ask(self, envelope: Envelope) -> Turn:
        """Deliver a message whose result is awaited, bypassing the send hook."""

    @abstractmethod
    async def deliver_tell(self, envelope: Envelope) -> None:
        """Deliver a message and wait until it is accepted, bypassing the send hook."""

    def open_stream(self, envelope: Envelope) -> Stream[Any]:
        """Return a stream that delivers the message when it is opened, bypassing the send hook."""
        return Stream(partial(self.deliver_ask, envelope))

    @override
    def with_id(self, id: str) -> Ref[A]:
        raise SennitError(
            f"{self.address} does not accept message IDs. "
            "`with_id` requires a keyed Agent and `Runtime(store=…)`."
        )

    @override
    async def ask(self, method: Any, /, *args: Any, **kwargs: Any) -> Any:
        envelope = Envelope(self.handlers[method], args, kwargs, self.message_id)
        if (hook := find_send_hook()) is not None:
            return await hook.intercept_ask(self, envelope)
        return await self.deliver_ask(envelope).wait_for_result()

    @override
    async def tell(self, method: Any, /, *args: Any, **kwargs: Any) -> None:
        envelope, hook = (
            Envelope(self.handlers[method], args, kwargs, self.message_id),
            find_send_hook(),
        )
        await (self.deliver_tell(envelope) if hook is None else hook.intercept_tell(self, envelope))

    @override
    def stream(self, method: Any, /, *args: Any, **kwargs: Any) -> Stream[Any]:
        envelope, hook = (
            Envelope(self.handlers[method], args, kwargs, self.message_id),
            find_send_hook(),
        )
        return self.open_stream(envelope) if hook is None else hook.intercept_stream(self, envelope)
