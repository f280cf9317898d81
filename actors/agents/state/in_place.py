"""Giving a state a new value in place, so that references into it stay valid."""

from collections import defaultdict, deque
from collections.abc import Mapping
from typing import Any

from sennit.runtime.lowlevel import encode_json

from .codec import get_members

_MAX_TRACKED_CONTAINERS = 256
"""The outermost containers whose identity is tracked. Any other is assumed to be mutated."""
_SCALAR_TYPES = frozenset({str, int, float, bool, type(None)})


def list_containers(state: Any) -> dict[str, Any]:
    """Return the state and its outermost containers, by path."""
    containers = {} if type(state) in _SCALAR_TYPES else {"": state}
    pending = deque(containers.items())
    while pending and len(containers) < _MAX_TRACKED_CONTAINERS:
        path, value = pending.popleft()
        if type(value) in (list, dict) and not 0 < len(value) <= _MAX_TRACKED_CONTAINERS:
            continue
        for name, member in (get_members(value) or {}).items():
            if type(member) not in _SCALAR_TYPES:
                containers[member_path := f"{path}/{name}"] = member
                pending.append((member_path, member))
    return containers


def find_rebindings(before: dict[str, Any], after: dict[str, Any]) -> dict[str, str | None]:
    """Return each path that holds another object, with that object's earlier path if it had one."""
    paths = {id(value): path for path, value in before.items()}
    return {
        path: paths.get(id(value))
        for path, value in after.items()
        if before.get(path) is not value and (path in before or id(value) in paths)
    }


def update_in_place(state: Any, new_state: Any, rebindings: Mapping[str, str | None]) -> Any:
    """Mutate `state` to equal `new_state`, and return it or the object that replaces it."""
    return _Updater(state, rebindings).update_member(state, new_state, "")


class _Updater:
    def __init__(self, state: Any, rebindings: Mapping[str, str | None]) -> None:
        self._rebindings = rebindings
        self._containers = list_containers(state) if rebindings else {}

    def update_member(self, current: Any, new: Any, path: str) -> Any:
        if path in self._rebindings:
            current = self._find_source(path)
        return self._update_value(current, new, path)

    def _find_source(self, path: str) -> Any:
        source = self._rebindings.get(path)
        return None if source is None else self._containers.get(source)

    def _update_value(self, current: Any, new: Any, path: str) -> Any:
        if not isinstance(current, type(new)):
            if not self._rebindings:
                return new
            current = [] if isinstance(new, list) else new  # Its members may be existing objects.
        if isinstance(new, list):
            if current != new:
                current[:] = self._update_items(current, new, path)
        elif isinstance(new, set):
            current &= new
            current |= new
        elif isinstance(new, dict):
            items = {
                k: self.update_member(current.get(k), v, f"{path}/{k}") for k, v in new.items()
            }
            current.clear()
            current.update(items)
        elif isinstance(new, tuple) or (members := get_members(new)) is None:
            return current if type(current) is type(new) and current == new else new
        else:
            for name, new_member in members.items():
                member = getattr(current, name, None)
                if (
                    updated := self.update_member(member, new_member, f"{path}/{name}")
                ) is not member:
                    try:
                        setattr(current, name, updated)
                    except AttributeError, TypeError, ValueError:  # It is frozen.
                        return new
        return current

    def _update_items(self, items: list[Any], new_items: list[Any], path: str) -> list[Any]:
        """Keep equal items wherever they are, since a concurrent write may have shifted them."""
        indexes: defaultdict[str, deque[int]] = defaultdict(deque)
        for index, item in enumerate(items):
            indexes[encode_json(item)].append(index)
        matches = [
            equal.popleft() if (equal := indexes[encode_json(item)]) else None for item in new_items
        ]
        unused = {index: items[index] for index in set(range(len(items))).difference(matches)}
        kept_ids = {id(items[match]) for match in matches if match is not None}
        updated = []
        for index, (match, new_item) in enumerate(zip(matches, new_items, strict=True)):
            item_path = f"{path}/{index}"
            source = self._find_source(item_path)
            if match is not None:
                updated.append(items[match])
            elif id(source) in kept_ids and source is not None:
                updated.append(new_item)
            else:
                updated.append(self.update_member(unused.get(index), new_item, item_path))
        return updated
