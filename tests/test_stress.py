"""Random trees of actors and forks under crashes, cancellations and stops, on a virtual clock.

SENNIT_STRESS_SEEDS=10000 runs 10,000 seeds. SENNIT_STRESS_SEEDS=417:418 runs only seed 417.
"""

import asyncio
import os
import random
from contextlib import suppress
from functools import partial

import anyio
import msgspec

from sennit.actors import (
    Agent,
    Aggregate,
    BrokenReply,
    L,
    Message,
    Price,
    Propose,
    Reply,
    Unavailable,
    Usage,
    Window,
    run,
    tool,
)
from sennit.actors.accounting.meter import get_current_meter
from sennit.adapters.testing import Scripted, VirtualClockLoop, calls, parallel
from sennit.runtime import Runtime, SennitError, Supervision

from .pairing import are_tool_calls_paired

SEEDS = range(*map(int, os.environ.get("SENNIT_STRESS_SEEDS", "150").split(":")))


class InjectedError(Exception):
    pass


EXPECTED_ERRORS = (InjectedError, SennitError, TimeoutError)


class CounterState(msgspec.Struct):
    count: int = 0


class Simulation:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.model = Scripted(self.generate_reply, price=Price(0, 1e6), record=False)
        self.refs = []
        self.running_refs = set()
        self.violations = []
        self.billed_tokens = 0
        self.pending_ask_count = 0

    def sleep_randomly(self):
        return asyncio.sleep(self.random.choice([0, 0, 0.5, 1, 1, 3]))

    def check_tool_call_pairing(self, messages):
        if not are_tool_calls_paired(messages):
            self.violations.append(f"unpaired tool messages: {messages}")

    async def generate_reply(self, request):
        self.check_tool_call_pairing(request.messages)
        token_count = self.random.randint(1, request.max_tokens)
        # Only budgeted calls have max_tokens=3. A call is billed as soon as it is sent.
        self.billed_tokens += token_count if request.max_tokens == 3 else 0
        await self.sleep_randomly()
        sample, usage = self.random.random(), Usage(1, token_count)
        if sample < 0.15:
            return self.random.choice([Unavailable, BrokenReply])("fault", text="a b", usage=usage)
        if sample < 0.45 and request.tools:
            tool_names = self.random.choices(
                ["run_tool_action", "run_tool_action", "run_approved_action"],
                k=self.random.randint(1, 3),
            )
            return Reply(parallel(*map(calls, tool_names)), usage, "tool")
        return Reply(Message("assistant", "one two three"), usage)

    async def run_with_random_timeout(self, operation):
        self.pending_ask_count += 1
        seconds = self.random.choice([0, 0.5, 1, 2, 5])
        try:
            match self.random.randrange(6):
                case 0:
                    async with asyncio.timeout(seconds):
                        await operation()
                case 1:
                    with anyio.move_on_after(seconds):
                        await operation()
                case 2:
                    await asyncio.wait_for(operation(), seconds + 0.1)
                case _:
                    await operation()
        finally:
            self.pending_ask_count -= 1

    async def send_random_message(self, depth):
        ref, sample = self.random.choice(self.refs), self.random.randrange(12)
        if sample < 5:
            await ref.ask(RandomAgent.run_random_action, depth)
        elif sample < 7:
            await ref.tell(RandomAgent.run_random_action, depth)
        elif sample < 9:
            async with ref.stream(RandomAgent.run_random_action, depth) as reply:
                async for _ in reply:
                    if self.random.random() < 0.2:
                        break
        elif sample == 9:
            await ref.interrupt()
        elif sample == 10:
            await ref.ask(Agent.steer, "more")
        elif self.random.random() < 0.5:
            await ref.stop(self.random.choice([0, 1, None]))

    async def run_random_action(self, depth):
        """Run one random strand operation, which may fork and recurse up to `depth` levels."""
        run_nested_action = partial(self.run_random_action, depth - 1)
        await self.sleep_randomly()
        match self.random.randrange(14 if depth > 0 else 5):
            case 0:
                raise self.random.choice([InjectedError, InjectedError, asyncio.CancelledError])
            case 1 | 2 | 3:
                await L.user("go")
                await L.assistant(max_tokens=self.get_max_tokens(), max_steps=2)
            case 4:
                async for _ in L.stream(max_tokens=self.get_max_tokens(), max_steps=2):
                    if self.random.random() < 0.3:
                        break
            case 5:
                await L.all([run_nested_action] * 3, limit=self.random.choice([None, 2]))
            case 6:
                await L.race([run_nested_action] * 2)
            case 7:
                async for _ in L.each([partial(L.catch, run_nested_action)] * 3, limit=2):
                    if self.random.random() < 0.3:
                        break
            case 8:
                child = await L.spawn(run_nested_action)
                await (child.result() if self.random.random() < 0.5 else self.sleep_randomly())
            case 9:
                options = {"max_tokens": self.get_max_tokens()}
                propose = Propose([self.model] * 3, quorum=2, hedge=0.7, **options)
                await run([propose, Aggregate(self.model, deadline=2, **options)], "q")
            case 10:
                with suppress(*EXPECTED_ERRORS):
                    await self.run_with_random_timeout(partial(L.strand, run_nested_action))
                await run_nested_action()
            case _:
                await self.run_with_random_timeout(partial(self.send_random_message, depth - 1))

    def get_max_tokens(self):
        return 3 if get_current_meter().budgets else 4


