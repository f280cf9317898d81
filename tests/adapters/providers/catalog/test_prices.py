"""List prices, compared with the calculation in genai-prices."""

import genai_prices
import pytest
from msgspec.structs import replace

from sennit.actors import L, Message, Price, Reply, Usage
from sennit.adapters import OpenAIChat, OpenAIResponses, make_model
from sennit.adapters.providers.catalog import prices
from sennit.adapters.providers.catalog.servers import SERVERS
from sennit.adapters.testing import FakeProvider


@pytest.mark.parametrize("in_tokens", [1000, 200_000, 200_001, 900_000])
@pytest.mark.parametrize(
    ("provider", "pricing_id", "model"),
    [
        ("openai", "openai", "gpt-5.6-sol"),
        ("anthropic", "anthropic", "claude-sonnet-5-5"),
        ("gemini", "google", "gemini-2.5-pro"),
        ("openrouter", "openrouter", "anthropic/claude-sonnet-4.5"),
    ],
)
def test_cost_matches_genai_prices_in_every_tier(provider, pricing_id, model, in_tokens):
    reference_usage = genai_prices.Usage(
        input_tokens=in_tokens, output_tokens=70, cache_read_tokens=900
    )
    expected = float(
        genai_prices.calc_price(reference_usage, model, provider_id=pricing_id).total_price
    )
    price = make_model(provider, model).price
    assert price.compute_cost(Usage(in_tokens, 70, 900)) == pytest.approx(expected)
    assert price.get_max_cost(in_tokens, 70) >= expected


def test_list_price_applies_only_at_hosted_url():
    assert OpenAIResponses("gpt-5.4", price=Price(1, 2)).price == Price(1, 2)
    assert OpenAIResponses("gpt-5.4", base_url="http://127.0.0.1:1/v1").price is None
    assert OpenAIResponses("no-such-model").price is None


async def test_first_call_to_hosted_provider_is_priced(rt, monkeypatch):
    async def run_conversation():
        await L.user("Hello?")
        await L.assistant()
        return await L.usage()

    usage = Usage(1000, 10)
    async with FakeProvider(Reply(Message("assistant", "Hi"), usage)) as provider:
        monkeypatch.setitem(SERVERS, "openai", replace(SERVERS["openai"], url=provider.url))
        monkeypatch.setattr(prices, "is_price_data_loaded", lambda: False)
        model = OpenAIChat("gpt-5.4", api_key="none")
        assert (
            (await L.run(run_conversation, model=model)).usd == model.price.compute_cost(usage) > 0
        )
