"""The setup function for Sennit's stored agents, with default settings."""

from typing import override

from sennit.actors import Agent, Message, Model, Reply, Request, TextSink, Usage
from sennit.adapters import SQLite
from sennit.runtime import Runtime

from .stored_jobs import create_database_path, make_reply
from .trial import Ready, Trial


class StubModel(Model):
    """A model that replies immediately, without I/O."""

    @override
    async def complete(self, request: Request, on_text: TextSink | None = None) -> Reply:
        return Reply(Message("assistant", make_reply(request.conversation.length)), Usage(1, 1))


class Support(Agent):
    """An agent that uses the stub model."""

    model = StubModel()


async def set_up_chat(trial: Trial) -> Ready:
    """Yield an operation that runs and persists one turn of a keyed conversation."""
    with create_database_path(trial) as path:
        async with Runtime(store=SQLite(path)) as runtime:
            yield lambda key, text: runtime.get(Support, key).ask(Support.chat, text)
