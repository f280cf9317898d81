"""Request modifications for servers and models that reject the standard form of a request.

An encoder starts with the quirks that its server is known to require. Other quirks are inferred
from error messages, so that a new model works without a new release.
"""

import re
from collections.abc import Iterator
from typing import Final, Literal

type Quirk = Literal[
    "no temperature",
    "max_completion_tokens",
    "max_tokens",
    "no stream_options",
    "no cache hints",
    "no leader streaming",
    "no late system",
    "no system",
    "schema in prompt",
    "no provider data",
    "generated call ids",
    "reasoning_content",
]
type Quirks = frozenset[Quirk]

PER_CONVERSATION_QUIRKS: Final[Quirks] = frozenset(
    {"no provider data", "generated call ids", "schema in prompt"}
)
"""Quirks that depend on a request's content, and are therefore not saved for the model."""

_UNSUPPORTED_PATTERN = (
    r"(?=.*(unsupported|not support|n't support|unrecogni[sz]ed|unknown|unexpected|deprecated"
    r"|not (allowed|permitted|enabled|available)|unavailable|only))"
)
_SYSTEM_ROLE_PATTERN = r"(?=.*system)(?=.*(role|beginning|first))|.*roles must alternate"
_ERROR_PATTERNS: dict[Quirk, str] = {
    "no temperature": _UNSUPPORTED_PATTERN + r".*temperature",
    "max_completion_tokens": r".*use .?max_completion_tokens",
    "max_tokens": _UNSUPPORTED_PATTERN + r".*max_completion_tokens",
    "no stream_options": r".*stream_options",
    "no cache hints": r".*(prompt_cache_|cache_control)",
    "no leader streaming": r".*verified to stream",
    "no late system": _SYSTEM_ROLE_PATTERN,
    "no system": _SYSTEM_ROLE_PATTERN,
    "schema in prompt": (
        _UNSUPPORTED_PATTERN + r".*(response_format|json_schema|mime type)|.*too complex"
    ),
    "no provider data": (
        r".*(signature|encrypted.content|not persisted|(thinking|content).{0,3} block)"
    ),
    "generated call ids": r".*(ids must be unique|tool call id|duplicate.*call)",
    "reasoning_content": r"(?=.*reasoning_content).*(must be passed|missing)",
}


def infer_quirks(error_message: str) -> Iterator[Quirk]:
    """Yield the quirks that might prevent the error, in the order in which to try them."""
    for quirk, pattern in _ERROR_PATTERNS.items():
        if re.match(pattern, error_message, re.IGNORECASE | re.DOTALL):
            yield quirk
