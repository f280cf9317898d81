"""Prompt caching, against a simulation of Anthropic's documented rules."""

import asyncio

import pytest

from sennit.actors import L, Price, Propose, run
from sennit.adapters.testing import FakeProvider, Stall, Status, VirtualClockLoop, calls, parallel

PRICE = Price(1, 0, cached=0.1, cache_write=1.25)


@pytest.fixture
def anyio_backend():
    return "asyncio", {"loop_factory": VirtualClockLoop}


def make_text(token_count, label="word"):
    return f"{label} ".ljust(token_count * 4, "x")


def get_relative_cost(provider):
    return PRICE.compute_cost(provider.usage) * 1e6 / provider.usage.in_tokens


async def run_branch(index):
    await L.user(make_text(50, index))
    return await L.assistant()


async def run_forks(prefix_tokens=8000, branch_count=100):
    await L.user(make_text(prefix_tokens))
    return await L.all([L.catch(run_branch(index)) for index in range(branch_count)])


def create_caching_provider(*script):
    return FakeProvider(*script or ["Ok"], repeat=True, cache=True, delay=1)


async def test_forks_of_uncached_prefix_cost_a_fraction(create_adapter):
    async with create_caching_provider() as provider:
        await L.run(run_forks, model=create_adapter(provider, "anthropic"))
    assert provider.usage.in_tokens == 100 * 8050
    assert get_relative_cost(provider) <= 0.13


@pytest.mark.parametrize(("prefix_tokens", "options"), [(8000, {"cache": False}), (500, {})])
async def test_no_breakpoints_or_waiting_if_cache_is_disabled_or_prefix_is_short(
    create_adapter, prefix_tokens, options
):
    async with create_caching_provider() as provider:
        await L.run(
            run_forks(prefix_tokens, 10), model=create_adapter(provider, "anthropic", **options)
        )
    assert provider.peak == 10
    assert not any(b"cache_control" in request.body for request in provider.requests)


async def test_single_use_prompt_incurs_no_cache_write_cost(create_adapter):
    async def run_single_turn():
        await L.system(make_text(4000))
        await run_branch(0)

    async with create_caching_provider() as provider:
        await L.run(run_single_turn, model=create_adapter(provider, "anthropic"))
    assert get_relative_cost(provider) == pytest.approx(1)


async def test_mixture_caches_prompt_only_for_a_repeated_model(create_adapter):
    async with create_caching_provider() as provider:
        models = [create_adapter(provider, "anthropic", name) for name in ("a", "b", "c", "a")]
        await run([Propose(models)], make_text(8000), None)
    assert (provider.usage.cache_write_tokens, provider.usage.cached_tokens) == (8000, 8000)


async def test_conversations_share_cached_system_prompt(create_adapter):
    async def run_conversation(index):
        await L.system(make_text(4000))
        await run_branch(index)

    async with create_caching_provider() as provider:
        for index in range(5):
            await L.run(run_conversation(index), model=create_adapter(provider, "anthropic"))
    assert provider.usage.cached_tokens == 3 * 4000


async def test_siblings_are_sent_when_leader_response_starts(create_adapter, protocol):
    async with FakeProvider("One two three", repeat=True, delay=1, pace=10) as provider:
        await L.run(run_forks(branch_count=5), model=create_adapter(provider, protocol, "gpt-6"))
    assert [round(request.time) for request in provider.requests] == [0, 1, 1, 1, 1]


@pytest.mark.parametrize("fault", [Status(400), Status(500), Stall()])
async def test_sibling_becomes_leader_if_leader_fails(create_adapter, fault):
    async with create_caching_provider(
        lambda _: fault if provider.count == 1 else "Ok"
    ) as provider:
        results = await L.run(
            run_forks(branch_count=20), model=create_adapter(provider, "anthropic")
        )
    assert sum(result.ok for result in results) >= 19
    assert provider.usage.cache_write_tokens == 8000


async def test_sibling_becomes_leader_if_leader_is_cancelled(create_adapter):
    async def run_branch_with_timeout():
        async with asyncio.timeout(0.5):
            await run_branch("first")

    async def run_conversation():
        await L.user(make_text(8000))
        await L.all([L.catch(run_branch_with_timeout), *map(run_branch, range(5))])

    async with create_caching_provider() as provider:
        await L.run(run_conversation, model=create_adapter(provider, "anthropic"))
    assert (provider.usage.calls, provider.usage.cache_write_tokens) == (5, 8000)


async def test_repeated_leader_failures_do_not_serialize_siblings(create_adapter):
    async with create_caching_provider(Status(400)) as provider:
        await L.run(run_forks, model=create_adapter(provider, "anthropic"))
    assert provider.requests[-1].time < 10


async def test_cached_prefix_needs_no_leader_until_it_expires(create_adapter):
    async with create_caching_provider() as provider:
        model = create_adapter(provider, "anthropic")
        round_counts = []
        for idle_seconds in (0, 100, 1000):
            await asyncio.sleep(idle_seconds)
            await L.run(run_forks(branch_count=5), model=model)
            round_counts.append(len({round(request.time) for request in provider.requests[-5:]}))
    assert round_counts == [2, 1, 2]


async def test_nested_forks_write_each_prefix_once(create_adapter):
    async def run_inner_fork(index):
        await L.user(make_text(2000, index))
        await L.all([run_branch(branch_index) for branch_index in range(4)])

    async def run_outer_fork():
        await L.user(make_text(8000))
        await L.all([run_inner_fork(index) for index in range(3)])

    async with create_caching_provider() as provider:
        await L.run(run_outer_fork, model=create_adapter(provider, "anthropic"))
    assert provider.usage.cache_write_tokens == 8000 + 3 * 2000


async def test_later_turns_read_cached_earlier_turns(create_adapter):
    async def run_conversation():
        await L.system(make_text(4000))
        for turn in range(20):
            await run_branch(turn)

    async with create_caching_provider() as provider:
        await L.run(run_conversation, model=create_adapter(provider, "anthropic"))
    assert get_relative_cost(provider) < 0.25


async def test_turn_longer_than_lookback_window_hits_the_cache(create_adapter):
    def read_page(page: int) -> str:
        """Read a page."""
        return "Nothing."

    async def run_conversation():
        await L.tool(read_page)
        await L.user(make_text(4000))
        await L.assistant()

    async with create_caching_provider(
        parallel(*(calls("read_page", page=n) for n in range(15))), "Ok"
    ) as provider:
        await L.run(run_conversation, model=create_adapter(provider, "anthropic"))
    assert provider.usage.cached_tokens >= 4000


@pytest.mark.parametrize("protocol", ["openai-chat", "openai-responses"])
@pytest.mark.parametrize(("model", "breakpoints"), [("gpt-5.4", 0), ("gpt-5.6-sol", 1)])
async def test_openai_requests_share_cache_key_and_have_supported_breakpoints(
    create_adapter, protocol, model, breakpoints
):
    async with create_caching_provider() as provider:
        await L.run(run_forks(branch_count=3), model=create_adapter(provider, protocol, model))
    assert len({request.json["prompt_cache_key"] for request in provider.requests}) == 1
    assert {r.body.count(b"prompt_cache_breakpoint") for r in provider.requests} == {breakpoints}


async def test_unknown_server_gets_no_cache_hints_and_no_leader(create_adapter):
    async with create_caching_provider() as provider:
        await L.run(run_forks(branch_count=3), model=create_adapter(provider))
    assert provider.peak == 3
    assert all(request.json.keys() == {"model", "messages"} for request in provider.requests)
