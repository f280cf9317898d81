"""Handlers, and the turn interceptors that wrap them.

A turn interceptor is an extension point. A base class such as `Agent` lists its interceptors in
`__sennit_interceptors__`, and each handler's chain is composed once, on first use.
"""

import inspect
from collections.abc import Callable
from functools import cached_property, partial
from types import CoroutineType
from typing import Any, ClassVar, Protocol, Self

from msgspec import Struct
from msgspec.structs import replace

from ..util.chain import compose_chain
from .supervision import Supervision
from .turn import Turn, current_turn

type TurnHandler = Callable[[Turn], Any]
"""Runs the rest of a chain. It returns a coroutine, or the plain result of a `def` handler."""

INTERNAL_METHOD_PREFIX = "sennit."
"""The start of the name of each of Sennit's own handlers, as events show it."""
_internal_methods: dict[str, Callable[..., Any]] = {}


class TurnInterceptor(Protocol):
    """Wraps every turn of a class, including `on_start` and `on_stop`."""

    def __call__(self, turn: Turn, call_next: TurnHandler) -> Any:
        """Return the turn's result or a coroutine for it, which `call_next(turn)` gives."""


def interleaved[F: Callable[..., Any]](method: F) -> F:
    """Make a method run immediately, concurrently with the current turn, and never queue.

    Args:
        method: A method of an actor class. It should only read.

    Returns:
        The same method.
    """
    vars(method)["_sennit_interleaved"] = True
    return method


def internal_method[F: Callable[..., Any]](function: F) -> F:
    """Let a message name this module-level function, which takes the actor as first argument.

    This keeps Sennit's own messages out of the namespace of users' classes.
    """
    _internal_methods[INTERNAL_METHOD_PREFIX + function.__name__] = function
    return function


def call_on_turn(turn: Turn, call_next: TurnHandler) -> Any:
    """The interceptor that calls `on_turn`. It is omitted for classes that do not override that."""
    return turn.actor.on_turn(partial(call_next, turn))


class Handler(Struct, frozen=True):
    """How to run one method of one class."""

    name: str
    function: Callable[..., Any]
    """Called with the actor and the message's arguments. It includes the interceptors."""
    is_inline: bool = False
    """It cannot suspend, so it needs no task."""
    is_interleaved: bool = False
    is_supervised: bool = False
    is_system: bool = False
    """It starts, restarts or stops the actor."""
    is_droppable: bool = False
    """Nothing is lost if it never runs, so it does not become a dead letter."""
    method: Callable[..., Any] | None = None
    """The function that the message named, without interceptors."""