class RandomAgent(Agent):
    mailbox_size = 3
    system = "Work."
    state: CounterState

    def __init__(self, simulation):
        self.simulation, self.model = simulation, simulation.model
        self.memory = simulation.random.choice([None, Window(3)])

    async def run_random_action(self, depth):
        simulation, own_ref = self.simulation, self.ref
        if own_ref in simulation.running_refs:
            simulation.violations.append(f"concurrent turns in actor {own_ref}")
        simulation.running_refs.add(own_ref)
        try:
            self.state.count += 1
            if len(simulation.refs) < 8 and simulation.random.random() < 0.3:
                agent_class = simulation.random.choice(AGENT_CLASSES)
                should_fork = simulation.random.random() < 0.3
                simulation.refs.append(
                    await (self.fork() if should_fork else self.spawn(agent_class, simulation))
                )
            await simulation.run_random_action(depth)
        finally:
            simulation.running_refs.discard(own_ref)

    @tool
    async def run_tool_action(self) -> None:
        try:
            await self.simulation.run_random_action(self.simulation.random.choice([0, 0, 1]))
        finally:
            await asyncio.sleep(0.1)

    @tool(approval=True)
    async def run_approved_action(self) -> None:
        await self.simulation.sleep_randomly()


AGENT_CLASSES = [
    type(
        f"RandomAgent{on_failure}{children}",
        (RandomAgent,),
        {"supervision": Supervision(on_failure, children, max_restarts=2)},
    )
    for on_failure in ("resume", "restart", "stop", "escalate")
    for children in ("one", "all", "rest")
]


async def decide_approvals(simulation):
    while True:
        await asyncio.sleep(2)
        for ref in list(simulation.refs):
            with suppress(SennitError):
                for approval in await ref.ask(Agent.approvals):
                    await ref.ask(
                        simulation.random.choice([Agent.approve, Agent.deny]), approval.id
                    )


async def run_client(simulation):
    for _ in range(4):
        with suppress(*EXPECTED_ERRORS):
            await simulation.run_with_random_timeout(partial(simulation.send_random_message, 3))


async def run_scenario(simulation):
    asyncio.get_running_loop().set_exception_handler(
        lambda _, context: simulation.violations.append(context)
    )
    budget_usd = simulation.random.choice([5, 20, 1000])

    async def run_clients():
        await L.budget(usd=budget_usd)
        await L.all([partial(run_client, simulation)] * 4)

    async with asyncio.timeout(100_000), Runtime() as rt:
        for agent_class in simulation.random.choices(
            [RandomAgent, RandomAgent, *AGENT_CLASSES[:6]], k=3
        ):
            simulation.refs.append(await rt.spawn(agent_class, simulation))
        approval_task = asyncio.create_task(decide_approvals(simulation))
        await L.run(run_clients)
        for ref in simulation.refs if simulation.random.random() < 0.7 else ():
            with suppress(SennitError):
                simulation.check_tool_call_pairing(await ref.ask(Agent.messages))
        approval_task.cancel()
        await asyncio.wait([approval_task])
    await asyncio.sleep(0)
    assert simulation.violations == []
    assert simulation.pending_ask_count == 0
    assert simulation.billed_tokens <= budget_usd
    assert rt.tree() == []
    assert asyncio.all_tasks() == {asyncio.current_task()}
    return simulation.billed_tokens


def test_asks_complete_without_overlapping_turns_exceeded_budgets_or_leaked_tasks():
    print(f"Seeds {SEEDS.start} to {SEEDS.stop - 1}")
    billed_tokens = 0
    for seed in SEEDS:
        random.seed(seed)  # Restart backoff jitter uses the global generator.
        try:
            with asyncio.Runner(loop_factory=VirtualClockLoop) as runner:
                billed_tokens += runner.run(run_scenario(Simulation(seed)))
        except BaseException as error:
            error.add_note(f"Seed {seed}")
            raise
    assert billed_tokens > 0
