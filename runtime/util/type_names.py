"""The names by which stores and evaluation caches identify classes."""

import sys
from collections.abc import Callable
from functools import reduce

_classes: dict[str, type] = {}
_names: dict[type, str] = {}


def stored_as[T: type](name: str) -> Callable[[T], T]:
    """Give a class a stored name that does not change when the class is moved or renamed.

    Args:
        name: `module:qualname` of the class when it was first released. It is an identifier in
            users' data, and need not be an import path.
    """

    def register_class(cls: T) -> T:
        _classes[name], _names[cls] = cls, name
        return cls

    return register_class


def get_type_name(cls: type) -> str:
    """Return the name given by `stored_as`, or else the class's own `module:qualname`."""
    return _names.get(cls) or f"{cls.__module__}:{cls.__qualname__}"


def find_type(name: str) -> object:
    """Return the object with this stored name, or None. This never imports a module."""
    module_name, _, qualname = name.partition(":")
    return _classes.get(name) or reduce(
        lambda owner, part: getattr(owner, part, None),
        qualname.split("."),
        sys.modules.get(module_name),
    )
