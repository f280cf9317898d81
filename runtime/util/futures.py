"""Waking futures, and waiting for them under both asyncio and anyio cancellation."""

import asyncio
from collections.abc import Callable
from typing import Any


def wake_all(futures: list[asyncio.Future[None]]) -> None:
    """Complete each pending future, and empty the list."""
    for future in futures:
        if not future.done():
            future.set_result(None)
    futures.clear()


async def wait_shielded(
    future: asyncio.Future[Any], on_cancel: Callable[[], object] = lambda: None
) -> None:
    """Wait for `future` even if the caller is cancelled, and then re-raise the cancellation.

    The shield suppresses an anyio scope, which would cancel every await. `Task.cancel` is not
    affected by the shield, and each such call invokes `on_cancel`.
    """
    import anyio  # Only this slow path needs it.

    cancellation = None
    with anyio.CancelScope(shield=True):
        while not future.done():
            try:
                await asyncio.wait([future])
            except asyncio.CancelledError as error:
                cancellation = error
                on_cancel()
    if cancellation is not None:
        raise cancellation


def raise_if_cancelled() -> None:
    """Raise a cancellation of the current task that a shielded commit has deferred."""
    if (task := asyncio.current_task()) is not None and task.cancelling():
        raise asyncio.CancelledError
