"""What an instance of a stored agent runs through, and what it keeps in memory."""

import asyncio
import gc
import weakref

import pytest

from sennit.runtime import Runtime

from .harness import Shop


class Payload:
    pass


class Inspectable(Shop):
    def get_weak_self(self):
        return weakref.ref(self)

    def take_payload(self, payload):
        pass


async def test_stopped_agent_is_freed_while_its_reference_lives(harness):
    async with harness.open_runtime(Inspectable) as rt:
        ref = rt.get(Inspectable, "k")
        weak_agent = await ref.ask(Inspectable.get_weak_self)
        await ref.stop()
        gc.collect()
        assert weak_agent() is None


# A pooled PostgreSQL connection keeps the context, and so the turn, of its last user.
@pytest.mark.parametrize("store", ["sqlite"], indirect=True)
async def test_idle_agent_does_not_keep_the_arguments_of_its_last_turn(harness):
    async with harness.open_runtime(Inspectable) as rt:
        weak_payload = weakref.ref(payload := Payload())
        await rt.get(Inspectable, "k").ask(Inspectable.take_payload, payload)
        del payload
        await asyncio.sleep(0)
        gc.collect()
        assert weak_payload() is None


async def test_on_turn_of_a_factorys_subclass_wraps_messages_sent_before_activation(harness):
    turn_log = []

    class Audited(Shop):
        async def on_turn(self, handle):
            turn_log.append("turn")
            return await handle()

    async with Runtime(store=harness.store) as rt:
        rt.register(Shop, lambda: Audited(harness))
        ref = rt.get(Shop, "k")
        unopened_stream = ref.stream(Shop.chat, "second")
        await ref.ask(Shop.chat, "first")
        assert await unopened_stream.result() == "re second"
    assert turn_log == ["turn", "turn"]
