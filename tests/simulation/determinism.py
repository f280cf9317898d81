"""Replaces the sources of nondeterminism in Sennit, so that a seed replays exactly."""

import asyncio
import gc
import os
import secrets
import sys
import time
from contextlib import contextmanager
from functools import cache
from itertools import count, cycle
from random import Random, SystemRandom

import pytest

from sennit.runtime.core import cell
from sennit.runtime.lowlevel import Turn
from sennit.runtime.storage import leases
from sennit.runtime.storage.tables import logs

NONDETERMINISTIC_FUNCTIONS = (
    secrets.token_hex,
    secrets.randbits,
    logs.generate_id,
    time.time,
    time.time_ns,
    time.perf_counter,
    time.monotonic,
)


@contextmanager
def patch_nondeterminism(seed):
    """Derive random values from `seed`, and times from the running loop."""
    random, loop = Random(f"patches {seed}"), asyncio.get_running_loop()
    replacements = {
        secrets.token_hex: lambda byte_count: random.randbytes(byte_count).hex(),
        secrets.randbits: random.getrandbits,
        logs.generate_id: count(1).__next__,
        time.time: loop.time,
        time.time_ns: lambda: int(loop.time() * 1e9),
        time.perf_counter: loop.time,
        time.monotonic: loop.time,
    }
    with pytest.MonkeyPatch.context() as monkeypatch:
        for module, name, original in list_nondeterministic_globals():
            is_generator = isinstance(original, SystemRandom)
            monkeypatch.setattr(module, name, random if is_generator else replacements[original])
        monkeypatch.setattr(time, "time", loop.time)
        # A lease holder's name has both. With no machine ID, a crash is detected only by expiry.
        monkeypatch.setattr(os, "getpid", lambda: 1)
        monkeypatch.setattr(leases, "_get_machine_id", lambda: "")
        # Process-wide counters would carry over from the previous run.
        monkeypatch.setattr(cell, "_should_yield", cycle([False] * 31 + [True]).__next__)
        monkeypatch.setattr(cell, "_next_turn_id", count(1).__next__)
        # The order of a set of turns would depend on their addresses.
        monkeypatch.setattr(Turn, "__hash__", lambda turn: turn.id)
        gc.disable()  # A collection removes entries from weak containers.
        try:
            yield
        finally:
            gc.enable()


@cache
def list_nondeterministic_globals():
    return [
        (module, name, value)
        for module_name, module in list(sys.modules.items())
        if module_name.startswith(("sennit.runtime.", "sennit.actors."))
        for name, value in vars(module).items()
        if isinstance(value, SystemRandom) or any(value is f for f in NONDETERMINISTIC_FUNCTIONS)
    ]
