import asyncio
import json

import aiohttp
import openai
import pytest

from sennit.actors import Agent, tool
from sennit.adapters import SQLite
from sennit.adapters.server import Limits, listen, make_app
from sennit.adapters.testing import Scripted, calls
from sennit.runtime import Runtime

AGENT_PATH = "/v1/agents/shop/ada"


def generate_reply(request):
    last_message = request.messages[-1]
    if last_message.text == "Refund":
        return calls("refund", order=7)
    return last_message.text if last_message.role == "tool" else f"Seen {len(request.messages)}"


class Shop(Agent):
    model = Scripted(generate_reply, record=False)
    system = "Help."

    @tool(approval=True)
    async def refund(self, order: int) -> str:
        """Refund an order."""
        return f"Refunded {order}"


@pytest.fixture
async def durable_runtime(exit_stack, tmp_path):
    return await exit_stack.enter_async_context(Runtime(store=SQLite(tmp_path / "agents.db")))


def get_text(completion):
    return completion["choices"][0]["message"]["content"]


def post_message(server, content, headers):
    path, options = f"{AGENT_PATH}/messages".removeprefix("/v1"), {"headers": headers}
    return server.create_sdk().post(
        path, body={"content": content}, options=options, cast_to=object
    )


async def read_chunk(response):
    return json.loads((await response.content.readuntil(b"\n\n")).removeprefix(b"data: "))


async def test_each_key_has_a_separate_conversation(start_server):
    server = await start_server(shop=Shop)

    paths = [AGENT_PATH, AGENT_PATH, "/v1/agents/shop/a%2Fb%20%7Bc%7D"]
    replies = [
        (await server.request_json(f"{path}/messages", {"content": "Hi"}))[1] for path in paths
    ]
    _, history = await server.request_json(f"{AGENT_PATH}/messages")

    assert [get_text(reply) for reply in replies] == ["Seen 2", "Seen 4", "Seen 2"]
    assert replies[1]["usage"]["completion_tokens"] == 2
    assert [message["content"] for message in history["data"]] == [
        "Help.", "Hi", "Seen 2", "Hi", "Seen 4"
    ]  # fmt: skip


async def test_agent_is_stateless_on_completions_route(start_server):
    server = await start_server(m=Shop)

    assert [get_text((await server.post_completion())[1]) for _ in range(2)] == ["Seen 2", "Seen 2"]


@pytest.mark.parametrize(
    ("decision", "expected_text"),
    [({"approved": True}, "Refunded"), ({"approved": False, "reason": "Toolate"}, "Toolate")],
)
async def test_approval_is_decided_by_a_second_request(start_server, decision, expected_text):
    server = await start_server({"runs": 1}, shop=Shop)

    request_body = {"content": "Refund", "stream": True}
    async with server.session.post(f"{AGENT_PATH}/messages", json=request_body) as response:
        approval = (await read_chunk(response))["approval"]
        assert (await server.request_json(f"{AGENT_PATH}/approvals"))[1]["data"] == [approval]
        assert (await server.request_json(f"{AGENT_PATH}/messages"))[1]["data"][-1][
            "content"
        ] == "Refund"
        assert (await server.request_json(f"{AGENT_PATH}/approvals/{approval['id']}", decision))[
            0
        ] == 200
        remaining_text = await response.text()

    assert (approval["tool"], approval["arguments"]) == ("refund", {"order": 7})
    assert expected_text in remaining_text
    opposite_decision = {"approved": not decision["approved"]}
    assert (
        await server.request_json(f"{AGENT_PATH}/approvals/{approval['id']}", opposite_decision)
    )[0] == 409


async def test_client_disconnect_cancels_turn_and_next_turn_succeeds(start_server, blocking_model):
    server = await start_server(shop=type("Slow", (Agent,), {"model": blocking_model}))

    async with server.session.post(
        f"{AGENT_PATH}/messages", json={"content": "Hi", "stream": True}
    ) as response:
        await read_chunk(response)
    await asyncio.wait_for(blocking_model.cancelled.wait(), 10)
    blocking_model.unblocked.set()
    await server.request_json(f"{AGENT_PATH}/messages", {"content": "Again"})

    assert (await server.request_json(f"{AGENT_PATH}/messages"))[1]["data"][1:] == [
        {"role": "assistant", "content": "First ", "interrupted": True},
        {"role": "user", "content": "Again"},
        {"role": "assistant", "content": "First last"},
    ]


async def test_turn_limit_and_key_limit_return_429(start_server, blocking_model):
    limits = {"turns_per_key": 1, "unstored_keys": 1}
    server = await start_server(limits, shop=type("Slow", (Agent,), {"model": blocking_model}))
    first_request = asyncio.create_task(
        server.request_json(f"{AGENT_PATH}/messages", {"content": "Hi"})
    )
    await blocking_model.started.acquire()

    over_turn_limit = await server.request_json(f"{AGENT_PATH}/messages", {"content": "Hi"})
    over_key_limit = await server.request_json("/v1/agents/shop/bob/messages")
    blocking_model.unblocked.set()

    assert (over_turn_limit[0], over_key_limit[0], (await first_request)[0]) == (429, 429, 200)
    assert over_key_limit[1]["error"]["code"] == "too_many_agents"


