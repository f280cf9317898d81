"""Errors of the Ray adapter. Stores record them under this module's path, so they stay here."""

from sennit.runtime import SennitError


class WorkerLost(SennitError):
    """A worker failed to start, or died with a message or an actor that cannot be recovered."""


class RemoteTraceback(Exception):
    """The `__cause__` of an error from another process. Its message is the remote traceback."""
