"""Cache breakpoint selection and write coordination, so that forks and later turns hit the cache.

Sibling requests are forks of one conversation. When their shared prefix is not cached, one of
them, the leader, writes it while the others wait.
"""

import asyncio
import zlib
from collections import OrderedDict

from sennit.actors.content.conversation import Conversation
from sennit.actors.models.model import Request

from ..protocols.base import CacheBreakpoint, CachePlan

BYTES_PER_TOKEN = 4
_CACHE_TTL = 270.0  # Providers retain an entry for at least 300 seconds.
_MAX_TRACKED_PREFIXES = 50_000
_MAX_BREAKPOINTS = 4
_MAX_LEADERS = 4
_MAX_MIXTURE_SIZE = 12  # A fork with more branches is assumed to send several to the same model.
_SIBLING_ARRIVAL_DELAY = 0.005
# Siblings wait for `_LEADER_TIMEOUT` seconds, plus the time to process the prefix at a low rate.
_LEADER_TIMEOUT = 5.0
_MIN_PREFILL_BYTES_PER_SECOND = 20_000

type _ExpiryTimes = OrderedDict[int, float]


class CacheWriteLock:
    """A leader's exclusive right to write some prefixes. Creating it registers it in `locks`."""

    def __init__(self, locks: dict[int, CacheWriteLock], keys: list[int]) -> None:
        self.released = asyncio.Event()
        self._locks = locks
        self._keys = keys
        locks.update(dict.fromkeys(keys, self))

    def release(self) -> None:
        """Wake the waiting siblings. Later calls have no effect."""
        if not self.released.is_set():
            self.released.set()
            for key in self._keys:
                del self._locks[key]