@pytest.mark.parametrize(
    ("path", "body", "expected_status"),
    [
        ("/v1/agents/m/ada/messages", None, 404),
        (f"{AGENT_PATH}/clear", {}, 404),
        (f"{AGENT_PATH}/messages", {"content": " "}, 400),
        (f"{AGENT_PATH}/messages", {"text": "Hi"}, 400),
        (f"{AGENT_PATH}{'a' * 300}/messages", None, 400),
        (f"{AGENT_PATH}/approvals/1", {}, 400),
        (f"{AGENT_PATH}/approvals/1", {"approved": True}, 409),
    ],
)
async def test_invalid_request_returns_client_error(start_server, path, body, expected_status):
    server = await start_server(shop=Shop, m=Scripted())

    assert (await server.request_json(path, body))[0] == expected_status


async def test_repeated_idempotency_key_runs_turn_once(start_server, durable_runtime):
    server, id_header = (
        await start_server(shop=Shop, runtime=durable_runtime),
        {"Idempotency-Key": "first"},
    )

    _, first_completion = await server.request_json(
        f"{AGENT_PATH}/messages", {"content": "Hi"}, id_header
    )
    request_body = {"content": "Hi", "stream": True}
    async with server.session.post(
        f"{AGENT_PATH}/messages", json=request_body, headers=id_header
    ) as response:
        replayed_chunk = await read_chunk(response)
    with pytest.raises(openai.UnprocessableEntityError):
        await post_message(server, "Other", id_header)

    assert (get_text(first_completion), first_completion["usage"]["calls"]) == ("Seen 2", 1)
    assert replayed_chunk["choices"][0]["delta"]["content"] == "Seen 2"
    assert len((await server.request_json(f"{AGENT_PATH}/messages"))[1]["data"]) == 3


async def test_idempotency_key_is_rejected_without_store(start_server):
    server = await start_server(shop=Shop)

    status, body = await server.request_json(
        f"{AGENT_PATH}/messages", {"content": "Hi"}, {"Idempotency-Key": "1"}
    )

    assert (status, body["error"]["param"]) == (400, "Idempotency-Key")


async def test_stored_approval_persists_after_client_disconnect(start_server, durable_runtime):
    server, id_header = (
        await start_server(shop=Shop, runtime=durable_runtime),
        {"Idempotency-Key": "refund"},
    )
    request_body = {"content": "Refund", "stream": True}
    async with server.session.post(
        f"{AGENT_PATH}/messages", json=request_body, headers=id_header
    ) as response:
        approval = (await read_chunk(response))["approval"]

    with pytest.raises(openai.ConflictError) as exc_info:
        await post_message(server, "Hi", {})
    await server.request_json(f"{AGENT_PATH}/approvals/{approval['id']}", {"approved": True})
    _, completion = await server.request_json(
        f"{AGENT_PATH}/messages", {"content": "Refund"}, id_header
    )

    assert exc_info.value.body["approvals"] == [approval]
    assert get_text(completion) == "Refunded 7"


@pytest.mark.parametrize("stream", [False, True])
async def test_turn_interrupted_by_shutdown_resumes_without_repeating_tool_call(
    tmp_path, blocking_model, stream
):
    payments = []

    async def call_tool_then_block(request):
        return await blocking_model.complete(request) if payments else calls("pay")

    class PaymentAgent(Agent):
        model = Scripted(call_tool_then_block)

        @tool
        async def pay(self) -> None:
            """Pay."""
            payments.append(True)

    async def send_message(url):
        options = {
            "json": {"content": "Pay", "stream": stream},
            "headers": {"Idempotency-Key": "1"},
        }
        async with aiohttp.request("POST", f"{url}{AGENT_PATH}/messages", **options) as response:
            return response.status, await response.text()

    store, limits = SQLite(tmp_path / "agents.db"), Limits(drain=0)
    async with Runtime(store=store), listen(make_app({"shop": PaymentAgent}, limits=limits)) as url:
        first_request = asyncio.create_task(send_message(url))
        await blocking_model.started.acquire()
    blocking_model.unblocked.set()
    async with Runtime(store=store) as runtime, listen(make_app({"shop": PaymentAgent})) as url:
        status, body = await send_message(url)
        roles = [
            message.role
            for message in await runtime.get(PaymentAgent, "ada").ask(PaymentAgent.messages)
        ]

    assert ((await first_request)[0], status, "last" in body, payments) == (503, 200, True, [True])
    assert roles == ["user", "assistant", "tool", "assistant"]
