"""Strands: messages, forks, cancellation and usage errors."""

import asyncio
import gc
import itertools
import pickle
import warnings

import anyio
import pytest

from sennit.actors import (
    Conversation,
    Image,
    L,
    Message,
    Refused,
    Reply,
    Strand,
    StrandError,
    Truncated,
    Usage,
)
from sennit.adapters.testing import Scripted
from sennit.runtime import Actor, ActorStopped, Deadlock

pytestmark = pytest.mark.virtual_clock


async def resolve_after(delay, value, log=None):
    try:
        await asyncio.sleep(delay)
    except asyncio.CancelledError:
        await asyncio.sleep(1)
        log.append(f"{value} cleaned up")
        raise
    if isinstance(value, Exception):
        raise value
    return value


async def test_text_and_template_values_are_inserted_verbatim():
    async def main():
        await L.user("  {kept}\n")
        await L.user("\n    a {x}\n      b\n", x="  {y}\n  z")
        await L.user("Look", Image("https://example.test/a.png"))
        await L.append({"role": "assistant", "content": "ok"})
        return [message.content for message in await L.messages()]

    image_content = ("Look", Image("https://example.test/a.png"))
    assert await L.run(main) == ["  {kept}\n", "a   {y}\n  z\n  b", image_content, "ok"]


async def test_awaited_helper_shares_the_conversation(echo_model):
    async def append_message():
        await L.user("b")

    async def main():
        await append_message()
        return await L.infer(), len(await L.messages())

    assert await L.run(main, model=echo_model, messages=[Message("user", "a")]) == ("a | b", 2)


async def test_focus_is_scoped_to_its_block_or_child_strand():
    outer, inner = Scripted("outer", repeat=True), Scripted("inner", repeat=True)

    async def main():
        with L.focus(inner):
            first = await L.strand(L.assistant)
        async with L.focus(inner):
            second = await L.assistant()
        await L.strand(L.focus(inner))
        return first, second, await L.assistant()

    assert await L.run(main, model=outer) == ("inner", "inner", "outer")


async def test_locals_are_copied_to_children():
    async def run_child():
        child_locals = await L.locals()
        child_locals["depth"] += 1
        return child_locals

    async def main():
        (await L.locals())["depth"] = 0
        return await L.strand(run_child), await L.locals()

    assert await L.run(main) == ({"depth": 1}, {"depth": 0})


async def test_fork_is_a_child_actor_that_shares_parent_messages(rt):
    async def run_child():
        return rt.tree(), await L.messages()

    async def main():
        await L.user("shared")
        return await L.strand(run_child), await L.messages()

    ([parent, fork], child_messages), parent_messages = await L.run(main, runtime=rt)
    assert fork.parent == parent.address
    assert child_messages[0] is parent_messages[0]
    assert rt.tree() == []


async def test_try_and_finally_work_around_rune_in_generator():
    log = []

    def main():
        try:
            yield from L.assistant()
        except KeyError:
            log.append("caught")
        try:
            yield from L.strand(lambda: asyncio.sleep(10))
        finally:
            yield from L.user("still works")
            log.append("finally")

    with anyio.move_on_after(1):
        await L.run(main, model=Scripted(KeyError()))
    assert log == ["caught", "finally"]


async def test_first_failure_cancels_and_awaits_siblings_then_propagates():
    log, error = [], KeyError("first")
    with pytest.raises(KeyError) as exc_info:
        await L.all(
            [resolve_after(10, "a", log), resolve_after(1, error), resolve_after(1, "never")],
            limit=2,
        )
    assert exc_info.value is error
    assert log == ["a cleaned up"]


async def test_all_preserves_order_and_respects_limit():
    assert await L.all((resolve_after(delay, delay) for delay in (3, 1, 1, 1)), limit=2) == [
        3,
        1,
        1,
        1,
    ]
    assert asyncio.get_running_loop().time() == 3
    assert await L.all({}) == {}


