"""Tool schemas, argument validation, execution and approval."""

import asyncio
import functools
import threading
from typing import TYPE_CHECKING, Annotated

import pydantic
import pytest

from sennit.actors import Image, L, Message, ToolCall, TooManySteps, tool
from sennit.adapters.testing import Scripted, calls, parallel

if TYPE_CHECKING:
    from asyncpg import Pool, Record


async def run_with_tools(tools, *replies, **options):
    """Run one inference with `tools` and return the tool results sent to the model."""

    async def main():
        await L.tools(*tools)
        await L.assistant(**options)

    model = Scripted(*replies, "done")
    await L.run(main, model=model)
    return [message for message in model.requests[-1].messages if message.role == "tool"]


async def weather(city: str, days: int = 1) -> dict:
    """Forecast the weather.

    Args:
        city: Where.
        days: How far ahead.
    """
    return {"city": city, "days": days}


async def test_schema_is_derived_from_signature_and_docstring():
    schema = (await L.run(L.tool(weather))).schema
    assert (schema.name, schema.description) == ("weather", "Forecast the weather.")
    assert schema.json == {
        "type": "object",
        "properties": {
            "city": {"type": "string", "description": "Where."},
            "days": {"type": "integer", "description": "How far ahead."},
        },
        "required": ["city"],
        "additionalProperties": False,
    }


async def test_result_is_json_encoded_and_defaults_apply():
    [result] = await run_with_tools([weather], calls("weather", city="Oslo"))
    assert (result.text, result.is_error) == ('{"city":"Oslo","days":1}', False)


@pytest.mark.parametrize(
    ("reply", "expected_error"),
    [
        (calls("weather", city=3), "Expected `str`, got `int` - at `$.city`"),
        (calls("weather", city="Oslo", hours=1), "unknown field `hours`"),
        (Message("assistant", tool_calls=(ToolCall("1", "weather", '{"city'),)), "truncated"),
        (calls("wether"), "The tools are ['weather']"),
    ],
)
async def test_invalid_tool_call_returns_error_to_model(reply, expected_error):
    [result] = await run_with_tools([weather], reply)
    assert result.is_error
    assert expected_error in result.text


async def test_tool_error_becomes_its_result_and_does_not_cancel_siblings():
    async def raise_os_error() -> str:
        raise OSError("disk on fire")

    async def raise_cancelled_error() -> str:
        raise asyncio.CancelledError

    tool_call_message = parallel(
        calls("raise_os_error"), calls("raise_cancelled_error"), calls("weather", city="Oslo")
    )
    first, second, third = await run_with_tools(
        [raise_os_error, raise_cancelled_error, weather], tool_call_message
    )
    assert (first.text, first.is_error) == ("OSError: disk on fire", True)
    assert (second.is_error, third.is_error) == (True, False)


async def test_parallel_sync_tools_run_concurrently_in_threads():
    barrier = threading.Barrier(3, timeout=10)

    def wait_at_barrier(name: str) -> str:
        barrier.wait()
        return name

    results = await run_with_tools(
        [wait_at_barrier], parallel(*(calls("wait_at_barrier", name=name) for name in "abc"))
    )
    assert [result.text for result in results] == ["a", "b", "c"]


async def test_cancellation_waits_for_tool_thread():
    loop, started, release, log = asyncio.get_running_loop(), asyncio.Event(), threading.Event(), []

    def wait_for_release() -> None:
        loop.call_soon_threadsafe(started.set)
        release.wait(10)
        log.append("ended")

    inference_task = asyncio.create_task(
        run_with_tools([wait_for_release], calls("wait_for_release"))
    )
    await started.wait()
    inference_task.cancel()
    for _ in range(50):
        await asyncio.sleep(0)
    assert not inference_task.done()
    release.set()
    await asyncio.wait([inference_task])
    assert (inference_task.cancelled(), log) == (True, ["ended"])


async def test_tool_loop_is_limited_by_max_steps():
    with pytest.raises(TooManySteps, match="after 2 rounds"):
        await run_with_tools([weather], *[calls("weather", city="Oslo")] * 3, max_steps=2)


