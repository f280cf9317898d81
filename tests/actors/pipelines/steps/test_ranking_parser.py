"""Parsing of rankings, tested through the `Rank` step."""

import asyncio

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sennit.actors import Propose, Rank, run
from sennit.adapters.testing import Scripted

from ..fake_client import fake_client

pytestmark = pytest.mark.virtual_clock

PROPOSE = Propose([Scripted(str(number), repeat=True, record=False) for number in range(1, 13)])
LABELS = ["{}", "#{}", "Response {}", "**Response {}**", "[{}]", "answer #{}", "`{}`"]
SEPARATORS = [", ", ",", " > ", "; ", " and ", ", then ", "\n", "\r\n"]
LIST_MARKERS = ["{}. ", "{}) ", "- ", "* ", "Rank {}: "]
PREFIXES = ["", "Ranking: ", "Here are the top 3:\n\n", "Of the 12 responses, I choose:\n"]
SUFFIXES = ["", ".", "\n", "\n\nThese 3 are the clearest."]
COMMENTS = ["", " (9/10)", ": has 2 flaws", " (most complete)"]
RANKINGS = st.lists(st.integers(1, 12), min_size=3, max_size=3, unique=True)


def get_ranked_numbers(reply):
    _, history = asyncio.run(run([PROPOSE, Rank(Scripted(reply), 3)], "q"))
    return [int(output) for output in history[1]["outputs"]]


@given(RANKINGS, *map(st.sampled_from, (PREFIXES, LABELS, SEPARATORS, SUFFIXES)))
def test_delimited_ranking_is_parsed_in_order(ranking, prefix, label, separator, suffix):
    assert (
        get_ranked_numbers(prefix + separator.join(map(label.format, ranking)) + suffix) == ranking
    )


@given(RANKINGS, *map(st.sampled_from, (PREFIXES, LIST_MARKERS, LABELS, COMMENTS)))
def test_list_ranking_is_parsed_without_list_markers(ranking, prefix, marker, label, comment):
    lines = [
        marker.format(rank) + label.format(number) + comment
        for rank, number in enumerate(ranking, 1)
    ]
    assert get_ranked_numbers("\n".join([prefix, *lines])) == ranking


@pytest.mark.parametrize(
    ("reply", "expected_outputs", "has_fallback"),
    [
        ("4, 3", "dc", False),
        ("1. Response 4\n2. Response 3", "dc", False),
        (
            "Here are the top 2:\n\n1) **Response 4** (9/10)\n2) **Response 3** has 2 typos",
            "dc",
            False,
        ),
        ("1. 4\n2. 3", "dc", False),
        ("The top 2 responses are 4 and 3.", "dc", False),
        ("Of the 4 responses, Response 4 is best, followed by response 3.", "dc", False),
        ("1. Response 1 is vague.\n2. Response 2 is wrong.\n\nRanking: 4, 3", "dc", False),
        ("'4, 3'\n\nResponses 1, 2 are weak.", "dc", False),
        ("[4, 4, 3]", "dc", False),
        ("4\n3", "dc", False),
        ("Top 4, 3", "dc", False),
        ("First 4, then 3", "dc", False),
        ("#4 > #3 > #1", "dc", False),
        ("9, 4, 0", "d", True),
        ("7", "ab", True),
        ("1. The fourth\n2. The third", "ab", True),
        ("All 4 are equally good.", "ab", True),
        pytest.param("9" * 200_000, "ab", True, id="a very long number"),
    ],
)
async def test_rank_parses_reply_or_records_fallback(reply, expected_outputs, has_fallback):
    _, history = await run([Propose([*"abcd"]), Rank(Scripted(reply), 2)], "q", fake_client)
    assert ("".join(history[1]["outputs"]), "fallback" in history[1]) == (
        expected_outputs,
        has_fallback,
    )


RANKING_TOKENS = [
    "1",
    "4",
    "12",
    "0",
    ".",
    ",",
    " ",
    "\n",
    ")",
    ":",
    "Response ",
    "top ",
    "#",
    "٣",
    "/",
]


@given(st.lists(st.sampled_from(RANKING_TOKENS) | st.text(max_size=3), max_size=30).map("".join))
def test_rank_returns_nonempty_subset_for_any_reply(reply):
    _, history = asyncio.run(run([Propose([*"abcd"]), Rank(Scripted(reply), 2)], "q", fake_client))
    outputs = history[1]["outputs"]
    assert 1 <= len(outputs) == len(set(outputs) & set("abcd")) <= 2
