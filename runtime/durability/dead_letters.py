"""Dead letters: accepted messages that have failed permanently, with no asker to tell."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from msgspec import Struct

from ..storage import codec
from ..storage.store import Transaction
from ..storage.tables import inbox

_MAX_PAGE_SIZE = 10_000


@dataclass(frozen=True)
class Page[T]:
    """One page of a query's results. Iterating over it gives its items.

    Attributes:
        items: The results.
        cursor: The `cursor` argument for the next page, or None if this is the last.
    """

    items: Sequence[T]
    cursor: str | None

    def __iter__(self) -> Iterator[T]:
        return iter(self.items)

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, index: int) -> T:
        return self.items[index]


class StoredDeadLetter(Struct, frozen=True):
    """A stored message that has failed permanently.

    Attributes:
        agent: The stored name of the agent's class.
        key: The agent's key.
        id: The message's ID.
        method: The name of its method.
        args: Its positional arguments, as JSON values.
        kwargs: Its keyword arguments, as JSON values.
        error: The type and the text of its last error.
    """

    agent: str
    key: str
    id: str
    method: str
    args: list[Any]
    kwargs: dict[str, Any]
    error: str


def parse_page_arguments(limit: int, cursor: str | None) -> tuple[int, str]:
    """Return the actor ID and message ID after which a page starts, or raise `ValueError`."""
    if not (isinstance(limit, int) and 1 <= limit <= _MAX_PAGE_SIZE):
        raise ValueError(f"`limit` must be from 1 to {_MAX_PAGE_SIZE:,}, got {limit!r}.")
    actor_id, separator, message_id = str(cursor or "0:").partition(":")
    if not (separator and actor_id.isdecimal() and int(actor_id) < 2**63):
        raise ValueError(f"`cursor` must be the cursor of a page, got {cursor!r:.60}.")
    return int(actor_id), message_id


def read_page(
    kind: str | None, after: tuple[int, str], limit: int
) -> Transaction[Page[StoredDeadLetter]]:
    """Return the dead letters of one class, or of all."""
    rows = yield from inbox.list_dead_letters(kind, after, limit + 1)
    letters = [
        StoredDeadLetter(
            name, key, id, method, *codec.export_arguments(arguments), codec.describe_error(error)
        )
        for _, name, key, id, method, arguments, error in rows[:limit]
    ]
    return Page(letters, f"{rows[limit - 1][0]}:{letters[-1].id}" if len(rows) > limit else None)


def resubmit_dead_letter(actor_id: int, message_id: str, owner: str) -> Transaction[bool]:
    """Queue a dead letter again. Return False if there is none with this ID."""
    if (row := (yield from inbox.read_message(actor_id, message_id))) is None or not row.is_dead:
        return False
    yield from inbox.resubmit_message(actor_id, row, owner)
    return True
