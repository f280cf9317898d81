"""Errors that are reported to a client. Each protocol encodes them in its own JSON format."""


class ApiError(Exception):
    """A failed request, with a message that is safe to send to the client.

    Args:
        status: The response's status code.
        code: A machine-readable identifier of the failure.
        message: A description that contains no secrets or upstream URLs.
        param: The request parameter that caused the failure, if any.
        is_retryable: Whether the client should send the request again.
        **details: Additional fields for the error object.
    """

    def __init__(
        self,
        status: int,
        code: str,
        message: str,
        *,
        param: str | None = None,
        is_retryable: bool = False,
        **details: object,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.param = param
        self.is_retryable = is_retryable
        self.details = details


class InvalidValueError(ApiError):
    """The request body, or the value of `param`, is invalid."""

    def __init__(self, param: str | None, message: str) -> None:
        super().__init__(400, "invalid_value", message, param=param)


class UnsupportedParameterError(ApiError):
    """The server does not implement `param`, or the value that it was given."""

    def __init__(self, param: str, hint: str = "Remove the parameter from the request.") -> None:
        message = f"This server does not support `{param}`. {hint}"
        super().__init__(400, "unsupported_parameter", message, param=param)