class PromptCacheTracker:
    """An estimate of the prefixes that an endpoint has cached, and the writes in progress."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._cached_keys: _ExpiryTimes = OrderedDict()
        self._seen_keys: _ExpiryTimes = OrderedDict()
        self._repeated_keys: _ExpiryTimes = OrderedDict()
        self._write_locks: dict[int, CacheWriteLock] = {}

    async def create_plan(
        self, origin: str, request: Request, fragments: list[bytes], min_size: int
    ) -> CachePlan:
        """Choose breakpoints. Cache writes cost extra, so only prefixes likely to recur get one.

        Args:
            origin: The identifier of the model and host, from `RequestEncoder.origin`.
            request: A request whose size is at least `min_size`.
            fragments: The encoded messages of `request`.
            min_size: The size in bytes of the shortest cacheable prefix.
        """
        conversation = request.conversation
        preamble_size = request.size - conversation.size
        schemas = (*request.tools, request.output) if request.output else request.tools
        namespace = hash((origin, *((schema.name, schema.size) for schema in schemas)))

        def create_breakpoint(prefix: Conversation, *, shared: bool = False) -> CacheBreakpoint:
            key = hash((namespace, *fragments[: prefix.length]))
            return CacheBreakpoint(prefix, key, preamble_size + prefix.size, shared)

        # These lists are ordered from the longest prefix to the shortest.
        min_prefix_size = min_size - preamble_size
        cacheable = [
            prefix for prefix in conversation.iter_prefixes() if prefix.size >= min_prefix_size
        ]
        fork_points = [prefix for prefix in cacheable if prefix.fork_count > 1]
        if len(fork_points) > 2:
            fork_points = [fork_points[0], fork_points[-1]]
        forks = await self._select_shared_breakpoints(
            [create_breakpoint(prefix, shared=True) for prefix in fork_points]
        )

        candidates = []
        last_reply = next((prefix for prefix in cacheable if prefix.last.role == "assistant"), None)
        is_multi_turn = last_reply and (not forks or last_reply.length > forks[0].prefix.length)
        if request.tools or is_multi_turn:
            candidates.append(conversation)  # The next request will probably extend this one.
        if last_reply and last_reply is not cacheable[-1]:
            # The previous request ended here, possibly outside the provider's lookback window.
            candidates.append(last_reply.before)
        if (system_prompt := _find_system_prompt(cacheable)) and (
            forks or candidates or self._record_occurrence(create_breakpoint(system_prompt).key)
        ):
            candidates.append(system_prompt)

        breakpoints = {fork.prefix.length: fork for fork in forks}
        for prefix in candidates:
            if len(breakpoints) < _MAX_BREAKPOINTS and prefix.length not in breakpoints:
                breakpoints[prefix.length] = create_breakpoint(prefix)
        checksum = zlib.crc32(fragments[0][:2048])
        checksum = zlib.crc32(cacheable[-1].last.text[:2048].encode(), checksum)
        routing_key = f"sennit-{checksum:08x}"
        return CachePlan([breakpoints[length] for length in sorted(breakpoints)], routing_key)

    async def acquire_write_lock(self, plan: CachePlan, min_size: int) -> CacheWriteLock | None:
        """Wait while a sibling writes the shared prefixes, and lock any that remain uncached.

        Returns:
            The lock, or None if the prefixes are cached or `_MAX_LEADERS` leaders have failed.
        """
        locks = self._write_locks
        for _ in range(_MAX_LEADERS):
            uncached = self._find_uncached_breakpoints(plan, min_size)
            if not uncached:
                break
            leader_lock = next((locks[point.key] for point in uncached if point.key in locks), None)
            if leader_lock is None:
                return CacheWriteLock(locks, [point.key for point in uncached])
            prefill_time = uncached[-1].size / _MIN_PREFILL_BYTES_PER_SECOND
            try:
                async with asyncio.timeout(_LEADER_TIMEOUT + prefill_time):
                    await leader_lock.released.wait()
            except TimeoutError:
                leader_lock.release()
        return None

    def record_write(self, plan: CachePlan) -> None:
        """Record that the provider has cached the prefixes of `plan`."""
        for point in plan.breakpoints:
            self._refresh_expiry(self._cached_keys, point.key)

    def _find_uncached_breakpoints(self, plan: CachePlan, min_size: int) -> list[CacheBreakpoint]:
        """Return the shared breakpoints that each add at least `min_size` uncached bytes."""
        now, covered_size = self._loop.time(), 0
        uncached: list[CacheBreakpoint] = []
        for point in plan.breakpoints:
            if self._cached_keys.get(point.key, now) > now:
                uncached, covered_size = [], point.size
            elif point.shared and point.size - covered_size >= min_size:
                uncached, covered_size = [*uncached, point], point.size
        return uncached

    async def _select_shared_breakpoints(
        self, forks: list[CacheBreakpoint]
    ) -> list[CacheBreakpoint]:
        """Omit fork points that no sibling sends to this model, as in a mixture of models."""
        unconfirmed = [
            fork
            for fork in forks
            if fork.prefix.fork_count <= _MAX_MIXTURE_SIZE and not self._record_occurrence(fork.key)
        ]
        if unconfirmed:
            await asyncio.sleep(_SIBLING_ARRIVAL_DELAY)
        repeated_keys = self._repeated_keys
        return [fork for fork in forks if fork not in unconfirmed or fork.key in repeated_keys]

    def _record_occurrence(self, key: int) -> bool:
        """Record a use of the prefix `key`, and return whether it recurred within `_CACHE_TTL`."""
        if is_repeated := self._seen_keys.get(key, 0) > self._loop.time():
            self._refresh_expiry(self._repeated_keys, key)
        else:
            self._repeated_keys.pop(key, None)
        self._refresh_expiry(self._seen_keys, key)
        return is_repeated

    def _refresh_expiry(self, expiry_times: _ExpiryTimes, key: int) -> None:
        expiry_times[key] = self._loop.time() + _CACHE_TTL
        expiry_times.move_to_end(key)
        if len(expiry_times) > _MAX_TRACKED_PREFIXES:
            expiry_times.popitem(last=False)


def _find_system_prompt(prefixes_longest_first: list[Conversation]) -> Conversation | None:
    system_prompt = None
    for prefix in reversed(prefixes_longest_first):
        if prefix.last.role != "system":
            break
        system_prompt = prefix
    return system_prompt
