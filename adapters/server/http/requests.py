"""Reading and decoding of JSON request bodies."""

import asyncio
import re

import msgspec
from aiohttp import StreamReader, web

from ..errors import ApiError, InvalidValueError
from ..limits import CLIENT_TIMEOUT

# These extract the invalid parameter from the message of a `msgspec.ValidationError`.
_JSON_PATH_PATTERN = re.compile(r" - at `\$\.([^`]+)`$")
_FIELD_NAME_PATTERN = re.compile(r"(?:required|unknown) field `([^`]+)`")


async def read_body(request: web.Request, max_size: int) -> bytes:
    """Return the JSON body of `request`, or raise `ApiError` if it exceeds `max_size` bytes.

    `request.read()` is not used because it applies the parent application's size limit.
    """
    # Browsers send forms and plain text cross-origin, but JSON only after a CORS preflight.
    if request.content_type != "application/json":
        raise ApiError(415, "not_json", "`Content-Type` must be `application/json`.")
    if (request.content_length or 0) <= max_size:
        stream = request.content
        try:
            body = stream.read_nowait() if stream.is_eof() else await _read_stream(stream, max_size)
        except TimeoutError:
            message = f"Reading the request body timed out after {CLIENT_TIMEOUT:g} s."
            raise ApiError(408, "timeout", message) from None
        except web.RequestPayloadError:
            message = "The request body does not match the encoding that its headers declare."
            raise InvalidValueError(None, message) from None
        if len(body) <= max_size:
            return body
    message = f"The request body exceeds the limit of {max_size:,} bytes."
    raise ApiError(413, "request_too_large", message)


def decode_json[T](data: bytes | msgspec.Raw, target_type: type[T]) -> T:
    """Decode `data` as `target_type`, or raise `InvalidValueError` with the invalid JSON path."""
    try:
        return msgspec.json.decode(data, type=target_type)
    except msgspec.ValidationError as error:
        message = str(error)
        matches = _JSON_PATH_PATTERN.search(message), _FIELD_NAME_PATTERN.search(message)
        path = ".".join(match[1] for match in matches if match)
        raise InvalidValueError(path[:200] or None, f"{message[:400]}.") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise InvalidValueError(None, f"The request body is not UTF-8 JSON: {error}.") from None
    except RecursionError:
        raise InvalidValueError(None, "The request body's JSON is nested too deeply.") from None


async def _read_stream(stream: StreamReader, max_size: int) -> bytes:
    """Read until EOF, or until more than `max_size` bytes have been read."""
    body = bytearray()
    async with asyncio.timeout(CLIENT_TIMEOUT):
        while len(body) <= max_size and (chunk := await stream.readany()):
            body += chunk
    return bytes(body)
