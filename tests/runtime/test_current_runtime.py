"""Resolution of `Runtime.current()`, the default runtime, and log routing."""

import asyncio
import contextvars
import subprocess
import sys
import textwrap

import pytest
import uvloop

from sennit.runtime import Actor, Runtime, SennitError


async def get_current_runtime():
    return Runtime.current()


def get_runtime_in_empty_context():
    return asyncio.create_task(get_current_runtime(), context=contextvars.Context())


async def test_current_prefers_context_runtime_then_the_only_open_runtime():
    async with Runtime() as outer:
        assert await get_runtime_in_empty_context() is outer
        async with Runtime() as inner:
            assert Runtime.current() is inner
            with pytest.raises(SennitError, match="Several runtimes"):
                await get_runtime_in_empty_context()
        assert Runtime.current() is outer
    assert Runtime.current() is Runtime.current() is not outer


async def test_current_returns_the_actors_runtime_inside_a_turn():
    class RuntimeProbe(Actor):
        async def get_current_runtime(self):
            return Runtime.current()

    async with Runtime() as outer:
        ref = await outer.spawn(RuntimeProbe)
        async with Runtime():
            assert await ref.ask(RuntimeProbe.get_current_runtime) is outer


@pytest.mark.parametrize("run_loop", [asyncio.run, uvloop.run])
def test_default_runtime_caches_resources_and_closes_with_its_loop(run_loop):
    log = []

    class Pool:
        async def aclose(self):
            log.append("pool")

    class BlockingActor(Actor):
        async def block_forever(self):
            await asyncio.Event().wait()

        async def on_stop(self):
            log.append("actor")

    async def main():
        assert Runtime.current().resource(Pool) is Runtime.current().resource(Pool)
        for _ in range(3):
            await Runtime.current().get(BlockingActor, "b").tell(BlockingActor.block_forever)

    run_loop(main())
    run_loop(main())
    assert log == ["actor", "pool"] * 2


async def test_unopened_runtime_rejects_spawn():
    with pytest.raises(SennitError, match="not open"):
        await Runtime().spawn(Actor)


@pytest.mark.parametrize(
    ("setup", "expected"),
    [
        ("", ""),
        ("import logging; logging.basicConfig(stream=sys.stdout)", "WARNING:sennit:turn failed"),
        (
            "import structlog; structlog.configure([structlog.processors.JSONRenderer()])",
            '{"actor"',
        ),
    ],
)
def test_warnings_use_host_logging_configuration_or_are_discarded(setup, expected):
    program = f"""
        import asyncio, sys
        from sennit.runtime import Actor, Runtime
        {setup}
        class FailingActor(Actor):
            def raise_error(self):
                raise KeyError
        async def main():
            await Runtime.current().get(FailingActor, "b").tell(FailingActor.raise_error)
        asyncio.run(main())
    """
    command = [sys.executable, "-W", "error", "-c", textwrap.dedent(program)]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert result.stderr == ""
    assert result.stdout.startswith(expected) if expected else result.stdout == ""
