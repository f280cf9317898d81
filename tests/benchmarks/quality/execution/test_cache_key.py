"""Which changes to a candidate change its fingerprint."""

import builtins
import sys
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from string import Template
from tempfile import mkdtemp
from typing import Annotated

import jinja2
import msgspec
import pydantic
import pytest

from sennit.actors import (
    Agent,
    Map,
    Pipeline,
    Propose,
    tool,
)
from sennit.adapters import Models, OpenAIChat
from sennit.benchmarks.quality.execution.cache_key import compute_fingerprint

AGENT_SOURCE = '''
from typing import Literal

RULES = {"tone": "dry"}

type Speed = Literal["slow", "fast"]

class Parcel[T]:
    fragile: T

def price_shipping(weight, speed: Speed = "slow", parcels: list[Parcel[bool]] = ()):
    return weight * 2

class Shop(Agent):
    model = OpenAIChat("m")
    system = "Sell."
    _RATE = 5
    _ZONES = ["near", "far"]
    greeting = Template("Hello, $name.")
    parting = t"Goodbye from {'Leeds'}."

    @tool
    def quote_price(self, weight: int) -> str:
        """Price a parcel."""
        return f"{price_shipping(weight)} {RULES}"

def clean_text(text):
    return text.strip()

def get_unused_value():
    return 1

client = Models({"b": "openai:b", "c": "openai:c"})
mix = Pipeline([Propose([Shop, "b"], temp=0.5), Map(clean_text)], client)
'''


def fingerprint_source(source):
    names = {
        value.__name__: value for value in (Agent, OpenAIChat, tool, Pipeline, Propose, Map, Models)
    }
    exec(source, namespace := {"__name__": "shop", "Template": Template, **names})
    return compute_fingerprint(namespace["mix"])


@pytest.mark.parametrize(
    ("old", "new", "changes_key"),
    [
        ("dry", "warm", True),
        ("* 2", "* 3", True),
        ("Sell.", "Buy.", True),
        ("_RATE = 5", "_RATE = 6", True),
        ("far", "abroad", True),
        ("Hello", "Welcome", True),
        ("Goodbye", "Farewell", True),
        ("Leeds", "York", True),
        ("fast", "express", True),
        ("fragile", "heavy", True),
        ("list[", "set[", True),
        ("a parcel", "a box", True),
        ("weight: int", "weight: float", True),
        ('Chat("m")', 'Chat("n")', True),
        ("strip", "upper", True),
        ("0.5", "0.6", True),
        ("openai:b", "openai:x", True),
        ("openai:c", "openai:x", False),
        ("return 1", "return 2", False),
        ("RULES =", "# A comment.\nRULES =", False),
    ],
)
def test_fingerprint_changes_only_with_referenced_code(old, new, changes_key):
    assert (
        fingerprint_source(AGENT_SOURCE.replace(old, new)) != fingerprint_source(AGENT_SOURCE)
    ) == changes_key


@pytest.mark.parametrize(
    "create_object",
    [
        jinja2.Template,
        lambda text: Annotated[str, msgspec.Meta(description=text)],
        lambda text: pydantic.create_model("Order", id=(str, pydantic.Field(description=text))),
    ],
)
def test_fingerprint_includes_text_in_library_object(create_object):
    assert (
        compute_fingerprint(create_object("Buy."))
        == compute_fingerprint(create_object("Buy."))
        != compute_fingerprint(create_object("Sell."))
    )


def test_fingerprint_includes_frozendict_contents():
    if not hasattr(builtins, "frozendict"):
        pytest.skip("frozendict is new in Python 3.15")
    buy, buy_copy, sell = (builtins.frozendict(task=text) for text in ("Buy.", "Buy.", "Sell."))
    assert compute_fingerprint(buy) == compute_fingerprint(buy_copy) != compute_fingerprint(sell)


def require_lazy_imports(source):
    skip_mark = pytest.mark.skipif(
        sys.version_info < (3, 15), reason="`lazy` is new in Python 3.15"
    )
    return pytest.param(source, marks=skip_mark)


@pytest.mark.parametrize(
    "source",
    [
        "import kiosk.words\ndef get_prompt(): return kiosk.words.TEXT",
        "def get_prompt(): from kiosk.words import TEXT; return TEXT",
        "def get_prompt(): from . import words; return words.TEXT",
        "def get_prompt(): import kiosk.words as words; return words.TEXT",
        "def get_prompt(x=False):\n if x: import absent\n from .words import TEXT; return TEXT",
        require_lazy_imports("lazy from kiosk.words import TEXT\ndef get_prompt(): return TEXT"),
        require_lazy_imports("lazy import kiosk.words\ndef get_prompt(): return kiosk.words.TEXT"),
        require_lazy_imports(
            "lazy import absent, kiosk.words as w\ndef get_prompt(): return w.TEXT or absent"
        ),
    ],
)
def test_fingerprint_includes_deferred_imports(source, tmp_path, monkeypatch):
    def fingerprint_prompt(text):
        root = Path(mkdtemp(dir=tmp_path))
        (root / "kiosk").mkdir()
        (root / "kiosk/words.py").write_text(f"TEXT = {text!r}")
        (root / "kiosk/prompts.py").write_text(source)
        monkeypatch.syspath_prepend(root)
        try:
            get_prompt = import_module("kiosk.prompts").get_prompt
            fingerprint_before_call = compute_fingerprint(get_prompt)
            assert get_prompt() == text
            assert compute_fingerprint(get_prompt) == fingerprint_before_call
            return fingerprint_before_call
        finally:
            for name in "kiosk", "kiosk.words", "kiosk.prompts":
                sys.modules.pop(name, None)

    assert fingerprint_prompt("Buy.") == fingerprint_prompt("Buy.") != fingerprint_prompt("Sell.")


def test_dataclass_fingerprint_ignores_memory_addresses():
    def define_dataclass():
        @dataclass
        class Style:
            formatter: object = lambda text: text.strip()

        return Style

    first, second = define_dataclass(), define_dataclass()
    assert compute_fingerprint(first) == compute_fingerprint(second)


class Node:
    def __init__(self, name, *neighbors):
        self.name = name
        self.neighbors = set(neighbors)


def test_fingerprint_supports_deep_and_cyclic_graphs():
    def create_cycle(first_name):
        start = node = Node(first_name)
        for number in range(3000):
            node = Node(number, node)
        start.neighbors.add(node)
        return node

    assert (
        compute_fingerprint(create_cycle("Ash"))
        == compute_fingerprint(create_cycle("Ash"))
        != compute_fingerprint(create_cycle("Elm"))
    )
