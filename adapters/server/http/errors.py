"""Conversion of exceptions to `ApiError`. The client gets a category, and the log the details."""

import re

from aiohttp import web

from sennit import actors, runtime
from sennit.actors import BadRequest, ContextOverflow, ModelError, NoOutput
from sennit.runtime.lowlevel import log_warning

from ..errors import ApiError

_CLIENT_ERROR_STATUSES = (None, 400, 413, 422)
_UPSTREAM_URL_PATTERN = re.compile(r" at https?://\S+?( \(through \S+\))?(?= answered|: )")

# The first matching type applies. The messages are fixed because an exception's own message may
# contain provider responses, file paths or database details.
_ERROR_MAPPINGS: list[tuple[type[Exception], int, str, str]] = [
    (actors.Refused, 400, "content_filter", "The model refused the request."),
    (actors.RateLimited, 429, "rate_limit_exceeded", "The provider's rate limit was exceeded."),
    (actors.QuotaExceeded, 429, "insufficient_quota", "The provider's quota is exhausted."),
    (actors.BudgetExceeded, 429, "insufficient_quota", "The budget is exhausted."),
    (actors.AuthError, 502, "upstream_auth", "The provider rejected this server's API key."),
    (actors.ModelTimeout, 504, "upstream_timeout", "The model call timed out."),
    (actors.Truncated, 502, "truncated", "The model's reply was truncated at the token limit."),
    (actors.InvalidOutput, 502, "invalid_output", "The model's reply does not match the schema."),
    (actors.NoOutput, 502, "no_output", "The model returned no output."),
    (actors.ModelError, 502, "upstream_error", "The model failed to answer."),
    (runtime.StoreError, 503, "store_failed", "A store operation failed."),
    (runtime.ActorStopped, 503, "stopped", "The actor was stopped before it replied."),
    (runtime.Interrupted, 409, "interrupted", "The turn was interrupted."),
    (runtime.Diverged, 409, "diverged", "The turn could not be replayed, and is still suspended."),
    (Exception, 500, "internal_error", "An internal server error occurred."),
]


def convert_exception(error: Exception, request: web.Request) -> ApiError:
    """Return the `ApiError` to report for `error`, and log `error` unless the client caused it."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, ConnectionError) and _is_disconnected(request):
        return ApiError(400, "disconnected", "The client disconnected.")
    if isinstance(error, web.HTTPException):
        message = f"{error.reason}: {request.method} {request.path}"
        return ApiError(error.status, error.reason.lower().replace(" ", "_"), message)
    if isinstance(error, actors.UnknownApproval):
        return ApiError(409, "unknown_approval", str(error))
    if isinstance(error, actors.AwaitingApproval):
        message = "An earlier turn is waiting for approval. Approve or deny its `approvals` first."
        return ApiError(409, "awaiting_approval", message, approvals=error.approvals)
    cause = error
    while isinstance(cause, NoOutput) and isinstance(cause.__cause__, ModelError):
        cause = cause.__cause__
    if isinstance(cause, BadRequest) and cause.status in _CLIENT_ERROR_STATUSES:
        code = "context_length_exceeded" if isinstance(cause, ContextOverflow) else "bad_request"
        return ApiError(400, code, _UPSTREAM_URL_PATTERN.sub("", cause.args[0]))
    log_warning("request failed", path=request.path, exc_info=error)
    _, status, code, message = next(row for row in _ERROR_MAPPINGS if isinstance(cause, row[0]))
    message = f"{message} See the server's log for details."
    return ApiError(status, code, message, is_retryable=isinstance(cause, runtime.ActorStopped))


def _is_disconnected(request: web.Request) -> bool:
    return request.transport is None or request.transport.is_closing()
