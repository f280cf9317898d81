"""Names that are part of users' stored data. The expected values are those of format 1."""

import json
from importlib import import_module

import pytest

from sennit.actors import Agent, L
from sennit.adapters.testing import Scripted
from sennit.runtime import Actor, Runtime
from sennit.runtime.lowlevel import get_type_name

# For each package that exports them and each module name that a store records, the classes.
STORED_CLASSES = {
    ("runtime", "runtime.events"): (
        "ActorEnded ActorRestarted ActorStarted DeadLetter Dropped Event Text TurnEnded "
        "TurnFailed TurnStarted "
    ),
    ("runtime", "runtime.tree"): "ActorInfo",
    ("runtime", "runtime.errors"): (
        "ActorStopped Deadlock Diverged IdReused Interrupted LeaseLost SennitError StoreError "
    ),
    ("runtime", "runtime.stopping"): "Ended",
    ("runtime", "runtime.supervision"): "Supervision",
    ("actors", "actors.agents.approvals"): "Approval ApprovalRequested AwaitingApproval",
    ("actors", "actors.errors"): (
        "AuthError BadRequest BrokenReply BudgetExceeded ContextOverflow GaveUp InvalidOutput "
        "ModelError ModelTimeout NoOutput QuotaExceeded RateLimited Refused StrandError "
        "TooManySteps Truncated Unavailable UnknownApproval "
    ),
    ("actors", "actors.events"): (
        "CallEnded CallStarted Emitted StepEnded StepStarted ToolEnded ToolStarted "
    ),
    ("actors", "actors.runes.forks"): "CatchResult",
    ("actors", "actors.pipelines.transforms"): "Dropout Sample Shuffle Take",
    ("actors", "actors.messages"): "Image Message ToolCall",
    ("actors", "actors.usage"): "Price Usage",
    ("actors", "actors.model"): "Reply Schema",
    ("actors", "actors.memory"): "Summarize Window",
    ("adapters", "adapters.extras"): "MissingExtra",
    ("adapters", "adapters.stores.postgres"): "Postgres",
    ("adapters", "adapters.stores.sqlite"): "SQLite",
    ("adapters", "adapters.ray.errors"): "WorkerLost",
    ("adapters.config", "adapters.config.errors"): "ConfigError",
    ("adapters.mcp", "adapters.mcp.server"): "MCPError",
    ("adapters.testing", "adapters.testing.faults"): "Cut Raw Stall Status",
    ("adapters.testing", "adapters.testing.script"): "ScriptEnded",
    ("adapters.ray", "adapters.ray.worker"): "WorkerInfo",
    ("adapters.server", "adapters.server.traffic"): "Limits",
    ("benchmarks", "benchmarks.quality.errors"): "EvalError",
    ("benchmarks", "benchmarks.quality.data.items"): "Item",
    ("benchmarks", "benchmarks.quality.scoring.judges"): "Judge Pairwise",
    ("benchmarks", "benchmarks.quality.reports.report"): "Report",
    ("benchmarks.quality", "benchmarks.quality.attempts"): "Answer Attempt",
    ("benchmarks.quality", "benchmarks.quality.contest"): "Progress",
}


@pytest.mark.parametrize(("package", "stored_module"), STORED_CLASSES)
def test_exported_classes_keep_their_stored_names(package, stored_module):
    for name in STORED_CLASSES[package, stored_module].split():
        cls = getattr(import_module(f"sennit.{package}"), name)
        assert get_type_name(cls) == f"sennit.{stored_module}:{name}"


class Echo(Agent):
    model = Scripted("1", repeat=True)


def get_echo():
    return Runtime.current().get(Echo, "k")


async def test_unannotated_reference_keeps_its_stored_name(store, execute_sql):
    class Plain(Actor):
        pass

    class Receiver(Agent):
        def take_refs(self, *refs):
            pass

    async with Runtime(store=store) as rt:
        receiver = rt.get(Receiver, "k").with_id("x")
        await receiver.ask(Receiver.take_refs, rt.get(Plain, "k"), get_echo())

    [(arguments,)] = await execute_sql("SELECT arguments FROM sennit_inbox")
    assert [packed["type"] for packed in json.loads(arguments)["args"]] == [
        "sennit.runtime.cell:Cell",
        "sennit.runtime.storage.cell:StoredCell",
    ]


async def return_one():
    return 1


ONCE_FINGERPRINTS = {
    "ee200741946112abe222f02c": lambda: L.assistant(temp=0),
    "5a5be60694347c1228d1ea11": lambda: L.infer(),
    "6d5b198fdc399dac6d2add5d": lambda: L.all([return_one], limit=1),
    "60b5c2b988bba6b11034f3a9": lambda: L.strand(return_one),
    "4bb4dc803608ca53cac63ecb": lambda: L.race([return_one]),
    "9a8afda63ede1ed06520da95": lambda: L.run(return_one),
    "8aecfb164d89090ac4098ffe": lambda: L.user("Hi"),
    "e9b579999faffc787b9bf90b": lambda: L.idempotency_key(),
    "e9423c5f0b333a4ddf8a5854": lambda: get_echo().ask(Echo.chat, "Hi"),
    "fe80a49f4fcc782945a25264": lambda: get_echo().with_id("x").tell(Echo.chat, "Hi"),
}


async def test_once_fingerprints_of_built_in_operations_are_stable(store, execute_sql):
    async def run_operation(create_operation):
        await L.user("Hi")
        await L.once(create_operation())

    async with Runtime(store=store):
        for fingerprint, create_operation in ONCE_FINGERPRINTS.items():
            await L.run(run_operation(create_operation), model=Echo.model, key=fingerprint)

    rows = await execute_sql(
        "SELECT key, fingerprint FROM sennit_journal JOIN sennit_actors ON id = actor"
        " WHERE path = 'a1.'"
    )
    assert dict(rows) == {fingerprint: fingerprint for fingerprint in ONCE_FINGERPRINTS}
