"""Faults that a `FakeProvider` injects. Each one is used in a script instead of a reply."""

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

from sennit.runtime.lowlevel import stored_as


@stored_as("sennit.adapters.testing.faults:Status")
class Status(Struct, frozen=True):
    """An HTTP error response, with a body in the error format of the request's protocol.

    Args:
        status: The HTTP status code.
        message: The error message in the body.
        code: The provider-specific error code in the body.
        retry_after: The value of the `Retry-After` header. None omits the header.
        headers: Additional response headers.
    """

    status: int
    message: str = "The fake provider returned a scripted error."
    code: str | None = None
    retry_after: float | str | None = None
    headers: dict[str, str] = {}


@stored_as("sennit.adapters.testing.faults:Stall")
class Stall(Struct, frozen=True):
    """No response: the request remains pending until the client disconnects."""


@stored_as("sennit.adapters.testing.faults:Cut")
class Cut(Struct, frozen=True):
    """A truncated response with status 200.

    Args:
        text: The reply text that is sent before the truncation.
        then: What follows the text. "end" terminates the HTTP body normally, "drop" closes the
            connection, "stall" sends no further data, and "error" sends an error object.
    """

    text: str = ""
    then: Literal["end", "drop", "stall", "error"] = "end"


@stored_as("sennit.adapters.testing.faults:Raw")
class Raw(Struct, frozen=True):
    """A response whose body is sent verbatim.

    Args:
        body: The body. Each item of a sequence is written as a separate chunk.
        status: The HTTP status code.
        content_type: The value of the `Content-Type` header.
        headers: Additional response headers.
    """

    body: str | bytes | Sequence[bytes]
    status: int = 200
    content_type: str = "text/event-stream"
    headers: dict[str, str] = {}


type Fault = Status | Stall | Cut | Raw
