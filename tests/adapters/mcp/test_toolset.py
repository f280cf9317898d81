import asyncio
import os
import pickle
import runpy
import signal
import socket
import sys
import time
from contextlib import asynccontextmanager
from pathlib import Path

import pytest

from sennit.actors import Agent, Image, L
from sennit.adapters import MCP
from sennit.adapters.mcp import MCPError
from sennit.adapters.testing import Scripted, calls, parallel
from sennit.runtime import Runtime

sdk = pytest.importorskip("mcp")
uvicorn = pytest.importorskip("uvicorn")

SERVER_SCRIPT = Path(__file__).with_name("shop_server.py")
SERVER_COMMAND = [sys.executable, SERVER_SCRIPT]


def create_shop_app():
    return runpy.run_path(SERVER_SCRIPT)["server"].streamable_http_app()


@asynccontextmanager
async def serve_app(app, port=0):
    config = uvicorn.Config(app, log_config=None, ws="none", interface="asgi3")
    config.load()
    server = uvicorn.Server(config)
    server.lifespan = config.lifespan_class(config)
    listener = socket.create_server(("127.0.0.1", port))
    await server.startup([listener])
    try:
        yield f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"
    finally:
        for connection in list(server.server_state.connections):
            connection.transport.abort()
        await server.shutdown([listener])


@pytest.fixture(params=["stdio", "http"])
async def server_address(request):
    if request.param == "stdio":
        yield SERVER_COMMAND
    else:
        async with serve_app(create_shop_app()) as url:
            yield url


async def get_tool_functions(server):
    return {tool.name: tool.function for tool in await server.tools()}


def is_process_running(pid):
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True


async def test_model_receives_tool_results_errors_and_images(server_address):
    tool_calls = [
        calls("add_numbers", a=2, b=3),
        calls("orders_refund", name="Ada"),
        calls("get_images"),
    ]
    model = Scripted(parallel(*tool_calls, calls("add_numbers", a="two")), "Done.")

    async def call_shop_tools():
        await L.tools(MCP(server_address))
        await L.user("Go.")
        await L.assistant()
        return await L.messages()

    async with Runtime():
        messages = await L.run(call_shop_tools, model=model)
    _, _, sum_result, refund_result, image_result, invalid_result, _ = messages
    schema = model.requests[0].tools[0]
    assert (schema.description, schema.json["required"]) == ("Add two numbers.", ["a", "b"])
    assert (sum_result.content, sum_result.is_error) == ("5", False)
    assert refund_result.is_error and "Ada has no order." in refund_result.text
    assert image_result.images == (Image.from_bytes(b"dot", "image/png"),)
    assert image_result.text == "A dot.\n[image/svg+xml data, which cannot be shown]\n"
    assert invalid_result.is_error


async def test_cancellation_propagates_to_server_and_connection_stays_open(server_address):
    async with Runtime():
        tools = await get_tool_functions(MCP(server_address))
        call_task = asyncio.ensure_future(tools["sleep_forever"]())
        await tools["wait_for_counter"](counter="started")
        call_task.cancel()
        assert await tools["wait_for_counter"](counter="finished") == "yes"
        assert call_task.cancelled()


async def test_forks_share_one_isolated_server_process_that_exits_with_runtime(monkeypatch, capfd):
    monkeypatch.setenv("OPENAI_API_KEY", "not-for-servers")
    server = MCP(SERVER_COMMAND, env={"EXPLICIT": "1"})

    async def get_server_pid():
        tools = await get_tool_functions(pickle.loads(pickle.dumps(server)))
        return int(await tools["get_pid"]())

    async with Runtime():
        [server_pid] = set(await L.all([get_server_pid] * 20))
        tools = await get_tool_functions(server)
        variable_names = (await tools["list_environment_variables"]()).split()
        assert is_process_running(server_pid)
    assert not is_process_running(server_pid)
    assert "EXPLICIT" in variable_names and "OPENAI_API_KEY" not in variable_names
    assert capfd.readouterr() == ("", "")


def test_crashed_server_is_restarted_and_exits_with_event_loop():
    async def main():
        tools = await get_tool_functions(MCP(SERVER_COMMAND))
        with pytest.raises(MCPError, match="outcome is unknown"):
            await tools["exit_process"]()
        idle_pid = int(await tools["get_pid"]())
        os.kill(idle_pid, signal.SIGKILL)
        while is_process_running(idle_pid):
            await asyncio.sleep(0.01)
        await asyncio.sleep(0.05)  # The pipe closes a few event loop iterations later.
        return int(await tools["get_pid"]())

    assert not is_process_running(asyncio.run(main()))


def disable_discovery(app):
    """Emulate a server of the older, session-based protocol, which rejects `server/discover`."""

    async def legacy_app(scope, receive, send):
        if (b"mcp-method", b"server/discover") not in scope.get("headers", ()):
            return await app(scope, receive, send)
        await send({"type": "http.response.start", "status": 400})
        return await send({"type": "http.response.body"})

    return legacy_app


@pytest.mark.parametrize("wrap_app", [lambda app: app, disable_discovery])
async def test_calls_succeed_after_http_server_restarts(wrap_app):
    async with Runtime():
        async with serve_app(wrap_app(create_shop_app())) as url:
            add_numbers = (await get_tool_functions(MCP(url)))["add_numbers"]
        with pytest.raises(MCPError, match=r"127\.0\.0\.1"):
            await add_numbers(a=1, b=1)
        port = int(url.split(":")[2].removesuffix("/mcp"))
        async with serve_app(wrap_app(create_shop_app()), port):
            assert await add_numbers(a=1, b=2) == "3"


