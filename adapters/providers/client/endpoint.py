"""What calls reuse: an adapter's resolved configuration, and a runtime's per-account state."""

import asyncio
import hashlib
import os
import ssl
from functools import lru_cache

import aiohttp
from multidict import CIMultiDict
from yarl import URL

from sennit.actors.errors import Unavailable
from sennit.runtime import Runtime

from ..catalog.credentials import ServerAddress
from ..protocols.base import RequestEncoder
from ..protocols.quirks import Quirks
from ..transport.http import PreparedRequest
from ..transport.rate_limiter import RateLimiterRegistry, RateLimits
from ..transport.timeouts import Watchdog
from .prompt_cache import BYTES_PER_TOKEN, PromptCacheTracker

_CA_BUNDLE_VARIABLES = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")


class ResolvedProviderConfig:
    """The values that are identical for every call of one adapter, computed once."""

    def __init__(
        self,
        address: ServerAddress,
        encoder: RequestEncoder,
        headers: dict[str, str],
        limits: RateLimits,
        *,
        timeout: float,
        retries: int,
        cache: bool | None,
    ) -> None:
        self.address = address
        self.encoder = encoder
        self.timeout = timeout
        self.retries = retries
        self.limits = None if limits == RateLimits() else limits
        use_cache = encoder.cache_by_default if cache is None else cache
        self.min_cache_size = encoder.min_cache_tokens * BYTES_PER_TOKEN if use_cache else None
        """The size in bytes of the shortest cacheable prefix, or None if caching is disabled."""
        self.header_secrets = list(headers.values())

        all_headers = CIMultiDict({"Content-Type": "application/json"})
        all_headers.update(encoder.build_headers(address))
        all_headers.update(headers)
        base_url, proxy_url = address.base_url, address.proxy_url
        self.non_streaming_request, self.streaming_request = (
            PreparedRequest(_join_url(base_url, encoder.get_path(stream)), all_headers, proxy_url)
            for stream in (False, True)
        )

        account = f"{str(base_url).rstrip('/')} {address.api_key}"
        self.endpoint_key = base_url.scheme == "https", hashlib.sha256(account.encode()).hexdigest()
        """The arguments of `Endpoint`. The account ID is a hash, to keep the API key out of it."""


class Endpoint:
    """The connections, limiter and learned state of one runtime for one base URL and API key."""

    def __init__(self, use_tls: bool, account_id: str) -> None:
        self.loop = loop = asyncio.get_running_loop()
        self.limiter = Runtime.current().resource(RateLimiterRegistry)[account_id]
        self.prompt_cache = PromptCacheTracker(loop)
        self.learned_quirks: dict[str, Quirks] = {}
        """Keyed by `RequestEncoder.origin`."""
        self.watchdog = Watchdog(loop)
        self.connector = aiohttp.TCPConnector(limit=0, ssl=_get_ssl_option() if use_tls else True)

    async def aclose(self) -> None:
        """Stop the watchdog and close all connections."""
        self.watchdog.timer.cancel()
        await self.connector.close()


def _join_url(base_url: URL, path: str) -> URL:
    path, _, query = path.partition("?")
    full_path = f"{base_url.path.rstrip('/')}/{path}"
    return base_url.with_path(full_path, keep_query=True).update_query(query)


def _get_ssl_option() -> ssl.SSLContext | bool:
    """Return a context for the environment's CA certificates, or True for aiohttp's default."""
    ca_file = next(filter(None, map(os.environ.get, _CA_BUNDLE_VARIABLES)), None)
    ca_directory = os.environ.get("SSL_CERT_DIR") or None
    try:
        return _create_ssl_context(ca_file, ca_directory) if ca_file or ca_directory else True
    except OSError as error:
        variables = ", ".join(_CA_BUNDLE_VARIABLES)
        raise Unavailable(
            f"Cannot read CA certificates from {ca_file} ({error}). Check {variables}."
        ) from None


@lru_cache(maxsize=4)
def _create_ssl_context(ca_file: str | None, ca_directory: str | None) -> ssl.SSLContext:
    return ssl.create_default_context(cafile=ca_file, capath=ca_directory)
