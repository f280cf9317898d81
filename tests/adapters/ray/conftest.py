"""Tests marked `ray` are deselected unless `test_isolated.py` runs them in a network namespace."""

import os
from uuid import uuid4

import pytest

from sennit.adapters.ray import loopback

# With the default health checks, Ray takes 15 s to declare a node dead.
FAST_HEALTH_CHECKS = {
    "RAY_health_check_period_ms": "500",
    "RAY_health_check_failure_threshold": "4",
}


def pytest_configure(config):
    config.addinivalue_line("markers", "ray: needs a Ray cluster")


def pytest_collection_modifyitems(config, items):
    if not (loopback.is_isolated() and config.getoption("markexpr") == "ray"):
        config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker("ray")])
        items[:] = [item for item in items if not item.get_closest_marker("ray")]


@pytest.fixture(scope="module")
def anyio_backend():
    """Use one event loop for each module, so that its tests can share workers."""
    return "asyncio"


@pytest.fixture(scope="session")
def session_cluster():
    os.environ.update(FAST_HEALTH_CHECKS | dict(os.environ))
    with loopback.cluster(2) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def ray_cluster(session_cluster):
    if not session_cluster.worker_nodes:  # An earlier test has killed the second node.
        session_cluster.add_node(**loopback.NODE_OPTIONS)
    return session_cluster


@pytest.fixture
def key():
    return uuid4().hex
