import asyncio
import os
from pathlib import Path

import pytest
from hypothesis import settings
from hypothesis.internal.conjecture import providers

from sennit.adapters.testing import VirtualClockLoop
from sennit.runtime import Runtime

pytest_plugins = ["tests.postgres"]

settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
settings.load_profile("seeded")
# Hypothesis also samples literals from all imported modules, so a test's examples would
# depend on test order. No setting disables that.
providers._get_local_constants = lambda: providers._local_constants


@pytest.fixture
def anyio_backend(request):
    """Select the real clock, or `VirtualClockLoop` if the test is marked `virtual_clock`."""
    if request.node.get_closest_marker("virtual_clock"):
        return "asyncio", {"loop_factory": VirtualClockLoop}
    return "asyncio"


@pytest.fixture
async def rt():
    initial_tasks = asyncio.all_tasks()
    async with Runtime() as runtime:
        yield runtime
    await asyncio.sleep(0)
    leaked_tasks = [
        task for task in asyncio.all_tasks() - initial_tasks if "Turn._run" in repr(task)
    ]
    assert leaked_tasks == []


@pytest.fixture
def wait_all_tasks_blocked():
    """Return a function that waits, on the virtual clock, until all other tasks are blocked."""
    return lambda: asyncio.sleep(1e-6)


@pytest.fixture(scope="session")
def data_directory():
    """Return the directory of provider recordings and data sets, which is not in the repository."""
    if "SENNIT_TEST_DATA" not in os.environ:
        pytest.skip("SENNIT_TEST_DATA is not set")
    return Path(os.environ["SENNIT_TEST_DATA"])
