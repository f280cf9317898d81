from base64 import b64encode
from hashlib import sha256
from html import unescape

import pytest

from sennit.adapters.html import render_page


@pytest.fixture
def template_package(tmp_path, monkeypatch):
    template_directory = tmp_path / tmp_path.name / "templates"
    template_directory.mkdir(parents=True)
    (template_directory.parent / "__init__.py").touch()
    (template_directory / "page.js").write_text("if (1 < 2) document.title = 'ran';")
    (template_directory / "page.html").write_text(
        '{% extends "base.html" %}{% block title %}{{ text }}{% endblock %}'
        "{% block main %}{{ text }} {{ 0.5 | usd }}{% endblock %}"
    )
    monkeypatch.syspath_prepend(tmp_path)
    return tmp_path.name


def test_values_are_escaped_and_csp_blocks_requests(template_package):
    page = render_page(template_package, "page.html", text="<script>\ud83d")

    assert page.count("&lt;script&gt;?") == 3
    assert "$0.50" in page
    assert "default-src 'none'" in page
    assert "<script" not in page
    assert "script-src" not in page


def test_csp_allows_only_the_inlined_script(template_package):
    page = render_page(template_package, "page.html", script="page.js", text="")

    script_source = page.partition("<script>")[2].partition("</script>")[0]
    assert "1 < 2" in script_source
    assert f"'sha256-{b64encode(sha256(script_source.encode()).digest()).decode()}'" in unescape(
        page
    )
