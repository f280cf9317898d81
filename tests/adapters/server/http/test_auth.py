import aiohttp
import openai
import pytest

from sennit.adapters.server import listen, make_app
from sennit.adapters.testing import Scripted
from sennit.runtime import SennitError

REQUEST_BODY = {"model": "m", "messages": [{"role": "user", "content": "Hi"}]}


async def test_api_key_is_required_on_every_route_except_health(start_server, monkeypatch):
    monkeypatch.setenv("SENNIT_API_KEY", "open sesame\n")
    server = await start_server(m=Scripted("ok"))

    with pytest.raises(openai.AuthenticationError):
        await server.create_sdk("open sesam").models.list()
    assert (await server.post_completion())[0] == 401
    assert (await server.post_completion({"Authorization": "Bearer é"}))[0] == 401
    assert (await server.request_json("/v1/agents/m/ada/messages"))[0] == 401
    assert await server.request_json("/health") == (200, {"status": "ok"})
    assert (await server.create_sdk("open sesame").chat.completions.create(**REQUEST_BODY)).choices


@pytest.mark.parametrize("host", ["0.0.0.0", "", "::"])
async def test_listen_rejects_non_loopback_host_without_api_key(host):
    with pytest.raises(SennitError, match="SENNIT_API_KEY"):
        async with listen(make_app({}), host):
            pass


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "https://page.example"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "cross-site"},
        {"Host": "rebound.example:8000"},
        {"Host": "localhost.example"},
        {"X-Forwarded-For": "203.0.113.7"},
    ],
    ids=str,
)
async def test_browser_and_proxy_requests_are_rejected_without_api_key(start_server, headers):
    server = await start_server(m=(model := Scripted()))

    with pytest.raises(openai.PermissionDeniedError):
        await server.create_sdk().chat.completions.create(**REQUEST_BODY, extra_headers=headers)

    assert model.requests == []


@pytest.mark.parametrize("host", ["localhost:8000", "[::1]:8000", "127.0.0.1"])
async def test_loopback_host_headers_are_accepted(start_server, host):
    assert (await (await start_server(m=Scripted("ok"))).post_completion({"Host": host}))[0] == 200


async def test_behind_auth_accepts_browser_requests(exit_stack):
    url = await exit_stack.enter_async_context(
        listen(make_app({"m": Scripted("ok")}, behind_auth=True))
    )

    async with aiohttp.request(
        "POST", f"{url}/v1/chat/completions", json=REQUEST_BODY, headers={"Origin": url}
    ) as response:
        assert response.status == 200
