"""A simulation of Anthropic's documented prompt cache."""

from collections.abc import Iterator
from typing import NamedTuple

import msgspec

from ..scripted import BYTES_PER_TOKEN
from .protocols import JsonObject, get_content_blocks

MAX_BREAKPOINTS = 4
LOOKBACK_BLOCKS = 20
MIN_CACHEABLE_TOKENS = 1024
TTL_SECONDS = 300.0


class CacheLookup(NamedTuple):
    """A request's token counts, and the keys of the entries that it reads or writes."""

    input_tokens: int
    read_tokens: int
    write_tokens: int
    keys: list[int]


class PromptCache:
    """A cache whose entries are written at breakpoints, and are readable once a response starts."""

    def __init__(self) -> None:
        self._expiry_times: dict[int, float] = {}

    def look_up_request(self, request: JsonObject, now: float) -> CacheLookup:
        """Compute the cache reads and writes of `request` without modifying the cache.

        Raises:
            ValueError: The request has more than `MAX_BREAKPOINTS` breakpoints.
        """
        key = hash(msgspec.json.encode([request["model"], request.get("output_config")]))
        token_count = 0
        prefixes: list[tuple[int, int]] = []  # (token count, key) after each block.
        breakpoints = set()
        for index, (section, block) in enumerate(_iter_prefix_blocks(request)):
            content = msgspec.json.encode({k: block[k] for k in block if k != "cache_control"})
            key = hash((key, section, content))
            token_count += len(block.get("text", content)) // BYTES_PER_TOKEN
            prefixes.append((token_count, key))
            if block.get("cache_control"):
                breakpoints.add(index)
        if request.get("cache_control"):
            breakpoints.add(len(prefixes) - 1)
        if len(breakpoints) > MAX_BREAKPOINTS:
            raise ValueError(
                f"`cache_control` must be set on at most {MAX_BREAKPOINTS} blocks, "
                f"got {len(breakpoints)}."
            )

        candidates = (
            prefix
            for index in breakpoints
            for prefix in prefixes[max(index + 1 - LOOKBACK_BLOCKS, 0) : index + 1]
        )
        hits = [(size, key) for size, key in candidates if self._expiry_times.get(key, now) > now]
        writes = [prefixes[i] for i in breakpoints if prefixes[i][0] >= MIN_CACHEABLE_TOKENS]
        read_tokens = max((size for size, _ in hits), default=0)
        stored_tokens = max((size for size, _ in writes), default=0)
        keys = [key for _, key in hits + writes]
        return CacheLookup(token_count, read_tokens, max(stored_tokens - read_tokens, 0), keys)

    def store_entries(self, lookup: CacheLookup, now: float) -> None:
        """Create or refresh the entries of `lookup`."""
        self._expiry_times.update(dict.fromkeys(lookup.keys, now + TTL_SECONDS))


def _iter_prefix_blocks(request: JsonObject) -> Iterator[tuple[str, JsonObject]]:
    """Yield each block with its section or role, in cache prefix order."""
    yield from (("tools", tool) for tool in request.get("tools", ()))
    yield from (("system", block) for block in get_content_blocks(request.get("system")))
    for message in request["messages"]:
        yield from ((message["role"], block) for block in get_content_blocks(message["content"]))
