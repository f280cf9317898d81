"""The steps that call no model themselves."""

import asyncio

import pytest

from sennit.actors import (
    Dropout,
    Filter,
    Map,
    Propose,
    Repeat,
    Sample,
    Shuffle,
    Take,
    run,
)
from sennit.adapters.testing import Scripted

from ..fake_client import fake_client

pytestmark = pytest.mark.virtual_clock


async def test_seed_makes_random_steps_reproducible():
    steps = [Propose([*"abcdefgh"]), Shuffle(), Dropout(0.3), Sample(3), Dropout(1)]

    async def get_outputs(seed):
        return [step["outputs"] for step in (await run(steps, "q", fake_client, seed=seed))[1]]

    proposed, shuffled, _, sampled, last = first = await get_outputs(1)
    assert first == await get_outputs(1) != await get_outputs(2)
    assert sorted(shuffled) == proposed != shuffled
    assert (len(sampled), len(last)) == (3, 1)


async def test_filter_and_map_accept_async_functions():
    async def is_not_a(text):
        await asyncio.sleep(1)
        return text != "a"

    steps = [
        Propose([*"abc"]),
        Filter(is_not_a),
        Map(lambda text: asyncio.sleep(1, text * 2)),
        Take(5),
    ]
    assert (await run(steps, "q", fake_client))[1][-1]["outputs"] == ["bb", "cc"]
    assert asyncio.get_running_loop().time() == 2


@pytest.mark.parametrize(("until", "rounds"), [(None, 3), (lambda texts: len(texts[0]) > 2, 2)])
async def test_repeat_stops_at_condition_or_limit(until, rounds):
    steps = [Propose([Scripted("a")]), Repeat([Map(lambda text: text + "!")], until, limit=3)]
    result, history = await run(steps, "q")
    assert (result, history[-1]["rounds"]) == ("a" + "!" * rounds, rounds)
    assert [record["step"] for record in history] == ["Propose", *["Map"] * rounds, "Repeat"]
