"""Runes that append to the conversation and read it."""

from collections.abc import Mapping
from functools import lru_cache
from textwrap import dedent
from typing import Any

from ..awaitables import rune
from ..content.messages import Image, Message, Role, as_message
from ..errors import BadRequest
from ..strands.strand import get_strand_if_idle, wait_for_strand_idle


@rune
async def system(text: str, /, **values: object) -> None:
    """Append a system message.

    Args:
        text: The content. With `values`, it is a template that is dedented and stripped.
        **values: The values of the template's fields, which are inserted unchanged.

    Raises:
        ValueError: The template has a field that `values` does not fill.
        BadRequest: The text is not valid Unicode.
    """
    await append(create_message("system", text, (), values))


@rune
async def user(text: str, /, *images: Image, **values: object) -> None:
    """Append a user message.

    Args:
        text: The content. With `values`, it is a template that is dedented and stripped.
        *images: Images that follow the text.
        **values: The values of the template's fields, which are inserted unchanged.

    Raises:
        ValueError: The template has a field that `values` does not fill.
        BadRequest: The text is not valid Unicode.
    """
    _, state = get_strand_if_idle() or await wait_for_strand_idle(for_writing=True)
    state.conversation = state.conversation.add(create_message("user", text, images, values))


@rune
async def append(message: Message | Mapping[str, Any]) -> None:
    """Append a message of any role.

    Args:
        message: A `Message`, or a dict with `role` and `content`.

    Raises:
        BadRequest: The text is not valid Unicode.
    """
    _, state = get_strand_if_idle() or await wait_for_strand_idle(for_writing=True)
    state.conversation = state.conversation.add(_check_encodable(as_message(message)))


@rune
async def messages() -> list[Message]:
    """Read the conversation.

    Returns:
        The messages so far, as a new list.
    """
    return (await wait_for_strand_idle())[1].conversation.messages()


def create_message(
    role: Role, text: str, images: tuple[Image, ...], values: dict[str, object]
) -> Message:
    """Return a message, treating `text` as a template if there are `values`."""
    if values:
        try:
            text = _normalize_template(text).format_map(values)
        except (KeyError, IndexError, ValueError) as error:
            raise ValueError(
                f"The template cannot be filled from {list(values)}: {error!r}. "
                "Double any brace that is literal text."
            ) from None
    return _check_encodable(Message(role, (text, *images) if images else text))


def _check_encodable(message: Message) -> Message:
    """Reject a message that no request can encode, since it would fail every later turn."""
    if not (text := message.text).isascii():
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise BadRequest(f"The message's text is not valid Unicode: {error}.") from None
    return message


@lru_cache(maxsize=256)
def _normalize_template(text: str) -> str:
    return dedent(text).strip()
