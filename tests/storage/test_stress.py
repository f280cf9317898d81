"""Seeded load on two runtimes, with cancellations, interrupts, stops, approvals and restarts."""

import asyncio
import os
import random
from collections import Counter
from contextlib import suppress

import pytest

from sennit.actors import AwaitingApproval, GaveUp, Unavailable, UnknownApproval
from sennit.runtime import ActorStopped, Interrupted

from ..pairing import are_tool_calls_paired
from .harness import Shop, wait_until

SEEDS = range(int(os.environ.get("SENNIT_TEST_SEEDS", "2")))
KEYS = "abc"
ACTIONS = ["ask", "id", "tell", "decide"] * 2 + ["stream", "interrupt", "stop"]
EXPECTED_ERRORS = ActorStopped, AwaitingApproval, GaveUp, Interrupted, TimeoutError, Unavailable


async def approve_all(ref):
    for approval in await ref.ask(Shop.approvals):
        with suppress(UnknownApproval):
            await ref.ask(Shop.approve, approval.id)


@pytest.mark.parametrize("seed", SEEDS)
async def test_no_turn_is_lost_duplicated_or_blocked(harness, execute_sql, seed):
    rng, acknowledged_asks, accepted_tells = random.Random(seed), set(), set()
    original_run_step = harness.run_step

    async def run_step_with_faults(name):
        await original_run_step(name)
        await asyncio.sleep(rng.choice([0, 0, 0.003]))
        if name.startswith("model") and rng.random() < 0.05:
            raise Unavailable("down")

    async def read_stream(ref, text):
        async with ref.stream(Shop.chat, text) as stream:
            return [chunk async for chunk in stream]

    async def run_random_action(rt, order):
        ref = rt.get(Shop, rng.choice(KEYS))
        text = rng.choice(["{0}", "{0}", "charge {0}", "ship {0}", "charge {0}, refund {0}"])
        text = text.format(order)
        with suppress(*EXPECTED_ERRORS):
            match rng.choice(ACTIONS):
                case "tell":
                    await ref.tell(Shop.chat, text)
                    accepted_tells.add(text)
                case "decide":
                    await approve_all(ref)
                case "interrupt":
                    await ref.interrupt()
                case "stop":
                    await ref.stop(rng.choice([0, 0.01]))
                case send_mode:
                    for _ in range(3 if send_mode == "id" else 1):
                        with suppress(TimeoutError, Unavailable):
                            async with asyncio.timeout(rng.choice([0.002, 0.01, 0.1])):
                                sender = ref.with_id(order) if send_mode == "id" else ref
                                await (
                                    read_stream(sender, text)
                                    if send_mode == "stream"
                                    else sender.ask(Shop.chat, text)
                                )
                            acknowledged_asks.add(text)

    async def run_client(rt, name):
        for index in range(8):
            await run_random_action(rt, f"{name}-{index}.")

    async def run_host(name):
        for restart_index in range(3):
            async with harness.open_runtime(resident=1) as rt:
                client_tasks = [
                    asyncio.create_task(run_client(rt, f"{name}{restart_index}{client_index}"))
                    for client_index in range(3)
                ]
                await asyncio.wait(client_tasks, return_when=asyncio.FIRST_COMPLETED)
            await asyncio.gather(*client_tasks)

    harness.run_step = run_step_with_faults
    await asyncio.gather(run_host("x"), run_host("y"))
    harness.run_step = original_run_step

    prompt_counts, completed_prompts, failed_prompts = Counter(), set(), set()
    async with harness.open_runtime() as rt:
        for key in KEYS:
            ref = rt.get(Shop, key)

            async def approve_and_chat(ref=ref):
                await approve_all(ref)
                with suppress(AwaitingApproval):
                    return await ref.ask(Shop.chat, f"last {ref.key}")

            await wait_until(approve_and_chat)
            messages = await ref.ask(Shop.messages)
            assert are_tool_calls_paired(messages)
            for message in messages:
                if message.role == "user":
                    prompt_counts[prompt := message.text] += 1
                elif message.text.startswith("re ") and not message.interrupted:
                    completed_prompts.add(prompt)
            charge_count = sum(message.text.startswith("charged") for message in messages)
            assert await ref.ask(Shop.get_charge_count) == charge_count
            for inbox_row in (await rt.stored.export(Shop, key))["mail"]:
                assert inbox_row["status"] == "failed"
                failed_prompts.add(inbox_row["args"][0])

    effect_counts = Counter(harness.read_log("charge") + harness.read_log("refund"))
    assert set(prompt_counts.values()) == {1} and set(effect_counts.values()) <= {1}
    assert all(any(effect in text for text in prompt_counts) for effect in effect_counts)
    assert (
        acknowledged_asks <= completed_prompts
        and accepted_tells <= completed_prompts | failed_prompts
    )
    assert (
        await execute_sql(
            "SELECT * FROM sennit_actors WHERE holder IS NOT NULL OR tail IS NOT NULL"
        )
        == []
    )
    assert await execute_sql("SELECT * FROM sennit_journal") == []
