"""The setup functions for Sennit's strands, agents and pipelines, with default settings."""

from functools import partial
from typing import override

from sennit import adapters
from sennit.actors import Agent, Aggregate, L, Model, Propose, Synthesize, run, tool
from sennit.runtime import Runtime

from .fixtures import (
    API_KEY,
    LAYER_WIDTH,
    QUESTION,
    SYNTHESIS_PROMPT,
    SYSTEM_PROMPT,
    make_history,
    order_status,
)
from .jobs import CONCURRENCY
from .trial import Ready, Trial


def create_model(trial: Trial) -> Model:
    """Return the model adapter for the trial's `protocol` option."""
    protocol = trial.options.get("protocol", "OpenAIChat")
    url = trial.openai_url if protocol.startswith("OpenAI") else trial.root_url
    model: Model = getattr(adapters, protocol)(trial.model, base_url=url, api_key=API_KEY)
    return model


async def run_turn(question: str) -> str:
    """Append `question` to the current conversation and return the model's reply."""
    await L.user(question)
    return await L.assistant()


async def set_up_call(trial: Trial) -> Ready:
    """Yield an operation that runs the first turn of a new conversation."""
    model = create_model(trial)
    yield lambda question: L.run(run_turn(question), model=model)


async def set_up_fork(trial: Trial) -> Ready:
    """Yield an operation that runs one branch of a shared history for each question."""
    model = create_model(trial)
    yield lambda history, questions: L.run(
        L.all([run_turn(question) for question in questions]), model=model, messages=history
    )


async def set_up_mixture(trial: Trial) -> Ready:
    """Yield an operation that runs a 6 + 6 + 6 + 1 mixture."""
    model = create_model(trial)
    layer = Synthesize([model] * LAYER_WIDTH, SYNTHESIS_PROMPT)
    steps = Propose([model] * LAYER_WIDTH), layer, layer, Aggregate(model, SYNTHESIS_PROMPT)

    async def run_mixture(question: str) -> str:
        return (await run(steps, question))[0]

    yield run_mixture


async def set_up_stream(trial: Trial) -> Ready:
    """Yield an operation that returns the chunks of a streamed reply."""
    model = create_model(trial)

    async def read_chunks(question: str) -> list[str]:
        await L.user(question)
        return [text async for text in L.stream()]

    yield lambda question: L.run(read_chunks(question), model=model)


async def set_up_agent_turn(trial: Trial) -> Ready:
    """Yield an operation that runs the first turn of an active agent.

    Each turn uses a different agent, so that its request has the same messages as the baseline's.
    """

    class PlainAgent(Agent):
        model = create_model(trial)

    class ToolAgent(PlainAgent):
        @tool
        async def order_status(self, order_id: int) -> str:
            """Look up an order."""
            return await order_status(order_id)

    agent_class = ToolAgent if trial.model == "tool" else PlainAgent
    async with Runtime() as runtime:
        agents = [
            runtime.get(agent_class, str(key)) for key in range(trial.iterations + CONCURRENCY)
        ]
        for agent in agents:
            await agent.ask(Agent.messages)
        yield lambda question: agents.pop().ask(Agent.chat, question)


class Support(Agent):
    """An agent with a 10 kB system prompt."""

    system = SYSTEM_PROMPT


async def set_up_activation(_: Trial) -> Ready:
    """Yield an operation that activates a keyed agent and returns its system prompt."""

    async def activate_agent(key: str) -> str:
        return (await runtime.get(Support, key).ask(Support.messages))[0].text

    async with Runtime() as runtime:
        yield activate_agent


async def set_up_keyed_chat(trial: Trial) -> Ready:
    """Yield an operation that runs one turn of a keyed conversation."""

    class ChatAgent(Support):
        model = create_model(trial)

    async with Runtime() as runtime:
        yield lambda key, text: runtime.get(ChatAgent, key).ask(ChatAgent.chat, text)


class LongHistoryAgent(Agent):
    """An agent whose conversation starts with `history_length` messages."""

    def __init__(self, trial: Trial) -> None:
        self.model = create_model(trial)
        self._history_length = trial.options["history_length"]

    @override
    async def on_start(self) -> None:
        for message in make_history(self._history_length):
            await L.append(message)

    async def run_fork(self) -> str:
        """Fork the conversation and append one message to the fork."""
        return await L.strand(_append_question)


async def _append_question() -> str:
    await L.user(QUESTION)
    return QUESTION


async def set_up_history_turn(trial: Trial) -> Ready:
    """Yield an operation that runs a turn after `history_length` messages."""
    async with Runtime() as runtime:
        yield partial((await runtime.spawn(LongHistoryAgent, trial)).ask, LongHistoryAgent.chat)


async def set_up_history_fork(trial: Trial) -> Ready:
    """Yield an operation that forks a conversation of `history_length` messages."""
    async with Runtime() as runtime:
        yield partial((await runtime.spawn(LongHistoryAgent, trial)).ask, LongHistoryAgent.run_fork)
