"""The runtime: a tree of actors and their shared resources, on one event loop."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Hashable
from contextlib import suppress
from contextvars import Context, ContextVar, copy_context
from threading import get_ident
from typing import Any, ClassVar, Self, cast

from .core import lifecycle
from .core.cell import Cell
from .core.deadlock import DeadlockDetector
from .core.directory import Directory
from .core.handlers import BaseActor
from .core.observers import Observer, OnEvent
from .core.ref import Ref
from .core.tree import ActorInfo, describe_tree, walk_tree
from .core.turn import Turn, current_turn, get_current_turn
from .durability.persistence import find_persistence
from .durability.service import StorageService
from .errors import ActorStopped, SennitError
from .storage.codec import set_ref_resolver
from .storage.leases import LeaseManager
from .storage.schema import prepare_schema
from .storage.store import Database, Store
from .util.futures import wait_shielded
from .util.logging import log_warning

_DEFAULT_STOP_TIMEOUT = 5.0
_entered_runtime: ContextVar[tuple[Runtime, Turn | None] | None] = ContextVar(
    "sennit.runtime", default=None
)
"""The runtime of the innermost `async with` block, and the turn that entered it."""
_open_runtimes: dict[asyncio.AbstractEventLoop, list[Runtime]] = {}
_default_runtimes: dict[asyncio.AbstractEventLoop, tuple[Runtime, object]] = {}


class Runtime:
    """Runs actors. Use it as `async with Runtime() as rt`; leaving the block stops them in order.

    Args:
        store: Where keyed agents and keyed runs are persisted: `SQLite(…)` or `Postgres(…)`.
        on_event: An observer of every event. It may be `def` or `async def`.
        stop_timeout: Seconds that a stop waits for queued messages before it cancels turns. By
            default it waits 5 seconds, and a shutdown then lets stored agents' tools finish.
        worker: Whether the runtime runs stored agents' turns. If false, it only reads, sends and
            decides, and another process's runtime runs the turns.

    Raises:
        TypeError: `store` is not a store.
        StoreError: On entering the block, if the store cannot be opened or migrated.
    """

    loop: asyncio.AbstractEventLoop
    context: Context
    owns_messages: ClassVar[bool] = True
    """Other workers leave the messages that this one accepts. A cluster places them instead."""

    def __init__(
        self,
        *,
        store: Store | None = None,
        on_event: OnEvent | None = None,
        stop_timeout: float | None = None,
        worker: bool = True,
    ) -> None:
        if store is not None and not hasattr(store, "connect"):
            raise TypeError(
                f"`store` must be `SQLite(path)` or `Postgres(dsn)`, got {type(store).__name__}."
            )
        self.store = store
        self.stop_timeout = _DEFAULT_STOP_TIMEOUT if stop_timeout is None else stop_timeout
        self.has_default_stop_timeout = stop_timeout is None
        self.is_worker = worker
        self._observer = None if on_event is None else Observer(on_event)
        self.observers: tuple[OnEvent, ...] = (
            (self._observer.deliver_event,) if self._observer else ()
        )
        self.thread_id: int | None = None
        self.is_closing = False
        self.root: Cell[Any] = Cell(self, None, BaseActor.__sennit_handlers__)
        self.detector = DeadlockDetector()
        self.directory = Directory(BaseActor, self._create_cell)
        self.abandoned_tasks: set[object] = set()
        self._storage: StorageService | None = None
        self._resources: dict[Hashable, Any] = {}
        self._shutdown_task: asyncio.Task[None] | None = None

    @staticmethod
    def current() -> Runtime:
        """Find the runtime for the calling code.

        Returns:
            The runtime of the current turn or `async with` block, or else the only one open on
            this event loop, or else the loop's default runtime.

        Raises:
            SennitError: Several runtimes are open on this loop, and none is the context's.
        """
        turn = current_turn.get()
        runtime, entering_turn = _entered_runtime.get() or (None, None)
        if turn is not None and turn is not entering_turn:
            runtime = cast(Runtime, turn.cell.runtime)
        if runtime is not None and runtime.is_usable:
            return runtime
        loop = asyncio.get_running_loop()
        match _open_runtimes.get(loop, []):
            case []:
                return _get_default_runtime(loop)
            case [only_runtime]:
                return only_runtime
        raise SennitError("Several runtimes are open on this event loop. Pass one as `runtime=`.")

    @property
    def stored(self) -> StorageService:
        """Lists, exports and deletes what is in the store. Raises `SennitError` without one."""
        if self.store is None:
            raise SennitError("This call needs a store: `async with Runtime(store=SQLite(path))`.")
        self.check_thread()
        assert self._storage is not None
        return self._storage

    @property
    def is_usable(self) -> bool:
        """Whether the runtime is running on the caller's thread, and has not shut down."""
        has_shut_down = self._shutdown_task is not None and self._shutdown_task.done()
        return self.thread_id == get_ident() and not has_shut_down and self.loop.is_running()

    async def __aenter__(self) -> Self:
        self.bind_to_loop(copy_context())
        self.context.run(_entered_runtime.set, (self, None))
        if self.store is not None:
            database = Database(self.store, await self.store.connect(prepare_schema))
            leases = LeaseManager(database, owns_messages=self.is_worker and self.owns_messages)
            self._storage = StorageService(
                self, leases, self.get_owned_cell, is_worker=self.is_worker
            )
        _open_runtimes.setdefault(self.loop, []).append(self)
        self._outer_entry = _entered_runtime.get()
        _entered_runtime.set((self, get_current_turn()))
        return self

    async def __aexit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if (entry := _entered_runtime.get()) is not None and entry[0] is self:
            _entered_runtime.set(self._outer_entry)
        is_interrupted = error_type is not None and not issubclass(error_type, Exception)
        await self.aclose(0 if is_interrupted else None)

    async def spawn[**P, A: BaseActor](
        self, cls: Callable[P, A], /, *args: P.args, **kwargs: P.kwargs
    ) -> Ref[A]:
        """Start a top-level actor.

        Args:
            cls: The actor class, or a function that returns an instance.
            *args: Its positional arguments.
            **kwargs: Its keyword arguments.

        Returns:
            The actor's reference, once its `on_start` has run.

        Raises:
            Exception: Whatever the constructor or `on_start` raised.
        """
        return await lifecycle.spawn_actor(self.root, cls, args, kwargs)

    def get[A: BaseActor](self, cls: type[A], key: str) -> Ref[A]:
        """Look up a keyed actor. It is created on its first message.

        Args:
            cls: The actor class.
            key: Identifies the one actor of that class.

        Returns:
            The actor's reference.

        Raises:
            TypeError: `cls` is not an actor class, or `key` is not a string.
            ValueError: The actor is stored, and `key` is empty, too long or contains NUL.
        """
        return self.directory.get_cell(cls, key)

    def register[A: BaseActor](
        self, cls: type[A], factory: Callable[[], Any] | Callable[[str], Any]
    ) -> None:
        """Set how the keyed actors of a class are created.

        Args:
            cls: The actor class.
            factory: Returns an instance. It may take the key, and may be async.
        """
        self.directory.register_factory(cls, factory)

    async def create_instance[A: BaseActor](self, cls: type[A]) -> A:
        """Return an instance that is not running, from the class's factory with the key None."""
        actor = self.directory.get_factory(cls, None)()
        return cast(A, await actor if asyncio.iscoroutine(actor) else actor)

    def resource[T](self, factory: Callable[..., T], *args: Hashable) -> T:
        """Return this runtime's one `factory(*args)`. Its `aclose` runs after the last actor."""
        key = (factory, args)
        if key not in self._resources:
            self._resources[key] = factory(*args)
        return cast(T, self._resources[key])

    def tree(self) -> list[ActorInfo]:
        """List the live actors.

        Returns:
            A description of each actor, with parents before their children.
        """
        return describe_tree(self.root)

    async def aclose(self, timeout: float | None = None) -> None:
        """Reject messages from outside, let running work finish, and stop every actor.

        Args:
            timeout: Seconds until turns are cancelled. The default is `stop_timeout`.
        """
        self.check_thread()
        if self._shutdown_task is None:
            self.is_closing = True
            deadline = self.loop.time() + (self.stop_timeout if timeout is None else timeout)
            finishes_tools = timeout is None and self.has_default_stop_timeout
            self._shutdown_task = asyncio.Task(
                self._shut_down(deadline, finishes_tools), context=self.context.copy()
            )
        await wait_shielded(self._shutdown_task, lambda: lifecycle.begin_stop(self.root, 0))
        self._shutdown_task.result()

    # The remaining methods are for the core and for subclasses.

    def is_stored_class(self, cls: type) -> bool:
        """Return whether the keyed actors of this class are kept in the store."""
        return self.store is not None and find_persistence(cls) is not None

    def get_owned_cell(self, cls: type, key: str) -> Cell[Any] | None:
        """Return the cell of a keyed actor, or None if another process is responsible for it."""
        return self.directory.get_cell(cls, key)

    def bind_to_loop(self, context: Context) -> None:
        """Start the runtime on the running loop, with `context` for its own work."""
        if self.thread_id is not None:
            raise SennitError("A runtime can be opened only once. Create a new one.")
        self.loop, self.thread_id, self.context = asyncio.get_running_loop(), get_ident(), context
        context.run(current_turn.set, None)
        self.root.state, self.root.is_idle = "running", True

    def check_thread(self) -> None:
        """Raise `SennitError` unless the caller is on the runtime's event loop."""
        if self.thread_id is None:
            raise SennitError("This runtime is not open. Use `async with Runtime() as rt`.")
        if self.thread_id != get_ident():
            raise SennitError(
                "An actor must be called from its runtime's event loop. From another thread, "
                "use `anyio.from_thread` or `asyncio.run_coroutine_threadsafe`."
            )

    def check_open(self, sender: Turn | None) -> None:
        """Raise unless the runtime accepts a message from `sender`."""
        if self.is_closing and (sender is None or self.root.state == "stopped"):
            raise ActorStopped("The runtime has shut down, so this message did not run.")
        if self.thread_id != get_ident():
            self.check_thread()

    def _create_cell(self, cls: type[BaseActor], key: str) -> Cell[Any]:
        if self.is_stored_class(cls):
            return self.stored.create_cell(cls, key)
        return Cell(self, self.root, cls.__sennit_handlers__, key)

    async def _shut_down(self, deadline: float, finishes_tools: bool) -> None:
        try:
            # No actor stops while any is busy, since a busy one may still need the others.
            while (remaining := deadline - self.loop.time()) > 0 and (
                turns := self._list_busy_turns()
            ):
                await asyncio.wait([turn.create_done_future() for turn in turns], timeout=remaining)
                await asyncio.sleep(0)
            if finishes_tools and self._storage is not None:
                await self._storage.wait_for_unrepeatable_steps()
        finally:
            if final_turn := lifecycle.begin_stop(self.root, deadline - self.loop.time()):
                await final_turn.create_done_future()
            while self._resources:
                await _close_resource(self._resources.popitem()[1])
            await _close_resource(self._storage)
            await _close_resource(self._observer)
            if self in (runtimes := _open_runtimes.get(self.loop, [])):
                runtimes.remove(self)
                if not runtimes:
                    del _open_runtimes[self.loop]

    def _list_busy_turns(self) -> list[Turn]:
        # A fork whose result is needed keeps its parent's turn busy.
        return [
            turn
            for cell, depth in walk_tree(self.root)
            if not (cell.is_idle and cell.optional_state is None) and not (depth and cell.is_fork)
            for turn in cell.running_turns or list(cell.mailbox or ())[-1:]
        ]


