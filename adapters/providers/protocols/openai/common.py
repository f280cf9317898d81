"""The encoder base class and the usage format that Chat Completions and Responses share."""

import re
from typing import override

from msgspec import Struct

from sennit.actors.content.conversation import Conversation
from sennit.actors.content.usage import UNREPORTED_USAGE, Usage

from ...catalog.credentials import ServerAddress
from ...catalog.servers import AZURE, OPENAI
from ..base import CachePlan, RequestEncoder, validate_usage
from ..json_encoding import JsonObject
from ..message_encoding import is_system_prompt
from ..quirks import Quirks

_OPENAI_CACHE_MARKER: JsonObject = {"prompt_cache_breakpoint": {"mode": "explicit"}}
_MAX_COST_USD = 1e6


class OpenAIEncoder(RequestEncoder):
    """Detects OpenAI models, and selects their authentication header and cache markers."""

    def __init__(self, model: str, address: ServerAddress, extra: JsonObject) -> None:
        super().__init__(model, address, extra)
        # A gateway to OpenAI can have any URL, so it is detected by the model ID.
        self._is_openai = address.server is AZURE or (
            address.server is OPENAI and bool(address.is_hosted or re.match(r"gpt-\d|o\d", model))
        )
        is_gpt_5_6_or_later = re.match(r"gpt-(5\.[6-9]|[6-9])", model)
        supports_breakpoints = self._is_openai and is_gpt_5_6_or_later
        self._cache_marker = _OPENAI_CACHE_MARKER if supports_breakpoints else None
        """The fields that mark a content part as a cache breakpoint, or None if unsupported."""
        reasons_by_default = is_gpt_5_6_or_later or re.match(r"o\d|gpt-5($|-(?!chat)|\.5)", model)
        effort = extra.get("reasoning_effort") or (extra.get("reasoning") or {}).get("effort")
        if reasons_by_default and effort != "none":
            self.quirks |= {"no temperature"}

    @override
    def build_headers(self, address: ServerAddress) -> dict[str, str]:
        if address.server is AZURE and address.api_key:
            return {"api-key": address.api_key}
        return super().build_headers(address)

    def _select_marked_prefixes(
        self, cache_plan: CachePlan, conversation: Conversation
    ) -> list[Conversation]:
        if self._cache_marker is None:
            return []
        prefixes = [point.prefix for point in cache_plan.breakpoints]
        # OpenAI adds an implicit breakpoint after the last message, and accepts three more.
        if self._cache_marker is _OPENAI_CACHE_MARKER and len(prefixes) > 3:
            return [prefix for prefix in prefixes if prefix is not conversation][-3:]
        return prefixes


def requires_user_role(prefix: Conversation, quirks: Quirks) -> bool:
    """Return whether the system message `prefix.last` must be sent as a user message."""
    return "no system" in quirks or ("no late system" in quirks and not is_system_prompt(prefix))


class _TokenDetails(Struct, gc=False):
    cached_tokens: int | None = None
    cache_write_tokens: int | None = None
    reasoning_tokens: int | None = None


_NO_DETAILS = _TokenDetails()


class OpenAIUsage(Struct, gc=False):
    """The `usage` object of either protocol, including the fields of compatible servers."""

    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    total_tokens: int | None = None
    prompt_tokens_details: _TokenDetails | None = None
    completion_tokens_details: _TokenDetails | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None
    input_tokens_details: _TokenDetails | None = None
    output_tokens_details: _TokenDetails | None = None
    cached_tokens: int | None = None
    num_cached_tokens: int | None = None
    prompt_cache_hit_tokens: int | None = None
    cost: object = None
    is_byok: bool | None = None

    def to_usage(self) -> Usage:
        """Convert to `Usage`. Missing or invalid counts produce `UNREPORTED_USAGE`."""
        in_tokens = self.prompt_tokens or self.input_tokens or 0
        out_tokens = self.completion_tokens or self.output_tokens or 0
        if not (in_tokens or out_tokens):
            return UNREPORTED_USAGE
        input_details = self.prompt_tokens_details or self.input_tokens_details or _NO_DETAILS
        output_details = self.completion_tokens_details or self.output_tokens_details or _NO_DETAILS
        cached_tokens = self.cached_tokens or self.num_cached_tokens or self.prompt_cache_hit_tokens
        # Gemini includes reasoning tokens only in `total_tokens`.
        implicit_reasoning_tokens = max((self.total_tokens or 0) - in_tokens - out_tokens, 0)
        # OpenRouter's `cost` is in USD. With `is_byok` (bring your own key), it is only the fee.
        cost = self.cost if self.is_byok is False else None
        usage = Usage(
            in_tokens,
            out_tokens + implicit_reasoning_tokens,
            input_details.cached_tokens or cached_tokens or 0,
            input_details.cache_write_tokens or 0,
            output_details.reasoning_tokens or implicit_reasoning_tokens,
            float(cost) if isinstance(cost, int | float) and 0 <= cost < _MAX_COST_USD else None,
        )
        return validate_usage(usage)
