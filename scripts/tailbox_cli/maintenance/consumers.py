"""Retiring a consumer, and the log of what operators did to consumers."""

from tailbox.storage import consumers, operator_actions, subscriptions
from tailbox.storage.operator_actions import OperatorAction
from tailbox_cli.consumer_databases import ConsumerDatabase, require_consumer


def retire_consumer(databases: list[ConsumerDatabase], name: str, actor: str) -> None:
    """Stop counting a consumer in health, audit and prune. `prune` deletes its data once the retention has passed."""
    require_consumer(databases, name)
    for database in databases:
        if name in database.subscriptions:
            db = database.bind(name)
            with db.connection.transaction():
                consumers.mark_retired(db)
                subscriptions.deactivate_subscriptions(db)
                operator_actions.record_action(db, actor, "retire", name, 1)


def list_actions(databases: list[ConsumerDatabase], limit: int) -> list[OperatorAction]:
    """Newest first."""
    actions = [a for database in databases for a in operator_actions.list_latest_actions(database.connection, limit)]
    return sorted(actions, key=lambda action: action.performed_at, reverse=True)[:limit]
