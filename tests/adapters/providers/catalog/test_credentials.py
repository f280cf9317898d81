"""Resolution and redaction of API keys, base URLs and proxies."""

import pickle
import traceback

import pytest

from sennit.actors import AuthError, BadRequest, ModelError
from sennit.adapters import Anthropic, Gemini, OpenAIChat, OpenAIResponses
from sennit.adapters.testing import FakeProvider, Raw, Status

API_KEY = "fake-api-key-123456"
ENVIRONMENT_CASES = [
    (OpenAIChat, {}, "OPENAI_API_KEY", "OPENAI_BASE_URL", "Authorization"),
    (OpenAIResponses, {}, "OPENAI_API_KEY", "OPENAI_BASE_URL", "Authorization"),
    (Anthropic, {}, "ANTHROPIC_API_KEY", "ANTHROPIC_BASE_URL", "Authorization"),
    (Gemini, {}, "GEMINI_API_KEY", "GOOGLE_GEMINI_BASE_URL", "x-goog-api-key"),
    (OpenAIChat, {"server": "groq"}, "GROQ_API_KEY", "GROQ_BASE_URL", "Authorization"),
    (OpenAIChat, {"server": "azure"}, "AZURE_OPENAI_API_KEY", "AZURE_OPENAI_ENDPOINT", "api-key"),
]


@pytest.mark.parametrize(
    ("adapter", "options", "key_variable", "url_variable", "header"), ENVIRONMENT_CASES
)
async def test_environment_key_is_sent_only_to_environment_url(
    rt, call_model, monkeypatch, adapter, options, key_variable, url_variable, header
):
    async with FakeProvider("Ok") as configured, FakeProvider("Ok") as unconfigured:
        model = adapter("m", **options)
        monkeypatch.setenv(key_variable, f"{API_KEY}\n")
        monkeypatch.setenv(url_variable, configured.root)
        await call_model(model)
        await call_model(adapter("m", base_url=unconfigured.root, **options))
    assert configured.requests[0].headers[header].endswith(API_KEY)
    assert header not in unconfigured.requests[0].headers
    assert API_KEY.encode() not in pickle.dumps(model)


async def test_api_key_env_selects_the_variable(create_adapter, call_model, monkeypatch):
    async with FakeProvider("Ok") as provider:
        model = create_adapter(provider, api_key_env="CUSTOM_KEY")
        with pytest.raises(AuthError, match="Set CUSTOM_KEY"):
            await call_model(model)
        monkeypatch.setenv("CUSTOM_KEY", API_KEY)
        await call_model(model)
    assert provider.requests[0].headers["Authorization"] == f"Bearer {API_KEY}"


@pytest.mark.parametrize("key", ["sk-live-4eC39", "gsk_Zq81xWd0", "9F86D081884C7D659A2FEAA0C5"])
async def test_key_passed_as_api_key_env_is_not_echoed(create_adapter, call_model, key):
    async with FakeProvider() as provider:
        with pytest.raises(AuthError, match="api_key_env") as error_info:
            await call_model(create_adapter(provider, api_key_env=key))
    assert key not in str(error_info.value)


async def test_query_key_is_redacted_when_echoed_without_the_url(rt, call_model):
    async with FakeProvider(Status(401, f"Invalid key {API_KEY}")) as provider:
        with pytest.raises(AuthError, match=r"Invalid key \*\*\*"):
            await call_model(OpenAIChat("m", base_url=f"{provider.url}?v=1&key={API_KEY}"))


async def test_missing_key_error_names_the_variable_before_sending(rt, call_model, monkeypatch):
    async with FakeProvider() as proxy:
        monkeypatch.setenv("https_proxy", proxy.root)  # Keep any request on loopback.
        with pytest.raises(AuthError, match="Set ANTHROPIC_API_KEY"):
            await call_model(Anthropic("m"))


@pytest.mark.parametrize(
    "response",
    [
        Status(401, f"Bad key {API_KEY}"),
        Raw(f"<p>{API_KEY}"),
        Raw("x", headers={"Content-Length": "no"}),
    ],
)
async def test_key_is_absent_from_errors_and_reprs(create_adapter, call_model, response):
    async with FakeProvider(response) as provider:
        model = create_adapter(provider, api_key=API_KEY, retries=0)
        with pytest.raises(ModelError) as error_info:
            await call_model(model)
    error = error_info.value
    assert error.__context__ is None
    assert API_KEY not in f"{model!r} {error!r} {traceback.format_exception(error)}"


async def test_base_url_query_is_sent_but_redacted(rt, call_model):
    async with FakeProvider(Status(404)) as provider:
        model = OpenAIChat("m", base_url=f"{provider.url}/?code={API_KEY}")
        with pytest.raises(BadRequest) as error_info:
            await call_model(model)
    assert provider.requests[0].path == f"/v1/chat/completions?code={API_KEY}"
    assert API_KEY not in f"{model!r} {error_info.value}"


async def test_environment_proxy_is_used(create_adapter, call_model, monkeypatch):
    async with FakeProvider("Direct") as provider, FakeProvider("Proxied") as proxy:
        monkeypatch.setenv("http_proxy", proxy.root.replace("//", "//ada:secret@"))
        assert (await call_model(create_adapter(provider))).text == "Proxied"
        assert proxy.requests[0].headers["Proxy-Authorization"] == "Basic YWRhOnNlY3JldA=="
        assert proxy.requests[0].headers["Host"] == provider.root.removeprefix("http://")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        assert (await call_model(create_adapter(provider))).text == "Direct"
