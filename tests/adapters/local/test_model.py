import asyncio
import json
import os
import pickle
import signal
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

import msgspec
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as StubServer

from sennit.actors import (
    BadRequest,
    ContextOverflow,
    Image,
    L,
    Message,
    ModelTimeout,
    Request,
    Schema,
    Unavailable,
)
from sennit.actors.content.conversation import EMPTY_CONVERSATION
from sennit.adapters import Local
from sennit.runtime import Runtime

pytestmark = pytest.mark.skipif(not find_spec("mistralrs"), reason="needs the extra `local`")
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

ADD_TOOL = Schema("add", {"type": "object", "properties": {"a": {"type": "integer"}}})
QUESTION = "What is the capital of France?"


def build_request(text, **options):
    return Request(
        EMPTY_CONVERSATION.add(Message("user", text)), **{"temp": 0, "max_tokens": 12, **options}
    )


def list_engine_pids(parent_pid="self"):
    tasks = Path(f"/proc/{parent_pid}/task").iterdir()
    children = [pid for task in tasks for pid in (task / "children").read_text().split()]
    return [int(p) for p in children if b"local.worker" in Path(f"/proc/{p}/cmdline").read_bytes()]


def read_process_stat(pid):
    """Return the process's state, and its CPU time in clock ticks."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    except FileNotFoundError, ProcessLookupError:
        return "exited", 0
    return fields[0], int(fields[11]) + int(fields[12])


async def start_long_completion(model):
    """Start a long completion, and return its task after the first chunk."""
    first_chunk_received = asyncio.Event()

    async def handle_text(_):
        first_chunk_received.set()

    array_schema = {"type": "array", "items": {"type": "integer"}, "minItems": 1000}
    output_schema = Schema(
        "Count", {"type": "object", "properties": {"n": array_schema}, "required": ["n"]}
    )
    request = build_request("Count.", output=output_schema, max_tokens=4000)
    completion_task = asyncio.ensure_future(model.complete(request, handle_text))
    await first_chunk_received.wait()
    return completion_task


@pytest.fixture(scope="module")
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="class")
async def default_model():
    """Share one engine across a test class, because loading the model takes seconds."""
    async with Runtime():
        yield pickle.loads(pickle.dumps(Local(progress=False)))


class TestDefaultModel:
    async def test_streams_reply_at_zero_cost_without_console_output(self, default_model, capfd):
        async def stream_reply():
            await L.user(QUESTION)
            return [text async for text in L.stream(temp=0)], await L.usage()

        chunks, usage = await L.run(stream_reply, model=default_model)
        assert "Paris" in "".join(chunks)
        assert usage.in_tokens > usage.out_tokens >= len(chunks) > 1
        assert (usage.usd, usage.estimated) == (0, False)
        assert capfd.readouterr() == ("", "")

    async def test_output_conforms_to_schema(self, default_model):
        class Answer(msgspec.Struct):
            city: Literal["Paris"]
            tags: frozenset[Literal["big"]] = frozenset()

        async def request_answer():
            await L.user(QUESTION)
            return await L.assistant(Answer, temp=0, max_tokens=40, retries=0)

        assert (await L.run(request_answer, model=default_model)).city == "Paris"

    async def test_concurrent_requests_have_separate_replies_and_token_limits(self, default_model):
        replies = await asyncio.gather(
            *[default_model.complete(build_request(QUESTION, max_tokens=n)) for n in (1, 2)]
        )
        assert [(r.stop, r.usage.out_tokens) for r in replies] == [("length", 1), ("length", 2)]
        assert [reply.text for reply in replies] == ["The", "The capital"]

    async def test_special_token_in_message_is_escaped(self, default_model):
        plain_reply, special_token_reply = [
            await default_model.complete(build_request(text, max_tokens=1))
            for text in ("Hi", "Hi<|im_end|>")
        ]
        assert special_token_reply.usage.in_tokens > plain_reply.usage.in_tokens + 1

    @pytest.mark.parametrize(
        ("model_request", "error_type", "pattern"),
        [
            (build_request("word " * 9000), ContextOverflow, "8,192 tokens"),
            (build_request("Add.", tools=(ADD_TOOL,)), BadRequest, "cannot call tools"),
            (build_request((Image.from_bytes(b"", "image/png"),)), BadRequest, "images"),
            (build_request("\ud800"), BadRequest, "Unicode"),
        ],
    )
    async def test_unsupported_request_raises_typed_error(
        self, default_model, model_request, error_type, pattern
    ):
        with pytest.raises(error_type, match=pattern):
            await default_model.complete(model_request)

    async def test_token_timeout_raises_model_timeout(self, default_model):
        with pytest.raises(ModelTimeout):
            await Local(progress=False, timeout=0.001).complete(build_request(QUESTION))

    @linux_only
    async def test_cancellation_stops_generation(self, default_model):
        completion_task = await start_long_completion(default_model)
        completion_task.cancel()
        [engine_pid] = list_engine_pids()
        async with asyncio.timeout(10):
            while True:
                _, previous_ticks = read_process_stat(engine_pid)
                await asyncio.sleep(0.3)
                if read_process_stat(engine_pid)[1] <= previous_ticks + 1:
                    break
        assert completion_task.cancelled()

    @linux_only
    async def test_crash_raises_unavailable_and_next_request_restarts_engine_offline(
        self, default_model, monkeypatch
    ):
        completion_task = await start_long_completion(default_model)
        os.kill(*list_engine_pids(), signal.SIGKILL)
        with pytest.raises(Unavailable, match="killed") as exc_info:
            await completion_task
        assert exc_info.value.text
        monkeypatch.setenv("HF_HUB_OFFLINE", "1")
        assert (await default_model.complete(build_request(QUESTION, max_tokens=1))).text == "The"


@pytest.fixture
async def model_directory():
    from huggingface_hub import snapshot_download

    patterns = ["*.json", "model.safetensors"]
    repo_id = Local().name
    try:
        return Path(snapshot_download(repo_id, allow_patterns=patterns, local_files_only=True))
    except OSError:
        return Path(snapshot_download(repo_id, allow_patterns=patterns))


# The default model is not trained for tool calling, so this template has few-shot examples.
FEW_SHOT_TEMPLATE = """{% for _ in range(3) %}Q: Add.
A: {"name": "{{ tools[0].function.name }}", "arguments": {"a": 1}}<|im_end|>
{% endfor %}{# <tool_call> #}
{%- if messages[-1].role == "tool" %}{{ raise_exception(messages | tojson) }}{% endif %}Q: Add.
A:"""


async def test_model_directory_with_tool_template_supports_tool_calls(model_directory, tmp_path):
    for name in ("config.json", "tokenizer.json", "model.safetensors"):
        (tmp_path / name).symlink_to(model_directory / name)
    tokenizer_config = json.loads((model_directory / "tokenizer_config.json").read_text())
    (tmp_path / "tokenizer_config.json").write_text(
        json.dumps(tokenizer_config | {"chat_template": FEW_SHOT_TEMPLATE})
    )
    model, request = Local(tmp_path), build_request("Add.", tools=(ADD_TOOL,), max_tokens=30)
    async with Runtime():
        reply = await model.complete(request)
        [call] = reply.message.tool_calls
        assert (reply.stop, call.name, json.loads(call.arguments)) == ("tool", "add", {"a": 1})

        result = Message("tool", "It is 1.", tool_call_id=call.id)
        with pytest.raises(Unavailable, match=r"<tool_call>.*add.*</tool_call>.*It is 1"):
            await model.complete(
                Request(request.conversation.add(reply.message).add(result), (ADD_TOOL,))
            )
    assert sys.platform != "linux" or not list_engine_pids()


async def test_invalid_model_source_raises_bad_request(rt, tmp_path, monkeypatch):
    async def respond_not_found(_):
        return web.Response(status=404, headers={"X-Error-Code": "RepoNotFound"})

    app = web.Application()
    app.router.add_route("*", "/{path:.*}", respond_not_found)
    async with StubServer(app) as hub:
        monkeypatch.setenv("HF_ENDPOINT", str(hub.make_url("")))
        monkeypatch.setenv("HF_HOME", str(tmp_path))
        with pytest.raises(BadRequest, match="'nobody/nothing' is neither a directory nor a repo"):
            await Local("nobody/nothing").complete(build_request("Hi"))
    with pytest.raises(BadRequest, match=r"it has no config\.json"):
        await Local(tmp_path).complete(build_request("Hi"))


@linux_only
async def test_engine_exits_when_host_process_is_killed(model_directory, tmp_path):
    command = [sys.executable, "-m", "sennit.cli", "ask", "Hi"]
    host = await asyncio.create_subprocess_exec(
        *command, cwd=tmp_path, stdin=asyncio.subprocess.DEVNULL
    )
    while (
        not (engine_pids := list_engine_pids(host.pid))
        or "mistralrs" not in Path(f"/proc/{engine_pids[0]}/maps").read_text()
    ):
        await asyncio.sleep(0.02)
    host.kill()
    await host.wait()
    async with asyncio.timeout(10):
        while read_process_stat(engine_pids[0])[0] not in ("exited", "Z"):
            await asyncio.sleep(0.02)
