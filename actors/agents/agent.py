"""The class that users subclass to write an agent."""

from contextvars import ContextVar
from functools import partial
from typing import TYPE_CHECKING, Any, Self, override

from sennit.runtime import Ref, interleaved
from sennit.runtime.lowlevel import DurableCell, require_current_turn

from .. import runes as L
from ..awaitables import Rune
from ..content.conversation import EMPTY_CONVERSATION
from ..content.messages import Image, Message
from ..errors import StrandError
from ..middleware.approval import Approval, decode_approvals, send_decision
from ..models.model import Model
from ..runes.conversation import create_message
from ..tools.tool import Tool
from .definition import AgentDefinition, copy_state
from .delegation import AgentModel, get_agent_tool
from .persistence import AgentPersistence
from .session import AGENT_INTERCEPTORS, AgentSession, load_fork_snapshot


class Agent(AgentDefinition):
    """A conversation that handles many messages. A failed turn is rolled back.

    Every method is a message and may use runes. A method marked `@tool` is offered to the model.

    Attributes:
        model: The default model: an adapter, a `Pipeline` or an `Agent` class.
        system: The system prompt. It is read once, at the start.
        state: The agent's data. Declare its type, or assign an initial value to be copied.
        tools: Tools in addition to the `@tool` methods: functions, agent classes and toolsets.
        memory: A policy for long conversations, such as `Window` or `Summarize`.
        temp: The default sampling temperature.
        max_tokens: The default maximum number of output tokens.
        max_steps: The default maximum number of rounds of tool calls.
        state_version: The version of the state's format. Raise it together with `migrate`.
        stored_name: The name by which a store identifies the class, if not its own.
        context_variables: The `ContextVar`s whose values are stored with each durable message.
    """

    __sennit_interceptors__ = AGENT_INTERCEPTORS
    __sennit_persistence__ = AgentPersistence
    __sennit_session__: AgentSession

    if TYPE_CHECKING:
        state: Any
    else:
        state = property(
            lambda self: self.__sennit_session__.transaction.state,
            lambda self, value: setattr(self.__sennit_session__.transaction, "state", value),
        )

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "state" in vars(cls):
            # As a class attribute, one value would be shared by every instance.
            cls.__sennit_default_state__ = vars(cls)["state"]
            del cls.state
        if isinstance(cls.memory, type):
            raise TypeError(
                f"`{cls.__name__}.memory` must be a policy such as `Window(messages=40)`, "
                f"got the class {cls.memory.__name__}."
            )
        variables = cls.context_variables
        if not (
            isinstance(variables, tuple | list)
            and all(isinstance(variable, ContextVar) for variable in variables)
            and len({variable.name for variable in variables}) == len(variables)
        ):
            raise TypeError(
                f"`{cls.__name__}.context_variables` must be a tuple of ContextVars with distinct "
                f"names, got {variables!r}."
            )

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        """Create the session here, so that a subclass's `__init__` need not call `super()`."""
        agent = super().__new__(cls)
        session = agent.__sennit_session__ = AgentSession(agent, args, kwargs)
        agent.__sennit_state__ = session.transaction.strand_state
        return agent

    def __init__(self) -> None:
        pass

    @override
    def __sennit_restart__(self, previous: Self) -> None:
        if not isinstance(self.ref, DurableCell):  # A stored agent loads its record instead.
            self.__sennit_state__.agent_meter = previous.__sennit_state__.agent_meter
            self.__sennit_session__.inherit_from(previous.__sennit_session__)

    async def chat(self, text: str, *images: Image) -> str:
        """Append a user message, and generate the reply.

        Args:
            text: The message's text.
            *images: Images that follow the text.

        Returns:
            The reply's text.

        Raises:
            ModelError: The model gave no usable reply.
            BudgetExceeded: A call could cost more than a budget has left.
        """
        await L.user(text, *images)
        return await L.assistant()

    async def messages(self) -> list[Message]:
        """Read the conversation. This queues behind other turns, unless they wait for approval.

        Returns:
            All the messages, including the system prompt.
        """
        return self.__sennit_state__.conversation.messages()

    async def clear(self) -> None:
        """Delete all messages but the system prompt and those of `on_start`. The state is kept."""
        state = self.__sennit_state__
        state.conversation = self.__sennit_session__.initial_conversation or EMPTY_CONVERSATION
        state.summary = None

    async def fork(self, key: str | None = None) -> Ref[Self]:
        """Create an agent with a copy of this one's conversation and state.

        Args:
            key: The key of an independent agent. Without it, the fork is a child of this agent.

        Returns:
            The new agent's reference.

        Raises:
            StrandError: `key` is this agent's own, or already has a conversation.
        """
        session, state = self.__sennit_session__, self.__sennit_state__
        state.conversation.fork_count += 1
        if key is None:
            return await self.spawn(session.clone_agent)
        if key == self.key:
            raise StrandError(f"{self.ref.address} cannot fork onto its own key.")
        ref, transaction = self.runtime.get(type(self), key), session.transaction
        if isinstance(transaction.store, AgentPersistence):
            await L.once(partial(transaction.store.fork, key))
        else:
            budgets = [b.copy_remaining() for b in transaction.meter.budgets if b.owner_method]
            state_copy = copy_state(transaction.raw_state)
            await ref.ask(
                load_fork_snapshot, state.conversation, state.summary, state_copy, budgets
            )
        return ref

    @interleaved
    async def steer(self, text: str, *images: Image) -> bool:
        """Give the running turn more input, which the model sees before that inference ends.

        Args:
            text: The text of a user message.
            *images: Images that follow the text.

        Returns:
            False if no turn is running, in which case nothing is added.
        """
        transaction = self.__sennit_session__.transaction
        if is_running := transaction.is_active:
            await transaction.add_steering(create_message("user", text, images, {}))
        return is_running

    @interleaved
    async def approvals(self) -> list[Approval]:
        """List the pending approvals.

        Returns:
            The tool calls that wait for a decision, oldest first.
        """
        return decode_approvals(await self.__sennit_session__.transaction.signals.list_pending())

    @interleaved
    async def approve(self, id: str) -> None:
        """Let a tool call run. Approving it again is harmless.

        Args:
            id: The approval's ID.

        Raises:
            UnknownApproval: No call has this ID, or the call was denied or has expired.
            Diverged: A stored turn could not be replayed up to the call, which waits again.
        """
        await send_decision(self.__sennit_session__.transaction.signals, id, denial_reason=None)

    @interleaved
    async def deny(self, id: str, reason: str = "") -> None:
        """Refuse a tool call. Denying it again is harmless.

        Args:
            id: The approval's ID.
            reason: An explanation, which is sent to the model.

        Raises:
            UnknownApproval: No call has this ID, or the call was approved or has expired.
            Diverged: A stored turn could not be replayed up to the call, which waits again.
        """
        await send_decision(
            self.__sennit_session__.transaction.signals, id, denial_reason=str(reason or "")
        )

    def commit(self) -> Rune[None]:
        """Return a rune that keeps the current messages and state even if this turn later fails."""
        return Rune(self.__sennit_session__.transaction.commit())

    @override
    async def say(self, text: str) -> None:
        await super().say(text)
        if require_current_turn().stream_buffer is not None:  # Delivered text is a commit point.
            self.__sennit_session__.transaction.set_savepoint()

    @classmethod
    def as_model(cls) -> Model:
        """Return a model that answers each request with `chat` on a new agent of this class."""
        return AgentModel(cls)

    @classmethod
    def as_tool(cls) -> Tool:
        """Return a tool that sends its `task` argument to `chat` on a new agent of this class."""
        return get_agent_tool(cls)
