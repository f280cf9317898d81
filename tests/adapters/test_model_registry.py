import pickle
import subprocess
import sys

import mixture_llm
import pytest

from sennit.actors import Agent, Price
from sennit.adapters import (
    Anthropic,
    Gemini,
    MissingExtra,
    Models,
    OpenAIChat,
    OpenAIResponses,
    make_model,
)
from sennit.adapters.testing import Scripted
from sennit.adapters.util.extras import import_extra


@pytest.mark.parametrize(
    ("name", "adapter", "model"),
    [
        ("openai:gpt-6-sol", OpenAIResponses, "gpt-6-sol"),
        ("openai-chat:gpt-5.4", OpenAIChat, "gpt-5.4"),
        ("anthropic:claude-haiku-5-5", Anthropic, "claude-haiku-5-5"),
        ("gemini:gemini-3.6-flash", Gemini, "gemini-3.6-flash"),
        ("ollama:qwen3:8b", OpenAIChat, "qwen3:8b"),
        ("fast", OpenAIChat, "llama"),
    ],
)
def test_names_resolve_to_adapters(name, adapter, model):
    models = pickle.loads(pickle.dumps(Models({"fast": "groq:llama"})))
    resolved = models.resolve(name)
    assert (type(resolved), resolved.model) == (adapter, model)
    assert models.resolve(name) is resolved


@pytest.mark.parametrize("name", ["gpt-6", "opnai:gpt-6", "openai:"])
def test_unknown_name_error_lists_choices(name):
    with pytest.raises(ValueError, match=r"fast.*anthropic.*ollama"):
        Models({"fast": "groq:llama"}).resolve(name)


async def test_models_is_a_mixture_llm_client(rt):
    class Editor(Agent):
        model = Scripted("Final")

    draft = Scripted("Draft")
    steps = [mixture_llm.Propose(["draft"], temp=0.2), mixture_llm.Aggregate("editor")]
    result, _ = await mixture_llm.run(steps, "Why?", Models({"draft": draft, "editor": Editor}))
    assert result == "Final"
    assert (draft.requests[0].messages[0].text, draft.requests[0].temp) == ("Why?", 0.2)


def test_make_model_converts_options():
    options = {
        "base_url": "http://127.0.0.1:1/v1",
        "timeout": 5,
        "price": {"input": 1, "output": 2},
    }
    model = make_model("openai-chat", "qwen3", **options)
    assert repr(model) == "OpenAIChat('qwen3', base_url='http://127.0.0.1:1/v1')"
    assert model.price == Price(1, 2)


@pytest.mark.parametrize(
    ("provider", "options", "message"),
    [
        ("opnai", {}, "no provider 'opnai'.*anthropic"),
        ("openai", {"baseurl": "x"}, "no option 'baseurl'.*base_url"),
        ("openai", {"timeout": "5"}, "'timeout'.*Expected `float`"),
        ("openai", {"price": {"input": 1, "output": 1, "cahced": 0}}, "'price'.*cahced"),
    ],
)
def test_make_model_error_names_invalid_argument(provider, options, message):
    with pytest.raises(ValueError, match=message):
        make_model(provider, "m", **options)


def test_missing_extra_error_names_the_extra():
    with pytest.raises(MissingExtra, match=r'pip install "\.\[ray\]"'):
        import_extra("not_an_installed_module", "ray")


def test_importing_one_adapter_does_not_import_others():
    code = (
        "import sys; from sennit.adapters import OpenAIChat; OpenAIChat('m'); print(*sys.modules)"
    )
    loaded_modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    unexpected_modules = {
        "aiohttp.web",
        "genai_prices",
        "structlog",
        "sennit.adapters.providers.protocols.anthropic",
    }
    assert "sennit.adapters.providers.protocols.openai.chat_encoder" in loaded_modules
    assert not unexpected_modules & set(loaded_modules)
