"""Cache key digests must equal those of version 0.1, which users' journals contain.

The expected digests were computed with that version. Never update one: a different digest makes
users pay for their evaluations again. Restore the class's `stored_as` name, or the keys and the
key order of its `get_cache_key_data()`.
"""

import os
import sys
from string import capwords

import pytest

from sennit.actors import (
    Aggregate,
    ClientModel,
    Dropout,
    Fallback,
    Filter,
    Majority,
    Map,
    Message,
    Pipeline,
    Price,
    Propose,
    Rank,
    Refine,
    Repeat,
    Reply,
    Sample,
    SelfConsistency,
    Shuffle,
    Synthesize,
    Take,
    ToolCall,
    Usage,
    Vote,
    moa,
    moa_lite,
    self_moa,
)
from sennit.adapters import Anthropic, Gemini, Local, Models, OpenAIChat, OpenAIResponses
from sennit.adapters.config import load_config
from sennit.adapters.testing import Scripted
from sennit.benchmarks.quality.execution.cache_key import compute_fingerprint

# No test in this module makes a request.
ADAPTER_OPTIONS = {
    "base_url": "https://models.invalid/v1",
    "extra": {"top_p": 0.5, "metadata": {"tags": ["a", "b"]}},
    "headers": {"x-tenant": "shop", "x-api-key": "secret"},
    "price": Price(1, 2, 0.5, 1.25),
    "api_key": "secret",
    "timeout": 5,
}


def create_client():
    return Models({"a": OpenAIChat("a"), "b": "anthropic:b", "unused": "gemini:c"})


def create_pipeline(*steps):
    return Pipeline([Propose(["a", "b"]), *steps], create_client())


# The only functions here are from the standard library, whose bytecode is not in the key.
MODEL_FACTORIES = {
    "OpenAIChat": lambda: OpenAIChat("m"),
    "OpenAIChat with options": lambda: OpenAIChat("m", **ADAPTER_OPTIONS),
    "OpenAIChat with server": lambda: OpenAIChat("m", server="groq"),
    "OpenAIResponses": lambda: OpenAIResponses("m"),
    "OpenAIResponses with options": lambda: OpenAIResponses("m", **ADAPTER_OPTIONS),
    "OpenAIResponses with server": lambda: OpenAIResponses("m", server="azure"),
    "Anthropic": lambda: Anthropic("m"),
    "Anthropic with options": lambda: Anthropic("m", **ADAPTER_OPTIONS),
    "Anthropic with server": lambda: Anthropic("m", server="ollama"),
    "Gemini": lambda: Gemini("m"),
    "Gemini with options": lambda: Gemini("m", **ADAPTER_OPTIONS),
    "Gemini with server": lambda: Gemini("m", server="vllm", name="renamed"),
    "Local": Local,
    "Local with options": lambda: Local(
        "owner/model",
        revision="v1",
        dtype="bf16",
        quantize="Q8_0",
        thinking=True,
        temp=0.1,
        max_tokens=64,
        concurrency=2,
        price=Price(1, 2),
    ),
    "Scripted": lambda: Scripted("yes", repeat=True),
    "Scripted with messages": lambda: Scripted(
        Message("assistant", "", (ToolCall("id", "search", "{}"),)),
        Reply(Message("assistant", "yes"), Usage(3, 1), "length"),
        price=Price(1, 2),
        record=False,
    ),
    "Fallback": lambda: Fallback(OpenAIChat("m"), Local()),
    "ClientModel": lambda: ClientModel(create_client(), "a", price=Price(1, 2)),
    "Propose": lambda: Pipeline([Propose([Gemini("m")] * 2, 0.5, 64, 1, 30, 2)], seed=7),
    "Synthesize": lambda: create_pipeline(Synthesize(["a", "b"])),
    "Aggregate": lambda: create_pipeline(Aggregate("a")),
    "Vote": lambda: create_pipeline(Vote("a")),
    "Refine": lambda: create_pipeline(Refine(["a"])),
    "Rank": lambda: create_pipeline(Rank("a", 1)),
    "Shuffle": lambda: create_pipeline(Shuffle()),
    "Dropout": lambda: create_pipeline(Dropout(0.25)),
    "Sample": lambda: create_pipeline(Sample(1)),
    "Take": lambda: create_pipeline(Take(1)),
    "Filter": lambda: create_pipeline(Filter(capwords)),
    "Map": lambda: create_pipeline(Map(capwords)),
    "Majority": lambda: create_pipeline(Majority()),
    "Majority by number": lambda: create_pipeline(Majority("number")),
    "SelfConsistency": lambda: Pipeline([SelfConsistency(["a"])], create_client()),
    "Repeat": lambda: create_pipeline(Repeat([Refine(["b"]), Shuffle()], limit=2)),
    "nested Pipeline": lambda: Pipeline(
        [Propose([create_pipeline(Vote("b")), "a"]), Aggregate(Fallback(Local(), Gemini("m")))],
        create_client(),
    ),
    "moa": lambda: Pipeline(moa(["a", "b"], "a"), create_client()),
    "moa_lite": lambda: Pipeline(moa_lite(["a", "b"], "a"), create_client()),
    "self_moa": lambda: Pipeline(self_moa("openai:m"), Models()),
}

