"""Pipelines through `run` and as a model."""

import asyncio
import hashlib
import random

import mixture_llm
import pytest

import sennit.actors
from sennit.actors import (
    Aggregate,
    BadRequest,
    BrokenReply,
    ClientModel,
    Dropout,
    L,
    Map,
    Message,
    NoOutput,
    Pipeline,
    Propose,
    Rank,
    Refine,
    Reply,
    Shuffle,
    Synthesize,
    Take,
    Unavailable,
    Usage,
    Vote,
    moa,
    moa_lite,
    run,
    self_moa,
)
from sennit.adapters.testing import Scripted, calls

from ...pairing import are_tool_calls_paired
from .fake_client import fake_client

pytestmark = pytest.mark.virtual_clock


def generate_random_steps(rng):
    def choose_agents():
        return rng.choices("abcd", k=rng.randint(1, 4))

    def choose_sampling_options():
        return rng.choice([(), (0.1,), (0.0, 77)])

    def choose_prompt(text):
        return rng.choice([(), (text, *choose_sampling_options())])

    argument_factories = {
        "Propose": lambda: (choose_agents(), *choose_sampling_options()),
        "Synthesize": lambda: (choose_agents(), *choose_prompt("Merge {these}.")),
        "Aggregate": lambda: ("a", *choose_prompt("Join.")),
        "Vote": lambda: ("b", *choose_prompt("Pick.")),
        "Refine": lambda: (choose_agents(), *choose_prompt("{query}: {text}")),
        "Rank": lambda: ("ranker", rng.randint(1, 4), *choose_prompt("{n} of {responses}")),
        "Take": lambda: (rng.randint(0, 3),),
        "Filter": lambda: (lambda text: text[0] < "b",),
        "Map": lambda: (str.upper,),
    }
    names = ["Propose"] * (rng.random() < 0.9) + rng.choices(
        list(argument_factories), k=rng.randint(0, 6)
    )
    return [(name, argument_factories[name]()) for name in names]


@pytest.mark.parametrize("seed", range(0, 400, 20))
async def test_requests_outputs_and_result_match_mixture_llm(seed):
    async def run_and_record(package, steps):
        requests = []

        async def recording_client(**request):
            requests.append(request)
            digest = hashlib.sha256(f"{len(requests)} {request}".encode()).hexdigest()
            if request["model"] == "ranker":
                return ", ".join(str(int(digit, 16) % 6) for digit in digest[:4]), 5, 4
            return f"{digest[:8]} {{braces}}\n1. é", 7, len(requests)

        pipeline = [getattr(package, name)(*fields) for name, fields in steps]
        result, history = await package.run(pipeline, "Why {so}?", recording_client)
        records = [
            (
                step["step"],
                step["outputs"],
                [
                    (call["model"], call["in_tokens"], call["out_tokens"])
                    for call in step["llm_calls"]
                ],
            )
            for step in history
        ]
        return requests, records, result

    for case in range(seed, seed + 20):
        steps = generate_random_steps(random.Random(case))
        assert await run_and_record(sennit.actors, steps) == await run_and_record(
            mixture_llm, steps
        ), case


@pytest.mark.parametrize(
    "name", ["P_SYNTH", "P_REFINE", "P_VOTE", "P_RANK", "DEFAULT_TEMP", "DEFAULT_MAX_TOKENS"]
)
def test_constants_match_mixture_llm(name):
    assert getattr(sennit.actors, name) == getattr(mixture_llm.core, name)


async def test_step_is_an_actor_with_one_child_per_call(rt):
    trees = []

    async def inspecting_client(**request):
        trees.append(rt.tree())
        await asyncio.sleep(1)
        request["messages"][0]["content"] += " (mine)"
        return request["messages"][0]["content"], 1, 1

    _, [record] = await run([Propose(["a", "b"])], "q", inspecting_client, runtime=rt)
    _, step, *children = trees[0]
    assert step.address.startswith("Stage")
    assert [branch.parent for branch in children] == [step.address] * 2
    assert record["outputs"] == ["q (mine)"] * 2