async def test_agent_receives_selected_tools_and_requests_approval():
    async with serve_app(create_shop_app()) as url, Runtime() as rt:

        class ShopAgent(Agent):
            model = Scripted(
                calls("shop_add_numbers", a=1, b=1), lambda request: request.messages[-1].text
            )
            tools = [
                MCP(url, only=["add_numbers", "get_pid"], prefix="shop_", approval=["add_numbers"])
            ]

        agent = await rt.spawn(ShopAgent)
        reply_task = asyncio.ensure_future(agent.ask(ShopAgent.chat, "Add."))
        while not (approvals := await agent.ask(ShopAgent.approvals)):
            assert not reply_task.done()
            await asyncio.sleep(0.005)
        await agent.ask(ShopAgent.approve, approvals[0].id)
        assert await reply_task == "2"
        assert [tool.name for tool in ShopAgent.model.requests[0].tools] == [
            "shop_add_numbers",
            "shop_get_pid",
        ]
        assert all(tool.approval for tool in await MCP(url, approval=True).tools())
        with pytest.raises(MCPError, match="no tool 'refund'"):
            await MCP(url, approval=["refund"]).tools()


async def test_tool_list_is_paginated_up_to_max_pages(monkeypatch):
    async def list_tools_page(_, params):
        page_number = int(params.cursor or 0)
        tool = sdk.types.Tool(name=f"t{page_number}", input_schema={"type": "object"})
        next_cursor = {0: "1", 1: "2"}.get(page_number)
        return sdk.types.ListToolsResult(tools=[tool], next_cursor=next_cursor)

    app = sdk.server.Server("paged", on_list_tools=list_tools_page).streamable_http_app()
    async with serve_app(app) as url:
        async with Runtime():
            assert list(await get_tool_functions(MCP(url))) == ["t0", "t1", "t2"]
        monkeypatch.setattr("sennit.adapters.mcp.connection.MAX_PAGES", 2)
        async with Runtime():
            with pytest.raises(MCPError, match="past 2 pages"):
                await MCP(url).tools()


async def test_tool_name_collision_raises_error():
    async with serve_app(create_shop_app()) as url, Runtime():
        with pytest.raises(MCPError, match="two tools that a model would know as 'xxx"):
            await MCP(url, prefix="x" * 62, only=["get_pid", "get_images"]).tools()


async def test_token_echoed_without_scheme_is_redacted():
    async def reject_request(*_):
        raise sdk.MCPError(-32600, "The token sesame-sesame has expired.")

    app = sdk.server.Server("locked", on_list_tools=reject_request).streamable_http_app()
    async with serve_app(app) as url, Runtime():
        with pytest.raises(MCPError, match=r"The token \*\*\* has expired"):
            await MCP(url, headers={"Authorization": "Bearer sesame-sesame"}).tools()


@pytest.mark.parametrize(
    ("arguments", "env"),
    [([], {"KEY": "sk-123456789"}), (["--key", "sk-123456789"], {}), (["--key=sk-123456789"], {})],
)
async def test_secret_in_tool_error_is_redacted(rt, arguments, env):
    server = MCP([*SERVER_COMMAND, *arguments], env=env, only=["orders.refund"])
    [refund_tool] = await server.tools()
    with pytest.raises(MCPError, match=r"\*\*\* has no order"):
        await refund_tool.function(name="sk-123456789")


async def test_slow_call_times_out(monkeypatch):
    async with serve_app(create_shop_app()) as url, Runtime():
        tools = await get_tool_functions(MCP(url, timeout=600))
        call_task = asyncio.create_task(tools["sleep_forever"]())
        await tools["wait_for_counter"](counter="started")
        monkeypatch.setattr(asyncio.get_running_loop(), "time", lambda: time.monotonic() + 600)
        with pytest.raises(MCPError, match="no answer in 600 s"):
            await call_task


@pytest.mark.parametrize(
    ("command", "pattern"),
    [
        (["no-such-program"], "No such file"),
        ([sys.executable, "-c", "import os; exit('Bad ' + os.environ['KEY'])"], r"Bad \*\*\*$"),
    ],
)
async def test_startup_failure_reports_cause(rt, command, pattern):
    with pytest.raises(MCPError, match=pattern):
        await MCP(command, env={"KEY": "sesame-sesame"}).tools()


async def test_unresponsive_server_times_out_on_connect(rt):
    with pytest.raises(MCPError, match=r"no answer in 0\.2 s"):
        await MCP([sys.executable, "-c", "import sys; sys.stdin.read()"], timeout=0.2).tools()


async def test_headers_are_sent_and_omitted_from_errors_and_repr():
    authorization_headers = []

    async def respond_unauthorized(scope, receive, send):
        if scope["type"] == "http":
            authorization_headers.append(dict(scope["headers"])[b"authorization"])
            await send({"type": "http.response.start", "status": 401})
            await send({"type": "http.response.body"})

    async with serve_app(respond_unauthorized) as url, Runtime():
        server = MCP(f"{url}?key=sesame-sesame", headers={"Authorization": "Bearer sesame"})
        with pytest.raises(MCPError, match="HTTP 401") as exc_info:
            await server.tools()
    assert authorization_headers[0] == b"Bearer sesame"
    assert "sesame" not in f"{exc_info.value} {server!r} {MCP(['run', '--key', 'sesame'])!r}"


@pytest.mark.parametrize(
    ("server_address", "options", "pattern"),
    [
        ("python server.py", {}, "command as a list"),
        ([], {}, "command as a list"),
        (["run"], {"headers": {"A": "b"}}, "requires a URL"),
        (["run"], {"env": {"KEY": None}}, "'KEY' must be text"),
        (["run"], {"approval": "refund"}, "list of names"),
    ],
)
def test_constructor_rejects_invalid_arguments(server_address, options, pattern):
    with pytest.raises((ValueError, TypeError), match=pattern):
        MCP(server_address, **options)