async def test_tool_can_use_runes_in_its_own_strand():
    def query_model(question: str):
        yield from L.user(question)
        return (yield from L.assistant())

    async def main():
        await L.tool(query_model)
        await L.user("outer")
        return await L.strand(L.assistant)

    model = Scripted(calls("query_model", question="inner"), "advice", "done")
    await L.run(main, model=model)
    _, inner_request, last_request = model.requests
    assert ([message.text for message in inner_request.messages], inner_request.tools) == (
        ["outer", "inner"],
        (),
    )
    assert [message.text for message in last_request.messages] == ["outer", "", "advice"]


async def test_arguments_bound_by_partial_are_hidden_from_model():
    bound_tool = functools.partial(weather, city="Oslo")
    accepted, rejected = await run_with_tools(
        [bound_tool], parallel(calls("weather"), calls("weather", city="Rome"))
    )
    assert (accepted.text, rejected.is_error) == ('{"city":"Oslo","days":1}', True)


async def test_pydantic_arguments_and_results_are_supported():
    class Order(pydantic.BaseModel):
        id: int

    async def repeat_order(
        order: Order, times: Annotated[int, pydantic.Field(gt=0)]
    ) -> list[Order]:
        return [order] * times

    tool_call_message = parallel(
        *(calls("repeat_order", order={"id": 7}, times=count) for count in (2, 0))
    )
    valid_result, invalid_result = await run_with_tools([repeat_order], tool_call_message)
    assert valid_result.text == '[{"id":7},{"id":7}]'
    assert "greater than 0" in invalid_result.text


async def test_tool_can_return_an_image():
    image = Image.from_bytes(b"png", "image/png")

    async def draw_image() -> Image:
        return image

    [result] = await run_with_tools([draw_image], calls("draw_image"))
    assert result.images == (image,)


async def test_tool_requiring_approval_is_denied_without_an_approver():
    @tool(approval=True)
    async def send_payment() -> None:
        pytest.fail("The tool ran without approval.")

    [result] = await run_with_tools([send_payment], calls("send_payment"))
    assert "not approved" in result.text


async def test_callable_object_still_requires_approval():
    class Pay:
        @tool(approval=True)
        async def __call__(self, amount: int) -> None:
            pytest.fail("The tool ran without approval.")

    [result] = await run_with_tools([Pay()], calls("Pay", amount=1))
    assert "not approved" in result.text


async def test_anonymous_or_conflicting_tool_requires_explicit_name():
    async def main():
        await L.tool(functools.partial(weather, city="Oslo"))
        with pytest.raises(ValueError, match="name="):
            await L.tool(functools.partial(weather, city="Rome"))
        with pytest.raises(TypeError, match="name="):
            await L.tool(lambda: 1)

    await L.run(main)


async def test_closures_of_one_function_have_independent_types_and_values():
    def make_tool(value_type, suffix):
        async def echo_value(value: value_type):
            return f"{value!r}{suffix}"

        return echo_value

    for value_type, suffix, expected in (int, "!", "1!"), (float, "!", "1.0!"), (int, "?", "1?"):
        [result] = await run_with_tools(
            [make_tool(value_type, suffix)], calls("echo_value", value=1)
        )
        assert result.text == expected


async def test_coroutine_returned_by_tool_is_awaited():
    async def return_coroutine():
        return weather("Oslo")

    [result] = await run_with_tools([return_coroutine], calls("return_coroutine"))
    assert result.text == '{"city":"Oslo","days":1}'


def test_callable_approval_argument_is_rejected():
    with pytest.raises(TypeError, match="true or false"):
        tool(approval=lambda amount: amount > 100)(lambda: None)


async def test_only_model_supplied_parameter_types_must_be_imported():
    async def orders(pool: Pool, count: int) -> list[Record]:
        return [pool] * count

    [result] = await run_with_tools([functools.partial(orders, "a")], calls("orders", count=2))
    assert result.text == '["a","a"]'
    with pytest.raises(TypeError, match="tool orders cannot be read: Pool is not defined"):
        await run_with_tools([orders])
