"""Reading users' definitions, whose annotations may name what only a type checker imports."""

import inspect
from annotationlib import Format, ForwardRef, get_annotations
from collections.abc import Callable
from typing import Any, TypeAliasType, get_args, get_origin, get_type_hints


def get_signature(function: Callable[..., Any]) -> inspect.Signature:
    """Return the signature, with each undefined name in an annotation as a `ForwardRef`."""
    return inspect.signature(function, annotation_format=Format.FORWARDREF)


def read_annotations(owner: object) -> dict[str, Any]:
    """Return the annotations of a class or function, with undefined names as `ForwardRef`."""
    return get_annotations(owner, format=Format.FORWARDREF)


def resolve_type_hints(function: Callable[..., Any]) -> dict[str, Any]:
    """Return the annotations as types, including quoted ones. See `find_undefined_name`."""
    return get_type_hints(function, include_extras=True, format=Format.FORWARDREF)


def find_undefined_name(hint: object) -> str | None:
    """Return the first name in a type hint that is undefined at run time, or None."""
    if isinstance(hint, ForwardRef):
        return hint.__forward_arg__
    return next(filter(None, map(find_undefined_name, get_args(hint))), None)


def resolve_type_alias(hint: Any) -> Any:
    """Return the type that a `type` statement defines, or any other hint unchanged."""
    alias = get_origin(hint) or hint
    if not isinstance(alias, TypeAliasType):
        return hint
    value = alias.__value__
    arguments = dict(zip(alias.__type_params__, get_args(hint), strict=False))
    if arguments and (parameters := getattr(value, "__parameters__", ())):
        value = value[*(arguments.get(parameter, parameter) for parameter in parameters)]
    return resolve_type_alias(value)
