"""Tracking of active requests, for admission control, client disconnects and graceful shutdown."""

import asyncio
from collections.abc import Awaitable, Callable

from aiohttp import web
from aiohttp.typedefs import Handler
from anyio import move_on_after

from ..errors import ApiError
from ..limits import KeyedConcurrencyLimit, Limits

_DISCONNECT_POLL_INTERVAL = 0.5
_CANCELLATION_TIMEOUT = 1.0


class RequestTracker:
    """Limits concurrent requests, and cancels them on client disconnect or at shutdown."""

    def __init__(self, limits: Limits) -> None:
        self._drain_timeout = limits.drain
        self._concurrency_limit = KeyedConcurrencyLimit(limits.runs, "The server")
        self._active_requests: dict[asyncio.Timeout, web.Request] = {}
        self._poll_timer: asyncio.TimerHandle | None = None
        self._drained: asyncio.Event | None = None
        """None until a shutdown starts. Set when the last active request has finished."""

    def check_not_draining(self) -> None:
        """Raise a 503 `ApiError` if a shutdown has started."""
        if self._drained is not None:
            raise ApiError(503, "shutting_down", "The server is shutting down.", is_retryable=True)

    async def run_request(
        self, request: web.Request, handler: Handler, *, is_inference: bool
    ) -> web.StreamResponse:
        """Run `handler` in a cancellable scope, or raise `ApiError` if it cannot be admitted."""
        self.check_not_draining()
        # Inference is counted separately. Otherwise turns that wait for approval could hold every
        # slot, and the requests that approve them would be rejected.
        self._concurrency_limit.acquire_slot(is_inference)
        scope = asyncio.Timeout(None)
        self._active_requests[scope] = request
        if self._poll_timer is None:
            self._schedule_poll()
        try:
            async with scope:
                return await handler(request)
        except TimeoutError:
            if not scope.expired():
                raise
            message = "The server shut down before the request completed."
            raise ApiError(503, "shutting_down", message, is_retryable=True) from None
        finally:
            self._concurrency_limit.release_slot(is_inference)
            del self._active_requests[scope]
            if self._drained is not None and not self._active_requests:
                self._drained.set()

    async def drain_requests(self, before_cancel: Callable[[], Awaitable[None]]) -> None:
        """Reject new requests, wait for active ones, then call `before_cancel` and cancel them."""
        self._drained = asyncio.Event()
        await self._wait_until_idle(self._drained, self._drain_timeout)
        await before_cancel()
        for scope in self._active_requests:
            _cancel_scope(scope)
        await self._wait_until_idle(self._drained, _CANCELLATION_TIMEOUT)
        if self._poll_timer is not None:
            self._poll_timer.cancel()

    async def _wait_until_idle(self, drained: asyncio.Event, timeout: float) -> None:
        if self._active_requests:
            with move_on_after(timeout):
                await drained.wait()

    def _schedule_poll(self) -> None:
        self._poll_timer = asyncio.get_running_loop().call_later(
            _DISCONNECT_POLL_INTERVAL, self._cancel_disconnected_requests
        )

    def _cancel_disconnected_requests(self) -> None:
        """Poll for disconnects, because a parent application may lack `handler_cancellation`."""
        self._poll_timer = None
        for scope, request in self._active_requests.items():
            if request.transport is None:
                _cancel_scope(scope)
        if self._active_requests:
            self._schedule_poll()


def _cancel_scope(scope: asyncio.Timeout) -> None:
    if not scope.expired():
        scope.reschedule(0)
