"""A runtime on a background thread, for synchronous code such as Django, Flask and scripts."""

import concurrent.futures.thread  # noqa: F401 (registers its exit hook before `_close_open_portals`)
import os
import threading
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Generator
from contextlib import ExitStack
from typing import Any, Self

from anyio.from_thread import BlockingPortal, start_blocking_portal

from sennit.actors.awaitables import discard_definition
from sennit.runtime import Actor, Ref, Runtime, SennitError

_END_OF_STREAM: Any = object()
_open_portals: set[Portal] = set()


class Portal:
    """A thread-safe, blocking interface to a runtime.

    The portal opens on first use. If it is not closed explicitly, it closes at interpreter exit.

    Args:
        runtime: A runtime that is not open yet, such as `Runtime(store=…)`. Defaults to a new one.
    """

    def __init__(self, runtime: Runtime | None = None) -> None:
        self.runtime = runtime or Runtime()
        self._lock = threading.Lock()
        self._exit_stack = ExitStack()
        self._blocking_portal: BlockingPortal | None = None
        self._owner_pid: int | None = None
        self._is_closed = False

    def get[A: Actor](self, cls: type[A], key: str) -> Ref[A]:
        """Call `Runtime.get`, which is not thread-safe, on the runtime's thread.

        Args:
            cls: The actor class.
            key: The key that identifies the actor among those of `cls`.

        Returns:
            A reference to the keyed actor.

        Raises:
            SennitError: The portal is closed, or was opened before the process forked.
        """
        return self._ensure_open().call(self.runtime.get, cls, key)

    def run[T](self, work: Awaitable[T], *, timeout: float | None = None) -> T:
        """Await `work` on the runtime's thread, and block until it completes.

        Args:
            work: A coroutine or rune. A timeout or `KeyboardInterrupt` cancels it.
            timeout: The maximum wait in seconds, or None for no limit.

        Returns:
            The result of `work`. An exception from `work` propagates to the caller.

        Raises:
            TimeoutError: `timeout` elapsed.
            SennitError: The portal is closed, or was opened before the process forked.
        """
        try:
            future = self._ensure_open().start_task_soon(lambda: work)
        except BaseException:
            discard_definition(work)
            raise
        try:
            return future.result(timeout)
        finally:
            future.cancel()

    def iterate[T](self, items: AsyncIterable[T]) -> Generator[T]:
        """Convert an async iterable to a blocking generator.

        Args:
            items: The stream to read. Closing the generator cancels it, which a WSGI server does
                when its client disconnects.

        Yields:
            Each item of `items`.

        Raises:
            SennitError: The portal is closed, or was opened before the process forked.
        """
        iterator = aiter(items)
        try:
            while (item := self.run(_get_next_item(iterator))) is not _END_OF_STREAM:
                yield item
        finally:
            if hasattr(iterator, "aclose") and not self._is_closed:
                self.run(iterator.aclose())

    def close(self) -> None:
        """Wait up to the runtime's `stop_timeout` for running turns, and then stop the thread."""
        self.__exit__(None, None, None)

    def __enter__(self) -> Self:
        self._ensure_open()
        return self

    def __exit__(self, *exc_info: Any) -> None:
        with self._lock:
            if self._is_closed:
                return
            self._is_closed = True
        _open_portals.discard(self)
        if self._owner_pid == os.getpid():
            self._exit_stack.__exit__(*exc_info)

    def _ensure_open(self) -> BlockingPortal:
        if self._owner_pid not in (None, os.getpid()):
            raise SennitError(
                f"This portal was opened in process {self._owner_pid}, and its thread does not "
                f"exist in the forked process {os.getpid()}. Do not use a portal before forking."
            )
        with self._lock:
            if self._is_closed:
                raise SennitError("This portal is closed.")
            if self._blocking_portal is None:
                with ExitStack() as stack:
                    portal = stack.enter_context(start_blocking_portal())
                    stack.callback(portal.call, portal.stop, True)
                    stack.enter_context(portal.wrap_async_context_manager(self.runtime))
                    self._exit_stack = stack.pop_all()
                self._blocking_portal, self._owner_pid = portal, os.getpid()
                _open_portals.add(self)
            return self._blocking_portal


async def _get_next_item[T](iterator: AsyncIterator[T]) -> T:
    return await anext(iterator, _END_OF_STREAM)


def _close_open_portals() -> None:
    for portal in list(_open_portals):
        portal.close()


# `atexit` hooks run after thread pools have shut down, but the last turns need those pools to
# commit. The standard library has no public hook that runs earlier.
threading._register_atexit(_close_open_portals)  # type: ignore[attr-defined]  # noqa: SLF001
