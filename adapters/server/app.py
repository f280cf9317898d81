"""Assembly of the aiohttp application from its protocols, and binding it to a port."""

import os
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager

from aiohttp import web
from aiohttp.typedefs import Handler
from yarl import URL

from sennit.actors import ModelLike
from sennit.actors.models.model import as_model
from sennit.runtime import Runtime, SennitError

from ..config import Config, select_agent_classes
from .http.auth import (
    API_KEY_VARIABLE,
    Authenticator,
    check_local_request,
    create_authenticator,
    is_loopback,
)
from .http.errors import convert_exception
from .http.responses import create_json_response, send_error
from .http.tracker import RequestTracker
from .limits import Limits
from .protocols import openai_chat
from .protocols.base import ApiProtocol
from .service import AgentService, ModelService

_LOCAL_ONLY = web.AppKey("local_only", bool)
_LISTEN_BACKLOG = 4096


def make_app(
    served: Config | Mapping[str, ModelLike],
    *,
    api_key: str | None = None,
    behind_auth: bool = False,
    limits: Limits | None = None,
    runtime: Runtime | None = None,
) -> web.Application:
    """Create an application that serves models, pipelines and agents.

    Args:
        served: A configuration, or a mapping of names to models, pipelines and agent classes.
        api_key: The bearer token that clients must send. Defaults to `SENNIT_API_KEY`. If neither
            is set, only loopback clients that are not web pages are accepted.
        behind_auth: Whether a parent application authenticates every request.
        limits: Resource limits. Defaults to `Limits()`.
        runtime: The runtime for requests and keyed agents. Defaults to the current runtime.

    Returns:
        An aiohttp application, to run with `listen` or to mount with `add_subapp`.

    Raises:
        SennitError: The API key is not printable ASCII.
        TypeError: A value in `served` is not a model, a pipeline or an agent class.
    """
    sources: Mapping[str, ModelLike] = (
        {**served.models, **served.agents} if isinstance(served, Config) else served
    )
    limits = limits or Limits()
    api_key = (os.environ.get(API_KEY_VARIABLE, "") if api_key is None else api_key).strip()
    authenticate_request = create_authenticator(api_key, behind_auth=behind_auth)
    models = ModelService({name: as_model(source) for name, source in sources.items()}, runtime)
    agents = AgentService(select_agent_classes(sources), limits, runtime)
    tracker = RequestTracker(limits)

    protocols = [openai_chat.create_protocol(models, agents, limits)]
    app = _mount_protocols(protocols, tracker, authenticate_request)
    app[_LOCAL_ONLY] = authenticate_request is check_local_request
    app.on_shutdown.append(lambda _: tracker.drain_requests(agents.stop_resumable_turns))
    return app


@asynccontextmanager
async def listen(
    app: web.Application, host: str = "127.0.0.1", port: int = 0
) -> AsyncIterator[str]:
    """Serve `app` until the `async with` block exits, and then drain its requests.

    Args:
        app: The application to serve.
        host: The address to bind.
        port: The port to bind. 0 selects a free port.

    Yields:
        The server's base URL, such as `http://127.0.0.1:8000`.

    Raises:
        SennitError: Binding failed, or `host` is not loopback and `app` has no authentication.
    """
    if app.get(_LOCAL_ONLY) and not is_loopback(host):
        raise SennitError(
            f"`host` must be a loopback address when no API key is set, got {host!r}. "
            f"Set {API_KEY_VARIABLE} to a secret that clients must send, or listen on 127.0.0.1."
        )
    # The application drains its requests in `on_shutdown`, so `shutdown_timeout` can be short.
    runner = web.AppRunner(app, handler_cancellation=True, access_log=None, shutdown_timeout=0.5)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, host, port, backlog=_LISTEN_BACKLOG).start()
        except OSError as error:
            raise SennitError(f"Cannot listen on {host}, port {port}: {error.strerror}.") from None
        bound_host, bound_port, *_ = runner.addresses[0]
        yield str(URL.build(scheme="http", host=bound_host, port=bound_port))
    finally:
        await runner.cleanup()


def _mount_protocols(
    protocols: Sequence[ApiProtocol],
    tracker: RequestTracker,
    authenticate_request: Authenticator | None,
) -> web.Application:
    """Create the application. `protocols[0]` encodes errors of routes that have no protocol."""
    handler_protocols = {
        route.handler: protocol for protocol in protocols for route in protocol.routes
    }
    inference_handlers = {
        handler for protocol in protocols for handler in protocol.inference_handlers
    }

    async def get_health(_: web.Request) -> web.Response:
        tracker.check_not_draining()
        return create_json_response({"status": "ok"})

    @web.middleware
    async def admit_request(request: web.Request, handler: Handler) -> web.StreamResponse:
        route_handler = request.match_info.handler
        try:
            if route_handler is get_health:
                return await handler(request)
            if authenticate_request is not None:
                authenticate_request(request)
            is_inference = route_handler in inference_handlers
            return await tracker.run_request(request, handler, is_inference=is_inference)
        except Exception as exception:
            error = convert_exception(exception, request)
            protocol = handler_protocols.get(route_handler, protocols[0])
            return await send_error(request, error, protocol.encode_error(error))

    app = web.Application(middlewares=[admit_request])
    app.router.add_get("/health", get_health)
    for protocol in protocols:
        app.add_routes(protocol.routes)
    return app
