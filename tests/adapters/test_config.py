import re
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sennit.actors import Agent, L, Majority, Price, Propose, Repeat, SelfConsistency, StepEnded
from sennit.adapters import Local
from sennit.adapters.config import ConfigError, load_config
from sennit.adapters.testing import FakeProvider

SHOP_MODULE_SOURCE = """
from sennit.actors import Agent, Propose
from sennit.adapters.testing import Scripted

echo = Scripted(lambda request: request.messages[-1].text)
steps = [Propose(["echo"])]

class Support(Agent):
    model = Scripted("On its way.", repeat=True)

class Suffix:
    def __init__(self, text):
        self.text = text

    async def apply(self, stage):
        return [response + self.text for response in stage.responses]

def to_uppercase(text):
    return text.upper()
"""
ECHO_CONFIG = '[models]\necho = { python = "shop:echo" }\n'


@pytest.fixture
def load_text(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "shop.py").write_text(SHOP_MODULE_SOURCE)

    def load_text(text):
        path = tmp_path / "sennit.toml"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_config(path)

    yield load_text
    sys.modules.pop("shop", None)


async def get_reply(model, **options):
    return await L.run(
        L.assistant, model=model, messages=[{"role": "user", "content": "hi"}], **options
    )


async def test_table_options_are_passed_to_adapter(load_text, monkeypatch):
    monkeypatch.setenv("OUR_KEY", "sesame-sesame")
    async with FakeProvider("Hello.") as server:
        config = load_text(f"""
            [models.ours]
            provider = "openai-chat"
            model = "qwen3"
            base_url = "{server.url}"
            api_key_env = "OUR_KEY"
            price = {{ input = 1, output = 2.5 }}
        """)
        assert await get_reply(config.model()) == "Hello."
    assert server.requests[0].model == "qwen3"
    assert server.requests[0].headers["Authorization"] == "Bearer sesame-sesame"
    assert config.model("ours").price == Price(1, 2.5)


async def test_pipeline_references_agents_functions_steps_and_later_pipelines(load_text):
    config = load_text("""
        [pipelines]
        outer = [
          { step = "Propose", agents = ["inner", "support"] },
          { step = "Map", fn = "shop:to_uppercase" },
          { step = "shop:Suffix", text = "!" },
        ]
        inner = { python = "shop:steps" }

        [models]
        echo = { python = "shop:echo" }
        support = { python = "shop:Support" }
    """)
    events = []
    assert await get_reply(config.model("outer"), on_event=events.append) == "HI!"
    *_, propose_record, _, last_record = [
        event.record for event in events if isinstance(event, StepEnded)
    ]
    assert [call["model"] for call in propose_record["llm_calls"]] == ["inner", "support"]
    assert last_record["outputs"] == ["HI!", "ON ITS WAY.!"]
    assert config.names == ["outer", "inner", "echo", "support"]
    assert list(config.agents) == ["support"]
    assert issubclass(config.agents["support"], Agent)


def test_step_fields_are_passed_to_steps(load_text):
    config = load_text(f"""{ECHO_CONFIG}
        [pipelines.mix]
        seed = 7
        steps = [
          {{ step = "Repeat", limit = 2, until = "builtins:all", steps = [
            {{ step = "Propose", agents = ["echo"], quorum = 1, deadline = 5, hedge = 0.5 }},
          ] }},
          {{ step = "SelfConsistency", agents = ["echo"], n = 3, extract = "number" }},
          {{ step = "Majority", extract = "builtins:len" }},
        ]
    """)
    assert config.model("mix").seed == 7
    assert config.model("mix").steps == (
        Repeat([Propose(["echo"], quorum=1, deadline=5, hedge=0.5)], all, 2),
        SelfConsistency(["echo"], 3, "number"),
        Majority(len),
    )


async def test_model_with_system_prompt_is_an_agent_class(load_text):
    config = load_text(ECHO_CONFIG + 'terse = { model = "echo", system = "Be terse." }')
    await get_reply(config.model("terse"))
    assert [message.text for message in config.model("echo").requests[0].messages] == [
        "Be terse.",
        "hi",
    ]
    assert list(config.agents) == ["terse"]


def test_built_in_config_is_a_mixture_on_the_local_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = load_config()
    assert [type(step).__name__ for step in config.model().steps] == ["Propose", "Aggregate"]
    assert config.model("small").name == Local().name


async def test_fallback_uses_next_model_after_failure(load_text):
    async with FakeProvider() as server:
        pass
    config = load_text(f"""{ECHO_CONFIG}
        unreachable = {{ provider = "vllm", model = "m", base_url = "{server.url}", retries = 0 }}
        safe = {{ fallback = ["unreachable", "echo"] }}
    """)
    assert await get_reply(config.model("safe")) == "hi"


