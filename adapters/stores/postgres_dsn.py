"""Translates a libpq connection string for asyncpg.

asyncpg sends each parameter that it does not know to the server as a setting, and the server
refuses the connection. So each of libpq's other parameters is emulated, ignored or refused here.
"""

import os
import re
import ssl
from dataclasses import dataclass, field
from urllib.parse import parse_qsl, urlencode

from sennit.runtime import StoreError

_DRIVER_PARAMETERS = {
    *("host", "port", "dbname", "database", "user", "password", "passfile", "service"),
    *("sslmode", "sslcert", "sslkey", "sslpassword", "sslrootcert", "sslcrl", "sslnegotiation"),
    *("ssl_min_protocol_version", "ssl_max_protocol_version", "krbsrvname", "gsslib"),
    *("target_session_attrs", "application_name", "options"),
}
_IGNORED_PARAMETERS = {
    # The store's `timeout` detects a dead connection.
    *("keepalives", "keepalives_idle", "keepalives_interval", "keepalives_count"),
    *("tcp_user_timeout", "client_encoding", "load_balance_hosts", "sslcompression", "sslsni"),
    *("gssdelegation", "min_protocol_version", "max_protocol_version", "sslkeylogfile"),
    # Hosted services add these for other clients.
    *("connection_limit", "pool_timeout", "supa"),
}
_RESTRICTED_PARAMETERS = {
    "gssencmode": ("disable", "prefer"),
    "sslcertmode": ("allow",),
    "replication": ("false", "off", "no", "0"),
    "channel_binding": ("disable", "prefer", "require"),
    "hostaddr": (),
    "require_auth": (),
    "requirepeer": (),
    "sslcrldir": (),
}
"""The supported values. Ignoring any other would weaken security or select another server."""
_KEYWORD_PAIR = re.compile(r"\s*(\w+)\s*=\s*(?:'((?:\\.|[^\\'])*)'|((?:\\.|[^\\\s])*))\s*")
_OPTION_SETTING = re.compile(r"(?<!\S)(?:-c\s*|--)([\w.-]+)=((?:\\.|[^\\\s])*)")


@dataclass(frozen=True)
class ConnectionOptions:
    """A parsed connection string.

    Attributes:
        url: A URL with only the parameters that asyncpg and connection poolers accept.
        settings: The server's run-time settings, such as `search_path`.
        connect_timeout: Seconds to wait for a new connection, if the string limits that.
        has_pooler: Whether the string declares a connection pooler.
        statement_cache_size: The number of cached statements, if the string sets that.
        requires_channel_binding: Whether `url` has `sslmode=verify-full` for that reason.
    """

    url: str = field(repr=False)
    settings: dict[str, str]
    connect_timeout: float | None
    has_pooler: bool
    statement_cache_size: int | None
    requires_channel_binding: bool


def parse_dsn(dsn: str) -> ConnectionOptions:
    """Parse a URL or a string of `keyword=value` pairs.

    Raises:
        ValueError: `dsn` is malformed. The message may quote part of the password.
        StoreError: `dsn` has a parameter that can be neither supported nor safely ignored.
    """
    base_url, parameters = _split_dsn(dsn)
    for name, supported_values in _RESTRICTED_PARAMETERS.items():
        if name in parameters and parameters[name] not in supported_values:
            raise StoreError(
                f"`dsn` has `{name}={parameters[name]}`, which asyncpg does not support. Remove it."
            )
    requires_channel_binding = parameters.get("channel_binding") == "require"
    _translate_tls_parameters(parameters, requires_channel_binding)
    connect_timeout = float(parameters.pop("connect_timeout", 0))
    has_pooler = parameters.pop("pgbouncer", "false") == "true"
    cache_size = parameters.pop("statement_cache_size", "")
    if name := parameters.pop("fallback_application_name", ""):
        parameters.setdefault("application_name", name)
    settings = _extract_option_settings(parameters)
    for name in parameters.keys() - _DRIVER_PARAMETERS:
        value = parameters.pop(name)
        if name not in _IGNORED_PARAMETERS and name not in _RESTRICTED_PARAMETERS:
            settings["search_path" if name == "schema" else name] = value
    return ConnectionOptions(
        f"{base_url}?{urlencode(parameters)}",
        settings,
        connect_timeout if connect_timeout > 0 else None,
        has_pooler,
        int(cache_size) if cache_size else None,
        requires_channel_binding,
    )


def _split_dsn(dsn: str) -> tuple[str, dict[str, str]]:
    if not _KEYWORD_PAIR.match(dsn):
        base_url, _, query = dsn.partition("?")
        return base_url or "postgresql://", dict(parse_qsl(query, strict_parsing=True))
    if _KEYWORD_PAIR.sub("", dsn):
        raise ValueError("`dsn` has a keyword without a value.")
    pairs = _KEYWORD_PAIR.findall(dsn)
    return "postgresql://", {name: _unescape_value(quoted or bare) for name, quoted, bare in pairs}


def _translate_tls_parameters(parameters: dict[str, str], requires_channel_binding: bool) -> None:
    for name in "ssl", "requiressl":
        if parameters.pop(name, "0") not in ("0", "false"):
            parameters.setdefault("sslmode", "require")
    if requires_channel_binding:
        # asyncpg has no channel binding. The certificate authenticates the server instead.
        parameters["sslmode"] = "verify-full"
        parameters.setdefault("sslrootcert", os.environ.get("PGSSLROOTCERT") or "system")
    if parameters.get("sslrootcert") == "system":
        if (path := ssl.get_default_verify_paths().cafile) is None:
            raise StoreError(
                "The system has no file of CA certificates. Set `sslrootcert` in `dsn` to one."
            )
        parameters.update(sslmode="verify-full", sslrootcert=path)


def _extract_option_settings(parameters: dict[str, str]) -> dict[str, str]:
    """Remove the settings from `options`. The rest, such as `endpoint=…`, is for a proxy."""
    options = parameters.pop("options", "")
    if remainder := _OPTION_SETTING.sub("", options).strip():
        parameters["options"] = remainder
    return {
        name.replace("-", "_"): _unescape_value(value)
        for name, value in _OPTION_SETTING.findall(options)
    }


def _unescape_value(value: str) -> str:
    return re.sub(r"\\(.)", r"\1", value)
