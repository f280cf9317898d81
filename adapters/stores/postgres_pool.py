"""Opens a connection pool to a PostgreSQL server, or to a pooler such as PgBouncer."""

import asyncio
import ssl
from math import ceil
from typing import TYPE_CHECKING, Any

from sennit.runtime import StoreError

from ..util.extras import import_extra
from .postgres_dsn import ConnectionOptions, parse_dsn

if TYPE_CHECKING:
    import asyncpg

_STATEMENT_CACHE_SIZE = 100
_MAX_SERVER_TIMEOUT = 2_000_000
"""Seconds. The server's timeouts are 32-bit numbers of milliseconds."""


async def open_pool(dsn: str, size: int, timeout: float) -> tuple[asyncpg.Pool[Any], str]:
    """Return a pool, and the SQL that applies the settings of `dsn` to a transaction.

    A pooler may run each transaction in a different session. So behind one, statements are not
    cached by default, and settings are local to the transaction.

    Raises:
        StoreError: `dsn` is not valid, or the server is unreachable.
    """
    driver = import_extra("asyncpg", "postgres")
    try:
        options = parse_dsn(dsn)
        connect_timeout = min(options.connect_timeout or timeout, timeout)
        has_pooler = await _detect_pooler(driver, options, connect_timeout)
    except ValueError as error:
        if str(error).startswith(("`ssl", "root certificate")):
            raise StoreError(f"`dsn` is not valid: {error}") from None
        raise StoreError(  # Any other message may quote part of the password.
            "`dsn` is not valid. It must have the form "
            "postgresql://user:password@host/database, with special characters percent-encoded."
        ) from None
    settings = _make_timeout_settings(timeout) | options.settings
    cache_size = options.statement_cache_size
    if cache_size is None:
        cache_size = 0 if has_pooler else _STATEMENT_CACHE_SIZE
    pool = await driver.create_pool(
        options.url,
        min_size=0,
        max_size=size,
        timeout=connect_timeout,
        reset=_skip_reset,
        statement_cache_size=cache_size,
        server_settings=None if has_pooler else settings,
    )
    return pool, _format_local_settings(settings) if has_pooler else ""


def describe_error(error: Exception) -> str:
    """Return the message of a driver's error. That of a `TimeoutError` is empty."""
    return str(error) or type(error).__name__


async def _detect_pooler(driver: Any, options: ConnectionOptions, timeout: float) -> bool:
    """Connect once. A pooler reports a process ID of its own, not that of the backend."""
    try:
        async with asyncio.timeout(timeout):
            connection = await driver.connect(options.url, timeout=timeout)
            try:
                query = f"SELECT WHERE pg_backend_pid() = {connection.get_server_pid()}"
                return options.has_pooler or await connection.execute(query) == "SELECT 0"
            finally:
                connection.terminate()
    except Exception as error:
        is_certificate_error = isinstance(error, ssl.SSLCertVerificationError)
        if isinstance(error, ValueError) and not is_certificate_error:
            raise
        message = f"PostgreSQL failed: {describe_error(error)}"
        if is_certificate_error and options.requires_channel_binding:
            message += (
                ". `channel_binding=require` implies `sslmode=verify-full`, since asyncpg has no "
                "channel binding. Set `sslrootcert` to the certificate of the server's CA."
            )
        raise StoreError(message) from error


def _make_timeout_settings(timeout: float) -> dict[str, str]:
    """The session of a client that has disappeared must neither keep locks nor wait for them."""
    milliseconds = min(timeout, _MAX_SERVER_TIMEOUT) * 1000
    return {
        "idle_in_transaction_session_timeout": str(ceil(milliseconds / 2)),
        # Longer than `timeout`, so that the client reports its own error first.
        "lock_timeout": str(ceil(milliseconds) + 1000),
    }


def _format_local_settings(settings: dict[str, str]) -> str:
    # A default would take effect only in the next transaction.
    aliases = {"default_transaction_read_only": "transaction_read_only"}
    return "; SELECT " + ", ".join(
        f"set_config({_quote_text(aliases.get(name, name))}, {_quote_text(value)}, true)"
        for name, value in settings.items()
    )


def _quote_text(text: str) -> str:
    return "E'" + text.replace("\\", "\\\\").replace("'", "''") + "'"


async def _skip_reset(_connection: object) -> None:
    """Save the pool's reset query, since no transaction changes its session."""
