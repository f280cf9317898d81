"""Selects an MCP server's tools, and exposes them as `Tool` objects."""

import math
import os
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from sennit.actors import Image, Schema, Tool
from sennit.actors.models.output_schema import sanitize_name
from sennit.runtime import Runtime
from sennit.runtime.lowlevel import stored_as

from .connection import Connection
from .content import convert_tool_result
from .server_config import MCPError, ServerConfig

if TYPE_CHECKING:
    from mcp import types


class MCP:
    """The tools of one Model Context Protocol server.

    An instance holds only settings, and can be pickled. Instances with equal server settings share
    one connection per runtime.

    Args:
        server: A URL for streamable HTTP, or a command as a list of arguments for stdio.
        headers: The HTTP headers of each request. Requires a URL.
        env: The command's environment variables. It inherits only a few variables from this
            process, such as PATH and HOME.
        cwd: The command's working directory.
        only: The server-side names of the tools to expose. None exposes all tools.
        prefix: A prefix for the tool names that are sent to the model.
        approval: Whether all calls require approval, or the server-side names of the tools whose
            calls do.
        timeout: The timeout in seconds for connecting and for each call.

    Raises:
        ValueError: `server`, `timeout`, or a value in `headers` or `env` is invalid, or an option
            does not apply to the transport.
        TypeError: `only` or `approval` is a string.
    """

    def __init__(
        self,
        server: str | Sequence[str | os.PathLike[str]],
        *,
        headers: Mapping[str, str] | None = None,
        env: Mapping[str, str] | None = None,
        cwd: str | os.PathLike[str] | None = None,
        only: Collection[str] | None = None,
        prefix: str = "",
        approval: bool | Collection[str] = False,
        timeout: float = 120.0,
    ) -> None:
        if not 0 < timeout < math.inf:
            raise ValueError(f"`timeout` must be finite and greater than 0, got {timeout!r}.")
        self._config = ServerConfig.from_options(server, headers or {}, env or {}, cwd, timeout)
        self._selection = _ToolSelection(
            None if only is None else _validate_names(only, "only"),
            prefix,
            approval if isinstance(approval, bool) else _validate_names(approval, "approval"),
        )

    async def tools(self) -> list[Tool]:
        """List the selected tools, connecting to the server if necessary.

        Returns:
            The tools, in the server's order.

        Raises:
            MCPError: The request failed, `only` or `approval` names an unknown tool, or two tools
                have the same name after prefixing and sanitizing.
            MissingExtra: The extra `mcp` is not installed.
        """
        listing = await Runtime.current().resource(Connection, self._config).get_tool_listing()
        # All agents share these objects, so that each schema is stored and encoded once.
        if self._selection not in listing.tools_by_selection:
            listing.tools_by_selection[self._selection] = self._select_tools(listing.server_tools)
        return list(listing.tools_by_selection[self._selection])

    def get_cache_key_data(self) -> dict[str, object]:
        """Return the settings that affect replies. The keys and their order are stored data."""
        return {"_server": self._config, "_choice": self._selection}

    def _select_tools(self, server_tools: list[types.Tool]) -> list[Tool]:
        included_names, prefix, approval = self._selection
        names = [tool.name for tool in server_tools]
        if isinstance(approval, bool):
            approval = frozenset(names if approval else ())
        # Ignoring a misspelled name would let a tool run without approval.
        if unknown_names := sorted(approval.union(included_names or ()).difference(names)):
            raise MCPError(
                f"{self._config} has no tool {unknown_names[0]!r}. "
                f"Available tools: {', '.join(names)}."
            )
        selected_tools: dict[str, Tool] = {}
        for tool in server_tools:
            if included_names is not None and tool.name not in included_names:
                continue
            # Ignoring a name collision would route calls to the wrong tool.
            if (name := sanitize_name(prefix + tool.name)) in selected_tools:
                raise MCPError(
                    f"{self._config} has two tools that a model would know as {name!r} after "
                    "prefixing and sanitizing. Exclude one with `only`, or shorten `prefix`."
                )
            schema = Schema(name, tool.input_schema, tool.description or "")
            call_tool = partial(_call, self._config, tool.name)
            selected_tools[name] = Tool(schema, call_tool, approval=tool.name in approval)
        return list(selected_tools.values())

    def __repr__(self) -> str:
        return f"<{self._config}>"


@stored_as("sennit.adapters.mcp:_Choice")
class _ToolSelection(NamedTuple):
    included_names: frozenset[str] | None
    prefix: str
    approval: bool | frozenset[str]


def _validate_names(names: Collection[str], parameter: str) -> frozenset[str]:
    if isinstance(names, str):
        raise TypeError(f"`{parameter}` must be a list of names, got {names!r}.")
    return frozenset(names)


# The name of this function is stored data: evaluation cache keys include a `Tool`'s function name.
async def _call(config: ServerConfig, name: str, /, **arguments: object) -> str | list[str | Image]:
    connection = Runtime.current().resource(Connection, config)
    result = await connection.send_request(lambda client: client.call_tool(name, arguments))
    return convert_tool_result(result, config)
