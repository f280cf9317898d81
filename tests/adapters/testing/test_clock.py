import asyncio
import time

import anyio

from sennit.adapters.testing import VirtualClockLoop


def test_virtual_clock_skips_sleeps_but_waits_for_threads():
    async def main():
        async with asyncio.timeout(60):
            await asyncio.to_thread(time.sleep, 0.01)
            await anyio.to_thread.run_sync(time.sleep, 0.01)
        await asyncio.sleep(86_400)
        return asyncio.get_running_loop().time()

    with asyncio.Runner(loop_factory=VirtualClockLoop) as runner:
        assert runner.run(main()) == 86_400
    assert anyio.run(main, backend_options={"loop_factory": VirtualClockLoop}) == 86_400
