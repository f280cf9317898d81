"""Cluster-wide provider rate limits, which the driver process enforces."""

import asyncio
from collections.abc import Callable, Hashable
from typing import override

from ..providers.transport.rate_limiter import (
    RateLimiter,
    RateLimiterRegistry,
    RateLimits,
    TokenReservation,
)
from .node import ClusterNode, NodeConnection
from .rpc import Release


class SharedLimiter(RateLimiter):
    """A worker's rate limiter. If limits are configured, it first acquires a slot on the driver."""

    def __init__(self, node: ClusterNode, account_id: str) -> None:
        super().__init__(node.loop)
        self._node = node
        self._account_id = account_id
        self._published_limits: set[RateLimits] = set()
        self._driver_slots: dict[object, tuple[Callable[[int], None], TokenReservation]] = {}
        """The release function and the reservation of each task that holds a slot."""

    @override
    def apply_limits(self, limits: RateLimits) -> None:
        if limits not in self._published_limits:
            self._published_limits.add(limits)
            super().apply_limits(RateLimits(limits.concurrency))
            self._node.driver.post_frame(_apply_limits_on_driver, self._account_id, limits)

    @override
    def try_acquire_slot(self) -> bool:
        return not self._published_limits and super().try_acquire_slot()

    @override
    async def acquire_slot(self, origin: Hashable, reservation: TokenReservation) -> None:
        if self._published_limits:
            release_slot = await self._node.driver.acquire_resource(
                _acquire_slot_on_driver, self._account_id, origin, reservation
            )
            self._driver_slots[asyncio.current_task()] = release_slot, reservation
        try:
            await super().acquire_slot(origin, reservation)
        except asyncio.CancelledError:
            self._release_driver_slot()
            raise

    @override
    def record_usage(self, reservation: TokenReservation, tokens: int) -> None:
        reservation.tokens = tokens

    @override
    def release_slot(self) -> None:
        self._release_driver_slot()
        super().release_slot()

    def _release_driver_slot(self) -> None:
        if (slot := self._driver_slots.pop(asyncio.current_task(), None)) is not None:
            release_slot, reservation = slot
            release_slot(reservation.tokens)


def _apply_limits_on_driver(
    connection: NodeConnection, account_id: str, limits: RateLimits
) -> None:
    connection.node.resource(RateLimiterRegistry)[account_id].apply_limits(limits)


async def _acquire_slot_on_driver(
    connection: NodeConnection, account_id: str, origin: Hashable, reservation: TokenReservation
) -> Release:
    limiter = connection.node.resource(RateLimiterRegistry)[account_id]
    await limiter.acquire_slot(origin, reservation)

    def release_slot(tokens: int | None = None) -> None:
        if tokens is not None:
            limiter.record_usage(reservation, tokens)
        limiter.release_slot()

    return release_slot
