"""The shared rate limiter, with real sockets and a virtual clock."""

import asyncio
import random

import pytest

from sennit.actors import L, Message, RateLimited, Reply, Usage
from sennit.adapters.testing import FakeProvider, Status

pytestmark = pytest.mark.virtual_clock


def get_loop_time():
    return asyncio.get_running_loop().time()


async def call_concurrently(call_count, call_model, model, **options):
    return await asyncio.gather(*(call_model(model, **options) for _ in range(call_count)))


@pytest.mark.parametrize("retry_after", [None, 1])
async def test_limiter_discovers_server_concurrency(create_adapter, call_model, retry_after):
    options = {"capacity": 20, "delay": 0.5, "retry_after": retry_after}
    async with FakeProvider("Ok", repeat=True, **options) as provider:
        start_time = get_loop_time()
        replies = await call_concurrently(300, call_model, create_adapter(provider))
        assert get_loop_time() - start_time <= 2 * (300 / 20 * 0.5)
    assert {reply.text for reply in replies} == {"Ok"}
    assert provider.count <= 1.5 * 300


@pytest.mark.parametrize(("capacity", "delay"), [(1, 0.2), (3, 60), (100, 30)])
async def test_low_capacity_or_slow_server_completes_all_calls(
    create_adapter, call_model, capacity, delay
):
    async with FakeProvider("Ok", repeat=True, capacity=capacity, delay=delay) as provider:
        start_time = get_loop_time()
        await call_concurrently(200, call_model, create_adapter(provider))
        assert get_loop_time() - start_time <= 2 * (200 / capacity * delay)
    assert provider.count <= 1.75 * 200


async def test_limit_increases_if_server_never_rejects(create_adapter, call_model):
    async with FakeProvider("Ok", repeat=True, delay=30) as provider:
        await call_concurrently(200, call_model, create_adapter(provider))
    assert provider.peak == 200


async def test_limit_recovers_when_server_capacity_increases(create_adapter, call_model):
    def reject_above_capacity(_):
        return Status(429) if provider.active_request_count > capacity else "Ok"

    async with FakeProvider(reject_above_capacity, delay=1) as provider:
        model, capacity = create_adapter(provider), 2
        await call_concurrently(10, call_model, model)
        capacity = 1000
        await call_concurrently(200, call_model, model)
    assert provider.peak > 50


async def test_sporadic_rejections_do_not_degrade_the_limit(create_adapter, call_model):
    get_random_number = random.Random(1).random

    async def call_sequentially():
        for _ in range(150):
            await call_model(model)

    async with FakeProvider(
        lambda _: Status(429) if get_random_number() < 0.03 else "Ok", delay=1
    ) as provider:
        model, start_time = create_adapter(provider), get_loop_time()
        await asyncio.gather(*(call_sequentially() for _ in range(12)))
        assert get_loop_time() - start_time <= 1.5 * 150


@pytest.mark.parametrize(("delay", "attempt_count"), [(0, 2), (10, 3)])
async def test_batch_terminates_under_persistent_429(
    create_adapter, call_model, delay, attempt_count
):
    """A delayed rejection initially counts as an acceptance, which permits one more attempt."""
    async with FakeProvider(Status(429, retry_after=0.01), repeat=True, delay=delay) as provider:
        model = create_adapter(provider, retries=1)
        errors = await asyncio.gather(
            *(call_model(model) for _ in range(100)), return_exceptions=True
        )
    assert {type(error) for error in errors} == {RateLimited}
    assert provider.count == 100 * attempt_count


async def test_adapters_with_same_url_and_key_share_a_limit(create_adapter, call_model):
    async with FakeProvider("Ok", repeat=True, delay=1) as provider:
        first = create_adapter(provider, concurrency=2)
        second = create_adapter(provider, "openai-responses", "other")
        replies, _ = await asyncio.gather(
            call_concurrently(4, call_model, first), call_concurrently(4, call_model, second)
        )
        assert provider.peak == 2
        assert [round(reply.queued) for reply in replies] == [0, 0, 1, 1]

        await call_concurrently(4, call_model, create_adapter(provider, api_key="another"))
        assert provider.peak == 4


async def test_retry_after_pauses_all_calls(create_adapter, call_model):
    async with FakeProvider(Status(429, retry_after=30), "Ok", "Ok") as provider:
        first = asyncio.create_task(call_model(create_adapter(provider)))
        await asyncio.sleep(1)
        await asyncio.gather(first, call_model(create_adapter(provider, model="other")))
    rejected_request, *later_requests = provider.requests
    assert [round(request.time - rejected_request.time) for request in later_requests] == [30, 30]


async def test_requests_per_minute_is_enforced(create_adapter, call_model):
    async with FakeProvider("Ok", repeat=True) as provider:
        await call_concurrently(7, call_model, create_adapter(provider, requests_per_minute=3))
    assert [request.time // 60 for request in provider.requests] == [0, 0, 0, 1, 1, 1, 2]


async def test_tokens_per_minute_counts_reported_usage(create_adapter, call_model):
    async with FakeProvider(
        Reply(Message("assistant", "Ok"), Usage(50, 50)), repeat=True
    ) as provider:
        model = create_adapter(provider, tokens_per_minute=1000)
        await call_concurrently(7, call_model, model, max_tokens=550)
        await call_model(model, max_tokens=5000)
    assert [request.time // 60 for request in provider.requests] == [0, 0, 0, 0, 0, 1, 1, 2]


@pytest.mark.parametrize("is_single_run", [True, False])
async def test_batch_does_not_starve_a_chat(create_adapter, is_single_run):
    async def run_chat():
        await L.user("Hello?")
        return await L.assistant()

    async def run_batch():
        if is_single_run:
            return await L.run(L.all([run_chat] * 60), model=model)
        return await asyncio.gather(*(L.run(run_chat, model=model) for _ in range(60)))

    async with FakeProvider("Ok", repeat=True, delay=1) as provider:
        model = create_adapter(provider, concurrency=2)
        batch_task = asyncio.create_task(run_batch())
        await asyncio.sleep(2.5)
        start_time = get_loop_time()
        await L.run(run_chat, model=model)
        assert get_loop_time() - start_time < 3
        assert len(await batch_task) == 60


async def test_cancelled_calls_release_their_slots(create_adapter, call_model):
    async with FakeProvider("Ok", repeat=True, delay=1) as provider:
        model = create_adapter(provider, concurrency=1)
        for timeout in (0.5, 1, 1.5):
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(call_concurrently(5, call_model, model), timeout)
        assert (await call_model(model)).queued < 0.1


@pytest.mark.parametrize(
    ("response", "expected_call_count"), [("Ok", 2), (Status(429, retry_after=30), 0)]
)
async def test_call_cancelled_while_queued_is_not_charged(
    create_adapter, response, expected_call_count
):
    async def run_batch():
        await L.budget(tokens=10**6)
        await L.user("Hello?")
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(15):
                await L.all([L.assistant(max_tokens=100) for _ in range(50)])
        return await L.usage()

    async with FakeProvider(response, repeat=True, delay=10) as provider:
        usage = await L.run(run_batch, model=create_adapter(provider, concurrency=1))
    assert usage.calls == expected_call_count