async def test_failed_and_empty_calls_are_recorded_without_cancelling_siblings(caplog):
    result, [record] = await run([Propose(["broken", "empty", "a"])], "q", fake_client)
    broken, empty, successful = record["llm_calls"]
    assert (result, broken["error"], "error" in successful) == ("a", "OSError('down')", False)
    assert ("empty" in empty["error"], empty["in_tokens"]) == (True, 3)
    assert caplog.text.count("call failed") == 2


@pytest.mark.parametrize(
    ("step", "expected_outputs"),
    [
        (Refine(["broken", "x"]), ["a", "x", "c"]),
        (Propose(["broken"]), ["a", "b", "c"]),
        (Synthesize(["broken", "empty"]), ["a", "b", "c"]),
        (Aggregate("broken"), ["a", "b", "c"]),
        (Vote("empty"), ["a", "b", "c"]),
        (Rank("broken", 2), ["a", "b"]),
    ],
)
async def test_failed_calls_fall_back_to_input_responses(step, expected_outputs):
    _, history = await run([Propose(["a", "b", "c"]), step], "q", fake_client)
    assert history[1]["outputs"] == expected_outputs


async def test_no_output_returns_empty_string_from_run_and_raises_from_model():
    steps = [Propose(["broken"]), Aggregate("a")]
    result, history = await run(steps, "q", fake_client)
    assert (result, history[1]["llm_calls"]) == ("", [])
    with pytest.raises(NoOutput, match="down"):
        await L.run(
            L.assistant, model=Pipeline(steps, fake_client), messages=[Message("user", "q")]
        )


async def test_step_exception_has_history_of_completed_steps():
    with pytest.raises(ValueError, match="invalid literal") as exception_info:
        await run([Propose(["a"]), Map(int)], "q", fake_client)
    assert exception_info.value.history[0]["outputs"] == ["a"]


async def test_custom_step_calls_models_and_is_recorded():
    class Translate:
        async def apply(self, stage):
            prompts = [f"In French: {text}" for text in stage.responses]
            return await stage.ask(
                [Scripted(lambda request: request.messages[-1].text)] * 2, prompts
            )

    _, [_, record] = await run([Propose(["a", "b"]), Translate()], "q", fake_client)
    assert (record["step"], len(record["llm_calls"])) == ("Translate", 2)
    assert record["outputs"] == ["In French: a", "In French: b"]


@pytest.mark.parametrize(
    ("step", "error_pattern"),
    [
        ("Aggregate", "is not a step"),
        (Shuffle, "Call it"),
        (Synthesize("gpt"), "`agents` must be a list"),
        (Synthesize([]), "at least one"),
        (Aggregate(["a"]), "not a list"),
        (Aggregate(object()), "must be an adapter"),
        (Refine(["a"], "{txt}"), "txt"),
        (Rank("a", prompt="{"), "double any other brace"),
        (Dropout(2), "probability"),
        (Take(-1), "at least 0"),
        (Propose(["a"], hedge=True), "seconds"),
    ],
)
async def test_invalid_step_raises_before_any_call(step, error_pattern):
    model = Scripted()
    with pytest.raises((TypeError, ValueError), match=error_pattern):
        await run([Propose([model]), step], "q", fake_client)
    assert model.requests == []


@pytest.mark.parametrize(
    ("steps", "expected_call_count"),
    [(moa([*"abcdef"], "a"), 13), (moa_lite([*"abcdef"], "a"), 7), (self_moa("a"), 7)],
)
async def test_presets_make_expected_call_count(steps, expected_call_count):
    _, history = await run(steps, "q", fake_client)
    assert sum(len(step["llm_calls"]) for step in history) == expected_call_count


MESSAGES = [
    Message("system", "S"),
    Message("user", "u1"),
    Message("assistant", "a1"),
    Message("user", "q"),
]


