"""Benchmarks: `quality` implements `sennit eval`, and `speed` implements `sennit bench`."""

from importlib import import_module
from typing import TYPE_CHECKING

__all__ = ["EvalError", "Item", "Judge", "Pairwise", "Report", "evaluate", "read_items"]

# Imported lazily: the speed benchmark imports this package in environments without Sennit's
# dependencies.
if TYPE_CHECKING:
    from .quality import EvalError, Item, Judge, Pairwise, Report, evaluate, read_items
else:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(".quality", __name__), name)
