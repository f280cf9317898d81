"""Importing of the user's Python objects by `module:name` reference."""

import pkgutil
import re
import sys
from pathlib import Path
from typing import Any

from .errors import format_suggestion


def import_object(reference: str, directory: Path) -> Any:
    """Import `reference`, searching `directory` first. Raise `ValueError` if that fails."""
    if not re.fullmatch(r"[\w.]+:[\w.]+", reference):
        raise ValueError(f'An import reference must be "package.module:Name", got {reference!r}.')
    # `directory` stays in `sys.path`, because the module may import sibling modules lazily.
    if str(directory) not in sys.path:
        sys.path.insert(0, str(directory))
    try:
        return pkgutil.resolve_name(reference)
    except Exception as error:
        cause = f"{type(error).__name__}: {error}."
        if isinstance(error, AttributeError) and error.name:
            cause += format_suggestion(error.name, dir(error.obj))
        raise ValueError(f"{reference!r} cannot be imported. {cause}") from error
