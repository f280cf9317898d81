"""LangGraph with its SQLite checkpointer, in the fastest mode: one checkpoint for each turn."""

# mypy: disable-error-code="import-not-found, import-untyped, misc, untyped-decorator"

import operator
from typing import Annotated, Any, TypedDict

from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.graph import START, StateGraph

from ..fixtures import make_user_message
from ..stored_jobs import create_database_path, make_reply
from ..trial import Ready, Trial


class State(TypedDict):
    """The graph state: the messages of one conversation."""

    messages: Annotated[list[dict[str, str]], operator.add]


async def _generate_reply(state: State) -> State:
    return {"messages": [{"role": "assistant", "content": make_reply(len(state["messages"]))}]}


async def set_up_chat(trial: Trial) -> Ready:
    """Yield an operation that runs and persists one turn of a keyed conversation."""

    async def run_turn(key: str, text: str) -> Any:
        config = {"configurable": {"thread_id": key}}
        state = await compiled_graph.ainvoke(
            {"messages": [make_user_message(text)]}, config, durability="exit"
        )
        return state["messages"][-1]["content"]

    graph = StateGraph(State).add_node("respond", _generate_reply).add_edge(START, "respond")
    with create_database_path(trial) as path:
        async with AsyncSqliteSaver.from_conn_string(str(path)) as saver:
            compiled_graph = graph.compile(checkpointer=saver)
            yield run_turn
