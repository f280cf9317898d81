"""Log entries, sent to structlog if the host has configured it and to `logging` otherwise."""

import logging
from typing import Any

_logger = logging.getLogger("sennit")
# Without a handler of its own, `logging` would print to standard error.
_logger.addHandler(logging.NullHandler())


def log_warning(event: str, **fields: object) -> None:
    """Log a structured warning. The field `exc_info` takes an exception."""
    _get_logger(_logger).warning(event, **fields)


def log_error(event: str, **fields: object) -> None:
    """Log a loss of work, to standard error if the host has not configured logging."""
    is_configured = len(_logger.handlers) > 1 or logging.root.hasHandlers()
    # A logger outside the hierarchy has no handler, so `logging` prints its records.
    _get_logger(_logger if is_configured else logging.Logger("sennit")).error(event, **fields)


def _get_logger(fallback: logging.Logger) -> Any:
    # Importing structlog takes longer than a first model call, and most programs never warn.
    import structlog

    if structlog.is_configured():
        return structlog.get_logger("sennit")
    return structlog.wrap_logger(fallback, processors=[_format_for_logging])


def _format_for_logging(_logger: object, _level: str, entry: Any) -> dict[str, Any]:
    event, error = entry.pop("event"), entry.pop("exc_info", None)
    details = "".join(f" {key}={value!r}" for key, value in entry.items())
    return {"msg": event + details, "exc_info": error}
