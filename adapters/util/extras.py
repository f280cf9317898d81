"""Lazy imports of optional dependencies."""

from importlib import import_module
from types import ModuleType

from sennit.runtime.lowlevel import stored_as


@stored_as("sennit.adapters.extras:MissingExtra")
class MissingExtra(ImportError):
    """A feature requires an extra (an optional dependency) that is not installed."""


def import_extra(module: str, extra: str) -> ModuleType:
    """Import `module`, or raise `MissingExtra` with the command that installs `extra`."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise MissingExtra(
            f"This feature needs Sennit's extra {extra!r} ({error}). In Sennit's checkout, run: "
            f'pip install ".[{extra}]"',
            name=error.name,
        ) from error
