"""Classification of error responses and parsing of `Retry-After`."""

import json
import time
from email.utils import formatdate

import pytest

from sennit.actors import (
    AuthError,
    BadRequest,
    ContextOverflow,
    QuotaExceeded,
    RateLimited,
    Refused,
    Unavailable,
)
from sennit.adapters.testing import FakeProvider, Raw, Status
from tests.adapters.providers.fake_responses import build_google_quota_error

SPEND_LIMIT_BODY = {
    "error": {"message": "Stop.", "details": {"error_code": "enforced_spend_limit_reached"}}
}
DAILY_QUOTA_DETAIL = {"violations": [{"quotaId": "GenerateRequestsPerDayPerProjectPerModel"}]}


@pytest.mark.parametrize(
    ("response", "error_type"),
    [
        (Status(400, "Invalid 'temperature': below the minimum."), BadRequest),
        (Status(400, "Filtered.", "content_filter"), Refused),
        (Status(400, "Too long.", "context_length_exceeded"), ContextOverflow),
        (Status(400, "prompt is too long: 9 tokens > 8 maximum"), ContextOverflow),
        (Status(400, "Too long.", "exceed_context_size_error"), ContextOverflow),
        (Status(400, "Your credit balance is too low."), QuotaExceeded),
        (Status(400, "Not valid.", "API_KEY_INVALID"), AuthError),
        (Status(401), AuthError),
        (Status(402), QuotaExceeded),
        (Status(404), BadRequest),
        (Status(429, "No quota.", "insufficient_quota", retry_after=1), QuotaExceeded),
        (Status(429, "Request too large for m on tokens per min."), RateLimited),
        (Status(429, retry_after=3600), RateLimited),
        (Status(500, headers={"x-should-retry": "false"}), Unavailable),
        (Raw(json.dumps(SPEND_LIMIT_BODY), 429), QuotaExceeded),
        (build_google_quota_error(DAILY_QUOTA_DETAIL), QuotaExceeded),
    ],
)
async def test_permanent_error_is_not_retried_or_billed(
    create_adapter, call_model, response, error_type
):
    async with FakeProvider(response) as provider:
        with pytest.raises(error_type) as error_info:
            await call_model(create_adapter(provider), temp=0.7)
    assert type(error_info.value) is error_type
    assert (error_info.value.status, error_info.value.usage.calls) == (response.status, 0)


async def test_retry_after_accepts_http_date(create_adapter, call_model):
    date = formatdate(time.time() + 1000, usegmt=True)
    async with FakeProvider(Status(429, retry_after=date)) as provider:
        with pytest.raises(RateLimited, match=r"pause of (99\d|1000)"):
            await call_model(create_adapter(provider))


@pytest.mark.parametrize("retry_after", ["nan", "inf", "-1", "soon"])
async def test_invalid_retry_after_is_ignored(
    create_adapter, call_model, retry_after, short_backoff
):
    async with FakeProvider(Status(429, retry_after=retry_after), "Fine") as provider:
        assert (await call_model(create_adapter(provider))).text == "Fine"