CONFIG = """
[models]
small = "local:owner/model"
critic = { model = "hosted", system = "Look for the flaw first." }
safe = { fallback = ["hosted", "small"] }

[models.hosted]
provider = "openai-chat"
model = "m"
base_url = "https://models.invalid/v1"
price = { input = 0.2, output = 0.6 }

[pipelines]
mix = [
  { step = "Propose", agents = ["small", "critic", "hosted"], quorum = 2, deadline = 30 },
  { step = "Aggregate", agent = "safe" },
]
"""

# Source text, so that neither a formatter nor pytest's assertion rewriting changes the bytecode.
USER_MODULE = '''
from msgspec import Struct

from sennit.actors import Agent, L, Pipeline, Propose, Summarize, Window, tool
from sennit.adapters import MCP, Models, OpenAIChat

class Account(Struct):
    balance: int = 0

class Support(Agent):
    model = OpenAIChat("m")
    system = "Help the customer."
    state = Account(3)
    memory = Summarize()
    tools = [MCP(["python", "server.py"], only=["search"])]

    @tool(approval=True)
    async def refund_order(self, amount: int) -> str:
        """Refund an order."""
        return await L.assistant()

class Clerk(Agent):
    model = OpenAIChat("m")
    state: Account
    memory = Window(messages=3)

class Reverse:
    async def apply(self, stage):
        return stage.responses[::-1]

models = {
    "Support": Support.as_model(),
    "Clerk": Clerk.as_model(),
    "user step": Pipeline([Propose(["a"]), Reverse()], Models({"a": "openai:a"})),
}
'''