def test_default_precedence_is_explicit_then_first_pipeline_then_first_model(load_text):
    models = ECHO_CONFIG + 'other = "vllm:m"\n'
    models_and_pipeline = models + '[[pipelines.mix]]\nstep = "Propose"\nagents = ["echo"]\n'
    assert load_text(models).default == "echo"
    assert load_text(models_and_pipeline).default == "mix"
    assert load_text('default = "other"\n' + models_and_pipeline).model().name == "m"


def test_unlisted_provider_model_is_resolved(load_text):
    config = load_text(ECHO_CONFIG)
    assert config.model("ollama:qwen3:8b").name == "qwen3:8b"
    assert config.names == ["echo"]
    with pytest.raises(ConfigError, match=r"no model 'eco'\. Did you mean 'echo'"):
        config.model("eco")


def test_file_with_bom_and_crlf_is_loaded(load_text):
    assert load_text(ECHO_CONFIG.replace("\n", "\r\n").encode("utf-8-sig")).names == ["echo"]


def test_missing_explicit_path_raises_config_error(tmp_path):
    with pytest.raises(ConfigError, match=r"other\.toml: The file cannot be read: No such file"):
        load_config(tmp_path / "other.toml")


def test_cache_key_of_pipeline_with_custom_step_covers_every_entry(load_text):
    config = load_text(
        'models.other = "vllm:m"\npipelines.mix = [{ step = "Propose", agents = ["vllm:n"] }, '
        '{ step = "shop:Suffix", text = "!" }]'
    )

    key_data = config.model("mix").get_cache_key_data()["_cast"].get_cache_key_data()

    assert list(key_data) == ["_folder", "_default", "_entries", "_made", "_making", "_heights"]
    assert key_data["_made"] == config.models


def create_pipeline_config(*steps):
    return f"{ECHO_CONFIG}[pipelines]\nmix = [{', '.join(steps)}]\n"


def create_model_config(options):
    return f'[models]\na = {{ provider = "vllm", model = "m", {options} }}'


INVALID_CONFIGS = [
    ('[models.a]\nprovider = "vllm"\nmodel = "m"\nsystem = "Hi"', "needs an entry of its own"),
    ("", "names no model"),
    ("[models\n", "not valid TOML: .*line 1"),
    ("a = “b”", "LEFT DOUBLE QUOTATION MARK"),
    ("a = " + "[" * 5000, "nested 100 deep"),
    ("a" + '."b c"' * 100_000 + " = 1", "nested 100 deep"),
    ("a = " + "{b.b.b = " * 50 + "1" + "}" * 50, "nested 100 deep"),
    (ECHO_CONFIG.encode("utf-16"), "Save it as UTF-8"),
    ("#" * (2**20 + 1), "larger than the limit"),
    ("[model]", "no section 'model'. Did you mean 'models'"),
    ("[[models]]", "must be a table"),
    ('default = "eco"\n' + ECHO_CONFIG, "default: .*Did you mean 'echo'"),
    ('[models]\na = "opnai:gpt"', "models.a: There is no provider 'opnai'. Did you mean 'openai'"),
    ('[models]\na = "gpt-5"', "models.a: There is no model 'gpt-5'.*PROVIDER:MODEL"),
    ('[models]\na = { provider = "vllm" }', "models.a: A model is .* only: provider"),
    (create_model_config('baseurl = "x"'), "models.a: .*Did you mean 'base_url'"),
    (
        create_model_config('timeout = "long"'),
        "models.a: The option 'timeout' has an invalid value",
    ),
    (create_model_config("price = { input = 1, output = 1, cache = 0 }"), "Did you mean 'cached'"),
    ('[models]\na = { python = "shop:Suport" }', "models.a: .*Did you mean 'Support'"),
    ('[models]\na = { python = "shop.py" }', "package.module:Name"),
    ('[models]\na = { python = "nowhere:A" }', "No module named 'nowhere'"),
    ('[models]\na = { python = "shop:to_uppercase" }', "models.a: A model must be an adapter"),
    (ECHO_CONFIG + "[pipelines]\necho = []", "both a model and a pipeline"),
    (create_pipeline_config(), "pipelines.mix: `steps` must be a non-empty list"),
    (create_pipeline_config('"Shuffle"'), "step 1: A step must be a table"),
    (
        create_pipeline_config('{step="Shuffle"}', '{step="propose"}'),
        "mix, step 2: .*Did you mean 'Propose'",
    ),
    (create_pipeline_config('{step="Propose", agent="echo"}'), "Did you mean 'agents'"),
    (create_pipeline_config('{step="Propose"}'), "step 1: missing .*'agents'"),
    (
        create_pipeline_config('{step="Propose", agents="echo"}'),
        "Step 1, Propose: `agents` must be a list",
    ),
    (create_pipeline_config('{step="Vote", agent="ech"}'), "mix, step 1: .*Did you mean 'echo'"),
    (create_pipeline_config('{step="Take", n="2"}'), "`n` must be an integer"),
    (
        create_pipeline_config('{step="Repeat", steps=[{step="Map", fn=1}]}'),
        "mix, step 1, step 1: The value must be a name",
    ),
    (
        create_pipeline_config('{step="Vote", agent="back"}')
        + 'back = [{step="Vote", agent="mix"}]',
        "toml, pipelines.back, step 1: 'mix' would contain itself: mix -> back -> mix",
    ),
    ("[models]\n" + "".join(f'm{index} = "m{index + 1}"\n' for index in range(2000)), "32 deep"),
    (
        '[models]\nm0 = "vllm:m"\n'
        + "".join(f'm{index + 1} = {{ fallback = ["m{index}"] }}\n' for index in range(2000)),
        "models.m33: .* 32 deep",
    ),
    (create_pipeline_config('{step="Vote", agent={api_key="sesame"}}'), "in quotes, got a table"),
]


