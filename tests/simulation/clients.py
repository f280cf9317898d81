"""The users of a cluster: senders, an approver, a reader, and an operator."""

import asyncio
from contextlib import suppress

from sennit.actors import Agent, AwaitingApproval
from sennit.runtime import Diverged, SennitError

from .agents import NewAgent, OldAgent, sender

POLL_INTERVAL = 0.4
READ_TIMEOUT = 1.0
MAX_FINAL_ATTEMPTS = 3
"""Attempts after the faults. A replay may raise each spawned fork's recorded outage once more."""


class ProcessLost(SennitError):
    """The process that served a request crashed or stopped before it responded."""


class Clients:
    def __init__(self, cluster):
        self.cluster = cluster
        self.history = cluster.history
        self.random = cluster.random
        self.have_faults_ended = False

    async def send_request(self, request, *, timeout=None, needs_new_version=False):
        """Return `await request(process)` for a random process, as a load balancer would."""
        process = await self.cluster.choose_process(needs_new_version=needs_new_version)
        start_time = self.cluster.loop.time()
        try:
            async with asyncio.timeout(timeout):
                result = await request(process)
        except Exception as error:
            if process not in self.cluster.processes:
                raise ProcessLost(process.name) from error
            raise
        finally:
            if timeout and (excess := self.cluster.loop.time() - start_time - timeout) > 0:
                process.record_event("timeout_exceeded", request.__name__, excess)
        if process.has_crashed:
            raise ProcessLost(process.name)
        return result

    async def send_job(self, job):
        """Send a job until it is accepted or answered, or until sending it again is unsafe."""

        async def send_message(process):
            ref = process.runtime.get(process.agent_class, job.key)
            ref = ref.with_id(job.id) if job.delivery.endswith("with_id") else ref
            method = NewAgent.run_new_job if job.needs_new_version else OldAgent.run_job
            self.history.record_event("sent", job.id, process.name)
            return await (ref.tell if job.delivery.startswith("tell") else ref.ask)(method, job.id)

        sender.set(job.id)
        await asyncio.sleep(job.send_time)
        timeout, final_failure_count = job.first_timeout, 0
        while True:
            is_final = self.have_faults_ended
            try:
                result = await self.send_request(
                    send_message, timeout=timeout, needs_new_version=job.needs_new_version
                )
            except AwaitingApproval:
                self.history.record_event("rejected", job.id)
            except (SennitError, TimeoutError) as error:
                self.history.record_event("send_failed", job.id, type(error).__name__)
                if not job.delivery.endswith("with_id"):
                    return
                final_failure_count += is_final and not isinstance(
                    error, ProcessLost | TimeoutError
                )
                if final_failure_count == MAX_FINAL_ATTEMPTS:
                    self.history.record_event("final_error", job.id, repr(error))
                    return
            else:
                kind = "accepted" if job.delivery.startswith("tell") else "answered"
                self.history.record_event(kind, job.id, result)
                return
            timeout = None
            await asyncio.sleep(POLL_INTERVAL)

    async def decide_approvals(self, key):
        """Approve or deny each call as the program specifies, for ever."""

        async def list_approvals(process):
            return await process.runtime.get(process.agent_class, key).ask(Agent.approvals)

        while True:
            await asyncio.sleep(self.random.uniform(0, 2 * POLL_INTERVAL))
            with suppress(SennitError, TimeoutError):
                for approval in await self.send_request(list_approvals, timeout=READ_TIMEOUT):
                    await self.decide_approval(key, approval)

    async def decide_approval(self, key, approval):
        label, token = approval.arguments["label"], approval.arguments["token"]
        method = Agent.approve if self.cluster.steps[label].kind == "approved" else Agent.deny

        async def send_decision(process):
            await process.runtime.get(process.agent_class, key).ask(method, approval.id)

        async def interrupt_turn(process):
            await process.runtime.get(process.agent_class, key).interrupt()

        self.history.record_event(f"{method.__name__}_sent", label, token)
        try:
            await self.send_request(send_decision)
        except SennitError as error:
            self.history.record_event("decision_failed", label, type(error).__name__)
            if isinstance(error, Diverged):  # This is a violation unless the store lost records.
                await self.send_request(interrupt_turn)
        else:
            self.history.record_event(f"{method.__name__}_confirmed", label, token)

    async def read_randomly(self, key):
        """Read an agent a few times while it works."""

        async def read_agent(process):
            method = self.random.choice([Agent.messages, OldAgent.get_log])
            self.history.record_event("read", key, (method.__name__, process.name))
            await process.runtime.get(process.agent_class, key).ask(method)

        for _ in range(self.random.randint(0, 3)):
            await asyncio.sleep(self.random.random())
            with suppress(SennitError, TimeoutError):
                await self.send_request(read_agent, timeout=READ_TIMEOUT)

    async def export_agent(self, key):
        """Return what is stored of an agent, or None."""

        async def read_export(process):
            with suppress(LookupError):
                return await process.runtime.stored.export(process.agent_class, key)

        return await self.send_until_served(read_export)

    async def wait_until_drained(self):
        for key in self.cluster.scenario.keys:
            while (export := await self.export_agent(key)) and any(
                message["status"] != "failed" for message in export["mail"]
            ):
                await asyncio.sleep(POLL_INTERVAL)

    async def retry_dead_letters(self):
        """Record the dead letters, fix the defects, and retry the jobs that had one."""

        async def retry_letters(process):
            stored = process.runtime.stored
            for letter in await stored.list_dead_letters():
                [job_id] = letter.args
                self.history.record_event("dead_letter", job_id, repr(letter.error))
                if self.cluster.jobs[job_id].defect:
                    self.history.record_event("retried", job_id)
                    await stored.retry_dead_letter(letter)

        self.cluster.are_defects_fixed = True
        await self.send_until_served(retry_letters)

    async def send_until_served(self, request):
        while True:
            with suppress(ProcessLost):
                return await self.send_request(request, needs_new_version=True)
