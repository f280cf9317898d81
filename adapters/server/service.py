"""The server's operations on models and keyed agents, independent of HTTP and of any protocol."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from secrets import token_hex

import msgspec
from msgspec.structs import replace

from sennit.actors import (
    Agent,
    Approval,
    ApprovalRequested,
    InvalidOutput,
    L,
    Message,
    Model,
    NoOutput,
    Refused,
    Reply,
    Request,
    TextSink,
    ToolCall,
    Truncated,
    call,
)
from sennit.actors.models.output_schema import to_json
from sennit.runtime import Event, Ref, Runtime

from .errors import ApiError, InvalidValueError
from .limits import KeyedConcurrencyLimit, Limits

MAX_KEY_LENGTH = 256

type ApprovalSink = Callable[[Approval], Awaitable[None]]


class ModelService:
    """Runs stateless completions: each request is a separate conversation."""

    def __init__(self, models: Mapping[str, Model], runtime: Runtime | None) -> None:
        self.models = models
        self._runtime = runtime

    def get_model(self, name: str) -> Model:
        """Return the model served as `name`, or raise a 404 `ApiError`."""
        if name not in self.models:
            message = f"There is no model {name[:100]!r}. Choose from: {', '.join(self.models)}."
            raise ApiError(404, "model_not_found", message, param="model")
        return self.models[name]

    async def complete_request(
        self,
        model: Model,
        request: Request,
        on_text: TextSink | None = None,
        *,
        forced_tool_name: str | None = None,
        allow_parallel_calls: bool = True,
    ) -> Reply:
        """Call `model` and return its reply, which has text or a tool call.

        Args:
            model: The model to call.
            request: The request to send to `model`.
            on_text: Receives text deltas. It is not called if `forced_tool_name` is set.
            forced_tool_name: The tool whose parameter schema is `request.output`. The structured
                output is returned as the arguments of a call to this tool.
            allow_parallel_calls: If false, only the first tool call is returned.
        """
        if forced_tool_name:
            on_text = None
        reply = await L.run(partial(call, model, request, on_text), runtime=self._runtime)
        if request.output is not None and reply.stop == "end" and reply.text:
            reply = _validate_json_reply(reply, was_streamed=on_text is not None)
        if forced_tool_name and reply.text and reply.stop != "refusal":
            reply = _convert_to_tool_call(reply, forced_tool_name)
        elif not allow_parallel_calls:
            message = replace(reply.message, tool_calls=reply.message.tool_calls[:1])
            reply = replace(reply, message=message)
        return _require_output(reply)


class AgentService:
    """Runs the turns of keyed agents, which keep their conversations between requests."""

    def __init__(
        self, agent_classes: Mapping[str, type[Agent]], limits: Limits, runtime: Runtime | None
    ) -> None:
        self._agent_classes = agent_classes
        self._runtime = runtime
        self._turn_limit = KeyedConcurrencyLimit(limits.turns_per_key, "This agent")
        self._max_in_memory_agents = limits.unstored_keys
        self._in_memory_agents: set[Ref[Agent]] = set()
        self._resumable_agents: set[Ref[Agent]] = set()

    @property
    def has_store(self) -> bool:
        """Whether the runtime has a store, which message IDs require."""
        return (self._runtime or Runtime.current()).store is not None

    def get_agent(self, name: str, key: str) -> Ref[Agent]:
        """Return the agent with `key` of the class served as `name`, or raise `ApiError`."""
        if name not in self._agent_classes:
            names = ", ".join(self._agent_classes)
            choices = f" Choose from: {names}." if names else ""
            raise ApiError(404, "agent_not_found", f"There is no agent {name[:100]!r}.{choices}")
        validate_key("key", key)
        runtime = self._runtime or Runtime.current()
        agent = runtime.get(self._agent_classes[name], key)
        if runtime.store is None and agent not in self._in_memory_agents:
            if len(self._in_memory_agents) >= (limit := self._max_in_memory_agents):
                message = f"The server has no store and is at its limit of {limit:,} keyed agents."
                raise ApiError(429, "too_many_agents", message)
            self._in_memory_agents.add(agent)
        return agent

    async def run_turn(
        self,
        name: str,
        agent: Ref[Agent],
        message: Message,
        *,
        message_id: str | None = None,
        on_text: TextSink | None = None,
        on_approval: ApprovalSink | None = None,
    ) -> Reply:
        """Send `message` to `agent`, and return its non-empty reply with the turn's usage.

        Args:
            name: The name under which the agent's class is served.
            agent: The result of `get_agent`.
            message: The user message.
            message_id: Makes the turn idempotent and resumable. It requires a store.
            on_text: Receives text deltas.
            on_approval: Receives each approval request of the turn.
        """

        def forward_approval(event: Event) -> Awaitable[None] | None:
            if on_approval is not None and isinstance(event, ApprovalRequested):
                return on_approval(event.approval)
            return None

        if message_id is not None:
            agent = agent.with_id(message_id)
        self._turn_limit.acquire_slot(limit_key := (name, agent.key))
        if message_id is not None:
            self._resumable_agents.add(agent)
        try:
            reply = await L.run(
                partial(_send_message, agent, message, on_text),
                on_event=None if on_approval is None else forward_approval,
                runtime=self._runtime,
            )
        finally:
            self._turn_limit.release_slot(limit_key)
            self._resumable_agents.discard(agent)
        return _require_output(reply)

    async def stop_resumable_turns(self) -> None:
        """Stop the agents whose active turns have message IDs.

        A stopped turn resumes after a restart, whereas a cancelled turn does not.
        """
        await asyncio.gather(*(agent.stop(0) for agent in self._resumable_agents))


def validate_key(param: str, value: str) -> None:
    """Raise `InvalidValueError` for `param` unless `value` is a valid agent key or message ID."""
    if not (0 < len(value) <= MAX_KEY_LENGTH and value.isprintable()):
        raise InvalidValueError(
            param, f"`{param}` must be 1 to {MAX_KEY_LENGTH} printable characters."
        )


async def _send_message(agent: Ref[Agent], message: Message, on_text: TextSink | None) -> Reply:
    result: object
    if on_text is None:
        result = await agent.ask(Agent.chat, message.text, *message.images)
    else:
        async with agent.stream(Agent.chat, message.text, *message.images) as stream:
            async for delta in stream:
                await on_text(delta)
            result = await stream.result()
    text = result if isinstance(result, str) else to_json(result)
    return Reply(Message("assistant", text), await L.usage())


def _validate_json_reply(reply: Reply, *, was_streamed: bool) -> Reply:
    """Require a JSON object, because some providers accept a schema without enforcing it."""
    text = reply.text
    if not was_streamed and text.lstrip().startswith("```"):
        text = text.strip().strip("`").removeprefix("json").strip()
    try:
        msgspec.json.decode(text, type=dict[str, msgspec.Raw])
    except (msgspec.DecodeError, RecursionError) as error:
        raise InvalidOutput(f"The reply is not a JSON object: {error}") from None
    return replace(reply, message=Message("assistant", text))


def _convert_to_tool_call(reply: Reply, tool_name: str) -> Reply:
    tool_call = ToolCall(f"call_{token_hex(12)}", tool_name, reply.text)
    stop_reason = "tool" if reply.stop == "end" else reply.stop
    return replace(reply, message=Message("assistant", "", (tool_call,)), stop=stop_reason)


def _require_output(reply: Reply) -> Reply:
    if reply.text or reply.message.tool_calls:
        return reply
    error_type = {"refusal": Refused, "length": Truncated}.get(reply.stop, NoOutput)
    raise error_type(f"The reply is empty, with stop reason {reply.stop!r}.", usage=reply.usage)
