"""Runes that configure a strand: its model, tools, locals and budgets."""

from collections.abc import Callable
from functools import partial
from typing import Any

from msgspec.structs import replace

from sennit.runtime import SennitError
from sennit.runtime.lowlevel import get_journal_scope

from ..accounting.budget import Budget
from ..accounting.meter import get_current_meter
from ..awaitables import Setting, rune
from ..content.usage import Usage
from ..events import Emitted
from ..middleware.budget import JournaledBudget
from ..models.model import ModelLike, as_model
from ..strands.strand import get_current_strand, wait_for_strand_idle
from ..tools.tool import Tool, Toolset, as_tool, load_tools, validate_approval

_MAX_NESTED_BUDGETS = 1_000
"""Each call visits every budget in force, so the cost of nesting is quadratic."""


def focus[M: ModelLike](model: M) -> Setting[M]:
    """Set the strand's model: permanently if awaited, or for a `with` block.

    Args:
        model: An adapter, a `Pipeline` or an `Agent` class.

    Returns:
        A setting that gives `model`.
    """

    def apply_model(is_permanent: bool) -> tuple[M, Callable[[], None]]:
        _, state = get_current_strand(for_writing=True)
        previous_model, state.model = state.model, as_model(model)
        return model, lambda: setattr(state, "model", previous_model)

    return Setting("L.focus", apply_model)


def budget(*, tokens: int | None = None, usd: float | None = None) -> Setting[Budget]:
    """Limit what the strand and its descendants spend: permanently if awaited, or for a block.

    Args:
        tokens: The limit on input and output tokens together.
        usd: The limit in US dollars.

    Returns:
        A setting that gives the `Budget`.

    Raises:
        ValueError: Neither limit is given, or one is negative.
        SennitError: 1,000 budgets are already in force.
    """
    new_budget = Budget(tokens, usd)

    def apply_budget(is_permanent: bool) -> tuple[Budget, Callable[[], None]]:
        nonlocal new_budget
        turn, state = get_current_strand(for_writing=True)
        # A stored agent keeps its budgets with its conversation, and replays their charges.
        if (scope := get_journal_scope(turn)) is not None and not scope.journal.is_actor_turn:
            new_budget = JournaledBudget(tokens, usd, scope.allocate_child())
        strand_meter, replaced = state.agent_meter or get_current_meter(), []
        if is_permanent and state.agent_meter and not turn.handler.is_system:
            # It replaces the budget that an earlier turn of this method set, and any budget whose
            # method a deploy has removed, since nothing else could lift that one.
            new_budget.owner_method, new_budget.owner_turn_id = turn.handler.name, turn.id
            replaced = [
                each
                for each in strand_meter.budgets
                if (name := each.owner_method) and each.owner_turn_id != turn.id
                if name == turn.handler.name or not hasattr(type(turn.actor), name)
            ]
        if len(get_current_meter().budgets) - len(replaced) >= _MAX_NESTED_BUDGETS:
            raise SennitError(
                f"{_MAX_NESTED_BUDGETS:,} budgets are in force already. Each lasts until its "
                "strand ends, so in a loop use `with L.budget(…)`."
            )
        for meter in strand_meter.list_open_meters():
            meter.budgets = (*(each for each in meter.budgets if each not in replaced), new_budget)

        def remove_budget() -> None:
            for meter in strand_meter.list_open_meters():
                meter.budgets = tuple(each for each in meter.budgets if each is not new_budget)

        return new_budget, remove_budget

    async def load_totals() -> None:
        if isinstance(new_budget, JournaledBudget):
            await new_budget.load_totals()

    return Setting("L.budget", apply_budget, load_totals)


@rune
async def usage() -> Usage:
    """Read the usage so far.

    Returns:
        What this strand and its descendants have spent. For an agent, that covers all its turns.
    """
    _, state = await wait_for_strand_idle()
    return (state.agent_meter or get_current_meter()).get_total()


@rune
async def tool(
    function: Callable[..., Any] | Tool,
    /,
    *,
    name: str | None = None,
    approval: bool = False,
    idempotent: bool = False,
) -> Tool:
    """Enable a tool in this strand and in its later forks.

    Args:
        function: A typed function, a `Tool` or an `Agent` class.
        name: The tool's name. The default is the function's name.
        approval: Whether each call waits for a decision.
        idempotent: Whether a call whose outcome was lost in a crash is retried.

    Returns:
        The tool.

    Raises:
        TypeError: `function` is a lambda without `name`, or its annotations cannot be read.
        ValueError: `function` is a `partial` without `name`, and its name is in use.
    """
    new_tool = as_tool(function)
    if name is None and getattr(function, "__name__", None) == "<lambda>":
        raise TypeError("A lambda has no name to send to the model. Pass `name=`.")
    if name is not None:
        new_tool = replace(new_tool, schema=replace(new_tool.schema, name=name))
    if approval or idempotent:
        validate_approval(approval)
        approval, idempotent = approval or new_tool.approval, idempotent or new_tool.idempotent
        new_tool = replace(new_tool, approval=approval, idempotent=idempotent)
    _, state = get_current_strand(for_writing=True)
    if name is None and isinstance(function, partial) and new_tool.name in state.tools:
        raise ValueError(f"A tool named {new_tool.name!r} is already enabled. Pass `name=`.")
    state.add_tools(new_tool)
    return new_tool


@rune
async def tools(*sources: Toolset | Callable[..., Any] | Tool) -> list[Tool]:
    """Enable several tools in this strand and in its later forks.

    Args:
        *sources: Functions, tools, `Agent` classes, and toolsets such as MCP servers.

    Returns:
        The tools.

    Raises:
        ValueError: Two of the tools have the same name.
    """
    new_tools = list((await load_tools(sources)).values())
    get_current_strand(for_writing=True)[1].add_tools(*new_tools)
    return new_tools


@rune
async def locals() -> dict[str, Any]:
    """Get the strand's local variables.

    Returns:
        A mutable dictionary, of which each fork gets a shallow copy.
    """
    _, state = get_current_strand()
    if state.locals is None:
        state.locals = {}
    return state.locals


@rune
async def emit(value: object) -> None:
    """Send an `Emitted` event to the observers.

    Args:
        value: The event's value.
    """
    get_current_strand()[0].publish_event(Emitted, value)
