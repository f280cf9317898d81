"""The interface between a wire protocol and the application that mounts it."""

from collections.abc import Callable, Sequence

from aiohttp import web
from aiohttp.typedefs import Handler
from msgspec import Struct

from ..errors import ApiError


class ApiProtocol(Struct, frozen=True, kw_only=True):
    """The routes and the error format of one wire protocol."""

    routes: Sequence[web.RouteDef]
    inference_handlers: Sequence[Handler]
    """The handlers in `routes` that call models. `Limits.runs` counts them separately."""
    encode_error: Callable[[ApiError], object]
    """Returns the JSON body of an error response."""
