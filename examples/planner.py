"""A planner agent that delegates tasks to parallel workers, under a budget.

python examples/planner.py ollama:qwen3
"""

import asyncio
import sys
from typing import Annotated

import msgspec

from sennit.actors import Agent, L
from sennit.adapters import Models
from sennit.runtime import Runtime


# No docstring, because it would be sent to the model as the schema's description.
class Plan(msgspec.Struct):
    tasks: Annotated[list[str], msgspec.Meta(min_length=1, max_length=4)]


class Planner(Agent):
    """An agent that plans events."""

    model = Models().resolve(sys.argv[1] if len(sys.argv) > 1 else "ollama:qwen3")
    system = "You organise events. Be brief."
    max_tokens = 1000

    async def create_plan(self, goal: str) -> str:
        """Split `goal` into tasks, run them in parallel and combine their reports."""
        with L.budget(tokens=50_000):
            await L.user("Split this into independent tasks: {goal}", goal=goal)
            plan = await L.assistant(Plan)
            # Each worker forks the conversation, so its messages are isolated from other workers.
            reports = await L.all({task: run_task(task) for task in plan.tasks})
            for task, report in reports.items():
                await L.user("Report on {task}:\n{report}", task=task, report=report)
            await L.user("Now write the final plan.")
            return await L.assistant()


async def run_task(task: str) -> str:
    """Run one task in the current conversation and return its report."""
    await L.user("Do only this task: {task}", task=task)
    return await L.assistant()


async def main() -> None:
    """Print the plan for an example goal."""
    async with Runtime() as runtime:
        planner = await runtime.spawn(Planner)
        print(await planner.ask(Planner.create_plan, "A picnic for twenty."))


if __name__ == "__main__":
    asyncio.run(main())
