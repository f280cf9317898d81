import asyncio
import re
import shutil

import pytest
from playwright.async_api import async_playwright

from sennit.actors import Aggregate, L, Message, Pipeline, Price, Propose, Reply, Unavailable, Usage
from sennit.adapters import Trace
from sennit.adapters.testing import Scripted, calls

MARKUP = "</script><b id=bold>&amp; <!-- {{ 7 * 7 }} \"'"
MESSAGES = [{"role": "user", "content": MARKUP}]


def parse_rows(trace):
    pattern = r'--depth: (\d+)"><span class="kind">(\w+)</span> <bdi>(.*?)</bdi>'
    return [
        (int(depth), f"{kind} {name}".strip())
        for depth, kind, name in re.findall(pattern, trace.html())
    ]


async def run_pipeline(trace):
    reply = Reply(Message("assistant", f"draft {MARKUP}"), Usage(1000, 200))
    working_model = Scripted(reply, name="working", price=Price(1, 5), repeat=True)
    failing_model = Scripted(Unavailable(MARKUP), name="failing")
    pipeline = Pipeline(
        [Propose([working_model, failing_model]), Aggregate(working_model)], name="mix"
    )
    await L.run(L.assistant, model=pipeline, messages=MESSAGES, on_event=trace)


async def test_rows_match_span_tree():
    await run_pipeline(trace := Trace())

    assert parse_rows(trace) == [
        (0, "model mix"),
        (1, "step Propose"),
        (2, "call working"),
        (2, "call failing"),
        (1, "step Aggregate"),
        (2, "call working"),
    ]


async def test_model_calls_inside_tools_are_nested():
    async def ask_model() -> str:
        """Call the model again."""
        return await L.assistant()

    async def stream_with_tool():
        await L.tool(ask_model)
        return [text async for text in L.stream()]

    model = Scripted(calls("ask_model"), "inner", "outer", name="m")
    await L.run(stream_with_tool, model=model, messages=MESSAGES, on_event=(trace := Trace()))

    assert parse_rows(trace) == [
        (0, "strand"),
        (1, "call m"),
        (1, "tool ask_model"),
        (2, "call m"),
        (1, "call m"),
    ]


@pytest.mark.skipif(not shutil.which("chromium"), reason="Chromium is not installed")
async def test_browser_renders_escaped_messages_on_click(tmp_path):
    await run_pipeline(trace := Trace(MARKUP))
    trace.save(path := tmp_path / "run.html")

    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page, requested_urls, browser_errors = await browser.new_page(offline=True), [], []
        page.on("request", lambda request: requested_urls.append(request.url))
        page.on("console", browser_errors.append)
        page.on("pageerror", browser_errors.append)
        await page.goto(path.as_uri())
        for summary in await page.locator(".is-call summary").all():
            await summary.click()
        await page.locator(".is-call .detail").nth(2).wait_for()
        working_row, failing_row, _ = await page.locator(".is-call").all()

        assert await working_row.locator(".message .text").all_inner_texts() == [
            MARKUP,
            f"draft {MARKUP}",
        ]
        assert (await working_row.locator(".number").all_inner_texts())[1:] == [
            "1,000",
            "200",
            "$0.002",
        ]
        assert await failing_row.locator("p.error").inner_text() == f"Unavailable: {MARKUP}"
        totals = await page.locator(".totals b").all_inner_texts()
        assert totals[1:] == ["3", "1", "2,000", "400", "$0.004"]
        assert (await page.locator("#bold").count(), requested_urls, browser_errors) == (
            0,
            [path.as_uri()],
            [],
        )
        await browser.close()


async def test_history_shared_by_forks_is_serialized_once():
    history = [{"role": "user", "content": f"message number {n}"} for n in range(200)]
    forks = L.all([L.assistant] * 200)

    await L.run(
        forks, model=Scripted("ok", repeat=True), messages=history, on_event=(trace := Trace())
    )

    assert len(parse_rows(trace)) == 201
    assert trace.html().count("message number") == 200


async def test_trace_over_limit_reports_dropped_spans_and_counts_all_calls():
    forks = L.all([L.assistant] * 10)

    await L.run(
        forks,
        model=Scripted("ok", repeat=True),
        messages=MESSAGES,
        on_event=(trace := Trace(limit=5)),
    )

    assert "16 later spans" in trace.html()
    assert "<b>10</b>calls" in trace.html()
    assert "<b>10</b>tokens out" in trace.html()


async def test_report_renders_before_run_during_run_and_after_cancellation():
    trace, request_received = Trace(), asyncio.Event()
    assert "Nothing ran" in trace.html()

    model = Scripted(lambda _: request_received.set() or "late", delay=60)
    run_task = asyncio.ensure_future(
        L.run(L.assistant, model=model, messages=MESSAGES, on_event=trace)
    )
    await request_received.wait()
    assert ">unfinished<" in trace.html()

    run_task.cancel()
    await asyncio.wait([run_task])
    assert ">cancelled<" in trace.html()
