"""A runtime's connection to one MCP server, with reconnection and a cached tool list."""

import asyncio
from collections.abc import Awaitable, Callable, Hashable
from typing import TYPE_CHECKING

from sennit.actors import Tool

from ..util.extras import import_extra
from .server_config import MCPError, ServerConfig

if TYPE_CHECKING:
    from mcp import Client, types

    from .session import Session

MAX_PAGES = 1000
LISTING_TTL_SECONDS = 60.0


class ToolListing:
    """A cached response to `tools/list`, and the `Tool` objects that were built from it."""

    def __init__(self, server_tools: list[types.Tool]) -> None:
        self.server_tools = server_tools
        self.tools_by_selection: dict[Hashable, list[Tool]] = {}
        self.expiry_time = asyncio.get_running_loop().time() + LISTING_TTL_SECONDS


class Connection:
    """The runtime resource for one server. It replaces its session after a disconnect."""

    def __init__(self, config: ServerConfig) -> None:
        self._config = config
        self._session: Session | None = None
        self._listing: ToolListing | None = None
        self._listing_lock = asyncio.Lock()
        self._session_lock = asyncio.Lock()

    async def get_tool_listing(self) -> ToolListing:
        """Return the cached tool list, fetching it if it is missing or has expired."""
        session = await self._ensure_session()
        # Wait outside the lock, so that concurrent callers share one failed connection attempt.
        await session.wait_for_client()
        async with self._listing_lock:
            now = asyncio.get_running_loop().time()
            if self._listing is None or self._listing.expiry_time < now:
                self._listing = ToolListing(await self.send_request(_list_all_tools))
            return self._listing

    async def send_request[T](self, operation: Callable[[Client], Awaitable[T]]) -> T:
        """Run `operation` on a connected client, retrying once if the session has expired."""
        session = await self._ensure_session()
        from mcp.shared.exceptions import SessionNotFoundError

        try:
            return await session.send_request(operation)
        except MCPError as error:
            # A restarted server rejects the request without executing it, so a retry is safe.
            if not isinstance(error.__cause__, SessionNotFoundError):
                raise
        session.request_close()
        return await (await self._ensure_session()).send_request(operation)

    async def aclose(self) -> None:
        """Close the current session, if there is one."""
        if self._session is not None:
            await self._session.aclose()

    async def _ensure_session(self) -> Session:
        async with self._session_lock:
            if self._session is None:
                # Importing the SDK would block the event loop for about a second.
                await asyncio.to_thread(import_extra, "mcp", "mcp")
            if self._session is None or self._session.is_closing:
                from .session import Session

                await self.aclose()
                self._session, self._listing = Session(self._config), None
            return self._session


async def _list_all_tools(client: Client) -> list[types.Tool]:
    tools, cursor = [], None
    for _ in range(MAX_PAGES):
        page = await client.list_tools(cursor=cursor)
        tools += page.tools
        if not (cursor := page.next_cursor):
            return tools
    raise ValueError(f"The `tools/list` response continues past {MAX_PAGES} pages.")
