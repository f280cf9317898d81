"""Cache keys that change whenever a candidate, a judge or a scorer does.

`compute_fingerprint` traverses an object graph and hashes these parts of each object:

| Object | Hashed |
|---|---|
| A user's function | Its bytecode, defaults, annotations, and the values that it references |
| A user's class, or any `Agent` subclass | Its qualified name, bases, attributes and annotations |
| An instance of a user's class | Its class and attributes |
| One of Sennit's classes | The qualified name in its `stored_as`, or else its own |
| An instance of Sennit's classes | Its class and `get_cache_key_data()`, or else its attributes |
| A library's function, class or instance | Its name, and any description or template |

Users' journals contain these digests, so a change to any hashed value makes them pay for their
evaluations again. Therefore each of Sennit's classes that can be part of a candidate defines:

    def get_cache_key_data(self) -> dict[str, object]: ...

It returns the settings that affect replies, and omits credentials, timeouts, rate limits and
mutable state. The values are traversed in turn. The keys and their order are stored data, and are
independent of the attribute names. Include a new setting only when it differs from its default, so
that existing digests stay valid. Attributes that a user's subclass adds are appended automatically.
A class that is renamed keeps its digest through `stored_as`.
"""

import builtins
import dis
import sys
import sysconfig
import types
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import date, time, timedelta
from enum import Enum
from functools import cached_property, partial
from hashlib import blake2b
from numbers import Number
from pathlib import PurePath
from re import Pattern
from string import Template, templatelib
from types import CodeType, FunctionType, MappingProxyType, MethodType, ModuleType, SimpleNamespace
from typing import Any, TypeAliasType, get_args, get_origin

import msgspec
from msgspec.structs import asdict

from sennit.actors import Agent, Model
from sennit.runtime.lowlevel import get_type_name, read_annotations

# These two types are new in Python 3.15.
_FrozenDict = getattr(builtins, "frozendict", dict)
_LazyImport: Any = getattr(types, "LazyImportType", ())

_LIBRARY_DIRECTORIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_IGNORED_DUNDER_ATTRIBUTES = "__module__", "__firstlineno__", "__annotate_func__"
# An agent's `state = …` is part of the key, under this name.
_STORED_MEMBER_NAMES = {"__sennit_default_state__": "_default_state"}


def compute_digest(*values: object) -> str:
    """Return a hash of `values`, which must be encodable as MessagePack."""
    return blake2b(msgspec.msgpack.encode(values), digest_size=16).hexdigest()


def compute_fingerprint(root: object) -> str:
    """Return a hash of `root` and of all settings, user code and constants that it references."""
    return compute_digest(ascii(_GraphSerializer().serialize_graph(root)))


class _GraphSerializer:
    """Flattens an object graph breadth-first, since its depth can exceed the recursion limit."""

    def __init__(self) -> None:
        self._nodes: list[object] = []
        self._index_by_id: dict[int, int] = {}
        self._user_packages: set[str] = set()
        """Packages that define agents or models, which count as user code even if installed."""

    def serialize_graph(self, root: object) -> list[object]:
        """Return a reference to `root`, followed by the references to each node's children."""
        root_reference = self._encode_reference(root)
        # `_encode_reference` appends to `_nodes` during this iteration.
        return [
            root_reference,
            *([*map(self._encode_reference, self._list_children(node))] for node in self._nodes),
        ]

    def _encode_reference(self, value: object) -> object:
        """Return a scalar inline, and any other value as its index in `_nodes`."""
        match value:
            case None | str() | bytes() | bool() | float():
                return value
            case int():
                return ("int", hex(value))  # Decimal conversion has a digit limit.
            case Number() | PurePath() | date() | time() | timedelta() | range() | bytearray():
                return repr(value)
        # Tuples are never deduplicated, because the interpreter may or may not intern them.
        if isinstance(value, tuple) or id(value) not in self._index_by_id:
            self._index_by_id[id(value)] = len(self._nodes)
            self._nodes.append(value)
        return [self._index_by_id[id(value)]]

    def _list_children(self, value: Any) -> list[object]:
        match value:
            case tuple() | list() | deque():
                return [type(value), *value]
            case set() | frozenset():
                return sorted(value, key=repr)
            case dict() | MappingProxyType() | _FrozenDict():
                return [*value.keys(), *value.values()]
            case Enum():
                return [type(value), value.name, value.value]
            case Pattern():
                return [value.pattern, value.flags]
            case Template() | SimpleNamespace():
                return [vars(value)]
            case templatelib.Template():
                interpolations = [
                    (field.value, field.conversion, field.format_spec)
                    for field in value.interpolations
                ]
                return [value.strings, interpolations]
            case TypeAliasType():
                with suppress(NameError):  # It may use names imported under TYPE_CHECKING.
                    return [value.__value__]
            case type():
                return self._list_class_children(value)
            case FunctionType():
                return self._list_function_children(value)
            case MethodType():
                return [value.__func__, value.__self__]
            case partial():
                return [value.func, value.args, value.keywords]
            case staticmethod() | classmethod():
                return [value.__func__]
            case property():
                return [value.fget]
            case CodeType():
                return [value.co_code, value.co_names, value.co_consts]
            case ModuleType():
                return [value.__name__]
        if get_args(value):  # A parameterized type, such as `list[Order]`.
            return [get_origin(value), *get_args(value)]
        self._register_user_package(cls := type(value))
        if self._is_user_module(cls.__module__) or _is_sennit_module(cls.__module__):
            return [cls, _get_instance_data(value)]
        return [cls, getattr(value, "__dict__", {}).get("__wrapped__"), *_iter_prompt_parts(value)]

    def _list_class_children(self, cls: type) -> list[object]:
        self._register_user_package(cls)
        # An agent class from sennit.toml is created in Sennit's modules, but has user settings.
        is_agent_subclass = issubclass(cls, Agent) and cls is not Agent
        if not (is_agent_subclass or self._is_user_module(cls.__module__)):
            return [get_type_name(cls).partition(":")[2]]
        members = (
            (_STORED_MEMBER_NAMES.get(name, name), value) for name, value in vars(cls).items()
        )
        attributes = {name: value for name, value in members if _is_declared(name, value)}
        if str(cls.__doc__).startswith(f"{cls.__name__}("):
            # The docstring that `dataclass` generates can contain memory addresses.
            attributes.pop("__doc__", None)
        fields = read_annotations(cls), getattr(cls, "model_fields", None)
        return [cls.__qualname__, cls.__bases__, attributes, *fields]

    def _list_function_children(self, function: FunctionType) -> list[object]:
        if not self._is_user_module(function.__globals__.get("__name__", "")):
            return [function.__qualname__, vars(function).get("__wrapped__")]
        references = _find_references(function, self._is_user_module)
        signature = function.__defaults__, function.__kwdefaults__, read_annotations(function)
        return [function.__code__, *signature, vars(function), *references]

    def _register_user_package(self, cls: type) -> None:
        if issubclass(cls, Agent | Model):
            self._user_packages.add(cls.__module__.partition(".")[0])

    def _is_user_module(self, module_name: str) -> bool:
        package = module_name.partition(".")[0]
        if _is_sennit_module(module_name) or package in sys.stdlib_module_names:
            return False
        path = getattr(sys.modules.get(module_name), "__file__", None) or ""
        return package in self._user_packages or not path.startswith(_LIBRARY_DIRECTORIES)


