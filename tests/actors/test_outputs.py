"""Structured output: JSON schemas, decoding and validation retries."""

import enum
import json
from dataclasses import dataclass
from typing import Annotated, Literal, TypedDict

import jsonschema
import msgspec
import pydantic
import pytest

from sennit.actors import InvalidOutput, L
from sennit.adapters.testing import Scripted


class Point(msgspec.Struct):
    x: Annotated[int, msgspec.Meta(ge=0)]
    y: int = 0


class Tree(msgspec.Struct):
    children: list[Tree]


@dataclass
class Cat:
    name: str


@dataclass
class Dog:
    name: str


class Row(TypedDict):
    cells: list[str]


class Colour(enum.Enum):
    RED = "red"


class City(pydantic.BaseModel):
    name: str = pydantic.Field(min_length=2)


class Trip(pydantic.BaseModel):
    stops: list[City]


class Page[T](msgspec.Struct):
    items: list[T]


type Pet = Cat | Dog
type ListOf[T] = list[T]
type Positive = Annotated[int, pydantic.Field(gt=0)]
type Nested = int | list[Nested]

CASES = [
    (Pet, {"value": {"Dog": {"name": "Rex"}}}, Dog("Rex")),
    (Pet | Point | None, {"value": {"Dog": {"name": "Rex"}}}, Dog("Rex")),
    (ListOf[Pet], {"value": [{"Cat": {"name": "Tom"}}]}, [Cat("Tom")]),
    (Page[Cat], {"items": [{"name": "Tom"}]}, Page([Cat("Tom")])),
    (Point, {"x": 1}, Point(1)),
    (Tree, {"children": [{"children": []}]}, Tree([Tree([])])),
    (Cat, {"name": "Tom"}, Cat("Tom")),
    (Row, {"cells": ["a"]}, {"cells": ["a"]}),
    (Colour, {"value": "red"}, Colour.RED),
    (Literal["a", "b"], {"value": "b"}, "b"),
    (list[Point], {"value": [{"x": 1, "y": 2}]}, [Point(1, 2)]),
    (dict[str, int], {"value": {"value": 1}}, {"value": 1}),
    (int | str | None, {"value": None}, None),
    (Point | None, {"value": {"x": 1}}, Point(1)),
    (Cat | Dog, {"value": {"Dog": {"name": "Rex"}}}, Dog("Rex")),
    (Cat | Dog | None, {"value": None}, None),
    (list[Cat | Dog], {"value": [{"Cat": {"name": "Tom"}}]}, [Cat("Tom")]),
    (Trip, {"stops": [{"name": "Oslo"}]}, Trip(stops=[City(name="Oslo")])),
    (list[Trip], {"value": [{"stops": []}]}, [Trip(stops=[])]),
    (City | None, {"value": None}, None),
    (City | Trip, {"value": {"Trip": {"stops": []}}}, Trip(stops=[])),
]


@pytest.mark.parametrize(
    ("output_type", "payload", "expected"), CASES, ids=[str(case[0]) for case in CASES]
)
async def test_reply_that_matches_schema_is_decoded(output_type, payload, expected):
    model = Scripted(json.dumps(payload))
    assert await L.run(L.assistant(output_type), model=model) == expected
    schema = model.requests[0].output.json
    assert schema["type"] == "object"
    jsonschema.validate(payload, schema)
    assert not jsonschema.Draft202012Validator(schema).is_valid({"value": [[1.5]]})


async def test_type_alias_preserves_constraints():
    model = Scripted('{"value": -1}', '{"value": 1}')
    assert await L.run(L.assistant(Positive), model=model) == 1


async def test_recursive_type_alias_is_rejected():
    with pytest.raises(TypeError, match="Nested holds an alias that refers to itself"):
        await L.run(L.assistant(Nested), model=Scripted())


@pytest.mark.parametrize(
    ("make_rune", "text", "expected"),
    [
        (L.boolean, '{"value": false}', False),
        (L.integer, "42", 42),
        (L.number, '```json\n{"value": 2}\n```', 2.0),
        (L.string, '{"value": "a"}', "a"),
        (lambda: L.enum("a", "b"), '{"value": "b"}', "b"),
        (lambda: L.enum(["a", "b"]), '{"value": "a"}', "a"),
        (lambda: L.enum(Colour), '{"value": "red"}', Colour.RED),
    ],
)
async def test_shorthand_runes_decode_scalar_values(make_rune, text, expected):
    assert await L.run(make_rune, model=Scripted(text)) == expected


@pytest.mark.parametrize(
    ("output_type", "invalid_reply", "valid_reply", "expected_error"),
    [(Point, '{"x": -1}', '{"x": 1}', "$.x"), (City, '{"name": "O"}', '{"name": "Oslo"}', "least")],
)
async def test_validation_error_is_sent_to_model_but_not_kept_in_conversation(
    output_type, invalid_reply, valid_reply, expected_error
):
    async def main():
        await L.assistant(output_type)
        return [message.text for message in await L.messages()]

    model = Scripted(invalid_reply, valid_reply)
    assert await L.run(main, model=model) == [valid_reply]
    rejected_message, correction = model.requests[1].messages
    assert rejected_message.text == invalid_reply
    assert expected_error in correction.text


async def test_validation_retries_are_limited():
    model = Scripted("[" * 100_000, repeat=True)
    with pytest.raises(InvalidOutput) as exc_info:
        await L.run(L.assistant(list), model=model)
    assert len(model.requests) == exc_info.value.usage.calls == 3
    assert exc_info.value.text.startswith("[[")


async def test_unsupported_output_type_is_rejected_before_model_call():
    with pytest.raises(TypeError, match="cannot write a Scripted"):
        await L.run(L.assistant(Scripted), model=Scripted())
