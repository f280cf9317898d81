"""Exporting a report as HTML, JSON, JSON Lines and CSV."""

import csv
import json
from html.parser import HTMLParser

import pytest

from sennit.actors import Majority, Pipeline, Price, Propose, Unavailable
from sennit.adapters.testing import Scripted
from sennit.benchmarks import Item, evaluate

MARKUP = "</div><script>alert(1)</script><img src=x>"
FORMULA = '=HYPERLINK("x")'


@pytest.fixture
async def report():
    correct_model = Scripted("-5", repeat=True, price=Price(5, 5))
    models = {
        "correct": correct_model,
        MARKUP: Scripted(MARKUP, FORMULA, Unavailable(MARKUP), price=Price(1, 1)),
        "expensive": Pipeline([Propose([correct_model] * 3), Majority()]),
    }
    return await evaluate(models, [Item(f"{MARKUP} {n}", "-5") for n in range(3)], concurrency=1)


class ParsedPage(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)

    def handle_data(self, data):
        self.text += data


async def test_html_has_all_sections_and_escapes_markup(report, tmp_path):
    report.save_html(tmp_path / "out.html", MARKUP)

    page = ParsedPage(tmp_path / "out.html")
    assert (page.tags.count("svg"), page.tags.count("details")) == (2, 3)
    assert not {"script", "img"} & set(page.tags)
    assert "://" not in (tmp_path / "out.html").read_text(encoding="utf-8")
    assert f"Unavailable: {MARKUP}" in page.text
    assert "Majority" in page.text
    frontier = page.text.partition("(dashed):")[2].partition("against latency")[0]
    assert "correct" in frontier
    assert "expensive" not in frontier


async def test_html_renders_when_every_attempt_failed(tmp_path):
    report = await evaluate({"m": Scripted(Unavailable("Down."))}, [Item("?", "1")])
    report.save_html(tmp_path / "out.html")
    assert "Unavailable: Down." in ParsedPage(tmp_path / "out.html").text


async def test_json_has_each_candidate_and_pair(report, tmp_path):
    report.save_json(tmp_path / "out.json")

    saved = json.loads((tmp_path / "out.json").read_text())
    expensive = saved["models"]["expensive"]
    assert [expensive[key] for key in ("items", "correct", "errors", "out_tokens")] == [3, 3, 0, 9]
    assert expensive["in_tokens"] == 3 * saved["models"]["correct"]["in_tokens"]
    assert [step["calls"] for step in expensive["steps"]] == [9, 0]
    assert [pair["difference"] for pair in saved["pairs"]] == [1, 0, -1]


async def test_formula_is_escaped_in_csv_but_not_in_json_lines(report, tmp_path):
    report.save_items(tmp_path / "items.csv")
    report.save_items(tmp_path / "items.jsonl")

    with (tmp_path / "items.csv").open(encoding="utf-8-sig", newline="") as file:
        assert {row["reply"] for row in csv.DictReader(file)} == {"-5", MARKUP, f"'{FORMULA}", ""}
    rows = list(map(json.loads, (tmp_path / "items.jsonl").read_text().splitlines()))
    assert [row["reply"] for row in rows if row["model"] == MARKUP] == [MARKUP, FORMULA, ""]


async def test_overwriting_file_preserves_its_permissions(report, tmp_path):
    (path := tmp_path / "items.jsonl").touch(0o600)
    report.save_items(path)
    assert (path.stat().st_mode & 0o777, len(path.read_bytes().splitlines())) == (0o600, 9)
