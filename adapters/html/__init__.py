"""Self-contained HTML pages that work offline and share one stylesheet.

A page is a Jinja template that extends `base.html`, in the `templates` directory of its package.
"""

from .formatting import format_count, format_percent, format_seconds, format_usd
from .rendering import render_page

__all__ = [
    "format_count",
    "format_percent",
    "format_seconds",
    "format_usd",
    "render_page",
]