async def test_race_returns_first_success_or_raises_first_failure():
    log = []
    assert (
        await L.run(
            L.race(
                [resolve_after(1, KeyError()), resolve_after(2, "b"), resolve_after(9, "c", log)]
            )
        )
        == "b"
    )
    assert log == ["c cleaned up"]
    with pytest.raises(KeyError):
        await L.run(L.race([resolve_after(2, OSError()), resolve_after(1, KeyError())]))


async def test_each_is_lazy_and_break_cancels_remaining_forks():
    generated, log = [], []

    def generate_unbounded():
        for number in itertools.count():
            generated.append(number)
            yield resolve_after(5 if number == 0 else 1, number, log)

    async def main():
        results = []
        async for number in L.each(generate_unbounded(), limit=2):
            results.append(number)
            if len(results) == 3:
                break
        await asyncio.sleep(10)
        return results

    assert await L.run(main) == [1, 2, 3]
    assert (generated, log) == ([0, 1, 2, 3], ["0 cleaned up"])


async def test_each_forks_from_initial_conversation_and_accepts_async_source(echo_model):
    async def generate_definitions():
        for _ in range(3):
            yield L.assistant

    async def main():
        await L.user("start")
        return [
            await L.user("noise") or text async for text in L.each(generate_definitions(), limit=1)
        ]

    assert await L.run(main, model=echo_model) == ["start"] * 3


async def test_cancellation_propagates_through_catch():
    log = []

    async def main():
        log.append(await L.catch(resolve_after(10, "a", log)))

    with pytest.raises(TimeoutError):
        await asyncio.wait_for(L.run(main), 1)
    assert log == ["a cleaned up"]


async def test_strands_exchange_messages_through_mailboxes():
    async def double_values(parent):
        while (value := await L.receive()) is not None:
            await parent.tell(Strand.send, value * 2)
        return "bye"

    async def main():
        child = await L.spawn(double_values(await L.ref()))
        for value in (1, 2, None):
            await child.send(value)
        return await L.receive(), await L.receive(), await child

    assert await L.run(main) == (2, 4, "bye")


async def test_spawned_child_stops_with_parent_and_its_failure_is_logged(caplog):
    log = []

    async def main():
        await L.spawn(resolve_after(1, KeyError("unheard")))
        await asyncio.sleep(2)
        return await L.spawn(resolve_after(100, "child", log))

    with pytest.raises(ActorStopped):
        await (await L.run(main)).result()
    assert "unheard" in caplog.text


async def test_deep_fork_chain_does_not_overflow_stack():
    async def fork_recursively(depth):
        if depth == 0:
            return await L.assistant()
        await L.user("down")
        return await L.strand(fork_recursively(depth - 1))

    async def main():
        return await fork_recursively(3000), (await L.usage()).calls

    assert await L.run(main, model=Scripted("bottom")) == ("bottom", 1)


def test_long_conversation_can_be_pickled():
    conversation = Conversation().extend(Message("user", str(index)) for index in range(5000))
    assert pickle.loads(pickle.dumps(conversation)).messages() == conversation.messages()


class Host(Actor):
    async def run_definition(self, definition):
        return await L.run(definition)

    async def use_rune_outside_strand(self):
        await L.user("hello")

    def ping(self):
        return "pong"


async def test_deadlock_through_fork_is_detected(rt):
    host = await rt.spawn(Host)
    with pytest.raises(Deadlock):
        await host.ask(
            Host.run_definition, L.all([lambda: host.ask(Host.ping), lambda: asyncio.sleep(9)])
        )


async def test_race_deadlocks_only_if_every_branch_does(rt):
    host = await rt.spawn(Host)

    def ask_host():
        return host.ask(Host.ping)

    assert (
        await host.ask(Host.run_definition, L.race([ask_host, resolve_after(5, "free")])) == "free"
    )
    with pytest.raises(Deadlock):
        await host.ask(Host.run_definition, L.race([ask_host, ask_host]))


