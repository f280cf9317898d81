"""The connection settings of an MCP server, and the redaction of the secrets in them."""

import os
from collections.abc import Mapping, Sequence
from typing import Self
from urllib.parse import urlsplit

from msgspec import Struct

from sennit.runtime import SennitError
from sennit.runtime.lowlevel import stored_as

from ..util.redaction import list_query_secrets, redact_secrets


@stored_as("sennit.adapters.mcp.server:MCPError")
class MCPError(SennitError):
    """An MCP server is unreachable, or a request or tool call to it failed."""


@stored_as("sennit.adapters.mcp.server:Server")
class ServerConfig(Struct, frozen=True):
    """Hashable connection settings. Exactly one of `url` and `command` is non-empty."""

    url: str
    command: tuple[str, ...]
    headers: frozenset[tuple[str, str]]
    env: frozenset[tuple[str, str]]
    cwd: str | None
    timeout: float

    @classmethod
    def from_options(
        cls,
        server: str | Sequence[str | os.PathLike[str]],
        headers: Mapping[str, str],
        env: Mapping[str, str],
        cwd: str | os.PathLike[str] | None,
        timeout: float,
    ) -> Self:
        """Validate the arguments of `MCP`. Errors omit the values, which may contain secrets."""
        url, command = (server, ()) if isinstance(server, str) else ("", tuple(map(str, server)))
        if not command and not (url.startswith(("http://", "https://")) and urlsplit(url).hostname):
            raise ValueError(
                "`server` must be a URL that starts with http:// or https://, or a command as a "
                'list, such as ["python", "server.py"].'
            )
        if command and headers:
            raise ValueError("`headers` must be empty if `server` is a command; it requires a URL.")
        if url and (env or cwd):
            raise ValueError("`env` and `cwd` must be empty if `server` is a URL.")
        for name, value in (*headers.items(), *env.items()):
            if not isinstance(value, str):
                raise ValueError(f"The value of {name!r} must be text, got {type(value).__name__}.")
            if url and not f"{name}{value}".isprintable():
                raise ValueError(f"The header {name!r} must be text with no control characters.")
        directory = None if cwd is None else os.fspath(cwd)
        return cls(
            url, command, frozenset(headers.items()), frozenset(env.items()), directory, timeout
        )

    def get_cache_key_data(self) -> dict[str, object]:
        """Return the settings that affect replies. The keys and their order are stored data."""
        return {
            "url": self.url,
            "command": self.command,
            "headers": self.headers,
            "env": self.env,
            "cwd": self.cwd,
            "timeout": self.timeout,
        }

    def redact_text(self, text: str) -> str:
        """Mask the header, environment, argument and URL values that may be secrets in `text`."""
        url = urlsplit(self.url)
        values = [value for _, value in self.headers | self.env]
        values += [
            argument.split("=", 1)[-1]
            for argument in self.command[1:]
            if not os.path.exists(os.path.join(self.cwd or "", argument))
            and ("=" in argument or not argument.startswith("-"))
        ]
        return redact_secrets(text, (*values, *list_query_secrets(url.query), url.password or ""))

    def __repr__(self) -> str:
        # Include only the host or the file names: any other URL part or argument may be a secret.
        if self.url:
            return f"MCP server at {urlsplit(self.url).netloc.rpartition('@')[2]}"
        program, *arguments = self.command
        files = [path for path in arguments if os.path.isfile(os.path.join(self.cwd or "", path))]
        return f"MCP server `{' '.join(map(os.path.basename, [program, *files]))}`"
