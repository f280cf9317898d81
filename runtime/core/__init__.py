"""The actor core: mailboxes, turns and supervision. It knows nothing of storage."""
