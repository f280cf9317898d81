"""The workers: runtimes that own messages. Each renews its row for as long as it lives."""

from ..store import Transaction

_PURGE_DELAY = 86_400.0
"""Seconds after its expiry at which the row of a worker that crashed is deleted."""


def renew_worker(worker_id: str, seconds: float) -> Transaction[None]:
    """Record that a worker is alive for another `seconds`."""
    yield (
        "INSERT INTO sennit_workers VALUES (?, {now} + ?)"
        " ON CONFLICT (id) DO UPDATE SET expires = excluded.expires",
        (worker_id, seconds),
    )


def delete_worker(worker_id: str) -> Transaction[None]:
    """Leave a worker's messages to the others."""
    yield (
        "DELETE FROM sennit_workers WHERE id = ? OR expires < {now} - ?",
        (worker_id, _PURGE_DELAY),
    )
