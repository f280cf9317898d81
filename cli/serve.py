"""`sennit serve`: serve the configuration's entries through OpenAI's protocol."""

import asyncio
import signal
from contextlib import suppress
from pathlib import Path

import click

from sennit import adapters
from sennit.adapters.config import load_config
from sennit.adapters.server import Limits, listen, make_app
from sennit.runtime import Runtime
from sennit.runtime.lowlevel import Store

from .common import (
    NON_NEGATIVE_FLOAT,
    config_option,
    prepare_default_store,
    print_status,
    report_errors_briefly,
    run_command,
)

_MAX_OPEN_FILES = 65_536
_DEFAULT_STORE_PATH = Path(".sennit/agents.db")
_IN_MEMORY = ":memory:"


@click.command("serve")
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option("--port", type=click.IntRange(0, 65_535), default=8000, show_default=True)
@config_option
@click.option(
    "-m", "--model", "model_names", metavar="NAME", multiple=True, help="Serve only these names."
)
@click.option(
    "--store",
    "store_option",
    envvar="SENNIT_STORE",
    show_envvar=True,
    metavar="PATH_OR_DSN",
    help=f"The SQLite file or PostgreSQL database for keyed agents, or {_IN_MEMORY}.  "
    f"[default: {_DEFAULT_STORE_PATH} in the configuration's directory]",
)
@click.option(
    "--drain",
    "drain_timeout",
    type=NON_NEGATIVE_FLOAT,
    default=Limits().drain,
    show_default=True,
    metavar="SECONDS",
    help="How long a shutdown waits for active requests.",
)
def command(
    host: str,
    port: int,
    config_path: Path | None,
    model_names: tuple[str, ...],
    store_option: str | None,
    drain_timeout: float,
) -> None:
    """Serve the models, pipelines and agents through OpenAI's Chat Completions protocol.

    A non-loopback address requires SENNIT_API_KEY, which clients must send as their API key.
    """
    with report_errors_briefly():
        config = load_config(config_path)
        served = {
            name: config.agents.get(name) or config.model(name)
            for name in model_names or config.names
        }
        store_location = store_option or _IN_MEMORY
        if uses_default_store := not store_option and bool(served.keys() & config.agents.keys()):
            # The path is relative to the configuration, so the working directory has no effect.
            directory = config.path.parent if config.path else Path()
            store_location = str(prepare_default_store(directory / _DEFAULT_STORE_PATH, "--store"))
    _raise_open_file_limit()

    async def run_server() -> None:
        async with Runtime(store=_create_store(store_location)) as runtime:
            if runtime.store is not None:
                # Classes with the same stored name would share conversations. `name_of` raises for
                # such a pair, so it is called for every class, including those that are not served.
                for agent_class in config.agents.values():
                    runtime.directory.claim_stored_name(agent_class)
            app = make_app(served, limits=Limits(drain=drain_timeout), runtime=runtime)
            shutdown_requested = _install_signal_handlers()
            async with listen(app, host, port) as url:
                print_status(f"Serving {', '.join(served)} at {url}/v1")
                if uses_default_store:
                    print_status(f"Keyed agents are stored in {store_location}")
                await shutdown_requested.wait()
                print_status(
                    f"Stopping. Active requests have {drain_timeout:g} s to complete; "
                    "a second signal cancels them."
                )

    run_command(run_server())


def _create_store(location: str) -> Store | None:
    if location == _IN_MEMORY:
        return None
    if location.startswith(("postgres://", "postgresql://")):
        return adapters.Postgres(location)
    if "://" in location:  # The error omits `location`, because a DSN may contain a password.
        raise click.UsageError("--store must be a SQLite file path or a postgresql:// URL.")
    return adapters.SQLite(location)


def _install_signal_handlers() -> asyncio.Event:
    """Return an event that SIGINT or SIGTERM sets. A second signal raises `KeyboardInterrupt`."""
    shutdown_requested, loop = asyncio.Event(), asyncio.get_running_loop()

    def handle_signal(*_: object) -> None:
        if shutdown_requested.is_set():
            raise KeyboardInterrupt
        loop.call_soon_threadsafe(shutdown_requested.set)

    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, handle_signal)
    return shutdown_requested


def _raise_open_file_limit() -> None:
    """Raise `RLIMIT_NOFILE`, which is often 1,024, because each stream uses two sockets."""
    with suppress(ImportError, ValueError):
        import resource

        soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        is_unlimited = hard_limit == resource.RLIM_INFINITY
        new_limit = _MAX_OPEN_FILES if is_unlimited else min(hard_limit, _MAX_OPEN_FILES)
        if 0 <= soft_limit < new_limit:
            resource.setrlimit(resource.RLIMIT_NOFILE, (new_limit, hard_limit))
