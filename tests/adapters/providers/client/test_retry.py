"""Retries, and the errors that end a call."""

from itertools import pairwise

import pytest

from sennit.actors import BadRequest, RateLimited, Unavailable
from sennit.adapters.testing import FakeProvider, Raw, Status
from tests.adapters.providers.fake_responses import build_google_quota_error


async def test_transient_errors_are_retried(create_adapter, call_model, protocol, short_backoff):
    faults = [*map(Status, (408, 409, 429, 500, 503, 529)), Raw("<h1>Bad gateway</h1>", 502)]
    async with FakeProvider(*faults, "Recovered") as provider:
        reply = await call_model(create_adapter(provider, protocol, retries=7))
    assert (reply.text, reply.usage.estimated) == ("Recovered", False)


@pytest.mark.parametrize(
    "fault",
    [
        Status(429, retry_after=0.05),
        Status(429, retry_after=3600, headers={"retry-after-ms": "50"}),
        build_google_quota_error({"retryDelay": "0.05s"}),
    ],
)
async def test_persistent_429_stops_after_configured_retries(
    create_adapter, call_model, fault, short_backoff
):
    async with FakeProvider(fault, repeat=True) as provider:
        with pytest.raises(RateLimited, match="tried 4 times"):
            await call_model(create_adapter(provider))
    times = [request.time for request in provider.requests]
    assert len(times) == 4
    assert all(later - earlier >= 0.05 for earlier, later in pairwise(times))


async def test_connection_error_names_the_url_on_one_line(
    create_adapter, call_model, short_backoff
):
    async with FakeProvider() as provider:
        model = create_adapter(provider)
    with pytest.raises(Unavailable, match=provider.url) as error_info:
        await call_model(model)
    assert "\n" not in str(error_info.value)
    assert error_info.value.usage.calls == 0


async def test_invalid_unicode_is_rejected_before_sending(create_adapter, call_model, protocol):
    async with FakeProvider("Fine") as provider:
        model = create_adapter(provider, protocol, concurrency=1)
        with pytest.raises(BadRequest, match="not valid Unicode"):
            await call_model(model, "lone surrogate: \ud83d")
        assert (await call_model(model)).text == "Fine"
