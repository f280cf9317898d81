"""Authentication of requests: by API key, or by loopback origin if there is no key."""

from collections.abc import Callable
from functools import lru_cache, partial
from hashlib import sha256
from hmac import compare_digest
from ipaddress import ip_address

from aiohttp import web
from yarl import URL

from sennit.runtime import SennitError

from ..errors import ApiError

API_KEY_VARIABLE = "SENNIT_API_KEY"
_PROXY_HEADERS = ("Forwarded", "X-Forwarded-For", "X-Real-IP")

type Authenticator = Callable[[web.Request], None]
"""Raises `ApiError` if the request is not authorized."""


def create_authenticator(api_key: str, *, behind_auth: bool) -> Authenticator | None:
    """Return the check for each request, or None if only a parent application authenticates."""
    if not api_key:
        return None if behind_auth else check_local_request
    if not (api_key.isascii() and api_key.isprintable()):
        raise SennitError(f"`api_key` or {API_KEY_VARIABLE} must be printable ASCII.")
    return partial(_check_api_key, _hash_key(api_key))


def check_local_request(request: web.Request) -> None:
    """Raise a 403 `ApiError` unless the client is on loopback and is not a web page or a proxy."""
    headers = request.headers
    if "Origin" in headers or headers.get("Sec-Fetch-Site", "none") != "none":
        reason = "was sent by a web page"
    elif not is_loopback(request.remote or "") or any(name in headers for name in _PROXY_HEADERS):
        reason = "was sent from a remote host"
    elif not _is_loopback_authority(headers.get("Host", "")):
        # With DNS rebinding, a web page's requests to this host are same-origin.
        reason = "has a `Host` header that is not loopback"
    else:
        return
    message = (
        f"This request {reason}, so it requires an API key. "
        f"Start the server with {API_KEY_VARIABLE}."
    )
    raise ApiError(403, "key_required", message)


@lru_cache(maxsize=64)
def is_loopback(host: str) -> bool:
    """Return whether `host` is `localhost` or a loopback IP address."""
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


@lru_cache(maxsize=64)
def _is_loopback_authority(authority: str) -> bool:
    try:
        return is_loopback(URL.build(scheme="http", authority=authority).host or "")
    except ValueError:
        return False


def _check_api_key(expected_digest: bytes, request: web.Request) -> None:
    scheme, _, key = request.headers.get("Authorization", "").partition(" ")
    if not (compare_digest(_hash_key(key.strip()), expected_digest) and scheme.lower() == "bearer"):
        message = "The API key is missing or invalid. Send it as `Authorization: Bearer KEY`."
        raise ApiError(401, "invalid_api_key", message)


def _hash_key(key: str) -> bytes:
    """Return a fixed-length digest, so that comparison time does not reveal the key's length."""
    return sha256(key.encode(errors="replace")).digest()
