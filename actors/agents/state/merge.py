"""The differences between two JSON values, and applying them to a third."""

from collections.abc import Iterator
from typing import Any, Final

from msgspec import Struct

type Path = tuple[str | int, ...]

_MISSING: Final = object()


class Change(Struct, frozen=True):
    """The replacement of one value. The first item of `path` is 0, for the root."""

    path: Path
    before: Any
    after: Any

    def overlaps(self, other: Change) -> bool:
        """Return whether either change contains the other's location."""
        return all(a == b for a, b in zip(self.path, other.path, strict=False))


def iter_changes(before: Any, after: Any, path: Path = (0,)) -> Iterator[Change]:
    """Yield the smallest changes that turn `before` into `after`."""
    if isinstance(before, dict) and isinstance(after, dict):
        if [key for key in before if key in after] != [key for key in after if key in before]:
            yield Change(path, before, after)  # The keys are reordered.
            return
        for key in {**before, **after}:
            yield from iter_changes(
                before.get(key, _MISSING), after.get(key, _MISSING), (*path, key)
            )
    elif before != after:
        if _is_list_of_objects(before) and _is_list_of_objects(after) and len(before) == len(after):
            for index, pair in enumerate(zip(before, after, strict=True)):
                yield from iter_changes(pair[0], pair[1], (*path, index))
        else:
            yield Change(path, before, after)


def is_applicable(change: Change, root: list[Any]) -> bool:
    """Return whether `root[0]` has the value that the change replaced."""
    return bool(_find_value(root, change.path) == change.before)


def apply_change(change: Change, root: list[Any], *, is_concurrent: bool) -> None:
    """Apply a change to `root[0]`.

    Args:
        change: The change.
        root: A list that holds the value, so that the value itself can be replaced.
        is_concurrent: A value other than `change.before` is due to a concurrent write, which is
            kept where possible. Otherwise it is a value that was not recorded, such as a time.
    """
    parent, key = _find_value(root, change.path[:-1]), change.path[-1]
    current = _find_value(root, change.path)
    if not isinstance(parent, dict) and current is _MISSING:
        return  # Its container has been removed.
    if change.after is _MISSING:
        parent.pop(key, None)
    elif current == change.before:
        parent[key] = change.after
    else:
        parent[key] = _merge_values(change.before, change.after, current, is_concurrent)


def _merge_values(before: Any, after: Any, current: Any, is_concurrent: bool) -> Any:
    if before is _MISSING and is_concurrent and after is not None:
        before = type(after)()  # Both writers created it, as `setdefault` does.
    values = before, after, current
    if all(isinstance(value, list) for value in values):
        return _merge_lists(before, after, current)
    if not is_concurrent:
        return after
    if all(type(value) in (int, float) for value in values):
        return current + (after - before)
    if all(isinstance(value, dict) for value in values):
        root = [current]
        for key in {**before, **after}:
            for change in iter_changes(
                before.get(key, _MISSING), after.get(key, _MISSING), (0, key)
            ):
                apply_change(change, root, is_concurrent=True)
        return current
    if all(isinstance(value, str) for value in values) and before and after.startswith(before):
        return current + after.removeprefix(before)
    return after


def _merge_lists(before: list[Any], after: list[Any], current: list[Any]) -> list[Any]:
    """Remove and insert the same items. A set is a list too, whose order may differ."""
    limit = min(len(before), len(after))
    start = next((i for i in range(limit) if before[i] != after[i]), limit)
    end = next((i for i in range(limit - start) if before[~i] != after[~i]), limit - start)
    removed, inserted = before[start : len(before) - end], after[start : len(after) - end]
    if len(current) == len(before) and not all(item in current for item in removed):
        return current[:start] + inserted + current[len(current) - end :]
    merged, index = list(current), None
    for item in removed:
        if item in merged:
            del merged[index := merged.index(item)]
    if index is None:
        index = start if end else len(merged)
    merged[index:index] = inserted
    return merged


def _is_list_of_objects(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(item, dict) for item in value)


def _find_value(root: list[Any], path: Path) -> Any:
    value: Any = root
    for key in path:
        if isinstance(key, int):
            value = value[key] if isinstance(value, list) and key < len(value) else _MISSING
        else:
            value = value.get(key, _MISSING) if isinstance(value, dict) else _MISSING
    return value
