"""The OpenAI Agents SDK, with one persistent `SQLiteSession` for each conversation."""

# mypy: disable-error-code="import-not-found, import-untyped, misc, untyped-decorator"

from typing import Any

from agents import Agent, Model, ModelResponse, Runner, SQLiteSession, Usage
from openai.types.responses import ResponseOutputMessage, ResponseOutputText

from ..stored_jobs import create_database_path, make_reply
from ..trial import Ready, Trial


class StubModel(Model):
    """A model that replies immediately, without I/O."""

    async def get_response(self, system_instructions: Any, input: Any, *_: Any, **__: Any) -> Any:
        """Return a reply that includes the number of messages in `input`."""
        text = ResponseOutputText(type="output_text", text=make_reply(len(input)), annotations=[])
        message = ResponseOutputMessage(
            id="m", type="message", role="assistant", status="completed", content=[text]
        )
        return ModelResponse([message], Usage(), None)

    def stream_response(self, *_: Any, **__: Any) -> Any:
        """Raise `NotImplementedError`, because the storage cases do not stream."""
        raise NotImplementedError


async def set_up_chat(trial: Trial) -> Ready:
    """Yield an operation that runs and persists one turn of a keyed conversation."""
    agent, sessions = Agent(name="Support", model=StubModel()), dict[str, Any]()

    async def run_turn(key: str, text: str) -> Any:
        if key not in sessions:
            sessions[key] = SQLiteSession(key, path)
        return (await Runner.run(agent, text, session=sessions[key])).final_output

    with create_database_path(trial) as path:
        yield run_turn
        for session in sessions.values():
            session.close()
