"""Redacts secrets from server responses, whose error messages may echo API keys."""

from collections.abc import Iterable
from urllib.parse import parse_qsl

_MIN_SECRET_LENGTH = 8


def redact_secrets(text: str, secrets: Iterable[str]) -> str:
    """Replace each of `secrets` in `text` with `***`, if it has at least 8 characters."""
    for secret in secrets:
        # A header value such as "Bearer KEY" may be echoed without its scheme.
        for variant in (secret, *secret.split()[-1:]):
            if len(variant) >= _MIN_SECRET_LENGTH:
                text = text.replace(variant, "***")
    return text


def list_query_secrets(query: str) -> list[str]:
    """Return the possible secrets in a URL query: the entire string, and each value."""
    return [query, *(value for _, value in parse_qsl(query))]
