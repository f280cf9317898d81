"""The agent that interprets a generated program, in two versions, and the model that it calls."""

import asyncio
from contextvars import ContextVar

import msgspec

from sennit.actors import Agent, L, Message, ToolCall, Unavailable, tool
from sennit.adapters.testing import Scripted
from sennit.runtime import interleaved

from .scenarios import Delay, Fork, Inference, Once, Write

TOOL_NAMES = {"plain": "pay", "idempotent": "put", "approved": "refund", "denied": "refund"}

sender = ContextVar("sender", default="nobody")


class Account(msgspec.Struct):
    log: list[str] = []
    values: dict[str, str] = {}


class State(msgspec.Struct):
    """Every write changes all of these fields, so that they can be checked against each other."""

    log: list[str] = []
    write_count: int = 0
    last_label: str = ""
    account: Account = msgspec.field(default_factory=Account)


class NewState(State):
    new_job_ids: list[str] = []


class OldAgent(Agent):
    stored_name = "Simulated"
    context_variables = (sender,)
    state: State

    def __init__(self, process):
        self.process = process
        self.model = Scripted(Provider(process).create_response, record=False)
        self.interpreter = None

    async def run_job(self, job_id: str) -> int:
        process, job = self.process, self.process.cluster.jobs[job_id]
        process.record_event("started", job_id, process.name)
        if job.defect and not process.cluster.are_defects_fixed:
            await process.sleep_randomly()
            if job.defect == "poison":
                process.crash()
            raise ValueError(f"{job_id} has a defect.")
        self.interpreter = Interpreter(self)
        await self.interpreter.run_program(job.program)
        return len(self.state.log)

    @interleaved
    async def get_log(self) -> list[str]:
        return self.state.log

    @tool
    async def pay(self, label: str, token: str) -> str:
        return await self.interpreter.perform_effect(label, token)

    @tool(idempotent=True)
    async def put(self, label: str, token: str) -> str:
        return await self.interpreter.perform_idempotent_effect(label, token)

    @tool(approval=True)
    async def refund(self, label: str, token: str) -> str:
        return await self.interpreter.perform_effect(label, token)


class NewAgent(OldAgent):
    """Adds a method, a tool and a field of the state."""

    stored_name = "Simulated"
    state: NewState

    async def run_new_job(self, job_id: str) -> int:
        result = await self.run_job(job_id)
        self.state.new_job_ids.append(job_id)
        return result

    @tool(approval=True)
    async def new_refund(self, label: str, token: str) -> str:
        return await self.interpreter.perform_effect(label, token)


class Interpreter:
    """Runs one attempt at a turn."""

    def __init__(self, agent):
        self.agent = agent
        self.process = agent.process
        self.account = agent.state.account
        """A reference into the state that is held for the whole turn."""

    def write_state(self, label, value=""):
        state = self.agent.state
        state.log.append(label)
        state.write_count += 1
        state.last_label = label
        self.account.log.append(label)
        self.account.values[label] = value

    async def perform_idempotent_effect(self, label, token=""):
        self.process.record_event("idempotency_key", label, await L.idempotency_key())
        return await self.perform_effect(label, token)

    async def perform_effect(self, label, token=""):
        await self.process.sleep_randomly()
        value = self.process.create_token(label)
        self.process.record_event("effect", label, (token, sender.get()))
        self.write_state(label, value)
        await self.process.sleep_randomly()
        return value

    async def run_program(self, program, *, shares_strand=False):
        for step in program:
            match step:
                case Write():
                    self.write_state(step.label)
                case Delay():
                    await self.process.sleep_randomly()
                case Once():
                    await self.run_once(step)
                case Inference():
                    inference = self.run_inference(step)
                    await (L.strand(inference) if shares_strand else inference)
                case Fork():
                    self.write_state(step.label, await self.run_fork(step))

    async def run_once(self, step):
        if step.is_lambda:
            value = await L.once(lambda: self.perform_effect(step.label))
        else:
            value = await L.once(self.perform_idempotent_effect(step.label))
        self.process.record_event("result", step.label, value)

    async def run_inference(self, step):
        timestamp = self.process.create_token(" at ") if step.has_timestamp else ""
        await L.user(step.label + timestamp)
        reply = await L.assistant()
        self.process.record_event("result", step.label, reply)
        self.write_state(step.label, reply)

    async def run_fork(self, step):
        """Run the branches. Return the index of a race's winner as a string, or else ""."""

        def define_branch(index):
            async def run_branch():
                await self.run_program(step.branches[index], shares_strand=step.kind == "gather")
                return str(index)

            return run_branch

        first, second = define_branch(0), define_branch(1)
        match step.kind:
            case "race":
                return await L.race([first, second])
            case "all":
                await L.all([first, second])
            case "spawn":
                child = await L.spawn(first)
                await L.strand(second)
                await child
            case "gather":
                tasks = [asyncio.ensure_future(first()), asyncio.ensure_future(second())]
                try:
                    await asyncio.gather(*tasks)
                finally:  # After a failure, `gather` leaves the other task running.
                    for task in tasks:
                        task.cancel()
                    await asyncio.gather(*tasks, return_exceptions=True)
        return ""


class Provider:
    """Makes the calls that the program lists. Like a real model, it never repeats a response."""

    def __init__(self, process):
        self.process = process

    async def create_response(self, request):
        process, messages = self.process, request.messages
        prompt_index = max(i for i, message in enumerate(messages) if message.role == "user")
        step = process.cluster.steps[messages[prompt_index].text.split()[0]]
        round_index = 0
        for message in messages[prompt_index:]:
            round_index += message.role == "assistant"
            if message.role == "tool":
                process.record_event("result", message.tool_call_id, message.text)
        process.record_event("model_request", step.label, round_index)
        await process.sleep_randomly()
        if process.cluster.is_active("provider_outage"):
            raise Unavailable("The provider is down.")
        if round_index == len(step.rounds):
            return process.create_token(step.label)
        tool_names = [offered.name for offered in request.tools]
        calls = [self.create_call(call, tool_names) for call in step.rounds[round_index]]
        return Message("assistant", tool_calls=tuple(calls))

    def create_call(self, call, tool_names):
        name = TOOL_NAMES[call.kind]
        if f"new_{name}" in tool_names:
            name = f"new_{name}"
        arguments = {"label": call.label, "token": self.process.create_token("")}
        return ToolCall(call.label, name, msgspec.json.encode(arguments).decode())
