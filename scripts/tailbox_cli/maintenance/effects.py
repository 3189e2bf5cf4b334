"""An operator's operations on unconfirmed effects, across the consumers' databases."""

from collections.abc import Sequence
from typing import Literal
from uuid import UUID

import msgspec

from tailbox.storage import effects, operator_actions
from tailbox_cli.consumer_databases import ConsumerDatabase, require_consumer

type Decision = Literal["retry", "confirm"]


class UnconfirmedEffect(msgspec.Struct):
    key: UUID
    consumer: str
    name: str
    aggregate_type: str
    aggregate_id: str
    event_id: UUID
    state: str
    stuck: bool  # waits for an operator
    attempts: int
    error: str | None
    payload: str


def list_effects(databases: list[ConsumerDatabase], consumer: str | None, limit: int) -> list[UnconfirmedEffect]:
    """Those that wait for an operator come first."""
    require_consumer(databases, consumer)
    rows = [row for database in databases for row in effects.list_unconfirmed(database.connection, consumer, limit)]
    return sorted(msgspec.convert(rows, list[UnconfirmedEffect]), key=lambda effect: not effect.stuck)[:limit]


def resolve_effects(databases: list[ConsumerDatabase], keys: Sequence[UUID], decision: Decision, actor: str) -> int:
    """Returns how many changed. A call that is running or confirmed does not."""
    require_consumer(databases, None)
    resolve = effects.retry_effects if decision == "retry" else effects.confirm_effects
    total = 0
    for database in databases:
        for consumer, own_keys in effects.group_keys_by_consumer(database.connection, keys).items():
            with database.connection.transaction():
                if count := resolve(database.connection, own_keys):
                    selection = ", ".join(map(str, own_keys))
                    operator_actions.record_action(
                        database.bind(consumer), actor, f"effects {decision}", selection, count
                    )
            total += count
    return total
