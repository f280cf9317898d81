"""Pickling of values, classes and errors for other processes, with Ray's cloudpickle.

This is the only module of the adapter that depends on the internals of cloudpickle and msgspec.
"""

import pickle
import sys
import traceback
from annotationlib import ForwardRef, get_annotations
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from inspect import Parameter
from io import BytesIO
from types import FunctionType
from typing import Any, NamedTuple, TypeAliasType
from weakref import WeakSet

import msgspec

from sennit.runtime import Dropped, Event, Ref, SennitError
from sennit.runtime.lowlevel import BaseActor, HandlerTable, get_signature, read_annotations

from ..util.extras import import_extra
from .errors import RemoteTraceback

_STRUCT_OPTIONS = (
    *("frozen", "eq", "order", "gc", "weakref", "dict", "cache_hash", "array_like"),
    *("omit_defaults", "repr_omit_defaults", "forbid_unknown_fields", "tag", "tag_field"),
)
_DERIVED_PREFIXES = (
    *("__struct_", "__msgspec_", "__annotations"),
    *("__sennit_handlers__", "__sennit_shared_tools__"),
)
"""The prefixes of the class attributes that the receiver computes again."""
_SCALAR_TYPES = frozenset({type(None), bool, int, float, str, bytes})
"""These need no custom pickler, whose construction costs more than pickling them does."""
_initialized_classes: WeakSet[type] = WeakSet()
_pickles_by_class: dict[type, bytes] = {}
_classes_by_pickle: dict[bytes, type] = {}
_reduce_ref: Callable[[Ref[Any]], tuple[Any, ...]]


class SerializedError(NamedTuple):
    """An exception, with a summary for a receiver that cannot unpickle it."""

    pickled_error: bytes | None
    summary: str
    traceback: str


def set_ref_reducer(reduce_ref: Callable[[Ref[Any]], tuple[Any, ...]]) -> None:
    """Set the function that pickles a reference. It returns what `__reduce__` would."""
    global _reduce_ref
    _reduce_ref = reduce_ref


def dump_value(value: Any, *, is_class_definition: bool = False) -> bytes:
    """Return the pickle of `value`, or raise `TypeError`."""
    if type(value) in _SCALAR_TYPES:
        return pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
    pickler = _get_pickler_class()(file := BytesIO(), pickle.HIGHEST_PROTOCOL)
    pickler.is_class_definition = is_class_definition
    try:
        pickler.dump(value)
    except (TypeError, NameError, pickle.PicklingError, RecursionError) as error:
        if is_class_definition:
            raise TypeError(f"the class {value.__name__} cannot be pickled ({error})") from None
        raise TypeError(
            f"This value cannot be sent to another process: {error}. Send plain data, and create "
            "connections and locks in `on_start` or in a registered factory."
        ) from None
    return file.getvalue()


def dump_arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bytes:
    """Return the pickle of `(args, kwargs)`, or raise `TypeError`."""
    if not kwargs and _SCALAR_TYPES.issuperset(map(type, args)):
        return pickle.dumps((args, kwargs), pickle.HIGHEST_PROTOCOL)
    return dump_value((args, kwargs))


def load_value(data: bytes) -> Any:
    """Unpickle a value. Raise `SennitError` if it needs a module that is not installed."""
    try:
        return pickle.loads(data)
    except ModuleNotFoundError as error:
        raise SennitError(
            f"{error} in the receiving process. Install it on every node, or upload it with "
            "`ray.init(runtime_env=…)`."
        ) from None


def dump_class(cls: type) -> bytes:
    """Return the cached pickle of a class: its name if it is importable, or else its definition."""
    if cls not in _pickles_by_class:
        _pickles_by_class[cls] = data = dump_value(cls, is_class_definition=True)
        _classes_by_pickle[data] = cls
    return _pickles_by_class[cls]


def load_class(data: bytes) -> Any:
    """Return the class for a result of `dump_class`, unpickling it only once."""
    if data not in _classes_by_pickle:
        _classes_by_pickle[data] = cls = load_value(data)
        _pickles_by_class.setdefault(cls, data)
    return _classes_by_pickle[data]


def dump_event(event: Event) -> bytes:
    """Return the pickle of `event`, or of a `Dropped` event if it cannot be pickled."""
    try:
        return dump_value(event)
    except TypeError:
        return dump_value(Dropped(event.actor, event.turn, event.time, 1))


def dump_error(error: BaseException) -> SerializedError:
    """Serialize an exception. If its attributes cannot be pickled, keep its type and message."""
    data = None
    try:
        data = dump_value(error)
    except Exception:
        with suppress(Exception):
            data = dump_value(_create_error(type(error), (str(error),)))
    traceback_text = "".join(traceback.format_exception(error))
    return SerializedError(data, f"{type(error).__name__}: {error}", traceback_text)


def load_error(serialized: SerializedError) -> BaseException:
    """Return the exception, or else a `SennitError`, with the remote traceback as its cause."""
    error: BaseException = SennitError(serialized.summary)
    with suppress(Exception):
        error = load_value(serialized.pickled_error or b"")
    error.__cause__ = RemoteTraceback(f"\n{serialized.traceback}")
    return error


