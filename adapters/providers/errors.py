"""Classification of provider errors: the exception type, retryability and the retry delay."""

import math
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from email.utils import mktime_tz, parsedate_tz

import msgspec

from sennit.actors.errors import (
    AuthError,
    BadRequest,
    ContextOverflow,
    ModelError,
    QuotaExceeded,
    RateLimited,
    Refused,
    Unavailable,
)

MAX_RETRY_AFTER = 120.0
MAX_ERROR_BODY_SIZE = 2**16
"""The number of bytes of an error body that are searched."""

# These patterns search the entire body, because each provider puts its code in a different field.
_QUOTA_PATTERN = (
    r"insufficient_quota|credit[_ ]balance|spend_limit|usage_limit_exceeded|API usage limits"
    r'|no credit|"quotaId":\s*"[^"]*PerDay'
)
_CONTEXT_OVERFLOW_PATTERN = (
    r"(?i)context[_ ](length|window|size)|prompt is too long|maximum (prompt|model) length"
    r"|exceeds the maximum number of tokens|reduce the length of the messages"
)
_CONTENT_FILTER_PATTERN = r'"(content_filter|content_policy_violation)"'
_INVALID_KEY_PATTERN = r"API_KEY_INVALID"
_OVERSIZED_REQUEST_PATTERN = r"Request too large"
_RETRY_DELAY_PATTERN = r'"retryDelay":\s*"([\d.]+)s"'
_STATUS_BY_KEYWORD = {
    "rate_limit": 429,
    "overloaded": 529,
    "authentication": 401,
    "permission": 403,
    "invalid_": 400,
    "context_length": 400,
}


class AttemptError(Exception):
    """The failure of one attempt. After the last attempt, the caller gets an `error_type`."""

    def __init__(
        self,
        error_type: type[ModelError],
        message: str,
        *,
        status: int | None = None,
        retryable: bool = False,
        retry_after: float | None = None,
    ) -> None:
        super().__init__(message)
        self.error_type = error_type
        self.status = status
        self.retryable = retryable
        self.retry_after = retry_after
        self.overloaded = retryable and status in (429, 503, 529)
        """Whether the server rejected the request for lack of capacity."""


def parse_error_response(status: int, headers: Mapping[str, str], body: bytes) -> AttemptError:
    """Classify a response whose status is 300 or greater."""
    if 300 <= status < 400:
        message = "redirects are not followed, to protect the API key. Set base_url to the target"
        return AttemptError(BadRequest, message, status=status)
    text = body[:MAX_ERROR_BODY_SIZE].decode(errors="replace")
    error_type = _classify_error(status, text)
    is_transient = error_type in (RateLimited, Unavailable)
    retryable = is_transient and not re.search(_OVERSIZED_REQUEST_PATTERN, text)
    if error_type is not QuotaExceeded:
        retryable = {"true": True, "false": False}.get(headers.get("x-should-retry", ""), retryable)
    message = _get_error_message(_extract_error_object(body)) or text or "empty response body"
    retry_after = _parse_retry_after(headers, text) if retryable else None
    retryable &= (retry_after or 0) <= MAX_RETRY_AFTER
    return AttemptError(
        error_type, message, status=status, retryable=retryable, retry_after=retry_after
    )


def parse_inline_error(body: bytes) -> AttemptError:
    """Classify an error object in the body or in an event of a response with status 200."""
    error_object = _extract_error_object(body)
    codes = (error_object.get("status_code"), error_object.get("code"))
    labels = f"{_get_string(error_object, 'type')} {_get_string(error_object, 'code')}"
    explicit_statuses = (code for code in codes if isinstance(code, int) and 400 <= code < 600)
    implied_statuses = (code for keyword, code in _STATUS_BY_KEYWORD.items() if keyword in labels)
    status = next(explicit_statuses, None) or next(implied_statuses, 500)
    error = parse_error_response(status, {}, body)
    error.overloaded = False  # The server accepted the request.
    return error


def _classify_error(status: int, text: str) -> type[ModelError]:
    if status == 402 or re.search(_QUOTA_PATTERN, text):
        return QuotaExceeded
    if status in (401, 403) or re.search(_INVALID_KEY_PATTERN, text):
        return AuthError
    if status == 429:
        return RateLimited
    if re.search(_CONTEXT_OVERFLOW_PATTERN, text):
        return ContextOverflow
    if status >= 500 or status in (408, 409):
        return Unavailable
    return Refused if re.search(_CONTENT_FILTER_PATTERN, text) else BadRequest


def _extract_error_object(body: bytes) -> dict[str, object]:
    try:
        value = msgspec.json.decode(body)
    except ValueError, RecursionError:
        return {}
    if isinstance(value, list) and value:
        value = value[0]
    if isinstance(value, dict):
        value = value.get("error") or value
    return value if isinstance(value, dict) else {"message": value}


def _get_string(container: object, key: str) -> str:
    value = container.get(key) if isinstance(container, dict) else None
    return value if isinstance(value, str) else ""


def _get_error_message(error_object: dict[str, object]) -> str:
    message = _get_string(error_object, "message")
    # OpenRouter's `message` is only "Provider returned error". The cause is in `metadata.raw`.
    upstream_message = _get_string(error_object.get("metadata"), "raw")
    return f"{message}: {upstream_message}" if upstream_message else message


def _parse_retry_after(headers: Mapping[str, str], text: str) -> float | None:
    header = headers.get("retry-after", "")
    body_match = re.search(_RETRY_DELAY_PATTERN, text)
    delays = (headers.get("retry-after-ms"), 1000), (header, 1), (body_match and body_match[1], 1)
    for delay, units_per_second in delays:
        with suppress(ValueError):
            if 0 <= (seconds := float(delay or "") / units_per_second) < math.inf:
                return seconds
    with suppress(ValueError, OverflowError):
        if date := parsedate_tz(header):
            return max(mktime_tz(date) - time.time(), 0)
    return None
