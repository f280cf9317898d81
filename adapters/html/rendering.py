"""Renders templates with autoescaping and a Content Security Policy that blocks all requests."""

from base64 import b64encode
from functools import cache
from hashlib import sha256
from typing import TYPE_CHECKING

from .formatting import format_count, format_percent, format_seconds, format_usd

if TYPE_CHECKING:
    from jinja2 import Environment


def render_page(
    package: str, template: str, /, *, script: str | None = None, **values: object
) -> str:
    """Render a template to a self-contained HTML page.

    Args:
        package: The package whose `templates` directory contains `template` and `script`.
        template: The file name of a template that extends `base.html`.
        script: The file name of a JavaScript file to inline. The browser runs no other script.
        **values: The template's variables.

    Returns:
        The HTML source.
    """
    environment = _get_environment(package)
    script_source = environment.get_template(script).render() if script else ""
    script_hash = b64encode(sha256(script_source.encode()).digest()).decode()
    page = environment.get_template(template).render(
        values, script=script_source, script_hash=script_hash
    )
    # JSON allows lone surrogates in a model's reply, but they cannot be encoded as UTF-8.
    return page.encode(errors="replace").decode()


@cache
def _get_environment(package: str) -> Environment:
    from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined

    environment = Environment(
        loader=ChoiceLoader([PackageLoader(package), PackageLoader(__package__)]),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        count=format_count, usd=format_usd, percent=format_percent, seconds=format_seconds
    )
    return environment
