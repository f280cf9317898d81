"""Type assertions that mypy checks but that never run. An unused `type: ignore` is an error."""

from collections.abc import Generator
from dataclasses import dataclass
from typing import Any, assert_type

from sennit.actors import Agent, Aggregate, CatchResult, L, Message, Propose, run, tool
from sennit.adapters import Models, OpenAIChat
from sennit.runtime import Actor, Ref, Runtime, interleaved


class Counter(Actor):
    def __init__(self, start: int = 0) -> None:
        self.total = start

    def add(self, amount: int) -> int:
        return self.total + amount

    @interleaved
    async def get_description(self, *, verbose: bool) -> str:
        return str(verbose)


@dataclass
class Plan:
    steps: list[str]


class Support(Agent):
    model = OpenAIChat("qwen3")
    state: Plan

    @tool(approval=True)
    async def refund(self, amount: int) -> bool:
        return amount < len(self.state.steps)


async def check_actor_types(runtime: Runtime) -> None:
    counter = await runtime.spawn(Counter, 5)
    assert_type(counter, Ref[Counter])
    assert_type(await counter.ask(Counter.add, 1), int)
    assert_type(await counter.ask(Counter.get_description, verbose=True), str)
    assert_type(await counter.stream(Counter.get_description, verbose=True).result(), str)
    await counter.ask(Counter.add, "one")  # type: ignore[call-overload]
    await counter.ask(Counter.get_description)  # type: ignore[call-overload]
    await counter.ask(Support.refund, 1)  # type: ignore[call-overload]
    await counter.tell(Counter.add, "one")  # type: ignore[arg-type]
    await runtime.spawn(Counter, "five")  # type: ignore[arg-type]


async def check_agent_types(runtime: Runtime) -> None:
    agent = runtime.get(Support, "ada")
    assert_type(await agent.with_id("1").ask(Support.chat, "Hello"), str)
    assert_type(await agent.ask(Support.refund, 1), bool)
    assert_type(await agent.ask(Support.messages), list[Message])
    assert_type(await agent.ask(Support.fork), Ref[Support])


async def generate_text() -> str:
    return await L.assistant()


def generate_integer() -> Generator[Any, Any, int]:
    assert_type((yield from L.assistant(Plan)), Plan)
    return (yield from L.integer())


async def check_rune_types() -> None:
    assert_type(await L.assistant(Plan, temp=0), Plan)
    assert_type(await L.assistant(list[Plan]), list[Plan])
    assert_type(await L.run(generate_integer, model=Support), int)
    assert_type(await L.strand(generate_text()), str)
    assert_type(await L.all((generate_text, generate_integer())), tuple[str, int])
    assert_type(
        await L.all((generate_text(), generate_integer, L.boolean())), tuple[str, int, bool]
    )
    assert_type(await L.all([generate_text() for _ in range(3)]), list[str])
    assert_type(await L.all({"a": generate_text(), "b": generate_text()}), dict[str, str])
    assert_type(await L.all(generate_text() for _ in range(3)), list[str])
    assert_type(
        await L.all(
            (
                generate_text,
                generate_text,
                generate_text,
                generate_text,
                generate_text,
                generate_text,
            )
        ),
        tuple[str, ...],
    )
    assert_type(await L.strand([generate_text, generate_text]), list[str])
    assert_type(await L.race([generate_text, generate_text]), str)
    assert_type(await L.catch(generate_integer), CatchResult[int])
    async for text in L.stream():
        assert_type(text, str)
    async for number in L.each(generate_integer() for _ in range(3)):
        assert_type(number, int)
    await L.assistant(temperature=0)  # type: ignore[call-overload]


async def check_pipeline_types() -> None:
    result, _ = await run([Propose(["a", Support]), Aggregate("a")], "Why?", Models())
    assert_type(result, str)
