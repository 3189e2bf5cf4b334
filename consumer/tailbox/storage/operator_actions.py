"""tailbox.operator_actions: who retried, discarded, confirmed or retired what."""

from datetime import datetime

import msgspec

from tailbox.clients.postgres import Connection
from tailbox.errors import escape_control_characters
from tailbox.storage.consumer_connection import ConsumerConnection

_MAX_SELECTION_LENGTH = 2000


class OperatorAction(msgspec.Struct):
    performed_at: datetime
    actor: str
    consumer: str
    action: str
    selection: str
    row_count: int


def record_action(db: ConsumerConnection, actor: str, action: str, selection: str, row_count: int) -> None:
    """Call this in the transaction that makes the change."""
    query = """
        INSERT INTO tailbox.operator_actions (actor, consumer, action, selection, row_count)
        VALUES (%(actor)s, %(consumer)s, %(action)s, %(selection)s, %(row_count)s)
    """
    actor, selection = map(escape_control_characters, (actor, selection[:_MAX_SELECTION_LENGTH]))
    db.execute(query, actor=actor, action=action, selection=selection, row_count=row_count)


def list_latest_actions(connection: Connection, limit: int) -> list[OperatorAction]:
    query = """
        SELECT performed_at, actor, consumer, action, selection, row_count FROM tailbox.operator_actions
        ORDER BY seq DESC LIMIT %s
    """
    return [OperatorAction(*row) for row in connection.execute(query, (limit,))]


def delete_old_actions(connection: Connection, before: datetime) -> int:
    """Does nothing for a role that may only append, such as a consumer's own."""
    if not connection.execute("SELECT WHERE has_table_privilege('tailbox.operator_actions', 'delete')").rowcount:
        return 0
    return connection.execute("DELETE FROM tailbox.operator_actions WHERE performed_at < %s", (before,)).rowcount