@cache
def _get_pickler_class() -> Any:
    base: Any = import_extra("ray.cloudpickle", "ray").CloudPickler

    class Pickler(base):  # type: ignore[misc]
        def reducer_override(self, value: Any) -> Any:
            if isinstance(value, type):
                if value in _pickles_by_class and not self.is_class_definition:
                    return load_class, (_pickles_by_class[value],)
                reduction = super().reducer_override(value)
                return _reduce_class(value, reduction, self.is_class_definition)
            if isinstance(value, FunctionType):
                return _reduce_function(value, super().reducer_override)
            if isinstance(value, ForwardRef):  # Omit its namespaces, which may not be picklable.
                return ForwardRef, (value.__forward_arg__,)
            if isinstance(value, TypeAliasType) and not _is_importable(value):
                create_alias = partial(TypeAliasType, type_params=value.__type_params__)
                return create_alias, (value.__name__, value.__value__)
            if isinstance(value, Ref):
                return _reduce_ref(value)
            if isinstance(value, BaseException) and type(value).__reduce__ is Exception.__reduce__:
                return _create_error, (type(value), value.args), vars(value)
            return NotImplemented

    return Pickler


def _create_error(cls: type[BaseException], args: tuple[Any, ...]) -> BaseException:
    """Create an exception without calling `__init__`, whose parameters may differ from `args`."""
    return cls.__new__(cls, *args)


def _is_importable(alias: TypeAliasType) -> bool:
    module = sys.modules.get(alias.__module__ or "")
    return alias.__module__ != "__main__" and getattr(module, alias.__name__, None) is alias


def _reduce_function(function: FunctionType, default_reducer: Callable[[Any], Any]) -> Any:
    try:
        reduction = default_reducer(function)
    except NameError:  # cloudpickle evaluated an annotation whose import is under `TYPE_CHECKING`.
        function.__annotations__ = read_annotations(function)
        reduction = default_reducer(function)
    if reduction is not NotImplemented:
        reduction[2][1]["__annotations__"] = _evaluate_annotations(function)
    return reduction


def _reduce_class(cls: type, reduction: Any, is_class_definition: bool) -> Any:
    if reduction is NotImplemented or len(reduction) < 6:  # The class is pickled by name.
        return reduction
    if not is_class_definition:
        return load_class, (dump_class(cls),)
    _initialized_classes.add(cls)
    create_class, arguments, (attributes, slots), _, _, set_state = reduction
    fields = getattr(cls, "__struct_fields__", ())
    attributes = {
        name: value
        for name, value in attributes.items()
        if name not in fields and not name.startswith(_DERIVED_PREFIXES)
    }
    attributes["__annotations__"] = _evaluate_annotations(cls)  # cloudpickle omits lazy ones.
    if issubclass(cls, msgspec.Struct):
        # A struct's fields are fixed when the class is created, before `set_state` runs.
        hooks = {"__post_init__": _call_post_init} if "__post_init__" in attributes else {}
        metaclass, name, bases, namespace, *tracking_arguments = arguments
        factory = _StructFactory(metaclass, *_get_struct_layout(cls))
        arguments = factory, name, bases, namespace | hooks, *tracking_arguments
    return create_class, arguments, (set_state, attributes, slots), None, None, _initialize_class


def _initialize_class(cls: type, state: tuple[Callable[..., Any], dict[str, Any], Any]) -> None:
    """Set a class's attributes only once. cloudpickle would replace them on every unpickling."""
    if cls not in _initialized_classes:
        _initialized_classes.add(cls)
        set_state, attributes, slots = state
        set_state(cls, (attributes, slots))
        if issubclass(cls, BaseActor):
            cls.__sennit_handlers__ = HandlerTable(cls)


def _evaluate_annotations(owner: Any) -> dict[str, Any]:
    """Evaluate string annotations on the sender, since a copy lacks the globals that they name."""
    try:
        return get_annotations(owner, eval_str=True)
    except Exception:
        return read_annotations(owner)


def _get_struct_layout(cls: Any) -> tuple[list[tuple[Any, ...]], dict[str, Any]]:
    """Return the `msgspec.field` options of each field that `cls` declares, and its own options."""
    annotations, parameters = read_annotations(cls), get_signature(cls).parameters
    names = cls.__struct_fields__
    defaults = ((msgspec.NODEFAULT,) * len(names) + cls.__struct_defaults__)[-len(names) :]
    fields = []
    for name, encoded, default in zip(names, cls.__struct_encode_fields__, defaults, strict=True):
        if name in annotations:
            is_factory = type(default).__module__ == "msgspec._core" and hasattr(default, "factory")
            option = {"default_factory": default.factory} if is_factory else {"default": default}
            fields.append((name, {"name": encoded, **option}))
    options = {option: getattr(cls.__struct_config__, option) for option in _STRUCT_OPTIONS}
    options["kw_only"] = any(parameters[name].kind is Parameter.KEYWORD_ONLY for name, _ in fields)
    return fields, options


class _StructFactory(NamedTuple):
    """A substitute for a struct's metaclass, which adds the fields and options to the new class."""

    metaclass: Any
    fields: list[tuple[Any, ...]]
    options: dict[str, Any]

    def __call__(self, name: str, bases: tuple[type, ...], namespace: dict[str, Any]) -> Any:
        namespace["__annotations__"] = {field: Any for field, _ in self.fields}
        namespace |= {field: msgspec.field(**options) for field, options in self.fields}
        return self.metaclass(name, bases, namespace, **self.options)


def _call_post_init(struct: Any) -> None:
    """Call the real hook, which is set after msgspec has cached this one at class creation."""
    struct.__post_init__()