@pytest.mark.parametrize(
    ("text", "expected"), INVALID_CONFIGS, ids=[case[1] for case in INVALID_CONFIGS]
)
def test_error_is_one_line_with_file_location_and_cause(load_text, text, expected):
    with pytest.raises(ConfigError, match=expected) as exc_info:
        load_text(text)
    assert "sennit.toml" in str(exc_info.value)
    assert "\n" not in str(exc_info.value)


FULL_CONFIG = """
default = "mix"

[models]
small = "vllm:small"
here = { provider = "local", model = "org/name", temp = 0.1, max_tokens = 9, dtype = "f16" }
critic = { model = "ours", system = "Look for the flaw." }
safe = { fallback = ["ours", "small"] }

[models.ours]
provider = "openai-chat"
model = "qwen3"
base_url = "http://localhost:8000/v1"
api_key = "sesame-sesame"
timeout = 30.5
concurrency = 4
price = { input = 0.2, output = 0.6 }
extra = { top_p = 0.5 }
headers = { Team = "shop" }

[pipelines.mix]
seed = 7
steps = [
  { step = "Propose", agents = ["small", "critic"], quorum = 2, deadline = 30 },
  { step = "Repeat", steps = [{ step = "Refine", agents = ["ours"], prompt = "{text}" }] },
  { step = "Dropout", rate = 0.5 },
  { step = "Rank", agent = "safe", n = 1 },
  { step = "Majority", extract = "number" },
]
"""
VALUE_MATCHES = list(re.finditer(r'(?<== )(?:"[^"]*"|[\d.]+|\[[^][]*\]|\{[^{}]*\})', FULL_CONFIG))
EDGE_CASE_VALUES = st.sampled_from(
    [
        *("true", "-1", "0", "1.5", "nan", "inf", "9" * 400, "9" * 5000, "0x" + "f" * 5000),
        *("2024-01-31", "12:30:00", "[]", "{}", "[[1]]", '["mix"]', "{ a = [2024-01-31] }"),
        *('""', '" "', '":"', '"mix"', '"\\u0000"', '"a\\nb"', '"{text:>99999999999999}"', '"{"'),
        *('"http://["', '"http://a:99999"', '"local:\\u0000"', f'"local:{"x" * 5000}"'),
        *(f'"{"x" * 100_000}"', "[" * 99 + "]" * 99, "{ a = " * 90 + "1" + " }" * 90),
    ]
)


def assert_valid_config_or_single_line_error(directory, data):
    (path := directory / "sennit.toml").write_bytes(data)
    try:
        config = load_config(path)
    except ConfigError as error:
        assert str(error).isprintable()
        assert len(str(error)) < 1000
        assert "sesame" not in str(error)
    else:
        assert config.default in config.names


@given(st.sampled_from(VALUE_MATCHES), EDGE_CASE_VALUES)
def test_replaced_value_loads_or_raises_single_line_error(
    tmp_path_factory, value_match, replacement
):
    text = FULL_CONFIG[: value_match.start()] + replacement + FULL_CONFIG[value_match.end() :]
    assert_valid_config_or_single_line_error(tmp_path_factory.getbasetemp(), text.encode())


@given(
    st.integers(0, len(FULL_CONFIG)),
    st.integers(0, 40),
    st.binary(max_size=3) | st.text('[]{}"=,.#\n\r\\ “', max_size=3).map(str.encode),
)
def test_corrupted_file_loads_or_raises_single_line_error(
    tmp_path_factory, offset, length, replacement
):
    data = FULL_CONFIG.encode()
    assert_valid_config_or_single_line_error(
        tmp_path_factory.getbasetemp(), data[:offset] + replacement + data[offset + length :]
    )
