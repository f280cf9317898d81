"""A pytest plugin: real PostgreSQL and PgBouncer servers on loopback."""

import glob
import itertools
import os
import re
import shutil
import socket
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

DEBIAN_BINARY_GLOB = "/usr/lib/postgresql/*/bin"
# PostgreSQL and PgBouncer refuse to run as root.
SERVER_USER = "nobody" if os.geteuid() == 0 else None


class PostgresServer:
    def __init__(self, binary_directory, directory):
        self._binary_directory = binary_directory
        self._directory = directory
        self._database_ids = itertools.count()
        self.data_directory = Path(directory, "data")
        self.port = find_free_port()

    def initialize(self):
        self._run_program(
            "initdb", "-D", "data", "-U", "sennit", "-A", "trust", "-E", "UTF8", "--no-sync"
        )

    def copy_from(self, primary):
        """Take a base backup, which lacks every later transaction of `primary`."""
        address = "-h", "127.0.0.1", "-p", str(primary.port), "-U", "sennit"
        self._run_program("pg_basebackup", *address, "-D", "data", "-c", "fast", "--no-sync")

    def start(self):
        # Tests kill client processes but never the host, so fsync is unnecessary.
        options = f"-h 127.0.0.1 -p {self.port} -k '' -c fsync=off -c max_connections=200"
        self._run_program("pg_ctl", "start", "-D", "data", "-w", "-l", "log", "-o", options)

    def stop(self):
        self._run_program("pg_ctl", "stop", "-D", "data", "-w", "-m", "fast")

    def create_database(self):
        """Create an empty database and return its DSN."""
        name = f"test{next(self._database_ids)}"
        self._run_program("createdb", "-h", "127.0.0.1", "-p", str(self.port), "-U", "sennit", name)
        return f"postgresql://sennit@127.0.0.1:{self.port}/{name}"

    def _run_program(self, program, *arguments):
        result = subprocess.run(
            [self._binary_directory / program, *arguments],
            cwd=self._directory,
            user=SERVER_USER,
            capture_output=True,
            text=True,
        )
        if result.returncode:
            pytest.fail(f"{program} failed:\n{result.stdout}{result.stderr}")


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def find_program(name, directories, package):
    path = shutil.which(name, path=os.pathsep.join([*directories, os.environ.get("PATH", "")]))
    if path is None:
        fail_or_skip = pytest.fail if os.environ.get("SENNIT_REQUIRE_POSTGRES") else pytest.skip
        fail_or_skip(f"{name} is not installed (on Debian: apt-get install {package})")
    return Path(path).resolve()


@contextmanager
def create_server_directory():
    # Avoid pytest's temporary directory, which the `nobody` user cannot access.
    with tempfile.TemporaryDirectory(prefix="sennit-postgres-") as directory:
        if SERVER_USER:
            shutil.chown(directory, SERVER_USER)
        yield directory


@contextmanager
def run_postgres_server(prepare_data):
    """Run a server whose data directory `prepare_data(server)` creates."""
    directories = sorted(glob.glob(DEBIAN_BINARY_GLOB), reverse=True)
    initdb = find_program("initdb", directories, "postgresql")
    with create_server_directory() as directory:
        server = PostgresServer(initdb.parent, directory)
        prepare_data(server)
        server.start()
        try:
            yield server
        finally:
            server.stop()


@pytest.fixture(scope="session")
def postgres_server():
    with run_postgres_server(PostgresServer.initialize) as server:
        yield server


@pytest.fixture
def start_postgres_server():
    """Return a context manager that runs a further server, given a function to create its data."""
    return run_postgres_server


@pytest.fixture(params=["default", "max_prepared_statements = 0"])
def pgbouncer_port(request, postgres_server):
    """Run PgBouncer in transaction mode, for every database of `postgres_server`."""
    program = find_program("pgbouncer", ["/usr/sbin"], "pgbouncer")
    version = re.search(r"(\d+)\.(\d+)", subprocess.check_output([program, "-V"], text=True))
    # Releases before 1.21 lack the setting, and behave as if it were 0.
    has_setting = request.param != "default" and tuple(map(int, version.groups())) >= (1, 21)
    port = find_free_port()
    lines = [
        "[databases]",
        f"* = host=127.0.0.1 port={postgres_server.port} user=sennit",
        "[pgbouncer]",
        "listen_addr = 127.0.0.1",
        f"listen_port = {port}",
        "unix_socket_dir =",
        "auth_type = any",
        "pool_mode = transaction",
        "default_pool_size = 3",
        "log_connections = 0",
        "log_disconnections = 0",
        request.param if has_setting else "",
    ]
    with create_server_directory() as directory:
        path = Path(directory, "pgbouncer.ini")
        path.write_text("\n".join(lines))
        with subprocess.Popen(
            [program, path], user=SERVER_USER, stderr=subprocess.PIPE, text=True
        ) as process:
            try:
                if not any("process up" in line for line in process.stderr):
                    pytest.fail(f"PgBouncer exited with status {process.wait()}.")
                yield port
            finally:
                process.kill()


@pytest.fixture
def postgres_dsn(postgres_server):
    """Return the DSN of an empty database."""
    return postgres_server.create_database()
