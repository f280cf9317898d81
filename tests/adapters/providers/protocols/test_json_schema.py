"""Conversion of output schemas for each provider."""

import json
from typing import Annotated, Any, Literal, NotRequired, TypedDict

import pytest
from msgspec import Meta, Struct

from sennit.actors import BadRequest, L, Schema
from sennit.adapters.testing import FakeProvider, Status


class Pet(Struct):
    kind: Literal["cat", "dog"]


class Person(Struct):
    default: Annotated[str, Meta(max_length=9)]
    pet: Annotated[Pet, Meta(description="Their pet.")]
    age: Annotated[int, Meta(ge=0)] = 30


class Tree(Struct):
    children: list[Tree]


class OptionalFields(TypedDict):
    note: NotRequired[str]


PERSON_JSON = '{"default": "Ada", "pet": {"kind": "cat"}}'


@pytest.fixture
def capture_typed_request(create_adapter):
    async def capture_typed_request(protocol, output_type, *script, **options):
        async def run_conversation():
            await L.user("Make one.")
            return await L.assistant(output_type)

        async with FakeProvider(*script) as provider:
            await L.run(run_conversation, model=create_adapter(provider, protocol, **options))
        return provider.requests[-1]

    return capture_typed_request


async def test_openai_schema_is_strict(capture_typed_request):
    output_format = (await capture_typed_request("openai-responses", Person, PERSON_JSON)).json[
        "text"
    ]["format"]
    schema = output_format["schema"]
    assert output_format["strict"]
    assert schema["required"] == ["default", "pet", "age"]
    assert schema["additionalProperties"] is schema["$defs"]["Pet"]["additionalProperties"] is False
    assert schema["properties"] == {
        "default": {"type": "string", "description": '{"maxLength":9}'},
        "pet": {"description": "Their pet.", "anyOf": [{"$ref": "#/$defs/Pet"}]},
        "age": {"type": "integer", "minimum": 0, "description": '{"default":30}'},
    }
    assert schema["$defs"]["Pet"]["properties"]["kind"]["type"] == "string"


@pytest.mark.parametrize(
    ("output_type", "reply"),
    [(dict[str, int], {"value": {}}), (list[Any], {"value": []}), (OptionalFields, {})],
)
async def test_strict_mode_is_disabled_if_it_would_change_the_schema(
    capture_typed_request, output_type, reply
):
    request = await capture_typed_request("openai-chat", output_type, json.dumps(reply))
    assert request.json["response_format"]["json_schema"]["strict"] is False


async def test_anthropic_schema_keeps_optional_fields_and_describes_bounds(capture_typed_request):
    schema = (await capture_typed_request("anthropic", Person, PERSON_JSON)).json["output_config"][
        "format"
    ]["schema"]
    assert schema["required"] == ["default", "pet"]
    assert schema["properties"]["age"].keys() == {"type", "description"}


@pytest.mark.parametrize(
    ("output_type", "reply"), [(Tree, '{"children": []}'), (dict[str, int], '{"value": {}}')]
)
async def test_schema_unsupported_by_anthropic_is_sent_in_prompt(
    capture_typed_request, output_type, reply
):
    request = await capture_typed_request("anthropic", output_type, reply)
    assert "output_config" not in request.json
    assert "JSON Schema" in request.messages[-1].text


async def test_gemini_reference_has_no_sibling_keywords(capture_typed_request):
    config = (await capture_typed_request("gemini", Person, PERSON_JSON)).json["generationConfig"]
    assert config["responseMimeType"] == "application/json"
    assert "$ref" not in config["responseJsonSchema"]["properties"]["pet"]


def build_object_schema(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


@pytest.fixture
def capture_schema_request(create_adapter, call_model):
    """Return a function that sends an output schema and returns the received request."""

    async def capture_schema_request(protocol, schema):
        async with FakeProvider("{}") as provider:
            await call_model(create_adapter(provider, protocol), output=Schema("output", schema))
        return provider.requests[0]

    return capture_schema_request


async def test_legacy_definitions_keyword_is_converted_to_defs(capture_schema_request, protocol):
    schema = build_object_schema(pet={"$ref": "#/definitions/Pet"}) | {
        "definitions": {"Pet": {"type": "null"}}
    }
    body = (await capture_schema_request(protocol, schema)).body
    assert b'"$ref":"#/$defs/Pet"' in body and b'"$defs":{"Pet":{"type":"null"}}' in body


async def test_nullable_object_forbids_additional_properties(capture_schema_request):
    request = await capture_schema_request(
        "openai-responses",
        build_object_schema(pet=build_object_schema() | {"type": ["object", "null"]}),
    )
    pet = request.json["text"]["format"]["schema"]["properties"]["pet"]
    assert pet["additionalProperties"] is False


@pytest.mark.parametrize("is_cyclic", [False, True])
async def test_long_reference_chain_is_distinguished_from_a_cycle(
    capture_schema_request, is_cyclic
):
    references = [{"$ref": f"#/$defs/d{index}"} for index in range(2001)]
    definitions = {
        f"d{index}": build_object_schema(a=reference, b=reference)
        for index, reference in enumerate(references[1:])
    }
    definitions["d2000"] = (
        build_object_schema(a=references[0]) if is_cyclic else build_object_schema()
    )
    request = await capture_schema_request(
        "anthropic", build_object_schema(a=references[0]) | {"$defs": definitions}
    )
    assert ("output_config" in request.json) is not is_cyclic


async def test_schema_exceeding_depth_limit_is_rejected(capture_schema_request, protocol):
    schema = build_object_schema()
    for _ in range(99):
        schema = build_object_schema(a=schema)
    await capture_schema_request(protocol, schema)
    with pytest.raises(BadRequest, match=r"'output' .* limit of 100"):
        await capture_schema_request(protocol, build_object_schema(a=schema))


async def test_schema_is_sent_in_prompt_if_server_lacks_schema_support(capture_typed_request):
    rejection = Status(400, "This response_format type is unavailable now")
    for request in (
        await capture_typed_request("openai-chat", Person, rejection, PERSON_JSON),
        await capture_typed_request("openai-chat", Person, PERSON_JSON, server="deepseek"),
    ):
        assert request.json["response_format"] == {"type": "json_object"}
        assert '"pet"' in request.messages[-1].text
