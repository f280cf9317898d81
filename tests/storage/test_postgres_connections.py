"""Connecting to PostgreSQL: through PgBouncer, and with the parameters of libpq."""

import asyncio
import re
import shutil
import socket
import subprocess
from dataclasses import replace
from urllib.parse import quote, urlsplit

import pytest

from sennit.adapters import Postgres
from sennit.runtime import StoreError

from .harness import Shop, StorageHarness, get_texts
from .number_table import insert_number, open_store, submit_statement

postgres_only = pytest.mark.parametrize("store", ["postgres"], indirect=True)

HOSTED_PARAMETERS = (
    "connect_timeout=10&channel_binding=prefer&keepalives=1&keepalives_idle=30"
    "&keepalives_interval=10&keepalives_count=5&tcp_user_timeout=9000&sslmode=prefer"
    "&gssencmode=disable&client_encoding=utf8&target_session_attrs=read-write&sslsni=1"
    "&load_balance_hosts=random&connection_limit=1&supa=base-pooler.x"
    "&application_name=shop&fallback_application_name=unused&options="
) + quote(r"-c work_mem=5MB --statement-timeout=7s -cshop.name=Ada's\ \\shop")
EXPECTED_SETTINGS = {
    "application_name": "shop",
    "work_mem": "5MB",
    "statement_timeout": "7s",
    "shop.name": r"Ada's \shop",
}


@pytest.fixture
def pooled_store(store, pgbouncer_port):
    return replace(store, dsn=re.sub(r":\d+/", f":{pgbouncer_port}/", store.dsn), connections=10)


async def read_settings(dsn, names):
    async with open_store(Postgres(dsn)) as connection:
        query = "SELECT current_setting(?)"
        return {name: (await submit_statement(connection, query, name))[0] for name in names}


@postgres_only
async def test_turns_work_through_pgbouncer(pooled_store, harness, tmp_path):
    keys = [str(number) for number in range(40)]
    async with StorageHarness(pooled_store, tmp_path / "pooled.log").open_runtime() as rt:
        await asyncio.gather(*(rt.get(Shop, key).ask(Shop.chat, key) for key in keys))
    async with harness.open_runtime() as rt:
        for key in keys:
            assert await get_texts(rt.get(Shop, key)) == [key, f"re {key}"]


@postgres_only
async def test_parameters_of_hosted_services_work(store, pooled_store):
    for dsn in store.dsn, f"{store.dsn}&pgbouncer=true", pooled_store.dsn:
        settings = await read_settings(f"{dsn}&{HOSTED_PARAMETERS}", EXPECTED_SETTINGS)
        assert settings == EXPECTED_SETTINGS
    # The settings have not leaked into the sessions that PgBouncer shares.
    assert await read_settings(pooled_store.dsn, ["work_mem"]) == {"work_mem": "4MB"}


@postgres_only
async def test_read_only_setting_holds_through_pgbouncer(pooled_store):
    dsn = f"{pooled_store.dsn}&default_transaction_read_only=on"
    with pytest.raises(StoreError, match="read-only"):
        async with open_store(Postgres(dsn)) as connection:
            await insert_number(connection, 1)


@postgres_only
@pytest.mark.parametrize(
    ("suffix", "is_cached"),
    [("", True), ("&pgbouncer=true", False), ("&pgbouncer=true&statement_cache_size=9", True)],
)
async def test_only_a_direct_connection_caches_statements_by_default(store, suffix, is_cached):
    async with open_store(Postgres(store.dsn + suffix)) as connection:
        names = await submit_statement(connection, "SELECT name FROM pg_prepared_statements")
        assert bool(names) == is_cached


async def test_keyword_value_string_works(postgres_dsn):
    url = urlsplit(postgres_dsn)
    dsn = (
        rf"host=127.0.0.1 port = {url.port} dbname={url.path[1:]} user=sennit password='' "
        r"application_name='Ada\'s shop'"
    )
    assert await read_settings(dsn, ["application_name"]) == {"application_name": "Ada's shop"}


@pytest.mark.parametrize(
    ("parameter", "expected_error"),
    [
        ("gssencmode=require", "`gssencmode=require`.* not support"),
        ("require_auth=scram-sha-256", "`require_auth=scram-sha-256`.* not support"),
        ("requirepeer=postgres", "`requirepeer=postgres`.* not support"),
        ("sslmode=require", "rejected SSL"),
        ("ssl=true", "rejected SSL"),
        ("requiressl=1", "rejected SSL"),
        ("channel_binding=require", "rejected SSL"),
        ("sslmode=strict", "`sslmode` parameter must be one of"),
        ("misspelled=1", 'unrecognized configuration parameter "misspelled"'),
    ],
)
@postgres_only
async def test_requirement_that_cannot_be_met_is_an_error(store, parameter, expected_error):
    with pytest.raises(StoreError, match=expected_error):
        await read_settings(f"{store.dsn}&{parameter}", [])


async def test_connect_timeout_limits_the_wait_for_a_connection():
    with socket.create_server(("127.0.0.1", 0)) as silent_server:
        dsn = f"postgresql://me@127.0.0.1:{silent_server.getsockname()[1]}/db?connect_timeout=0.05"
        with pytest.raises(StoreError, match="Timeout"):
            await asyncio.wait_for(read_settings(dsn, []), 10)


def initialize_with_tls(server):
    server.initialize()
    command = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
        " -addext subjectAltName=IP:127.0.0.1 -keyout server.key -out server.crt"
    )
    directory = server.data_directory
    subprocess.run(command.split(), cwd=directory, check=True, capture_output=True)
    shutil.chown(directory / "server.key", directory.stat().st_uid)
    (directory / "postgresql.auto.conf").write_text("ssl = on")


async def test_required_channel_binding_verifies_the_certificate(
    start_postgres_server, monkeypatch
):
    with start_postgres_server(initialize_with_tls) as server:
        certificate = server.data_directory / "server.crt"
        dsn = f"{server.create_database()}?sslmode=require"
        assert await read_settings(dsn, ["ssl"]) == {"ssl": "on"}
        dsn += "&channel_binding=require"
        with pytest.raises(StoreError, match=r"verify failed.*Set `sslrootcert`"):
            await read_settings(dsn, [])
        assert await read_settings(f"{dsn}&sslrootcert={certificate}", ["ssl"]) == {"ssl": "on"}
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
        assert await read_settings(dsn, ["ssl"]) == {"ssl": "on"}
