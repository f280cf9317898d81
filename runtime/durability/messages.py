"""A message as an inbox row, and the sender's context in which its turn runs."""

from collections import OrderedDict
from contextvars import Context, ContextVar, copy_context
from secrets import token_hex
from typing import Any

from msgspec import Raw, Struct

from ..core.handlers import HandlerTable, internal_method
from ..core.observers import context_observers
from ..core.ref import Envelope
from ..core.turn import Turn, TurnExtension, current_turn
from ..errors import SennitError, StoreError, VersionMismatch
from ..storage import codec
from ..storage.tables.inbox import InboxRow
from ..storage.tables.journal import JournalRow
from ..util.introspection import get_signature

_MAX_LOCAL_MESSAGES = 100_000
"""A limit is needed because another process may complete a message, or delete its actor."""


class StoredMessage(TurnExtension):
    """The turn extension of a message that has, or will get, a row in the inbox."""

    __slots__ = ("is_accepted", "row")

    def __init__(self, row: InboxRow, *, is_accepted: bool) -> None:
        self.row = row
        self.is_accepted = is_accepted
        """The row was committed before the turn was created."""


class LocalMessage(Struct):
    """What only this process has of a stored message whose turn has not ended."""

    context: Context
    """The sender's context."""
    unwritten_rows: dict[str, JournalRow] = {}

    def __post_init__(self) -> None:
        # The sender's turn and observers end long before a suspended message does.
        self.context.run(current_turn.set, None)
        self.context.run(context_observers.set, ())


class LocalMessages:
    """One runtime's `LocalMessage`s, which outlive the actors' activations."""

    def __init__(self) -> None:
        self._messages: OrderedDict[tuple[str, str], LocalMessage] = OrderedDict()

    def add_message(self, address: str, message_id: str, message: LocalMessage) -> None:
        """Keep a message until its turn ends here, or until there are too many newer ones."""
        self._messages[address, message_id] = message
        if len(self._messages) > _MAX_LOCAL_MESSAGES:
            self._messages.popitem(last=False)

    def find_message(self, address: str, message_id: str) -> LocalMessage | None:
        """Return a message that this runtime has sent or attempted, or None."""
        return self._messages.get((address, message_id))

    def remove_message(self, address: str, message_id: str) -> None:
        """Drop a message whose turn has ended."""
        self._messages.pop((address, message_id), None)


def serialize_message(
    handlers: HandlerTable, envelope: Envelope, context: Context | None = None
) -> InboxRow:
    """Return a message as an inbox row, or raise `TypeError` if it cannot be stored."""
    name, message_id = envelope.handler.name, envelope.id
    arguments = codec.pack_arguments(handlers.get_method(name), envelope.args, envelope.kwargs)
    values = serialize_variables(handlers.cls, copy_context() if context is None else context)
    return InboxRow(message_id or token_hex(12), name, arguments, message_id is not None, values)


def serialize_variables(cls: type, context: Context) -> str | None:
    """Return the values of a class's `context_variables` as JSON, or None if none is set."""
    values = {}
    for variable in _get_variables(cls):
        if variable in context:
            try:
                values[variable.name] = Raw(codec.pack_value(context[variable]))
            except TypeError as error:
                raise TypeError(f"The context variable {variable.name!r}: {error}") from None
    return codec.encode_json(values) if values else None


def restore_variables(cls: type, values: str | None) -> None:
    """Set a class's `context_variables` to what `serialize_variables` returned."""
    if values is not None:
        variables = {variable.name: variable for variable in _get_variables(cls)}
        for name, packed in codec.decode_json(values, dict[str, Raw]).items():
            if name not in variables:
                raise VersionMismatch(
                    f"The message was sent with the context variable {name!r}, which is not in "
                    f"{cls.__name__}.context_variables."
                )
            variables[name].set(codec.unpack_value(packed))


def get_result_hint(turn: Turn) -> Any:
    """Return the return annotation of the turn's method."""
    return codec.get_result_hint(turn.cell.handlers.get_method(turn.handler.name))


async def replay_outcome(turn: Turn, row: InboxRow) -> Any:
    """Return the stored result of the turn's message, or raise its stored error."""
    if not turn.is_awaited:
        return None
    if row.is_erased:
        raise SennitError(f"The message {row.id!r} has run, and `clear` has erased its result.")
    if row.error is not None:
        raise codec.decode_error(row.error)
    assert row.result is not None
    result = codec.unpack_value(row.result, get_result_hint(turn))
    if turn.stream_buffer is not None and isinstance(result, str):
        await turn.emit_text(result)
    return result


def create_blocked_error(turn: Turn, first: InboxRow, failure: BaseException | None) -> Exception:
    """Return the error for an ask that finds the first message failing, with `failure` if known."""
    # A copy, because an instance must not be raised in two tasks.
    error = codec.decode_error(codec.encode_error(failure) if failure else first.error or "")
    error.add_note(
        f"The stored message {first.id!r} to `{first.method}` failed with this error and is being "
        f"retried, and no later message to {turn.address} runs. `interrupt()` cancels it."
    )
    return error


@internal_method
def run_stored_message(actor: object, row: InboxRow) -> Any:
    """Call the method that an inbox row names, or raise `VersionMismatch`."""
    try:
        method = getattr(type(actor), row.method)
        args, kwargs = codec.unpack_arguments(method, row.arguments)
        get_signature(method).bind(actor, *args, **kwargs)
    except (AttributeError, TypeError, StoreError) as error:
        raise VersionMismatch(
            f"This process's {type(actor).__name__} cannot run the stored message {row.id!r} to "
            f"`{row.method}`: {error}"
        ) from None
    return method(actor, *args, **kwargs)


def _get_variables(cls: type) -> tuple[ContextVar[Any], ...]:
    return getattr(cls, "context_variables", ())
