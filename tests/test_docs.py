"""Checks the manual's code blocks and links. A fake provider replaces each model URL."""

import inspect
import json
import re
import shlex
import sys
import types
from importlib import import_module

import click
import pytest

from sennit.actors import Price
from sennit.adapters import OpenAIChat
from sennit.adapters.config import load_config
from sennit.adapters.server import listen, make_app
from sennit.adapters.testing import FakeProvider
from sennit.benchmarks.speed.contenders.sennit_actors import Counter
from sennit.benchmarks.speed.contenders.trial import Ready, Trial

from .manual import PAGES, find_code_blocks, replace_in_block, run_block

CONFIG_TEMPLATE = """
[models.a]
provider = "openai-chat"
model = "m"
base_url = "{url}"
price = {{ input = 1, output = 1 }}

[pipelines]
mix = [{{ step = "Propose", agents = ["a", "a"] }}, {{ step = "Aggregate", agent = "a" }}]
"""
# The Ray page requires a cluster, so tests/adapters/ray runs its code blocks.
PAGES_WITH_PYTHON = [page for page in PAGES if find_code_blocks(page, "python") and page != "ray"]


def generate_value(schema):
    if schema["type"] == "object":
        return {name: generate_value(field) for name, field in schema["properties"].items()}
    return {"boolean": True, "string": "text"}[schema["type"]]


def create_response(request):
    response_format = request.json.get("response_format")
    return (
        json.dumps(generate_value(response_format["json_schema"]["schema"]))
        if response_format
        else "2, 1"
    )


@pytest.fixture
def create_module(monkeypatch):
    def register_module(name, **members):
        monkeypatch.setitem(sys.modules, name, module := types.ModuleType(name))
        vars(module).update(members)
        return module

    return register_module


@pytest.fixture
async def url_replacements(monkeypatch, tmp_path, create_module):
    """Create the files and modules that the manual assumes, and yield the URL replacements."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MANUAL_TOKEN", "token")
    (tmp_path / "test.jsonl").write_text('{"question": "Two less one?", "answer": "1"}')
    async with FakeProvider(create_response) as provider:
        (tmp_path / "sennit.toml").write_text(CONFIG_TEMPLATE.format(url=provider.url))
        model = OpenAIChat("m", base_url=provider.url, price=Price(1, 1))
        shop = create_module("shop", model=model, payments=None, user_of=None)
        url_replacements = {"http://localhost:8000/v1": provider.url}
        await run_block(
            replace_in_block(find_code_blocks("agents", "python")[0], url_replacements), shop
        )
        async with listen(make_app(load_config()), "127.0.0.1", 0) as url:
            yield url_replacements | {"http://127.0.0.1:8000/v1": f"{url}/v1"}


@pytest.mark.parametrize("page", PAGES_WITH_PYTHON)
async def test_python_blocks_run_in_order(page, url_replacements, create_module, tmp_path, caplog):
    benchmark_globals = {"Counter": Counter, "Ready": Ready, "Trial": Trial}
    module = create_module("manual", **benchmark_globals if page == "performance" else {})
    for block in find_code_blocks(page, "python"):
        await run_block(replace_in_block(block, url_replacements), module)
    for name, value in list(vars(module).items()):
        if name.startswith("test_"):
            await value(*[tmp_path for _ in inspect.signature(value).parameters])
        elif name in ("portal", "client") and hasattr(value, "close"):
            value.close()
    assert caplog.text == ""


@pytest.mark.parametrize("page", [page for page in PAGES if find_code_blocks(page, "toml")])
def test_toml_blocks_load_as_configuration(page, tmp_path):
    for block in find_code_blocks(page, "toml"):
        (tmp_path / "sennit.toml").write_text(block)
        assert load_config(tmp_path / "sennit.toml").names


def test_commands_accept_documented_options():
    script = "".join(block for page in PAGES for block in find_code_blocks(page, "sh"))
    lines = re.findall(r"\bsennit (.*)", script.replace("\\\n", ""))
    assert len(lines) > 5
    for name, *arguments in (shlex.split(line, comments=True) for line in lines):
        command = import_module(f"sennit.cli.{name}").command
        command.make_parser(click.Context(command)).parse_args(arguments)


@pytest.mark.parametrize("page", PAGES.values(), ids=PAGES)
def test_relative_links_resolve(page):
    for relative_path, anchor in re.findall(
        r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()
    ):
        target = page.parent / relative_path if relative_path else page
        assert target.exists()
        if anchor:
            assert f"# {anchor.replace('-', ' ')}\n" in target.read_text().lower()
