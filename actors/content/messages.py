"""Messages and their parts. All of these types are immutable, so forks can share them."""

import base64
import mimetypes
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any, Literal, Self, get_args

import msgspec
from msgspec import Struct

from sennit.runtime.lowlevel import stored_as

Role = Literal["system", "user", "assistant", "tool"]
_ROLES = frozenset(get_args(Role))


@stored_as("sennit.actors.messages:Image")
class Image(Struct, frozen=True):
    """An image in a message.

    Args:
        url: An `https:` URL that the provider fetches, or a `data:` URL.
    """

    url: str

    @classmethod
    def from_bytes(cls, data: bytes, media_type: str) -> Self:
        """Create an inline image from the contents of an image file.

        Args:
            data: The encoded image.
            media_type: The MIME type of `data`, such as "image/png".

        Returns:
            An image with a `data:` URL.
        """
        return cls(f"data:{media_type};base64,{base64.b64encode(data).decode()}")

    @classmethod
    def from_file(cls, path: str | PathLike[str]) -> Self:
        """Create an inline image from a file.

        Args:
            path: The file to read. Its extension determines the MIME type.

        Returns:
            An image with a `data:` URL.

        Raises:
            ValueError: The extension of `path` is not that of an image type.
            OSError: The file cannot be read.
        """
        media_type, _ = mimetypes.guess_file_type(path)
        if not media_type or not media_type.startswith("image/"):
            raise ValueError(
                f"`path` must have an image extension, got {path!r}. "
                "Use `Image.from_bytes` to specify the MIME type."
            )
        return cls.from_bytes(Path(path).read_bytes(), media_type)

    def get_inline_data(self) -> tuple[str, str] | None:
        """Return the MIME type and base64 data of a `data:` URL, or None for any other URL."""
        if not self.url.startswith("data:"):
            return None
        media_type, _, data = self.url.removeprefix("data:").partition(";base64,")
        return media_type, data


@stored_as("sennit.actors.messages:ToolCall")
class ToolCall(Struct, frozen=True, gc=False):
    """A model's request to run a tool.

    Args:
        id: The identifier that the tool result repeats in `tool_call_id`.
        name: The tool name.
        arguments: The unvalidated JSON text that the model generated.
    """

    id: str
    name: str
    arguments: str = "{}"


@stored_as("sennit.actors.messages:Native")
class ProviderData(Struct, frozen=True):
    """Provider-specific data in a reply, such as signed reasoning.

    The adapter identified by `origin` sends `json` back unchanged. Other adapters omit it.
    """

    origin: str
    json: str


@stored_as("sennit.actors.messages:Message")
class Message(
    Struct,
    frozen=True,
    gc=False,
    omit_defaults=True,
    repr_omit_defaults=True,
    forbid_unknown_fields=True,
):
    """One message of a conversation.

    Args:
        role: "system", "user", "assistant" or "tool".
        content: A string, or a tuple of strings and images.
        tool_calls: In a reply, the tool calls that the model requested.
        tool_call_id: In a tool result, the ID of the corresponding call.
        is_error: In a tool result, whether the tool failed or its outcome is unknown.
        interrupted: In a reply, whether `content` is only the text delivered before an
            interruption.
        native: In a reply, provider-specific data to send back to the same provider.

    Raises:
        ValueError: `role` is unknown.
        TypeError: `content` has an unsupported type.
    """

    role: Role
    content: str | tuple[str | Image, ...] = ""
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str | None = None
    is_error: bool = False
    interrupted: bool = False
    native: ProviderData | None = None

    def __post_init__(self) -> None:
        if self.role not in _ROLES:
            raise ValueError(f"`role` must be one of {get_args(Role)}, got {self.role!r}.")
        if not isinstance(self.content, str) and not (
            isinstance(self.content, tuple)
            and all(isinstance(part, str | Image) for part in self.content)
        ):
            raise TypeError(
                "`content` must be a string or a tuple of strings and images, "
                f"got {type(self.content).__name__}."
            )

    @property
    def images(self) -> tuple[Image, ...]:
        """The images in `content`."""
        if isinstance(self.content, str):
            return ()
        return tuple(part for part in self.content if isinstance(part, Image))

    @property
    def text(self) -> str:
        """The concatenated text parts of `content`."""
        if isinstance(self.content, str):
            return self.content
        return "".join(part for part in self.content if isinstance(part, str))


def as_plain_text(message: Message) -> Message:
    """Return `message` with its tool calls or tool result as text, for a request without tools."""
    if message.role == "tool":
        return Message("user", f"[tool {'error' if message.is_error else 'result'}] {message.text}")
    if not message.tool_calls:
        return message
    calls = [f"[called {call.name} with {call.arguments}]" for call in message.tool_calls]
    return Message("assistant", "\n".join(filter(None, [message.text, *calls])))


def as_message(value: Message | Mapping[str, Any]) -> Message:
    """Return `value` as a `Message`, converting and validating it if it is a mapping."""
    if isinstance(value, Message):
        return value
    if not isinstance(value, Mapping):
        raise TypeError(
            f"A message must be a Message or a dict with `role` and `content`, got {value!r}."
        )
    return msgspec.convert(value, Message)
