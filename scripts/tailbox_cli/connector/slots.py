"""Creating and dropping the publication and the slot."""

from collections.abc import Iterator
from contextlib import contextmanager

import psycopg

from tailbox.clients import postgres
from tailbox.clients.postgres import Connection, fetch_value
from tailbox.clients.waiting import poll_until
from tailbox.errors import TailboxError
from tailbox.settings import Database, Settings
from tailbox.storage.publisher_state import Publisher
from tailbox.storage.slots import read_slot
from tailbox_cli.diagnostics.checks.database import describe_blockers
from tailbox_cli.diagnostics.collectors.setup import get_server_version, read_blockers, read_role
from tailbox_cli.diagnostics.fixes import format_fix

CREATE_TIMEOUT_SECONDS = 15
_DROP_TIMEOUT_SECONDS = 10


@contextmanager
def _connect_as_replication_role(settings: Settings, connection: Connection) -> Iterator[Connection]:
    """`connection` if its role may manage slots, or else the connector's login at the same address."""
    role = read_role(connection, fetch_value(connection, "SELECT current_user"))
    if role and role.can_replicate:
        yield connection
        return
    connector = settings.connector_database
    login = {name: connector.parameters[name] for name in ("user", "password") if name in connector.parameters}
    address = {name: value for name, value in settings.database.parameters.items() if name != "password"}
    with postgres.connect(Database(connector.setting, address | login)) as connector_connection:
        yield connector_connection


def drop_slot(settings: Settings, connection: Connection, publisher: Publisher, operator_action: str) -> bool:
    """Return whether the slot existed. Another database's slot is never dropped.

    `operator_action` is the key of the fix to advise if an operator's connector is still reading it.
    """
    slot = read_slot(connection, settings.name)
    if slot is None or not slot.is_in_current_database:
        return False

    def try_drop() -> bool:
        try:
            slot_connection.execute("SELECT pg_drop_replication_slot(%s)", (settings.name,))
        except psycopg.errors.ObjectInUse:
            return False
        return True

    with _connect_as_replication_role(settings, connection) as slot_connection:
        if not poll_until(try_drop, _DROP_TIMEOUT_SECONDS):
            advice = format_fix(publisher, operator_action) if publisher.operator_owned else "stop it"
            raise TailboxError(f"Something is still reading slot {settings.name}. First {advice}, then run this again.")
    return True


def drop_publication(connection: Connection, name: str) -> None:
    connection.execute(t"DROP PUBLICATION IF EXISTS {name:i}")


def recreate_publication(connection: Connection, name: str) -> None:
    """Call it before `create_slot`: a slot cannot decode changes from before its publication."""
    with connection.transaction():
        drop_publication(connection, name)
        connection.execute(
            t"CREATE PUBLICATION {name:i} FOR TABLE tailbox.outbox "
            t"WITH (publish = 'insert', publish_via_partition_root = true)"
        )


def create_slot(settings: Settings, connection: Connection) -> int:
    """Return the LSN at which the slot starts."""
    failover = ", failover => true" if get_server_version(connection) >= 17 else ""
    query = f"SELECT lsn - '0/0' FROM pg_create_logical_replication_slot(%s, 'pgoutput'{failover})"
    with _connect_as_replication_role(settings, connection) as slot_connection:
        try:
            with slot_connection.transaction():
                slot_connection.execute(t"SET LOCAL statement_timeout = {CREATE_TIMEOUT_SECONDS * 1000:l}")
                return int(fetch_value(slot_connection, query, (settings.name,)))
        except psycopg.errors.QueryCanceled:
            blockers = describe_blockers(read_blockers(connection)) or "a prepared transaction or a standby"
            raise TailboxError(
                f"Creating the slot waited {CREATE_TIMEOUT_SECONDS} s for {blockers}, and left nothing behind. "
                "Let that transaction finish or end it with pg_terminate_backend, then run this again."
            ) from None
