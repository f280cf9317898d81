"""Majority voting and answer extraction."""

from decimal import Decimal

import pytest

from sennit.actors import (
    Majority,
    Propose,
    SelfConsistency,
    run,
)
from sennit.actors.pipelines.answer_extraction import extract_last_number
from sennit.adapters.testing import Scripted

pytestmark = pytest.mark.virtual_clock


@pytest.mark.parametrize(
    ("extract", "texts", "expected"),
    [
        ("text", ["Rome", "Paris.", " paris"], "Paris."),
        ("text", ["b", "a", "a", "b"], "b"),
        ("number", ["no idea", "unsure", "so 1,000", "7", "$1000.00"], "so 1,000"),
        (len, ["aa", "b", "c"], "b"),
    ],
)
async def test_majority_selects_most_common_answer_and_earliest_on_tie(extract, texts, expected):
    result, history = await run([Propose([*map(Scripted, texts)]), Majority(extract)], "q")
    assert (result, history[1]["llm_calls"]) == (expected, [])


@pytest.mark.parametrize(
    ("text", "number"),
    [("is -3.5.", "-3.5"), ("10-3", "3"), ("-$1,200", "-1200"), ("1,2", "2"), ("about .5", "0.5")],
)
def test_extract_last_number(text, number):
    assert extract_last_number(text) == Decimal(number)


@pytest.mark.parametrize(
    ("samples", "expected_call_count", "expected"),
    [("aaaaaaaaa", 5, "a"), ("abaaaaaaa", 6, "a"), ("bababaaba", 9, "a")],
)
async def test_self_consistency_stops_when_vote_is_decided(samples, expected_call_count, expected):
    result, [record] = await run([SelfConsistency([Scripted(*samples)], n=9)], "q")
    assert (result, len(record["llm_calls"])) == (expected, expected_call_count)
