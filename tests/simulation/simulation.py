"""Runs one scenario: the workload under faults, the recovery, and a final inspection."""

import asyncio
import logging
from contextlib import contextmanager
from dataclasses import dataclass, field

import pytest

from sennit.actors import Agent
from sennit.adapters.testing import VirtualClockLoop

from .agents import OldAgent
from .clients import Clients
from .cluster import Cluster
from .determinism import patch_nondeterminism
from .history import History
from .scenarios import Call, Scenario

FAULT_PERIOD = 1.5
"""Seconds during which faults may begin."""
TIME_LIMIT = 300.0
"""Virtual seconds within which all work must end."""


@dataclass
class Run:
    scenario: Scenario
    history: History = field(default_factory=History)
    log_lines: list[str] = field(default_factory=list)
    has_finished: bool = False
    exports: dict[str, dict] = field(default_factory=dict)
    """What is stored of each agent at the end."""
    views: list[tuple[str, list, list]] = field(default_factory=list)
    """A key, with the messages and the state's log that one process returns for it at the end."""
    exports_after_reads: dict[str, dict] = field(default_factory=dict)


def run_scenario(scenario):
    run = Run(scenario)
    with asyncio.Runner(loop_factory=VirtualClockLoop) as runner, capture_logs(run.log_lines):
        runner.run(simulate_cluster(run))
    return run


async def simulate_cluster(run):
    with patch_nondeterminism(run.scenario.seed):
        cluster = Cluster(run.scenario, run.history)
        cluster.start_processes()
        try:
            async with asyncio.timeout(TIME_LIMIT):
                await run_workload(Clients(cluster))
                await inspect_agents(Clients(cluster), run)
            run.has_finished = True
        except TimeoutError:
            pass
        finally:
            await cluster.aclose()


async def run_workload(clients):
    cluster, scenario = clients.cluster, clients.cluster.scenario
    calls = [step for step in cluster.steps.values() if isinstance(step, Call)]
    needs_approver = any(call.kind in ("approved", "denied") for call in calls)
    async with asyncio.TaskGroup() as group:
        approvers = [
            group.create_task(clients.decide_approvals(key))
            for key in scenario.keys
            if needs_approver
        ]
        tasks = [group.create_task(clients.send_job(job)) for job in scenario.jobs]
        tasks += [group.create_task(clients.read_randomly(key)) for key in scenario.keys]
        await asyncio.sleep(FAULT_PERIOD)
        await cluster.end_faults()
        clients.have_faults_ended = True
        await asyncio.wait(tasks)
        await clients.wait_until_drained()
        await clients.retry_dead_letters()
        await clients.wait_until_drained()
        for approver in approvers:
            approver.cancel()


async def inspect_agents(clients, run):
    for key in run.scenario.keys:
        if export := await clients.export_agent(key):
            run.exports[key] = export
            for process in list(clients.cluster.processes):
                ref = process.runtime.get(process.agent_class, key)
                run.views.append(
                    (key, await ref.ask(Agent.messages), await ref.ask(OldAgent.get_log))
                )
            run.exports_after_reads[key] = await clients.export_agent(key)


@contextmanager
def capture_logs(lines):
    class ListHandler(logging.Handler):
        def emit(self, record):
            lines.append(record.getMessage())

    logger = logging.getLogger("sennit")
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(logger, "handlers", [*logger.handlers, ListHandler()])
        monkeypatch.setattr(logger, "propagate", False)
        yield
