"""LangGraph, with a graph that is compiled once and has no checkpointer."""

# mypy: disable-error-code="import-not-found, import-untyped, misc, untyped-decorator"

import operator
from functools import partial
from typing import Annotated, Any, TypedDict

from langchain_openai import ChatOpenAI
from langgraph.graph import START, StateGraph

from ..fixtures import API_KEY, LAYER_WIDTH, make_synthesis_messages, make_user_message
from ..trial import Ready, Trial
from .openai import create_client


class State(TypedDict):
    """The graph state: the question and the responses of all completed layers."""

    question: str
    responses: Annotated[list[str], operator.add]


async def _call_model(model: Any, state: State) -> dict[str, list[str]]:
    previous_responses = state["responses"][-LAYER_WIDTH:]
    reply = await model.ainvoke(
        make_synthesis_messages(previous_responses)
        if previous_responses
        else [make_user_message(state["question"])]
    )
    return {"responses": [reply.content]}


async def _set_up_graph(trial: Trial, layer_widths: list[int]) -> Ready:
    async def run_graph(question: str) -> Any:
        state = await compiled_graph.ainvoke({"question": question, "responses": []})
        return state["responses"][-1]

    async with create_client(trial) as client:
        model = ChatOpenAI(
            model=trial.model,
            base_url=trial.openai_url,
            api_key=API_KEY,
            root_async_client=client,
            async_client=client.chat.completions,
        )
        graph, previous_layer = StateGraph(State), [START]
        for depth, width in enumerate(layer_widths):
            layer = [f"{depth}-{index}" for index in range(width)]
            for node in layer:
                graph.add_node(node, partial(_call_model, model))
                # A layer runs in one superstep, so one edge waits for all of `previous_layer`.
                graph.add_edge(previous_layer[0], node)
            previous_layer = layer
        compiled_graph = graph.compile()
        yield run_graph


def set_up_call(trial: Trial) -> Ready:
    """Yield an operation that runs the first turn of a new conversation."""
    return _set_up_graph(trial, [1])


def set_up_mixture(trial: Trial) -> Ready:
    """Yield an operation that runs a 6 + 6 + 6 + 1 mixture."""
    return _set_up_graph(trial, [LAYER_WIDTH, LAYER_WIDTH, LAYER_WIDTH, 1])
