"""Resolution of the base URL, API key and proxy from adapter options and the environment."""

import os
import re
import urllib.request
from collections.abc import Iterable

from msgspec import Struct
from yarl import URL

from sennit.actors.errors import AuthError, BadRequest

from ...util.redaction import list_query_secrets, redact_secrets
from .servers import AZURE, SERVERS, UNKNOWN, Server

_VARIABLE_NAME_PATTERN = re.compile(r"[A-Z][A-Z0-9]{0,15}(_[A-Z0-9]{1,16})*")


class ServerAddress(Struct, frozen=True):
    """The destination and credentials of an adapter's requests. Its repr contains no secret."""

    server: Server
    base_url: URL
    api_key: str
    proxy_url: URL | None

    @property
    def is_hosted(self) -> bool:
        """Whether `base_url` is the official URL of a hosted provider, where list prices apply."""
        return not self.server.is_local and _is_same_origin(self.base_url, self.server.url)

    def redact_credentials(self, text: str, extra_secrets: Iterable[str]) -> str:
        """Mask the API key, URL passwords, query secrets and `extra_secrets` in `text`."""
        # aiohttp includes complete URLs in its error messages.
        urls = [self.base_url] if self.proxy_url is None else [self.base_url, self.proxy_url]
        for password in filter(None, (url.raw_password for url in urls)):
            text = text.replace(f":{password}@", ":***@")
        query_secrets = list_query_secrets(self.base_url.raw_query_string)
        return redact_secrets(text, (self.api_key, *query_secrets, *extra_secrets))

    def __repr__(self) -> str:
        # The HTTP server matches this format to remove upstream URLs from its responses.
        proxy = f" (through {redact_url(self.proxy_url)})" if self.proxy_url else ""
        return redact_url(self.base_url) + proxy


def redact_url(url: URL) -> str:
    """Format `url` without its user information and query, which can contain secrets."""
    return str(url.with_user(None).with_query(None))


def parse_url(text: str, setting_name: str) -> URL:
    """Parse an absolute HTTP(S) URL. The `ValueError` omits `text`, which can contain a secret."""
    try:
        url = URL(text.strip())
    except ValueError:
        url = URL()
    if url.scheme not in ("http", "https") or not url.host:
        raise ValueError(f"`{setting_name}` must be an absolute http:// or https:// URL.")
    return url


def resolve_address(
    server: Server, base_url: URL | None, api_key: str | None, api_key_env: str | None
) -> ServerAddress:
    """Combine an adapter's options with the environment and the defaults of `server`.

    Raises:
        BadRequest: The base URL is missing, or a URL in the environment is invalid.
        AuthError: The API key is malformed, or the variable `api_key_env` is not set.
    """
    try:
        environment_url = _read_environment_url(server)
        base_url = base_url or environment_url or URL(server.url)
        if not base_url:
            raise ValueError(
                f"Server {server.name!r} has no default URL. "
                f"Set {server.url_variable}, or pass base_url."
            )
        proxy_url = _find_proxy_url(base_url)
    except ValueError as error:
        raise BadRequest(str(error)) from None

    # An API key from the environment is sent only to its provider's default URL, or to the URL
    # in that provider's environment variable.
    key_owner = server
    if not (_is_same_origin(base_url, server.url) or _is_same_origin(base_url, environment_url)):
        key_owner = _find_hosted_server(base_url)
    if api_key is None:
        variables = (api_key_env,) if api_key_env else key_owner.key_variables
        api_key = next(filter(None, map(os.environ.get, variables)), "")
    api_key = api_key.strip()
    if not (api_key.isascii() and api_key.isprintable()):
        raise AuthError(f"The API key for {redact_url(base_url)} must be printable ASCII.")
    if api_key_env and not api_key:
        # A value that does not resemble a variable name may be an API key, so it is not echoed.
        is_variable_name = _VARIABLE_NAME_PATTERN.fullmatch(api_key_env)
        variable = api_key_env if is_variable_name else "the variable named by api_key_env"
        raise AuthError(f"The API key for {redact_url(base_url)} is missing. Set {variable}.")
    return ServerAddress(
        server if key_owner is UNKNOWN else key_owner, base_url, api_key, proxy_url
    )


def _read_environment_url(server: Server) -> URL | None:
    if not (text := os.environ.get(server.url_variable)):
        return None
    url = parse_url(text, server.url_variable)
    return url / "openai/v1" if server is AZURE and url.path == "/" else url


def _find_hosted_server(url: URL) -> Server:
    for server in SERVERS.values():
        if not server.is_local and _is_same_origin(url, server.url):
            return server
    return UNKNOWN


def _is_same_origin(url: URL, other: URL | str | None) -> bool:
    other = URL(other or "")
    return (url.scheme, url.host, url.port) == (other.scheme, other.host, other.port)


def _find_proxy_url(url: URL) -> URL | None:
    # aiohttp's `trust_env` would repeat this lookup in a thread for every request.
    proxies = urllib.request.getproxies()
    scheme = url.scheme if proxies.get(url.scheme) else "all"
    proxy = proxies.get(scheme)
    if not proxy or urllib.request.proxy_bypass(f"{url.host}:{url.port}"):
        return None
    return parse_url(proxy if "://" in proxy else f"http://{proxy}", f"{scheme.upper()}_PROXY")
