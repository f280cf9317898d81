"""An agent class as a model, or as another agent's tool. Each use creates a new agent."""

import inspect
import re
from collections.abc import Callable
from typing import Any, override

from sennit.runtime import Actor
from sennit.runtime.lowlevel import get_current_turn, internal_method, require_current_turn

from .. import runes as L
from ..content.messages import Message
from ..errors import BadRequest, ModelError
from ..models.model import Model, Reply, Request, TextSink
from ..models.output_schema import to_json
from ..strands.state import AgentTransaction
from ..strands.strand import Strand
from ..tools.tool import Tool, ToolOptions, create_function_tool
from .definition import AgentDefinition, cache_per_class
from .session import get_session, resolve_result


class AgentModel(Model):
    """Answers with the agent's `chat`, given its own system prompt and the request's messages."""

    composite = True

    def __init__(self, cls: type[AgentDefinition]) -> None:
        self.cls = cls
        self.name = cls.__name__

    def get_cache_key_data(self) -> dict[str, object]:
        """Return the settings that affect replies. The keys and their order are stored data."""
        return {"cls": self.cls}

    @override
    async def complete(self, request: Request, on_text: TextSink | None = None) -> Reply:
        if request.tools:
            raise BadRequest(
                f"The agent {self.name} uses its own `tools`, and cannot call its caller's."
            )
        approver = _find_approver()

        async def generate_reply() -> Reply:
            try:
                text, is_truncated = await _ask_new_agent(
                    self.cls, approver, answer_request, request, on_text
                )
            except ModelError as error:
                error.usage = await L.usage()
                raise
            message, usage = Message("assistant", text), await L.usage()
            return Reply(message, usage, "length" if is_truncated else "end", capped=is_truncated)

        return await L.run(generate_reply)


@internal_method
async def answer_request(agent: AgentDefinition, request: Request) -> tuple[str, bool]:
    """Run one turn as a model. Return the reply, and whether `max_tokens` truncated it."""
    state, conversation = agent.__sennit_state__, request.conversation
    state.output = request.output
    state.temp = state.temp if request.temp is None else request.temp
    state.max_tokens = request.max_tokens or state.max_tokens
    if not conversation.length or conversation.last.role != "user":
        state.conversation = state.conversation.extend(conversation.messages())
        return await L.assistant(), state.is_truncated
    state.conversation = state.conversation.extend(conversation.before.messages())
    reply = await resolve_result(agent.chat(conversation.last.text, *conversation.last.images))
    return reply if isinstance(reply, str) else to_json(reply), state.is_truncated


@cache_per_class
def get_agent_tool(cls: type[AgentDefinition]) -> Tool:
    """Return the tool that sends a task to a new agent of this class."""

    async def ask_agent(task: str) -> Any:
        return await _ask_new_agent(cls, _find_approver(), cls.chat, task, None)

    ask_agent.__qualname__ = "agent_tool.<locals>.ask"  # Evaluation cache keys hash this name.
    ask_agent.__doc__ = (
        f"{inspect.cleandoc(cls.__doc__ or f'Hand a task to the {cls.__name__} agent.')}\n\n"
        "Args:\n    task: What to do, in full. The agent cannot see this conversation."
    )
    name = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", cls.__name__).lower()
    # It can run again after a crash, because its own model calls and tools are in the journal.
    return create_function_tool(ask_agent, ToolOptions(name, idempotent=True))


def _find_approver() -> AgentTransaction | None:
    turn = get_current_turn()
    if turn is None or not isinstance(strand := turn.actor, Strand):
        return None
    transaction = strand.__sennit_state__.transaction
    return None if transaction is None else transaction.approver


async def _ask_new_agent(
    cls: type[AgentDefinition],
    approver: AgentTransaction | None,
    method: Callable[..., Any],
    argument: object,
    on_text: TextSink | None,
) -> Any:
    """Spawn the agent as a child of the current strand, which ends with this call."""
    strand: Actor = require_current_turn().actor
    agent = await strand.runtime.create_instance(cls)
    get_session(agent).transaction.approver = approver
    ref = await Actor.spawn(strand, lambda: agent)
    if on_text is None:
        return await ref.ask(method, argument)
    async with ref.stream(method, argument) as stream:
        async for text in stream:
            await on_text(text)
        return await stream.result()
