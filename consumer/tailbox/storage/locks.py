"""The advisory locks. docs/internals.md gives the lock order."""

from tailbox.clients.postgres import Connection

# Batches hold this shared. Whoever must see no batch in flight holds it exclusively.
CONSUMER_LOCK = "hashtext('tailbox'), hashtext('consumer ' || %(consumer)s)"


def lock_consumer(connection: Connection, consumer: str) -> None:
    """Wait for the batches of `consumer` that are in flight, and block new ones until this transaction ends."""
    connection.execute(f"SELECT pg_advisory_xact_lock({CONSUMER_LOCK})", {"consumer": consumer})


def lock_consumer_shared(connection: Connection, consumer: str) -> None:
    """Wait for whoever holds `lock_consumer`, and block it until this transaction ends."""
    connection.execute(f"SELECT pg_advisory_xact_lock_shared({CONSUMER_LOCK})", {"consumer": consumer})


def lock_migrations(connection: Connection) -> None:
    connection.execute("SELECT pg_advisory_xact_lock(hashtext('tailbox'), hashtext('migrate'))")
