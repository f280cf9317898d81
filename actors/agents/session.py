"""The private half of an agent: its setup, its forks, and the interceptors around its turns."""

from contextlib import nullcontext
from functools import lru_cache
from types import CoroutineType, GeneratorType
from typing import Any

from sennit.runtime.lowlevel import (
    JournalScope,
    Turn,
    TurnHandler,
    TurnInterceptor,
    call_on_turn,
    get_journal_scope,
    internal_method,
)

from ..accounting.budget import Budget
from ..accounting.meter import Meter
from ..awaitables import Rune, to_awaitable
from ..content.conversation import EMPTY_CONVERSATION, Conversation
from ..content.messages import Message
from ..errors import StrandError
from ..models.model import ModelLike, as_model
from ..strands.state import StrandState, Summary
from .definition import (
    NO_STATE,
    AgentDefinition,
    copy_state,
    declares_state,
    load_agent_tools,
    rebind_tool,
)
from .state.recorder import StateRecorder
from .transaction import TurnTransaction


class AgentSession:
    """Applies an agent's declarations to its strand, and copies it for forks and restarts."""

    __slots__ = (
        "applied_model",
        "constructor_arguments",
        "has_loaded_tools",
        "inherited",
        "inherited_state",
        "initial_conversation",
        "transaction",
    )

    def __init__(
        self, agent: AgentDefinition, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        self.transaction = TurnTransaction(agent)
        self.constructor_arguments = (args, kwargs) if args or kwargs else None
        self.applied_model: ModelLike | None = None
        """The `model` attribute when it was last read. `L.focus` applies until that changes."""
        self.has_loaded_tools = False
        self.initial_conversation: Conversation | None = None
        """The system prompt and what `on_start` appended, once the first message has arrived."""
        self.inherited: StrandState | None = None
        """The conversation of a forked or restarted agent, which applies after `on_start`."""
        self.inherited_state: Any = NO_STATE

    def apply_declarations(self, *, is_system_turn: bool) -> None:
        """Copy the agent's attributes to its strand, before a turn."""
        transaction = self.transaction
        agent, state = transaction.agent, transaction.strand_state
        if agent.model is not self.applied_model:
            state.model = None if agent.model is None else as_model(agent.model)
            self.applied_model = agent.model
        if self.initial_conversation is not None:
            return
        if not state.conversation.length and (system_prompt := self._read_system_prompt()):
            state.conversation = _get_system_conversation(system_prompt)
        state.memory, state.max_steps = agent.memory, agent.max_steps
        state.temp, state.max_tokens = agent.temp, agent.max_tokens
        if is_system_turn:
            if self.inherited is not None and self.inherited_state is NO_STATE:
                self.inherited_state = copy_state(transaction.raw_state)
            return
        self.initial_conversation = state.conversation
        # Only now, so that what `on_start` does for a new agent is not applied a second time.
        if (inherited := self.inherited) is not None:
            state.conversation, state.summary = inherited.conversation, inherited.summary
            if self.inherited_state is not NO_STATE:
                transaction.raw_state = self.inherited_state
            self.inherited, self.inherited_state = None, NO_STATE

    async def load_tools(self) -> None:
        """Add the agent's declared tools to its strand."""
        state, tools = self.transaction.strand_state, await load_agent_tools(self.transaction.agent)
        state.tools = {**state.tools, **tools} if state.tools else tools
        self.has_loaded_tools = True

    def inherit_from(self, source: AgentSession) -> None:
        """Take over a copy of the conversation and the state of a parent or a failed instance."""
        self.transaction.state = copy_state(source.transaction.raw_state)
        if source.initial_conversation is not None or source.inherited is not None:
            self.inherited = source.inherited or source.transaction.strand_state.copy_for_fork()

    def clone_agent(self) -> Any:
        """Return a new instance with the same arguments, attributes, conversation and state."""
        agent, state = self.transaction.agent, self.transaction.strand_state.copy_for_fork()
        args, kwargs = self.constructor_arguments or ((), {})
        clone = type(agent)(*args, **kwargs)
        for name, value in vars(agent).items():
            if name != "__sennit_cell__":
                vars(clone).setdefault(name, value)  # Such as an attribute that a factory set.
        session = get_session(clone)
        session.inherit_from(self)
        session.applied_model = clone.model
        session.transaction.meter.budgets = self.transaction.meter.budgets
        clone_state = session.transaction.strand_state
        clone_state.model, clone_state.locals = state.model, state.locals
        clone_state.tools = {
            name: rebind_tool(tool, agent, clone) for name, tool in state.tools.items()
        }
        return clone

    def _read_system_prompt(self) -> str:
        transaction = self.transaction
        had_state, system_prompt = transaction.raw_state is not NO_STATE, transaction.agent.system
        if not had_state and transaction.raw_state is not NO_STATE:
            transaction.raw_state = NO_STATE
            raise StrandError(
                f"{type(transaction.agent).__name__}.system is read once, at the start, so it "
                "would see only the defaults of `state`. Send the state in `chat` or from a tool."
            )
        return system_prompt


def get_session(agent: Any) -> AgentSession:
    """Return an agent's session."""
    session: AgentSession = agent.__sennit_session__
    return session


@internal_method
def load_fork_snapshot(
    agent: AgentDefinition,
    conversation: Conversation,
    summary: Summary | None,
    state: Any,
    budgets: list[Budget],
) -> None:
    """Make a new keyed agent a fork of another."""
    session = get_session(agent)
    strand_state = session.transaction.strand_state
    if strand_state.conversation is not session.initial_conversation:
        raise StrandError(f"{agent.ref.address} has a conversation already. Use another key.")
    strand_state.conversation, strand_state.summary = conversation, summary
    session.transaction.state = state
    session.transaction.meter.budgets += tuple(budgets)


@lru_cache(maxsize=256)
def _get_system_conversation(system_prompt: str) -> Conversation:
    """Cached, so that all agents with this prompt store and encode it once."""
    return EMPTY_CONVERSATION.add(Message("system", system_prompt))


async def _meter_turn(turn: Turn, call_next: TurnHandler) -> Any:
    """Charge the turn's usage to the agent, and to the asker if that has a meter."""
    transaction, asker_meter = get_session(turn.actor).transaction, turn.get_extension(Meter)
    meter = Meter(transaction.meter, asker_meter) if asker_meter else Meter(transaction.meter)
    turn.set_extension(Meter, meter)
    store = transaction.store if turn.handler.is_interleaved else None
    if store is not None:
        store.charges.open_turn(meter)
    try:
        return await call_next(turn)
    finally:
        turn.set_extension(Meter, asker_meter)
        write = None if store is None else store.charges.close_turn(meter)
        meter.close()
        if write is not None:
            await write


async def _run_in_transaction(turn: Turn, call_next: TurnHandler) -> Any:
    """Roll the agent back to its last commit point if the turn fails."""
    session, handler = get_session(turn.actor), turn.handler
    session.apply_declarations(is_system_turn=handler.is_system)
    transaction, store = session.transaction, session.transaction.store
    lacks_lease = store is not None and (store.attempt is None or store.attempt.turn is not turn)
    if handler.is_interleaved or transaction.is_active or lacks_lease:
        # A read, a stored agent's `on_stop`, or a message that the running turn has received.
        is_read_only = handler.is_interleaved or handler.is_system
        with transaction.enforce_read_only() if is_read_only else nullcontext():
            return await call_next(turn)
    transaction.begin_turn()
    try:
        try:
            if not session.has_loaded_tools:
                await session.load_tools()
            has_state = transaction.raw_state is not NO_STATE or declares_state(type(turn.actor))
            if has_state and (scope := get_journal_scope(turn)) is not None:
                return await _record_state_changes(turn, call_next, transaction, scope)
            return await call_next(turn)
        finally:
            if turn.waits:
                await turn.close_groups()
    except BaseException:
        try:
            await turn.cancel_forks()  # Otherwise a spawned fork could modify the restored state.
        finally:
            transaction.roll_back()
        if transaction.recorder is not None:
            transaction.recorder.apply_remaining(only_commit_points=True)
        raise
    finally:
        transaction.end_turn()


async def _record_state_changes(
    turn: Turn, call_next: TurnHandler, transaction: TurnTransaction, scope: JournalScope
) -> Any:
    recorder = transaction.recorder = StateRecorder(transaction, scope)
    if scope.journal.is_resuming:
        await recorder.load_changes()
    result = await recorder.track_writes(turn, call_next(turn))
    recorder.apply_remaining(only_commit_points=False)
    return result


async def _await_result(turn: Turn, call_next: TurnHandler) -> Any:
    """Let a handler, and `on_turn`, be a `def`, an `async def` or a generator."""
    result = call_next(turn)
    return await (result if type(result) is CoroutineType else resolve_result(result))


async def resolve_result(result: Any) -> Any:
    """Return a method's result, after running it if it is a coroutine, a generator or a rune."""
    return (
        await to_awaitable(result)
        if type(result) in (CoroutineType, GeneratorType, Rune)
        else result
    )


AGENT_INTERCEPTORS: tuple[TurnInterceptor, ...] = (
    _meter_turn,
    _run_in_transaction,
    _await_result,
    call_on_turn,
    _await_result,
)
