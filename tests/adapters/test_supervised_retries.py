"""The interaction of adapter retries with actor supervision."""

import pytest

from sennit.actors import Agent, QuotaExceeded, RateLimited
from sennit.adapters import OpenAIChat
from sennit.adapters.testing import FakeProvider, Status
from sennit.runtime import Supervision


class RestartingAgent(Agent):
    supervision = Supervision("restart", backoff=0)

    def __init__(self, url):
        self.model = OpenAIChat("m", base_url=url, retries=2)


@pytest.mark.parametrize(
    ("response", "error_type", "expected_request_count"),
    [
        (Status(429, code="rate_limit_exceeded", retry_after=0.05), RateLimited, 3),
        (Status(429, code="insufficient_quota"), QuotaExceeded, 1),
    ],
)
async def test_restart_supervision_adds_no_attempts(
    rt, response, error_type, expected_request_count
):
    async with FakeProvider(response, repeat=True) as provider:
        ref = await rt.spawn(RestartingAgent, provider.url)
        with pytest.raises(error_type):
            await ref.ask(Agent.chat, "Hello")
        assert await ref.ask(Agent.messages) == []
    assert provider.count == expected_request_count