async def test_pipeline_forwards_conversation_sums_usage_and_streams_last_step():
    def create_model(text):
        return Scripted(Reply(Message("assistant", text), Usage(10, 1)), repeat=True)

    async def run_conversation():
        return [text async for text in L.stream(max_tokens=50)], await L.usage()

    proposer, aggregator = create_model("a draft"), create_model("the answer")
    inner = Pipeline([Propose([proposer] * 2), Take(1)])
    pipeline = Pipeline([Propose([inner, proposer]), Aggregate(aggregator, "Join.")])
    chunks, usage = await L.run(run_conversation, model=pipeline, messages=MESSAGES)
    assert (chunks, usage.in_tokens, usage.calls) == (["the", " answer"], 40, 4)
    assert all(
        (request.messages, request.max_tokens) == (MESSAGES, 2048) for request in proposer.requests
    )
    [last] = aggregator.requests
    assert ([m.text for m in last.messages[:4]], last.max_tokens) == (
        ["S", "u1", "a1", "Join."],
        50,
    )


@pytest.mark.parametrize("streamed_text", ["", "half"])
async def test_failed_last_step_falls_back_only_if_nothing_was_streamed(streamed_text):
    async def run_conversation():
        return await L.catch(lambda: anext(collect_chunks()))

    async def collect_chunks():
        yield [text async for text in L.stream()]

    steps = [Propose(["a"]), Aggregate(Scripted(BrokenReply("cut", text=streamed_text)))]
    result = await L.run(run_conversation, model=Pipeline(steps, fake_client), messages=MESSAGES)
    assert isinstance(result.rejected, BrokenReply) if streamed_text else result.resolved == ["a"]


async def test_text_truncated_by_max_tokens_is_returned_with_length_stop():
    model = Scripted(Reply(Message("assistant", "half"), Usage(1, 1), "length"), repeat=True)
    _, [record] = await run([Propose([model])], "q")
    assert (record["outputs"], record["llm_calls"][0]["stop"]) == (["half"], "length")
    assert await L.run(L.assistant, model=Pipeline([Propose([model])]), messages=MESSAGES) == "half"


async def test_pipeline_supports_structured_output_and_tools():
    async def get_number() -> int:
        return 7

    async def run_conversation():
        await L.tool(get_number)
        return await L.integer()

    proposer, aggregator = Scripted("7", repeat=True), Scripted(calls("get_number"), '{"value": 7}')
    pipeline = Pipeline([Propose([proposer]), Aggregate(aggregator)])
    assert await L.run(run_conversation, model=pipeline, messages=MESSAGES) == 7
    assert are_tool_calls_paired(aggregator.requests[1].messages)
    assert aggregator.requests[1].messages[-1].role == "tool"
    assert proposer.requests[1].messages[-1] == Message("user", "[tool result] 7")
    with pytest.raises(BadRequest, match="last step is one call"):
        await L.run(run_conversation, model=Pipeline([Propose([proposer] * 2)]), messages=MESSAGES)


async def test_client_model_adapts_client_function():
    assert await L.run(L.assistant, model=ClientModel(fake_client, "a"), messages=MESSAGES) == "a"
    assert await L.run(L.integer, model=ClientModel(fake_client, "5"), messages=MESSAGES) == 5


async def test_cancelling_run_cancels_its_calls(rt):
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(run([Propose([Scripted(Unavailable("late"), delay=9)])], "q"), 1)
    assert (rt.tree(), rt.loop.time()) == ([], 1)


async def test_earlier_tool_messages_are_converted_to_identical_text_on_each_turn():
    def get_weather(city: str) -> str:
        return "Rain"

    async def run_conversation():
        await L.tool(get_weather)
        for question in "Hi", "Oslo?", "Sure?", "Bye":
            await L.user(question)
            await L.assistant()

    proposer = Scripted("p", repeat=True)
    aggregator = Scripted("Hello", calls("get_weather", city="Oslo"), "Wet", "Yes", "Bye")
    await L.run(run_conversation, model=Pipeline([Propose([proposer]), Aggregate(aggregator)]))
    third, last = (request.messages for request in proposer.requests[-2:])
    assert last[: len(third)] == third and len(last) == 9
    assert not any(message.tool_calls or message.role == "tool" for message in last)