def _is_sennit_module(module_name: str) -> bool:
    return module_name.startswith("sennit.")


def _is_declared(name: str, value: object) -> bool:
    """Return whether a class attribute is from the class body, not the interpreter or runtime."""
    return not name.startswith("__") or (
        isinstance(value, FunctionType | str | int | float)
        and name not in _IGNORED_DUNDER_ATTRIBUTES
    )


def _get_instance_data(instance: Any) -> dict[str, object]:
    """Return `get_cache_key_data()`, followed by the attributes that it does not account for."""
    cls = type(instance)
    key_data: dict[str, object] | None = (
        instance.get_cache_key_data() if hasattr(instance, "get_cache_key_data") else None
    )
    if isinstance(instance, msgspec.Struct):
        return asdict(instance) if key_data is None else key_data
    slots = {name: getattr(instance, name, None) for name in getattr(cls, "__slots__", ())}
    sennit_attributes = {
        name
        for base in cls.__mro__
        if key_data is not None and _is_sennit_module(base.__module__)
        for name in vars(base)["__static_attributes__"]
    }
    return (key_data or {}) | {
        name: value
        for name, value in (slots | getattr(instance, "__dict__", {})).items()
        if name not in sennit_attributes
        and not isinstance(getattr(cls, name, None), cached_property)
    }


def _iter_prompt_parts(instance: object) -> Iterator[object]:
    """Yield the field description or template of a library's object, which a prompt may include."""
    for name in "description", "template", "root_render_func":  # The last is Jinja's.
        with suppress(Exception):  # A proxy or a property can raise any exception.
            if isinstance(value := getattr(instance, name), str | FunctionType):
                yield getattr(value, "__code__", value)


def _find_references(function: FunctionType, is_user_module: Callable[[str], bool]) -> list[object]:
    """Return the globals, closure values, imports and user module attributes of `function`."""
    namespace, code_objects = function.__globals__, list(_walk_code_objects(function.__code__))
    names = [name for code in code_objects for name in code.co_names]
    references = [_resolve_lazy_import(namespace[name]) for name in names if name in namespace]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # The cell is empty.
            references.append(cell.cell_contents)
    references += [module for code in code_objects for module in _import_modules(code, namespace)]
    # The list is extended during iteration, which resolves chains such as `package.module.NAME`.
    for module in references:
        if isinstance(module, ModuleType) and is_user_module(module.__name__):
            references += [
                value
                for value in _iter_module_attributes(module, names)
                if not any(value is reference for reference in references)
            ]
    return references


def _walk_code_objects(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if type(constant) is CodeType:
            yield from _walk_code_objects(constant)


def _resolve_lazy_import(value: Any) -> object:
    with suppress(Exception):  # The function may never execute the import that failed.
        return value.resolve() if isinstance(value, _LazyImport) else value
    return None


def _import_modules(code: CodeType, namespace: dict[str, Any]) -> Iterator[ModuleType]:
    """Execute the import statements in `code`, and yield each module that imports successfully."""
    instructions = [op for op in dis.get_instructions(code) if op.opname != "EXTENDED_ARG"]
    for level, from_list, op in zip(instructions, instructions[1:], instructions[2:], strict=False):
        if op.opname == "IMPORT_NAME":
            with suppress(Exception):
                yield __import__(op.argval, namespace, None, from_list.argval, level.argval)


def _iter_module_attributes(module: ModuleType, names: list[str]) -> Iterator[object]:
    for name in names:
        if name in vars(module) or not name.startswith("__"):
            with suppress(Exception):
                yield getattr(module, name)  # Unlike `vars`, `getattr` resolves a lazy import.
