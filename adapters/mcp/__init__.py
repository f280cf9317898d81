"""The tools of a Model Context Protocol server, over stdio or streamable HTTP."""

from .server_config import MCPError
from .toolset import MCP

__all__ = ["MCP", "MCPError"]
