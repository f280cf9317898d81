"""Handlers for `/v1/models` and `/v1/chat/completions`."""

import time
from functools import partial

from aiohttp import web

from ...http.requests import read_body
from ...http.responses import create_json_response
from ...limits import Limits
from ...service import ModelService
from .request import decode_parameters
from .response import create_completion_response, stream_completion


class ModelRoutes:
    """Translates between the protocol's stateless routes and a `ModelService`."""

    def __init__(self, service: ModelService, limits: Limits) -> None:
        self._service = service
        self._limits = limits
        self._created_at = int(time.time())

    async def list_models(self, _: web.Request) -> web.Response:
        """Respond with every served model."""
        models = [self._encode_model(name) for name in self._service.models]
        return create_json_response({"object": "list", "data": models})

    async def get_model(self, request: web.Request) -> web.Response:
        """Respond with the model that the path names."""
        self._service.get_model(name := request.match_info["name"])
        return create_json_response(self._encode_model(name))

    async def create_completion(self, request: web.Request) -> web.StreamResponse:
        """Respond with a chat completion, or with a stream of completion chunks."""
        parameters = decode_parameters(await read_body(request, self._limits.body))
        model = self._service.get_model(parameters.model)
        model_request, forced_tool_name = parameters.build_request()
        generate_reply = partial(
            self._service.complete_request,
            model,
            model_request,
            forced_tool_name=forced_tool_name,
            allow_parallel_calls=parameters.parallel_tool_calls is not False,
        )
        if not parameters.stream:
            return create_completion_response(parameters.model, await generate_reply())
        stream_options = parameters.stream_options
        return await stream_completion(
            request,
            parameters.model,
            lambda writer: generate_reply(writer.send_text),
            keep_alive_interval=self._limits.keep_alive,
            include_usage=bool(stream_options and stream_options.include_usage),
        )

    def _encode_model(self, name: str) -> dict[str, object]:
        return {"id": name, "object": "model", "created": self._created_at, "owned_by": "sennit"}