EXPECTED_DIGESTS = {
    "OpenAIChat": "5e1765d2bfa37f770a27bf7e9b7c72a4",
    "OpenAIChat with options": "c07148e76da19c01038735faf2dced47",
    "OpenAIChat with server": "70dcb7ad03083424e5e8ad169058926b",
    "OpenAIResponses": "124a72f639c977a50a02e66741aabe89",
    "OpenAIResponses with options": "1ca4898ae9fc78a0c91754e679fc2059",
    "OpenAIResponses with server": "cb155cad8d775a0205745305071467c7",
    "Anthropic": "faf27c8995ddea0014892d814e47ca83",
    "Anthropic with options": "3ccd3998f5d7ea1f65b32a8c4e7735a6",
    "Anthropic with server": "5dca09886b6d610713f1db33499d82cd",
    "Gemini": "286ad7e21cccb650ed39a384934bdd0e",
    "Gemini with options": "179d2312e190094c53be1a23c96ac103",
    "Gemini with server": "bb67cd67e9d829b8cab31aa437101446",
    "Local": "e36add097c4c8054d051fddef74ccab2",
    "Local with options": "a7fae4690793fcfe6fa79d211239ee47",
    "Scripted": "e7650e4d38de23cab4ebb8efeccd0fe7",
    "Scripted with messages": "721914e47be0a3bc80560f40a52b562b",
    "Fallback": "c7da15fd2ff89c99994627c17ac667c0",
    "ClientModel": "0089ff68489df8fed19d807a780fb531",
    "Propose": "d6cdacfc85d0976e098903b90500c9c3",
    "Synthesize": "e859e9e7b1b6a1c748b3e0f4a52103db",
    "Aggregate": "68475437d0743bc1fd86d375bd8d7e38",
    "Vote": "b4b6cc8f241e69df2ee5f67afaa8ea9e",
    "Refine": "92596edfd78bddd53e10086bcca418f4",
    "Rank": "23b09fbf59181c46902f180f74f0e9b0",
    "Shuffle": "7378040dfa7d4872202f6b99c2e85e23",
    "Dropout": "bfc0c9fe72d53fb240d9462f6607fdc7",
    "Sample": "aa87ecc5c804a360286456188d23f8d5",
    "Take": "2bc9ed8eeae4ab30162b25d43d1a19db",
    "Filter": "4762815498c23f0fa1930fa801026fd0",
    "Map": "2f276bca270106aa9f043ff917331233",
    "Majority": "be2efcd7e8ed31de9e13a01894effd8c",
    "Majority by number": "d816f265e87338f29ec7d4733c83e4f8",
    "SelfConsistency": "277436c0f4b560e916a58d4a2bb28832",
    "Repeat": "d31dc1b17d7e39825876532e38e8480a",
    "nested Pipeline": "0e39e3180e87cdb31b8993357770b62d",
    "moa": "22618847cd93f638377ff67fd37283cb",
    "moa_lite": "68475437d0743bc1fd86d375bd8d7e38",
    "self_moa": "923aa2a828b7a270a2ce400aa4acfa78",
    "base URL variable": "98ec4c20ebf17f21cea2d9e9465cc517",
    "model directory": "c7f1d22369dfe9e62e505eb84c2cc610",
    "small": "1b3666cde3242c13ade4743887fdc1f1",
    "hosted": "d86c9e61c3ca3a97c393466923851c41",
    "critic": "5f9170e7b91a2735f0d3f8467b48ec28",
    "safe": "275322aea7a427197870276790d78ff1",
    "mix": "c4e633d0dda52228b4abf141859d6f71",
    "Support": "f0fab6e7b6243a4c7452ea7397da3b10",
    "Clerk": "17992088eaa0565b2349967c5f8de6ab",
    "user step": "c591341293607fa8ffc1898510ba84dc",
}


@pytest.fixture(autouse=True)
def clear_base_url_variables(monkeypatch):
    """The key of an adapter without `base_url` includes its base URL variable."""
    for name in list(os.environ):
        if name.endswith(("_BASE_URL", "_ENDPOINT")):
            monkeypatch.delenv(name)


@pytest.mark.parametrize("name", MODEL_FACTORIES)
def test_built_in_model_has_released_digest(name):
    assert compute_fingerprint(MODEL_FACTORIES[name]()) == EXPECTED_DIGESTS[name]


def test_adapter_with_base_url_variable_has_released_digest(monkeypatch):
    monkeypatch.setenv("ANTHROPIC_BASE_URL", "https://models.invalid")

    assert compute_fingerprint(Anthropic("m")) == EXPECTED_DIGESTS["base URL variable"]


def test_local_model_directory_has_released_digest(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "weights").mkdir()
    (tmp_path / "weights/config.json").touch()
    os.utime(tmp_path / "weights/config.json", (1_000_000, 1_000_000))

    assert compute_fingerprint(Local("weights")) == EXPECTED_DIGESTS["model directory"]


@pytest.mark.parametrize("name", ["small", "hosted", "critic", "safe", "mix"])
def test_configured_model_has_released_digest(name, tmp_path):
    (tmp_path / "sennit.toml").write_text(CONFIG)

    model = load_config(tmp_path / "sennit.toml").model(name)

    assert compute_fingerprint(model) == EXPECTED_DIGESTS[name]


@pytest.mark.skipif(sys.version_info[:2] != (3, 14), reason="The digests cover 3.14's bytecode")
@pytest.mark.parametrize("name", ["Support", "Clerk", "user step"])
def test_user_defined_model_has_released_digest(name):
    exec(USER_MODULE, namespace := {"__name__": "shop"})

    assert compute_fingerprint(namespace["models"][name]) == EXPECTED_DIGESTS[name]
