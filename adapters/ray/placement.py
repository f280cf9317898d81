"""Which worker owns a key.

A consistent hash selects the worker. An actor that is not stored cannot move when workers are
added, and must not be recreated silently when its worker dies. So the driver also records the
owner of each such key, which a worker looks up on the key's first message.
"""

import asyncio
from hashlib import blake2b
from typing import Any
from weakref import WeakValueDictionary

from msgspec import Struct

from sennit.runtime.lowlevel import get_stored_name

from .rpc import Connection

type _ActorName = tuple[str, str, str]
"""The module and qualified name of a class, and a key."""


class MembershipTable(Struct, frozen=True):
    """The workers of a cluster, as the driver last published them."""

    slots: tuple[int, ...] = ()
    """The ID of the worker for each hash slot. A dead worker stays until it is replaced."""
    actor_handles: dict[int, Any] = {}
    dead_ids: frozenset[int] = frozenset()


def compute_slot(cls: type, key: str, slot_count: int) -> int:
    """Return a key's slot by Lamping and Veach's jump hash, which moves keys only to new slots."""
    name = f"{get_stored_name(cls)}:{key}".encode(errors="surrogatepass")
    state, slot, next_slot = int.from_bytes(blake2b(name, digest_size=8).digest()), 0, 0
    while next_slot < slot_count:
        slot = next_slot
        state = (state * 2862933555777941757 + 1) % 2**64
        next_slot = ((slot + 1) << 31) // ((state >> 33) + 1)
    return slot


class PlacementDirectory:
    """A node's membership table, and the owners of the keys that are not stored."""

    def __init__(self) -> None:
        self.membership = MembershipTable()
        self.owner_ids: dict[_ActorName, int] = {}
        """Authoritative on the driver, and a cache on a worker."""
        self._claim_locks: WeakValueDictionary[_ActorName, asyncio.Lock] = WeakValueDictionary()

    async def claim_key(self, driver: Connection, cls: type, key: str) -> int:
        """Return the key's owner, which is this worker if it had none. Callers resume in order."""
        name = cls.__module__, cls.__qualname__, key
        owner_id = self.owner_ids.get(name)
        if owner_id is None or owner_id in self.membership.dead_ids or name in self._claim_locks:
            async with self._claim_locks.setdefault(name, asyncio.Lock()):
                owner_id = self.owner_ids.get(name)
                if owner_id is None or owner_id in self.membership.dead_ids:
                    owner_id = await driver.call_function(_claim_on_driver, name)
                    self.owner_ids[name] = owner_id
        return owner_id

    def release_key(self, driver: Connection, cls: type, key: str) -> None:
        """Delete the record of a stopped actor's owner, unless a new message is claiming it."""
        if (name := (cls.__module__, cls.__qualname__, key)) not in self._claim_locks:
            self.owner_ids.pop(name, None)
            driver.post_frame(_release_on_driver, name)


async def _claim_on_driver(connection: Connection, name: _ActorName) -> int:
    placement: PlacementDirectory = connection.node.placement
    return placement.owner_ids.setdefault(name, connection.peer_id)


def _release_on_driver(connection: Connection, name: _ActorName) -> None:
    placement: PlacementDirectory = connection.node.placement
    owner_id = placement.owner_ids.get(name)
    if owner_id == connection.peer_id or owner_id in placement.membership.dead_ids:
        del placement.owner_ids[name]
