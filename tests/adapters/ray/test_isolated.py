"""Runs the tests marked `ray` in a network namespace, and checks the cluster's preconditions."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from sennit.adapters import RayRuntime
from sennit.adapters.ray import loopback
from sennit.runtime import SennitError


@pytest.fixture
def require_network_namespace():
    if reason := loopback.get_unavailable_reason():
        (pytest.fail if os.environ.get("SENNIT_REQUIRE_RAY") else pytest.skip)(reason)


@pytest.mark.timeout(900)
def test_ray_tests_pass_on_two_node_cluster(require_network_namespace, pytestconfig):
    command = [sys.executable, "-m", "pytest", "-m", "ray", "-q", str(Path(__file__).parent)]
    command += [f"--capture={pytestconfig.getoption('capture')}"]
    # Ray leaks file handles, and emits a `FutureWarning` about its own defaults.
    command += ["-W", "ignore::ResourceWarning", "-W", "ignore::FutureWarning"]
    assert subprocess.run(loopback.isolated(command), cwd=pytestconfig.rootpath).returncode == 0


def test_cluster_requires_network_isolation(monkeypatch):
    monkeypatch.setattr("socket.if_nameindex", lambda: [(1, "lo"), (2, "eth0")])
    with pytest.raises(RuntimeError, match="can reach the network"), loopback.cluster(1):
        pass


async def test_runtime_requires_positive_worker_count_and_initialized_ray():
    pytest.importorskip("ray")
    with pytest.raises(ValueError, match="at least 1"):
        RayRuntime(workers=0)
    with pytest.raises(SennitError, match=r"ray\.init"):
        async with RayRuntime(workers=1):
            pass