async def _close_resource(resource: object) -> None:
    try:
        if hasattr(resource, "aclose"):
            await resource.aclose()
    except Exception as error:
        log_warning("resource failed to close", resource=type(resource).__name__, exc_info=error)


def _get_default_runtime(loop: asyncio.AbstractEventLoop) -> Runtime:
    if loop not in _default_runtimes:
        for other_loop in list(_default_runtimes):
            if other_loop.is_closed():
                _default_runtimes.pop(other_loop, None)
        runtime = Runtime()
        # It outlives its first caller, so it must not keep that caller's context.
        runtime.bind_to_loop(Context())
        finalizer = _close_with_loop(runtime)
        with suppress(StopIteration):
            finalizer.asend(None).send(None)
        _default_runtimes[loop] = runtime, finalizer
    return _default_runtimes[loop][0]


async def _close_with_loop(runtime: Runtime) -> AsyncGenerator[None]:
    """Close the runtime when `asyncio.run` finalizes async generators. This needs no task."""
    try:
        yield
    finally:
        if not runtime.loop.is_closed():
            await runtime.aclose(0)
        _default_runtimes.pop(runtime.loop, None)


def _resolve_stored_ref(stored_name: str, key: str) -> Ref[Any]:
    runtime = Runtime.current()
    if (cls := runtime.directory.find_class(stored_name)) is None:
        raise TypeError(f"No imported actor class has the stored name {stored_name!r}")
    return runtime.get(cls, key)


set_ref_resolver(_resolve_stored_ref)
