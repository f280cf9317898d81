"""The exceptions raised by strands, agents and models. Stored errors contain this module path."""

from sennit.runtime import SennitError

from .content.usage import ZERO_USAGE, Usage


class StrandError(SennitError):
    """A rune was used outside a strand, or in a strand state that does not allow it."""


class BudgetExceeded(SennitError):
    """A model call was not sent because its maximum cost exceeds the remaining budget."""


class UnknownApproval(SennitError):
    """No pending tool call matches the approval ID."""


class ModelError(SennitError):
    """A model call produced no usable reply.

    Args:
        message: The error message.
        text: The text that the model generated before the failure.
        usage: The usage of the failed call.
        status: The provider's HTTP status code, if there was one.
    """

    def __init__(
        self, message: str, *, text: str = "", usage: Usage = ZERO_USAGE, status: int | None = None
    ) -> None:
        super().__init__(message)
        self.text = text
        self.usage = usage
        self.status = status


class AuthError(ModelError):
    """The API key is missing, invalid, or not authorized for the request."""


class BadRequest(ModelError):
    """The request was rejected as invalid. The error is not retryable."""


class ContextOverflow(BadRequest):
    """The conversation exceeds the model's context window."""

    def __str__(self) -> str:
        return (
            f"{super().__str__()} (Set the agent's `memory` policy to Window or Summarize, "
            "or send fewer messages.)"
        )


class RateLimited(ModelError):
    """The provider rate-limited the adapter's last attempt."""


class QuotaExceeded(ModelError):
    """The account has no credit, or has exceeded its spending limit."""


class Unavailable(ModelError):
    """The provider was unreachable, or returned a server error."""


class ModelTimeout(Unavailable):
    """The model call timed out."""


class BrokenReply(ModelError):
    """The provider's response was incomplete, too large or malformed."""


class Truncated(ModelError):
    """The reply reached the output token limit before it was complete."""


class Refused(ModelError):
    """The model, or the provider's content filter, refused the request."""


class InvalidOutput(ModelError):
    """The reply failed validation against the output type on every attempt."""


class TooManySteps(ModelError):
    """The model was still calling tools at the step limit."""


class NoOutput(ModelError):
    """A pipeline produced no response, or a model returned an empty reply."""


def is_outage(error: BaseException | None) -> bool:
    """Return whether an error, or what it was raised from, may pass without a change of request."""
    if isinstance(error, BaseExceptionGroup):
        return all(map(is_outage, error.exceptions))
    outage_types = Unavailable | RateLimited | AuthError | QuotaExceeded | BrokenReply
    return error is not None and (isinstance(error, outage_types) or is_outage(error.__cause__))