class HandlerTable(dict[Callable[..., Any], Handler]):
    """Maps the methods of one class to their handlers, which are created on first use."""

    def __init__(
        self,
        cls: type[BaseActor],
        outer_interceptors: tuple[TurnInterceptor, ...] = (),
        keyed_class: type[BaseActor] | None = None,
    ) -> None:
        self.cls = cls
        self.keyed_class = keyed_class or cls
        """The class that was looked up. A registered factory may return a subclass of it."""
        self._outer_interceptors = outer_interceptors
        self.has_on_start = self._is_overridden("on_start")
        self.has_on_stop = self._is_overridden("on_stop")
        self.is_supervised = cls.supervision.on_failure != "resume"

    @cached_property
    def interceptors(self) -> tuple[TurnInterceptor, ...]:
        """The chain for every handler. It is read on first use, after any class decorator."""
        return self._outer_interceptors + tuple(
            interceptor
            for interceptor in self.cls.__sennit_interceptors__
            if interceptor is not call_on_turn or self._is_overridden("on_turn")
        )

    def __missing__(self, method: Callable[..., Any]) -> Handler:
        name = self._find_name(method)
        function = self.get_method(name)
        if inspect.isasyncgenfunction(function):
            raise TypeError(
                f"{function.__qualname__} is an async generator. Replace `yield text` with "
                "`await self.say(text)`, and read it with `ref.stream`."
            )
        is_interleaved = any(
            hasattr(vars(base).get(name), "_sennit_interleaved") for base in self.cls.__mro__
        )
        is_supervised = (
            self.is_supervised and not is_interleaved and name not in ("on_start", "on_stop")
        )
        is_inline = not (is_supervised or self.interceptors) and not any(
            map(inspect.iscoroutinefunction, (function, inspect.unwrap(function)))
        )
        intercepted = self._add_interceptors(function)
        handler = Handler(
            name, intercepted, is_inline, is_interleaved, is_supervised, method=function
        )
        self[method] = handler
        return handler

    def get_method(self, name: str) -> Callable[..., Any]:
        """Return the method or internal method with this handler name."""
        return _internal_methods.get(name) or getattr(self.cls, name)

    def derive_for_subclass(self, cls: type[BaseActor]) -> HandlerTable:
        """Return the table for a subclass that a factory returned in place of this class."""
        return HandlerTable(cls, self._outer_interceptors, self.keyed_class)

    def rebind_handler(self, handler: Handler) -> Handler:
        """Return this table's version of a queued message's handler from another table."""
        if handler.method is not None and handler.method in _internal_methods.values():
            return replace(handler, function=self[handler.method].function)
        return replace(self[self.get_method(handler.name)], is_inline=False)

    def _add_interceptors(self, method: Callable[..., Any]) -> Callable[..., Any]:
        if not self.interceptors:
            return method

        def call_method(turn: Any) -> Any:
            return method(turn.cell.actor, *turn.args, **turn.kwargs)

        chain = compose_chain(self.interceptors, call_method)
        return lambda *_args, **_kwargs: chain(current_turn.get())

    def _find_name(self, method: Callable[..., Any]) -> str:
        # By identity, because a decorator may have changed the function's `__name__`.
        for namespace in (*map(vars, self.cls.__mro__), _internal_methods):
            for name, value in namespace.items():
                if value is method and callable(value):
                    return name
        raise TypeError(
            f"{getattr(method, '__qualname__', method)!r} is not a method of {self.cls.__name__}. "
            f"Pass the unbound method: `ref.ask({self.cls.__name__}.method, …)`."
        )

    def _is_overridden(self, name: str) -> bool:
        return sum(name in vars(base) for base in self.cls.__mro__) > 1


class BaseActor:
    """What the core reads from an actor class: its settings and its lifecycle hooks.

    Attributes:
        mailbox_size: The number of queued messages at which `tell` waits.
        supervision: What happens after a handler fails.
    """

    mailbox_size: ClassVar[int] = 1024
    supervision: ClassVar[Supervision] = Supervision()

    # Dunder names, so that no attribute of a user's subclass can replace them.
    __sennit_interceptors__: ClassVar[tuple[TurnInterceptor, ...]] = (call_on_turn,)
    __sennit_handlers__: ClassVar[HandlerTable]

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if cls.mailbox_size < 1:
            raise ValueError(
                f"`{cls.__name__}.mailbox_size` must be at least 1, got {cls.mailbox_size!r}."
            )
        cls.__sennit_handlers__ = HandlerTable(cls)

    def __sennit_restart__(self, previous: Self) -> None:
        """Let a base class copy its own state on a restart, even if `on_restart` is overridden."""

    async def on_start(self) -> None:
        """Run before the first message. If this raises, the actor does not start."""

    async def on_stop(self) -> None:
        """Run after the last message, once the children have stopped."""

    def on_restart(self, previous: Self) -> None:
        """Run on the new instance after a restart, before `on_start`.

        Args:
            previous: The instance that failed.
        """

    async def on_turn(self, handle: Callable[[], Any]) -> Any:
        """Wrap every turn, including `on_start` and `on_stop`.

        Args:
            handle: Calls the handler. It returns a coroutine if the handler is async.

        Returns:
            The result of the turn.
        """
        result = handle()
        return await result if isinstance(result, CoroutineType) else result


BaseActor.__sennit_handlers__ = HandlerTable(BaseActor)
