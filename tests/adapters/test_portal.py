import asyncio
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar

import pytest

from sennit.actors import Agent, L, Unavailable
from sennit.adapters import Portal
from sennit.adapters.testing import Scripted
from sennit.runtime import Actor, Runtime, SennitError

current_user = ContextVar("user")


class ChatAgent(Agent):
    model = Scripted(lambda request: f"Seen {len(request.messages)}", record=False)


class BlockingActor(Actor):
    def __init__(self):
        self.cancel_count = 0

    async def block_until_cancelled(self):
        try:
            await self.say("Wait")
            await asyncio.Future()
        except asyncio.CancelledError:
            self.cancel_count += 1
            raise

    async def get_state(self):
        return self.cancel_count, current_user.get(None)


@pytest.fixture
def portal():
    thread_count = threading.active_count()
    with Portal() as portal:
        yield portal
    assert threading.active_count() == thread_count


def test_concurrent_threads_open_portal_once_and_share_one_agent():
    portal = Portal()

    def send_message(_):
        return portal.run(portal.get(ChatAgent, "ada").ask(ChatAgent.chat, "Hi"))

    with ThreadPoolExecutor(16) as executor:
        replies = list(executor.map(send_message, range(200)))
    portal.close()

    assert sorted(replies) == sorted(f"Seen {count}" for count in range(1, 400, 2))


def test_iterate_yields_stream_and_close_cancels_turn(portal):
    assert list(portal.iterate(portal.get(ChatAgent, "ada").stream(ChatAgent.chat, "Hi"))) == [
        "Seen",
        " 1",
    ]

    actor = portal.get(BlockingActor, "one")
    deltas = portal.iterate(actor.stream(BlockingActor.block_until_cancelled))
    assert next(deltas) == "Wait"
    deltas.close()

    assert portal.run(actor.ask(BlockingActor.get_state)) == (1, None)


def test_timeout_cancels_turn(portal):
    actor = portal.get(BlockingActor, "one")

    with pytest.raises(TimeoutError):
        portal.run(actor.ask(BlockingActor.block_until_cancelled), timeout=0.2)

    assert portal.run(actor.ask(BlockingActor.get_state), timeout=10) == (1, None)


def test_exceptions_and_context_variables_propagate_across_threads(portal):
    with pytest.raises(Unavailable):
        portal.run(L.run(L.assistant, model=Scripted(Unavailable("down"))))

    def get_user_in_turn(name):
        current_user.set(name)
        return portal.run(portal.get(BlockingActor, "one").ask(BlockingActor.get_state))[1]

    with ThreadPoolExecutor(2) as executor:
        assert list(executor.map(get_user_in_turn, "abcd")) == list("abcd")


async def test_portal_works_inside_running_event_loop(rt):
    async def get_runtime():
        return Runtime.current()

    with Portal() as portal:
        assert portal.run(L.run(get_runtime)) is portal.runtime
    assert await L.run(get_runtime) is rt


def test_closed_portal_raises_error(portal):
    portal.close()

    with pytest.raises(SennitError, match="closed"):
        portal.run(L.run(L.assistant))


def test_unclosed_portal_finishes_turns_at_exit_and_rejects_forked_child():
    script = """
import asyncio, os, warnings
from sennit.adapters import Portal
from sennit.runtime import Actor, SennitError

class DelayedPrinter(Actor):
    async def print_after_delay(self):
        await asyncio.sleep(0.1)
        await asyncio.to_thread(print, "finished")

portal = Portal()
printer = portal.get(DelayedPrinter, "one")
warnings.filterwarnings("ignore", ".* is multi-threaded, use of fork")
if not os.fork():
    try:
        portal.get(DelayedPrinter, "one")
    except SennitError as error:
        print(error)
else:
    os.wait()
    portal.run(printer.tell(DelayedPrinter.print_after_delay))
"""
    process = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, timeout=60
    )

    child_output, parent_output = process.stdout.splitlines()
    assert ("forked" in child_output, parent_output, process.returncode) == (True, "finished", 0)