async def test_current_strand_does_not_propagate_through_messages(rt):
    host = await rt.spawn(Host)
    with pytest.raises(StrandError, match="only inside a strand"):
        await L.run(lambda: host.ask(Host.use_rune_outside_strand))


async def test_invalid_usage_raises_descriptive_errors(echo_model):
    async def leak_task():
        async def append_after_delay():
            await asyncio.sleep(1)
            await L.user("late")

        return asyncio.create_task(append_after_delay())

    def yield_without_from():
        yield L.user("no from")

    with pytest.raises(StrandError, match="only inside a strand"):
        await L.user("outside")
    with pytest.raises(StrandError, match="has ended"):
        await (await L.run(leak_task))
    with pytest.raises(StrandError, match="No model is in focus"):
        await L.run(L.assistant())
    with pytest.raises(StrandError, match=r"L\.all"):
        await L.run(lambda: asyncio.gather(L.assistant(), L.assistant()), model=echo_model)
    with pytest.raises(TypeError, match="yield from"):
        await L.run(yield_without_from)
    with pytest.raises(TypeError, match="returns one, got int"):
        await L.run(lambda: 3)
    with pytest.raises(TypeError, match="images, got int"):
        await L.run(L.user(3))
    with pytest.raises(ValueError, match="Double any brace"):
        await L.run(L.user('{"a": {b}}', b=1))


@pytest.mark.parametrize("make_rune", [lambda: L.user("x"), lambda: L.focus(Scripted()), L.stream])
def test_unawaited_rune_warns(make_rune):
    with pytest.warns(RuntimeWarning, match=r"L\.\w+'? was never"):
        make_rune()
        gc.collect()


def make_reply(text, stop):
    return Reply(Message("assistant", text), Usage(10, 5), stop)


async def test_reply_truncated_at_explicit_max_tokens_is_returned_with_warning(caplog):
    model = Scripted(make_reply("half a", "length"))
    assert await L.run(L.assistant(max_tokens=5), model=model) == "half a"
    assert "reply truncated" in caplog.text


@pytest.mark.parametrize(
    ("stop", "make_rune", "error_type"),
    [
        ("length", lambda: L.assistant(), Truncated),
        ("length", lambda: L.integer(max_tokens=5), Truncated),
        ("refusal", lambda: L.assistant(), Refused),
    ],
)
async def test_other_incomplete_replies_raise_and_count_toward_usage(stop, make_rune, error_type):
    async def main():
        with pytest.raises(error_type) as exc_info:
            await make_rune()
        return exc_info.value, await L.usage(), await L.messages()

    error, usage, messages = await L.run(main, model=Scripted(make_reply('{"value": 1', stop)))
    assert (error.text, error.usage.tokens, usage.tokens, messages) == ('{"value": 1', 15, 15, [])


async def test_each_yields_results_while_source_is_blocked():
    queue = asyncio.Queue()

    async def generate_definitions():
        while (number := await queue.get()) < 3:
            yield resolve_after(1, number)

    async def main():
        queue.put_nowait(0)
        return [
            queue.put_nowait(number + 1) or number
            async for number in L.each(generate_definitions())
        ]

    assert await L.run(main) == [0, 1, 2]


def test_image_from_file_infers_media_type_from_extension(tmp_path):
    for name in ("a.png", "a.txt"):
        (tmp_path / name).write_bytes(b"png")
    assert Image.from_file(tmp_path / "a.png").get_inline_data() == ("image/png", "cG5n")
    with pytest.raises(ValueError, match="must have an image extension"):
        Image.from_file(tmp_path / "a.txt")


async def test_forks_cancelled_before_starting_do_not_warn():
    async def process_row(number):
        await asyncio.sleep(0)
        assert number != 3

    async def run_batch():
        async for _ in L.each(map(process_row, range(100)), limit=8):
            pass

    with warnings.catch_warnings(record=True) as recorded_warnings:
        warnings.simplefilter("always")
        with pytest.raises(AssertionError):
            await L.run(run_batch)
        gc.collect()
    assert recorded_warnings == []
