"""Hypothesis strategies that introduce a few errors into valid JSON or bytes."""

import json

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from msgspec import Raw

allow_function_fixtures = settings(
    max_examples=2 * settings.default.max_examples,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)

UNEXPECTED_JSON = [
    *(b"null", b"true", b"0", b"-1", b"7", b"0.5", b"-1e308", b"1e999", b"9" * 400, b"9" * 5000),
    *(b'""', b'"x"', b'"\\u0000"', b'"\\ud800"', b'"\xff"', b'"{"', b'"tool_use"', b'"text"'),
    *(b"[]", b"{}", b"[7]", b"[null]", b"[{}]", b'["x"]', b'{"x":7}', b'{"type":"x"}'),
]
unexpected_values = st.one_of(
    st.sampled_from(UNEXPECTED_JSON),
    st.sampled_from(UNEXPECTED_JSON[::-1]),
    # Some depths are within the recursion limit when decoded, but exceed it in a later traversal.
    st.builds(
        lambda depth, delimiters: delimiters[0] * depth + b"0" + delimiters[1] * depth,
        st.integers(1, 120).map(lambda step: step * 25),
        st.sampled_from([(b"[", b"]"), (b'{"items":', b"}")]),
    ),
).map(Raw)


def get_keys(value):
    return value if isinstance(value, dict) else range(len(value) if type(value) is list else 0)


def iter_members(value):
    for key in get_keys(value):
        yield value, key
        yield from iter_members(value[key])


@st.composite
def mutate_json(draw, value, replacements=unexpected_values):
    """Return a copy of `value` with up to three members replaced, deleted or duplicated."""
    value = json.loads(json.dumps(value))
    members = list(iter_members(value))
    for index in draw(st.lists(st.sampled_from(range(len(members))), min_size=1, max_size=3)):
        container, key = members[index]
        if key not in get_keys(container):
            continue
        mutation = draw(st.sampled_from(["replace", "replace", "delete", "duplicate"]))
        if mutation == "delete":
            del container[key]
        elif mutation == "duplicate" and isinstance(container, list):
            container.insert(key, container[key])
        else:
            container[key] = draw(replacements)
    return value


@st.composite
def splice_bytes(draw, body):
    """Return `body` with one slice replaced by arbitrary bytes."""
    start = draw(st.integers(0, len(body)))
    return body[:start] + draw(st.binary(max_size=8)) + body[start + draw(st.integers(0, 40)) :]
