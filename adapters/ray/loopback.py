"""A Ray cluster for tests and benchmarks, with no network access outside this machine.

At startup Ray probes cloud metadata addresses, even with usage statistics disabled, unless the home
directory contains `ray_bootstrap_config.yaml`. So the cluster runs with such a home directory, in a
Linux network namespace whose only interface is loopback.
"""

import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ..util.extras import import_extra

NODE_OPTIONS = {"num_cpus": 1, "node_ip_address": "127.0.0.1", "include_dashboard": False}
"""Options for `Cluster.add_node`."""

# PID 1 of the namespace. It must reap orphans, and its exit kills every other process in it.
_INIT_SCRIPT = """
import fcntl, os, socket, struct, sys
SIOCSIFFLAGS, IFF_UP = 0x8914, 1
with socket.socket() as control_socket:
    fcntl.ioctl(control_socket, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
child_pid = os.spawnvp(os.P_NOWAIT, sys.argv[1], sys.argv[1:])
while (wait_result := os.wait())[0] != child_pid:
    pass
sys.exit(os.waitstatus_to_exitcode(wait_result[1]))
"""


def isolated(command: Sequence[str]) -> list[str]:
    """Wrap a command so that its only network interface is loopback.

    Args:
        command: The program and its arguments.

    Returns:
        The wrapped command. When it exits, every process that it started is killed.
    """
    unshare = ["unshare", "--net", "--pid", "--mount-proc", "--kill-child"]
    if user_id := os.geteuid():
        unshare.append("--map-root-user")
        command = ["unshare", f"--map-user={user_id}", *command]  # PostgreSQL rejects root.
    return [*unshare, sys.executable, "-c", _INIT_SCRIPT, *command]


def get_unavailable_reason() -> str | None:
    """Return why no cluster can be started on this machine, or None if one can."""
    if find_spec("ray") is None:
        return "the extra 'ray' is not installed"
    try:
        subprocess.run(isolated(["true"]), capture_output=True, check=True)
    except OSError, AttributeError, subprocess.CalledProcessError:
        return "`unshare` cannot create a network namespace on this machine"
    return None


def is_isolated() -> bool:
    """Return whether loopback is the only network interface of this process."""
    return [name for _, name in socket.if_nameindex()] == ["lo"]


@contextmanager
def cluster(nodes: int) -> Iterator[Any]:
    """Start a `ray.cluster_utils.Cluster` and connect to it. This modifies `os.environ`.

    Args:
        nodes: The number of Ray nodes, including the head.

    Yields:
        The cluster, which is shut down on exit.

    Raises:
        RuntimeError: The process has a network interface other than loopback.
    """
    if not is_isolated():
        raise RuntimeError("This process can reach the network. Start it with `isolated`.")
    with tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        os.environ.update(
            HOME=home,
            RAY_TMPDIR=home,
            RAY_USAGE_STATS_ENABLED="0",
            RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
        )
        ray = import_extra("ray", "ray")
        ray_cluster = import_extra("ray.cluster_utils", "ray").Cluster()
        try:
            for _ in range(nodes):
                ray_cluster.add_node(**NODE_OPTIONS)
            ray.init(ray_cluster.address, _node_ip_address="127.0.0.1", logging_level="ERROR")
            yield ray_cluster
        finally:
            ray.shutdown()
            ray_cluster.shutdown()
