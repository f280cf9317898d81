"""Multiple processes on one store, with SIGKILL. SENNIT_TEST_KILLS sets the kill count."""

import asyncio
import itertools
import os
import random
import signal
from collections import Counter

import pytest

from sennit.runtime import DeadLetter

from ..pairing import are_tool_calls_paired
from . import subprocess_targets
from .harness import Shop, get_inbox_statuses, get_texts, wait_until

KILL_COUNT = int(os.environ.get("SENNIT_TEST_KILLS", "4"))


async def wait_for_exit(child):
    await asyncio.to_thread(child.join)
    return child.exitcode


async def test_each_process_sees_turns_of_other_processes(harness, start_process):
    children = [start_process(subprocess_targets.run_turns, harness, name, 10) for name in "abc"]
    assert [await wait_for_exit(child) for child in children] == [0] * 3
    async with harness.open_runtime() as rt:
        message_counts = [
            int(text.split()[-1]) for text in (await get_texts(rt.get(Shop, "k")))[::2]
        ]
    assert message_counts == list(range(1, 61, 2))


@pytest.mark.parametrize("send_mode", ["plain", "with id", "idempotent"])
async def test_kill_at_any_write_repeats_only_idempotent_tools(harness, start_process, send_mode):
    tool_name, outcomes = "ship" if send_mode == "idempotent" else "charge", set()
    async with harness.open_runtime() as rt:
        for crash_point in itertools.count():
            text, ref = f"{tool_name} {crash_point}.", rt.get(Shop, str(crash_point))
            child = start_process(
                subprocess_targets.crash_at_write, harness, crash_point, text, send_mode != "plain"
            )
            if await wait_for_exit(child) == 0:
                break
            assert child.exitcode == -signal.SIGKILL
            if send_mode != "plain":
                await ref.with_id("x").ask(Shop.chat, text)
            messages, run_count = await ref.ask(Shop.messages), len(harness.read_log(text))
            assert are_tool_calls_paired(messages)
            results = [
                "unknown" if message.is_error else "done"
                for message in messages
                if message.role == "tool"
            ]
            outcomes.add((*results, run_count))
            assert len(set(harness.read_log(f"key {crash_point}."))) <= 1
            assert await ref.ask(Shop.get_charge_count) == (
                tool_name == "charge" and results == ["done"]
            )
    non_idempotent_outcomes = {("unknown", 0), ("unknown", 1), ("done", 1)}
    expected = {
        "plain": {(0,), *non_idempotent_outcomes},
        "with id": non_idempotent_outcomes,
        "idempotent": {("done", 1), ("done", 2)},
    }
    assert outcomes == expected[send_mode]


async def test_repeatedly_killed_turn_is_marked_failed(harness, start_process):
    for attempt in range(4):
        child = start_process(subprocess_targets.crash_before_first_token, harness, attempt == 0)
        assert await wait_for_exit(child) == -signal.SIGKILL
    events = []
    async with harness.open_runtime(on_event=events.append) as rt:
        assert await rt.get(Shop, "k").ask(Shop.chat, "next") == "re next"
        [(status, error)] = await get_inbox_statuses(rt)
    assert status == "failed" and "started 4 times" in error
    assert any(isinstance(event, DeadLetter) for event in events)
    assert harness.read_log() == ["model hello"] * 4 + ["model next"]


@pytest.mark.timeout(120 + 2 * KILL_COUNT)
async def test_kills_under_load_cause_no_lost_or_duplicate_turns(harness, start_process):
    async def start_load_process(name):
        async def has_started():
            return harness.read_log(f"started {name}")

        child = start_process(subprocess_targets.generate_load, harness, name)
        await wait_until(has_started)
        return child

    rng, children = random.Random(0), [await start_load_process("first")]
    for kill_index in range(KILL_COUNT):
        children.append(await start_load_process(f"p{kill_index}."))
        await asyncio.sleep(rng.uniform(0, 0.15))
        for child in [children.pop(rng.randrange(2)), *(children * (kill_index == KILL_COUNT - 1))]:
            child.kill()
            assert await wait_for_exit(child) == -signal.SIGKILL

    prompt_counts, completed_prompts, failed_prompts = Counter(), set(), set()
    async with harness.open_runtime() as rt:
        for key in subprocess_targets.KEYS:
            messages = await rt.get(Shop, key).ask(Shop.messages)
            assert are_tool_calls_paired(messages)
            for message in messages:
                if message.role == "user":
                    prompt_counts[prompt := message.text] += 1
                elif message.role == "assistant" and message.text:
                    completed_prompts.add(prompt)
            charge_count = sum(
                message.role == "tool" and not message.is_error for message in messages
            )
            assert await rt.get(Shop, key).ask(Shop.get_charge_count) == charge_count
            for inbox_row in (await rt.stored.export(Shop, key))["mail"]:
                assert "started 4 times" in inbox_row["error"]
                failed_prompts.add(inbox_row["args"][0])

    # A log line that uses a call's result proves that the call was already journaled.
    recorded, acknowledged = set(), set()
    for line in harness.read_log():
        assert line not in recorded
        match line.split(" ", 2):
            case ["got", "re", item]:
                recorded.add(f"model {item}")
            case ["charge", order]:
                recorded |= {line, f"model {line}"}
                assert prompt_counts[line] == 1
            case ["acknowledged", send_mode, text]:
                acknowledged.add(text)
                if send_mode != "tell":
                    order = text.split()[-1]
                    recorded |= {f"model {text}", f"model charged {order}"}
    print(
        f"{KILL_COUNT} kills: {len(acknowledged)} turns acknowledged, {len(failed_prompts)} failed"
    )
    assert acknowledged and acknowledged <= completed_prompts | failed_prompts
    assert set(prompt_counts.values()) == {1}
