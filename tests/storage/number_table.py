"""A table of numbers, to test a store's connection without a runtime."""

from contextlib import asynccontextmanager


@asynccontextmanager
async def open_store(store):
    def create_table(table_names):
        if "numbers" not in table_names:
            yield "CREATE TABLE numbers (value {int})", ()

    connection = await store.connect(create_table)
    try:
        yield connection
    finally:
        await connection.aclose()


def submit_statement(connection, statement, *parameters, write=False):
    """Return a future of the statement's first column."""

    def run_statement():
        rows = yield statement, parameters
        return [row[0] for row in rows]

    return connection.submit(run_statement, write=write)


def insert_number(connection, number):
    statement = "INSERT INTO numbers VALUES (?) RETURNING value"
    return submit_statement(connection, statement, number, write=True)


def read_numbers(connection):
    return submit_statement(connection, "SELECT value FROM numbers ORDER BY value")
