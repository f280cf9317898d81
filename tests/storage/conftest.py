import asyncio
import itertools
import multiprocessing
import sqlite3
from contextlib import closing

import asyncpg
import pytest

from sennit.adapters import Postgres, SQLite

from .harness import StorageHarness, run_async

_schema_ids = itertools.count()


@pytest.fixture(scope="session")
def database_dsn(postgres_server):
    return postgres_server.create_database()


@pytest.fixture(params=["sqlite", "postgres"])
def store(request, tmp_path):
    """Return an empty store. For PostgreSQL, create a schema: it is faster than a database."""
    if request.param == "sqlite":
        return SQLite(tmp_path / "agents.db")
    dsn, schema = request.getfixturevalue("database_dsn"), f"s{next(_schema_ids)}"
    with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
        runner.run(execute_statement(Postgres(dsn), f"CREATE SCHEMA {schema}"))
    return Postgres(f"{dsn}?search_path={schema}", connections=4)


@pytest.fixture
def harness(store, tmp_path):
    return StorageHarness(store, tmp_path / "steps.log")


@pytest.fixture
def execute_sql(store):
    """Return a function that executes SQL on a connection separate from the runtime's."""
    return lambda statement: execute_statement(store, statement)


async def execute_statement(store, statement):
    if isinstance(store, SQLite):
        with closing(sqlite3.connect(store.path, isolation_level=None)) as db:
            return db.execute(statement).fetchall()
    db = await asyncpg.connect(store.dsn)
    try:
        return [tuple(row) for row in await db.fetch(statement)]
    finally:
        await db.close()


@pytest.fixture
def start_process(monkeypatch, pytestconfig):
    """Return a function that runs an async function of this package in a new process."""
    monkeypatch.syspath_prepend(pytestconfig.rootpath)
    context, processes = multiprocessing.get_context("forkserver"), []
    sennit_modules = ["sennit.actors", "sennit.adapters.testing", "sennit.adapters.stores.postgres"]
    context.set_forkserver_preload(
        ["pytest", "asyncpg", "anyio", "docstring_parser", *sennit_modules]
    )

    def spawn_process(function, *args):
        processes.append(context.Process(target=run_async, args=(function, *args)))
        processes[-1].start()
        return processes[-1]

    yield spawn_process
    for child in processes:
        child.kill()
        child.join()
