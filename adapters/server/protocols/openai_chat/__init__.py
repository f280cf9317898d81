"""OpenAI's Chat Completions protocol, and the routes of keyed agents, which use its formats."""

from aiohttp import web

from ...limits import Limits
from ...service import AgentService, ModelService
from ..base import ApiProtocol
from .agent_routes import AgentRoutes
from .response import encode_error
from .routes import ModelRoutes

_AGENT_PATH = "/v1/agents/{name}/{key:[^/]+}"


def create_protocol(models: ModelService, agents: AgentService, limits: Limits) -> ApiProtocol:
    """Return the protocol's routes, bound to `models` and `agents`."""
    model_routes, agent_routes = ModelRoutes(models, limits), AgentRoutes(agents, limits)
    return ApiProtocol(
        routes=[
            web.get("/v1/models", model_routes.list_models),
            web.get("/v1/models/{name:.+}", model_routes.get_model),
            web.post("/v1/chat/completions", model_routes.create_completion),
            web.post(f"{_AGENT_PATH}/messages", agent_routes.send_message),
            web.get(f"{_AGENT_PATH}/messages", agent_routes.list_messages),
            web.get(f"{_AGENT_PATH}/approvals", agent_routes.list_approvals),
            web.post(f"{_AGENT_PATH}/approvals/{{id}}", agent_routes.decide_approval),
        ],
        inference_handlers=[model_routes.create_completion, agent_routes.send_message],
        encode_error=encode_error,
    )
