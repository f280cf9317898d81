"""Conversion of a JSON Schema to the subset that each provider's constrained decoding supports.

A converted schema may accept more values than the original: an unsupported constraint moves into
the description, and the reply is validated locally. It never requires a value that the original
does not. A schema that cannot be converted under that rule is unsupported.
"""

import re
from collections.abc import Callable
from functools import partial, wraps
from graphlib import CycleError, TopologicalSorter
from weakref import WeakKeyDictionary

from sennit.actors.errors import BadRequest
from sennit.actors.models.model import Schema

from .json_encoding import JsonObject, encode_json

MAX_DEPTH = 100
"""The maximum nesting of subschemas. References are not followed."""
_COMMON_KEYWORDS = {
    *("type", "properties", "required", "additionalProperties", "items", "anyOf", "enum"),
    *("$ref", "$defs", "title", "description"),
}
_BOUND_KEYWORDS = {"minimum", "maximum", "minItems", "maxItems"}
_OPENAI_KEYWORDS = (
    _COMMON_KEYWORDS | _BOUND_KEYWORDS | {"exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
)
_GEMINI_KEYWORDS = _COMMON_KEYWORDS | _BOUND_KEYWORDS | {"prefixItems"}
_REFERENCE_PATTERN = re.compile(rb'"\$ref":"([^"]*)"')
_FORMATS = {"date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid"}
_JSON_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", type(None): "null"}

type _NodeConverter = Callable[[JsonObject], JsonObject]


class _UnsupportedSchemaError(Exception):
    pass


class _SchemaDepthError(Exception):
    pass


def cache_per_schema[T](convert: Callable[[Schema], T]) -> Callable[[Schema], T]:
    """Memoize `convert` for each schema's lifetime, and raise `BadRequest` for a malformed one."""
    results: WeakKeyDictionary[Schema, T] = WeakKeyDictionary()

    @wraps(convert)
    def convert_with_cache(schema: Schema) -> T:
        try:
            return results[schema]
        except KeyError:
            pass
        try:
            return results.setdefault(schema, convert(schema))
        except (TypeError, AttributeError, _SchemaDepthError) as error:
            raise BadRequest(f"The schema {schema.name!r} is not valid: {error}.") from None

    return convert_with_cache


def get_schema_metadata(schema: Schema) -> JsonObject:
    """Return the `name` field, and the `description` field if it is not empty."""
    description = {"description": schema.description} if schema.description else {}
    return {"name": schema.name} | description


def convert_openai_output(schema: Schema) -> JsonObject:
    """Return an OpenAI output format, in strict mode if the schema supports it."""
    strict = _try_convert_tree(schema.json, partial(_convert_openai_node, require_defaults=True))
    name = re.sub(r"[^a-zA-Z0-9_-]", "_", schema.name)[:64] or "output"
    fields = {"name": name, "schema": strict or schema.json, "strict": strict is not None}
    return get_schema_metadata(schema) | fields


def convert_openai_tool(schema: Schema) -> JsonObject:
    """Return an OpenAI function definition, in strict mode if the schema supports it."""
    # An optional argument must remain optional, which strict mode cannot express.
    strict = _try_convert_tree(schema.json, partial(_convert_openai_node, require_defaults=False))
    fields = {"parameters": strict or schema.json, "strict": strict is not None}
    return get_schema_metadata(schema) | fields


def convert_anthropic_output(schema: Schema) -> JsonObject | None:
    """Return the output schema for Anthropic, or None if it is unsupported or recursive."""
    converted = _try_convert_tree(
        schema.json, lambda node: _restrict_keywords(_close_object(node), _COMMON_KEYWORDS)
    )
    return None if converted is None or _is_recursive(converted) else converted


def convert_gemini_schema(schema: Schema) -> JsonObject:
    """Return the tool or output schema for Gemini."""
    return _convert_tree(schema.json, lambda node: _restrict_keywords(node, _GEMINI_KEYWORDS))


@cache_per_schema
def format_schema_instruction(schema: Schema) -> str:
    """Return a prompt that requests the schema, for use without constrained decoding."""
    json = encode_json(schema.json).decode()
    return f"Reply with only a JSON object, with no code fence, that fits this JSON Schema: {json}"


def _try_convert_tree(schema: JsonObject, convert_node: _NodeConverter) -> JsonObject | None:
    try:
        return _convert_tree(schema, convert_node)
    except _UnsupportedSchemaError:
        return None


def _convert_tree(schema: object, convert_node: _NodeConverter, depth: int = 0) -> JsonObject:
    """Apply `convert_node` to a copy of each subschema, in pre-order."""
    if (depth := depth + 1) > MAX_DEPTH:
        raise _SchemaDepthError(f"its nesting depth exceeds the limit of {MAX_DEPTH}")
    node = convert_node(_normalize_node(schema if isinstance(schema, dict) else {}))
    for keyword, value in node.items():
        if keyword in ("properties", "$defs"):
            node[keyword] = {
                name: _convert_tree(child, convert_node, depth) for name, child in value.items()
            }
        elif keyword in ("anyOf", "prefixItems"):
            node[keyword] = [_convert_tree(child, convert_node, depth) for child in value]
        elif keyword in ("items", "additionalProperties") and isinstance(value, dict):
            node[keyword] = _convert_tree(value, convert_node, depth)
    return node


def _normalize_node(node: JsonObject) -> JsonObject:
    """Return an equivalent copy that uses the keywords that every provider supports."""
    node = node.copy()
    node.pop("discriminator", None)
    node.pop("$schema", None)
    if "definitions" in node:
        node["$defs"] = node.pop("definitions") | node.get("$defs", {})
    if "oneOf" in node:
        node["anyOf"] = node.pop("oneOf")
    if "const" in node:
        node["enum"] = [node.pop("const")]
    if "enum" in node and "type" not in node:
        types = sorted({_JSON_TYPES.get(type(value), "object") for value in node["enum"]})
        node["type"] = types[0] if len(types) == 1 else types
    if "$ref" in node:
        node["$ref"] = node["$ref"].replace("#/definitions/", "#/$defs/")
        if len(node) > 1 and "$defs" not in node:
            node["anyOf"] = [{"$ref": node.pop("$ref")}]
    return node


def _close_object(node: JsonObject) -> JsonObject:
    """Forbid additional properties. Tuples, mappings and untyped values are unsupported."""
    is_untyped = node.keys().isdisjoint(("type", "anyOf", "$ref"))
    if is_untyped or "prefixItems" in node or "allOf" in node:
        raise _UnsupportedSchemaError
    types = declared if isinstance(declared := node.get("type"), list) else (declared,)
    if "array" in types and "items" not in node:
        raise _UnsupportedSchemaError
    if "object" not in types:
        return node
    if node.get("additionalProperties", "properties" not in node):
        raise _UnsupportedSchemaError
    return {"properties": {}, **node, "additionalProperties": False}


def _convert_openai_node(node: JsonObject, *, require_defaults: bool) -> JsonObject:
    node = _close_object(node)
    if "properties" in node:
        required = set(node.get("required", ()))
        for name, child in node["properties"].items():
            # A field with a default can become required, because the model can emit the default.
            can_be_required = require_defaults and isinstance(child, dict) and "default" in child
            if name not in required and not can_be_required:
                raise _UnsupportedSchemaError
        node["required"] = list(node["properties"])
    return _restrict_keywords(node, _OPENAI_KEYWORDS)


def _restrict_keywords(node: JsonObject, supported: set[str]) -> JsonObject:
    """Move the keywords that are not in `supported` into the description."""
    if supported.issuperset(node):
        return node
    unsupported = {keyword: value for keyword, value in node.items() if keyword not in supported}
    if unsupported.get("format") in _FORMATS:
        del unsupported["format"]
    for keyword in unsupported:
        del node[keyword]
    if unsupported:
        constraints = encode_json(unsupported).decode()
        node["description"] = f"{node.get('description', '')} {constraints}".strip()
    return node


def _is_recursive(schema: JsonObject) -> bool:
    definitions = {f"#/$defs/{name}": node for name, node in schema.get("$defs", {}).items()}
    definitions["#"] = schema | {"$defs": None}
    references = {
        pointer.encode(): _REFERENCE_PATTERN.findall(encode_json(node))
        for pointer, node in definitions.items()
    }
    try:
        TopologicalSorter(references).prepare()
    except CycleError:
        return True
    return False
