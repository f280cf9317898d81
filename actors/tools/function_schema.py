"""Generation of a tool's schema and argument parser from a function's signature and docstring."""

import inspect
from collections.abc import Callable, Hashable
from functools import partial
from types import FunctionType
from typing import Any

import msgspec
from msgspec import UNSET

from sennit.runtime.lowlevel import (
    find_undefined_name,
    get_signature,
    read_annotations,
    resolve_type_hints,
)

from ..models.model import Schema
from ..models.output_schema import (
    build_json_schema,
    create_decoder,
    decode_json,
    sanitize_name,
    to_msgspec_type,
)

type FunctionSchema = tuple[Schema, Callable[[str], dict[str, Any]]]
"""A tool's schema, and the function that parses a call's JSON into keyword arguments."""

OPTIONS_ATTRIBUTE = "_sennit_tool"
"""The function attribute that `@tool` sets. Evaluation cache keys contain this name."""

_MAX_CACHE_SIZE = 4096
_schema_cache: dict[Hashable, FunctionSchema] = {}


def get_function_schema(function: Callable[..., Any], name: str, skip: int) -> FunctionSchema:
    """Return the schema and parser of `function`, omitting its first `skip` parameters.

    The result is cached per function definition, so closures and bound methods share it.
    """
    try:
        key = name, skip, _get_cache_key(function)
        if (schema := _schema_cache.get(key)) is None:
            if len(_schema_cache) >= _MAX_CACHE_SIZE:
                _schema_cache.clear()
            schema = _schema_cache[key] = _build_function_schema(function, name, skip)
    except NameError as error:
        raise TypeError(f"The annotations of the tool {name} cannot be read: {error}.") from None
    return schema


def unwrap_partial(function: Any) -> Any:
    """Return the function that a `functools.partial` wraps, or else `function` itself."""
    return function.func if isinstance(function, partial) else function


def _get_cache_key(function: Any) -> Hashable:
    """Return everything that the schema depends on, without references to bound objects."""
    if isinstance(function, partial):
        return _get_cache_key(function.func), len(function.args), *function.keywords
    if inspect.ismethod(function):
        return _get_cache_key(function.__func__), "bound"
    if type(function) is not FunctionType or vars(function).keys() - {OPTIONS_ATTRIBUTE}:
        # `__wrapped__` or `__signature__` may be set, so `__code__` does not determine the schema.
        return inspect.getdoc(function), _get_parameter_fields(function)
    return (
        id(function.__code__),  # Rerunning a notebook cell creates a distinct but equal object.
        function.__code__,
        function.__doc__,
        len(function.__defaults__ or ()),
        *(item for item in read_annotations(function).items() if item[0] != "return"),
    )


def _get_parameter_fields(function: Any) -> tuple[tuple[str, Any, bool], ...]:
    """Return `(name, type, is_required)` for each parameter that the model may pass."""
    unwrapped = unwrap_partial(function)
    hints = resolve_type_hints(unwrapped if inspect.isroutine(unwrapped) else unwrapped.__call__)
    # The model must not override an argument bound by `partial`, such as a customer ID.
    bound_keywords = function.keywords if isinstance(function, partial) else {}
    return tuple(
        (name, hints.get(name, Any), parameter.default is parameter.empty)
        for name, parameter in get_signature(function).parameters.items()
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        and name not in bound_keywords
    )


def _build_function_schema(function: Any, name: str, skip: int) -> FunctionSchema:
    import docstring_parser

    parameters = list(get_signature(function).parameters.values())[skip:]
    if any(parameter.kind is parameter.POSITIONAL_ONLY for parameter in parameters):
        raise TypeError(
            f"The tool {name} must not have positional-only parameters, because a model passes "
            "arguments by keyword."
        )
    parameter_names = {parameter.name for parameter in parameters}
    fields = [field for field in _get_parameter_fields(function) if field[0] in parameter_names]
    for _, type_, _ in fields:
        if undefined_name := find_undefined_name(type_):
            raise NameError(f"{undefined_name} is not defined at run time")
    arguments_type = msgspec.defstruct(
        "Arguments",
        [
            (field_name, to_msgspec_type(type_), msgspec.NODEFAULT if is_required else UNSET)
            for field_name, type_, is_required in fields
        ],
        kw_only=True,
        forbid_unknown_fields=True,
    )
    json_schema = build_json_schema(arguments_type)
    del json_schema["title"]
    docstring = docstring_parser.parse(inspect.getdoc(unwrap_partial(function)) or "")
    for parameter in docstring.params:
        if parameter.description and parameter.arg_name in json_schema["properties"]:
            json_schema["properties"][parameter.arg_name]["description"] = parameter.description
    decoder = create_decoder(arguments_type)

    def parse_arguments(text: str) -> dict[str, Any]:
        arguments = msgspec.structs.asdict(decode_json(decoder, text))
        return {keyword: value for keyword, value in arguments.items() if value is not UNSET}

    # Evaluation cache keys contain the qualified name of `Tool.parse`.
    parse_arguments.__qualname__ = "_describe.<locals>.parse"
    description = (docstring.description or "").strip()
    return Schema(sanitize_name(name), json_schema, description), parse_arguments
