"""The class that users subclass to write an actor."""

from collections.abc import Callable
from functools import partial
from typing import Any, Concatenate, Self, cast

from .core import lifecycle
from .core.cell import Cell
from .core.handlers import BaseActor
from .core.lifecycle import Ended
from .core.ref import Envelope, Ref
from .core.timers import Timer
from .core.turn import require_current_turn
from .errors import SennitError
from .runtime import Runtime


class Actor(BaseActor):
    """An object whose methods are messages. Its turns run one at a time, in the order sent.

    A subclass may override `on_start`, `on_stop`, `on_restart` and `on_turn`.

    Attributes:
        mailbox_size: The number of queued messages at which `tell` waits.
        supervision: What happens after a handler fails.
    """

    __sennit_cell__: Cell[Any]

    @property
    def ref(self) -> Ref[Self]:
        """The actor's own reference. It is available from `on_start` on."""
        try:
            return self.__sennit_cell__
        except AttributeError:
            raise AttributeError(
                f"This {type(self).__name__} is not running yet. Use `self.ref` and `self.key` "
                "in `on_start`, not in `__init__`."
            ) from None

    @property
    def key(self) -> str | None:
        """The key that was given to `Runtime.get`, or None for a spawned actor."""
        return self.ref.key

    @property
    def runtime(self) -> Runtime:
        """The runtime that the actor runs in."""
        return cast(Runtime, self.__sennit_cell__.runtime)

    async def spawn[**P, A: Actor](
        self, cls: Callable[P, A], /, *args: P.args, **kwargs: P.kwargs
    ) -> Ref[A]:
        """Start a child, which stops when this actor does.

        Args:
            cls: The actor class, or a function that returns an instance.
            *args: Its positional arguments.
            **kwargs: Its keyword arguments.

        Returns:
            The child's reference, once its `on_start` has run.

        Raises:
            Exception: Whatever the constructor or `on_start` raised.
        """
        return await lifecycle.spawn_actor(self.__sennit_cell__, cls, args, kwargs)

    async def say(self, text: str) -> None:
        """Emit text to the reader of this turn's stream, waiting if its buffer is full.

        Args:
            text: One chunk of the stream.

        Raises:
            SennitError: The caller is not in a turn of an `async def` handler.
        """
        await require_current_turn().emit_text(text)

    async def receive(self, method: Callable[..., object]) -> Any:
        """Within a turn, wait for the next message for `method` and handle it immediately.

        Args:
            method: The unbound method.

        Returns:
            What the method returned.

        Raises:
            SennitError: The actor is stored.
            Exception: Whatever the method raised.
        """
        return await self.__sennit_cell__.receive_message(method)

    def watch(self, other: Ref[Any], method: Callable[[Self, Ended], object]) -> None:
        """Receive a message when another actor stops, or immediately if it has stopped.

        Args:
            other: The actor to watch.
            method: The unbound method of this actor to send, with an `Ended` as its argument.

        Raises:
            SennitError: `other` may be in another process, or has a message ID.
        """
        if not isinstance(other, Cell):
            raise SennitError(f"{other.address} is not a local reference, so it cannot be watched.")
        cell = self.__sennit_cell__
        lifecycle.add_watcher(other, cell, cell.handlers[method])

    def after[**P](
        self,
        seconds: float,
        method: Callable[Concatenate[Self, P], object],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> Timer:
        """Schedule one message to this actor. A stop or a restart cancels it.

        Args:
            seconds: The delay.
            method: The unbound method to send.
            *args: Its positional arguments.
            **kwargs: Its keyword arguments.

        Returns:
            The timer, which can be cancelled.
        """
        cell = self.__sennit_cell__
        envelope = Envelope(cell.handlers[method], args, kwargs)
        return cell.start_timer(partial(Timer, cell, envelope, None), seconds)

    def every[**P](
        self,
        seconds: float,
        method: Callable[Concatenate[Self, P], object],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> Timer:
        """Schedule a periodic message to this actor. A tick is skipped while the last is pending.

        Args:
            seconds: The interval.
            method: The unbound method to send.
            *args: Its positional arguments.
            **kwargs: Its keyword arguments.

        Returns:
            The timer, which can be cancelled.

        Raises:
            ValueError: `seconds` is not greater than 0.
        """
        cell = self.__sennit_cell__
        envelope = Envelope(cell.handlers[method], args, kwargs)
        return cell.start_timer(partial(Timer, cell, envelope, seconds), seconds)
