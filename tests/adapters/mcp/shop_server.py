"""An MCP server for tests. Run it for stdio, or serve `server.streamable_http_app()`."""

import os
import sys

import anyio
from mcp.server.mcpserver import Image, MCPServer
from mcp.server.mcpserver.exceptions import ToolError

server = MCPServer("shop", log_level="CRITICAL")
sleep_counters = {"started": 0, "finished": 0}


@server.tool()
def add_numbers(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


@server.tool(name="orders.refund")
def refund_order(name: str) -> str:
    raise ToolError(f"{name} has no order.")


@server.tool()
def get_images() -> list:
    return ["A dot.", Image(data=b"dot", format="png"), Image(data=b"<svg/>", format="svg+xml")]


@server.tool()
async def sleep_forever() -> None:
    sleep_counters["started"] += 1
    try:
        await anyio.sleep_forever()
    finally:
        sleep_counters["finished"] += 1


@server.tool()
async def wait_for_counter(counter: str) -> str:
    while not sleep_counters[counter]:
        await anyio.sleep(0.005)
    return "yes"


@server.tool()
def get_pid() -> int:
    print("A log line.", file=sys.stderr, flush=True)
    return os.getpid()


@server.tool()
def list_environment_variables() -> str:
    return " ".join(os.environ)


@server.tool()
def exit_process() -> None:
    os._exit(1)


if __name__ == "__main__":
    server.run()
