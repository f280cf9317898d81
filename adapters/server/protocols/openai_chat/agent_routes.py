"""Handlers for `/v1/agents/NAME/KEY/…`."""

from aiohttp import web
from msgspec import Struct

from sennit.actors import Agent, Message, Reply
from sennit.runtime import IdReused, Ref

from ...errors import ApiError, InvalidValueError, UnsupportedParameterError
from ...http.requests import decode_json, read_body
from ...http.responses import create_json_response
from ...limits import Limits
from ...service import AgentService, validate_key
from .messages import WireContent, decode_content, encode_message
from .response import ChunkWriter, create_completion_response, stream_completion

_MESSAGE_ID_HEADER = "Idempotency-Key"


class _MessageBody(Struct, forbid_unknown_fields=True):
    content: WireContent
    stream: bool = False


class _DecisionBody(Struct, forbid_unknown_fields=True):
    approved: bool
    reason: str = ""


class AgentRoutes:
    """Translates between the routes of keyed agents and an `AgentService`."""

    def __init__(self, service: AgentService, limits: Limits) -> None:
        self._service = service
        self._limits = limits

    async def send_message(self, request: web.Request) -> web.StreamResponse:
        """Run one turn, and respond with its reply in the format of a chat completion."""
        body = decode_json(await read_body(request, self._limits.body), _MessageBody)
        message = Message("user", decode_content(body.content, "content"))
        if not (message.text.strip() or message.images):
            raise InvalidValueError("content", "`content` must contain text or an image.")
        name, agent = request.match_info["name"], self._get_agent(request)
        if (message_id := request.headers.get(_MESSAGE_ID_HEADER)) is not None:
            if not self._service.has_store:
                raise UnsupportedParameterError(_MESSAGE_ID_HEADER, "The header requires a store.")
            validate_key(_MESSAGE_ID_HEADER, message_id)

        async def generate_reply(writer: ChunkWriter | None = None) -> Reply:
            try:
                return await self._service.run_turn(
                    name,
                    agent,
                    message,
                    message_id=message_id,
                    on_text=None if writer is None else writer.send_text,
                    on_approval=None if writer is None else writer.send_approval,
                )
            except IdReused as error:
                raise ApiError(422, "id_reused", str(error), param=_MESSAGE_ID_HEADER) from None

        if not body.stream:
            return create_completion_response(name, await generate_reply())
        return await stream_completion(
            request,
            name,
            generate_reply,
            keep_alive_interval=self._limits.keep_alive,
            include_usage=True,
        )

    async def list_messages(self, request: web.Request) -> web.Response:
        """Respond with the agent's conversation."""
        messages = await self._get_agent(request).ask(Agent.messages)
        return create_json_response({"object": "list", "data": [*map(encode_message, messages)]})

    async def list_approvals(self, request: web.Request) -> web.Response:
        """Respond with the agent's pending approval requests."""
        approvals = await self._get_agent(request).ask(Agent.approvals)
        return create_json_response({"object": "list", "data": approvals})

    async def decide_approval(self, request: web.Request) -> web.Response:
        """Approve or deny the tool call whose approval ID is in the path."""
        decision = decode_json(await read_body(request, self._limits.body), _DecisionBody)
        agent, approval_id = self._get_agent(request), request.match_info["id"]
        if decision.approved:
            await agent.ask(Agent.approve, approval_id)
        else:
            await agent.ask(Agent.deny, approval_id, decision.reason)
        return create_json_response({"id": approval_id, "approved": decision.approved})

    def _get_agent(self, request: web.Request) -> Ref[Agent]:
        return self._service.get_agent(request.match_info["name"], request.match_info["key"])
