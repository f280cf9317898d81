"""The directory of keyed actors: at most one for each class and key."""

from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

from ..errors import SennitError
from ..util.introspection import get_signature


def get_stored_name(cls: type) -> str:
    """Return the name by which a store identifies an actor class."""
    # Not inherited, or a subclass would load the data of its base class.
    return str(vars(cls).get("stored_name") or cls.__name__)


class Directory[C]:
    """Maps a class and a key to a cell of type `C`, and a class to its factory."""

    def __init__(self, base_class: type, create_cell: Callable[[Any, str], C]) -> None:
        self._base_class = base_class
        self._create_cell = create_cell
        self._active: dict[type, dict[str, C]] = {}
        # Weak, so that a key costs no memory once its last reference is dropped.
        self._dormant: WeakValueDictionary[tuple[type, str], C] = WeakValueDictionary()
        self._classes_by_name: dict[str, type] = {}
        self._factories: dict[type, tuple[Callable[..., Any], bool]] = {}

    def get_cell(self, cls: type, key: str) -> C:
        """Return the cell for this class and key, creating a dormant one if there is none."""
        cell = self._active.get(cls, {}).get(key) or self._dormant.get((cls, key))
        if cell is None:
            self.check_identity(cls, key)
            cell = self._dormant[cls, key] = self._create_cell(cls, key)
        return cell

    def check_identity(self, cls: object, key: object) -> None:
        """Raise `TypeError` unless `cls` is an actor class and `key` is a string."""
        if not isinstance(key, str):
            raise TypeError(f"`key` must be a string, got {type(key).__name__} {key!r}.")
        if not (isinstance(cls, type) and issubclass(cls, self._base_class)):
            raise TypeError(f"`cls` must be a subclass of Actor, got {cls!r}.")

    def mark_active(self, cls: type, key: str, cell: C) -> None:
        """Hold the cell strongly while it has an instance."""
        self._active.setdefault(cls, {})[key] = cell
        self._dormant.pop((cls, key), None)

    def mark_dormant(self, cls: type, key: str, cell: C) -> None:
        """Hold the cell only while something else refers to it."""
        self.remove_cell(cls, key)
        self._dormant[cls, key] = cell

    def remove_cell(self, cls: type, key: str) -> None:
        """Remove the cell, so that the next lookup creates another."""
        self._active.get(cls, {}).pop(key, None)
        self._dormant.pop((cls, key), None)

    def claim_stored_name(self, cls: type) -> str:
        """Return the stored name of `cls`, which no other class of this runtime may then use."""
        name = get_stored_name(cls)
        owner = self._classes_by_name.get(name, cls)
        if _get_qualified_name(owner) != _get_qualified_name(cls):
            raise SennitError(
                f"{_get_qualified_name(owner)} and {_get_qualified_name(cls)} would both be "
                f"stored as {name!r}. Set a different `stored_name` on one of them."
            )
        self._classes_by_name[name] = cls
        return name

    def find_class(self, stored_name: str) -> type | None:
        """Return the class with this stored name: one in use here, or the only one imported."""
        if stored_name in self._classes_by_name:
            return self._classes_by_name[stored_name]
        matches, classes = {}, [self._base_class]
        for cls in classes:
            classes += cls.__subclasses__()
            if get_stored_name(cls) == stored_name:
                matches[_get_qualified_name(cls)] = cls
        registered = [cls for cls in matches.values() if cls in self._factories]
        candidates = registered or list(matches.values())
        return candidates[0] if len(candidates) == 1 else None

    def register_factory(self, cls: type, factory: Callable[..., Any]) -> None:
        """Set the factory of a class. It takes either no argument or the key."""
        try:
            get_signature(factory).bind()
        except TypeError:
            self._factories[cls] = factory, True
        else:
            self._factories[cls] = factory, False

    def get_factory(self, cls: type, key: str | None) -> Callable[[], Any]:
        """Return a function of no arguments that creates the instance for this key."""
        factory, takes_key = self._factories.get(cls, (cls, False))
        return partial(factory, key) if takes_key else factory


def _get_qualified_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"
