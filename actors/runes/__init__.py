"""The runes, which are the operations on a strand, imported as `L`.

Each works as `await L.…` and as `yield from L.…`. The names of the runes and of
their parameters are part of the fingerprint that `L.once` stores, so they cannot be changed.
"""

from .children import receive, ref, spawn
from .conversation import append, messages, system, user
from .effects import idempotency_key, once
from .forks import all, catch, race, run, strand
from .iterators import each, stream
from .replies import assistant, boolean, enum, infer, integer, number, string
from .settings import budget, emit, focus, locals, tool, tools, usage

__all__ = [
    "all",
    "append",
    "assistant",
    "boolean",
    "budget",
    "catch",
    "each",
    "emit",
    "enum",
    "focus",
    "idempotency_key",
    "infer",
    "integer",
    "locals",
    "messages",
    "number",
    "once",
    "race",
    "receive",
    "ref",
    "run",
    "spawn",
    "strand",
    "stream",
    "string",
    "system",
    "tool",
    "tools",
    "usage",
    "user",
]
