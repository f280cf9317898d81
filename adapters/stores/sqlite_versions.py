"""The differences between SQLite's releases that affect the store."""

import sqlite3

from sennit.runtime import StoreError

_MIN_VERSION = (3, 35, 0)
"""The first release with RETURNING."""


def check_sqlite_version() -> None:
    """Raise `StoreError` if the SQLite library is too old."""
    if sqlite3.sqlite_version_info < _MIN_VERSION:
        required, actual = (
            ".".join(map(str, version)) for version in (_MIN_VERSION, sqlite3.sqlite_version_info)
        )
        raise StoreError(
            f"The store needs SQLite {required} or later, and this Python uses SQLite {actual}. "
            "Upgrade the SQLite library, or use `Postgres`."
        )


def has_wal_reset_bug() -> bool:
    """Return whether a checkpoint can corrupt the file if another connection writes meanwhile.

    The checkpoint does not notice that the write has restarted the write-ahead log, and marks the
    new frames as copied. See https://sqlite.org/wal.html#walresetbug.
    """
    version = sqlite3.sqlite_version_info
    has_backport = (3, 44, 6) <= version < (3, 45) or (3, 50, 7) <= version < (3, 51)
    return version < (3, 51, 3) and not has_backport
