"""Exceptions that abort an evaluation."""

from sennit.runtime import SennitError


class EvalError(SennitError):
    """The dataset, the scorer or an option is invalid. The message has the location and cause."""


class ParseError(ValueError):
    """An error at a line of a dataset file. `read_items` adds the file's path."""

    def __init__(self, line_number: int, message: str) -> None:
        super().__init__(message)
        self.line_number = line_number
