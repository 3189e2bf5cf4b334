"""tailbox.processes: the running processes of each consumer, with their handlers and partitions."""

from collections.abc import Iterable
from datetime import datetime

import msgspec

from tailbox.storage.consumer_connection import ConsumerConnection

ANY_EVENT_TYPE = "*"
# A process sends no heartbeat during a handler call, so this is above the default handler_timeout.
_TTL = "interval '90 seconds'"


class Process(msgspec.Struct):
    process_id: str
    started_at: datetime
    seconds_since_heartbeat: float
    event_types: list[str]
    partitions: list[str]


def send_heartbeat(
    db: ConsumerConnection, process_id: str, event_types: Iterable[str], partitions: Iterable[tuple[str, int]]
) -> None:
    query = f"""
        WITH expired AS (
            DELETE FROM tailbox.processes
            WHERE consumer = %(consumer)s AND process_id <> %(process_id)s AND heartbeat_at < now() - {_TTL}
        )
        INSERT INTO tailbox.processes (consumer, process_id, event_types, partitions)
        VALUES (%(consumer)s, %(process_id)s, %(event_types)s::text[], %(partitions)s::text[])
        ON CONFLICT (consumer, process_id) DO UPDATE SET heartbeat_at = now(), partitions = excluded.partitions
    """
    names = [f"{topic}/{partition}" for topic, partition in sorted(partitions)]
    db.execute(query, process_id=process_id, event_types=sorted(event_types), partitions=names)


def delete_process(db: ConsumerConnection, process_id: str) -> None:
    query = "DELETE FROM tailbox.processes WHERE consumer = %(consumer)s AND process_id = %(process_id)s"
    db.execute(query, process_id=process_id)


def list_live_processes(db: ConsumerConnection) -> list[Process]:
    query = f"""
        SELECT process_id, started_at, extract(epoch FROM now() - heartbeat_at)::float8, event_types, partitions
        FROM tailbox.processes WHERE consumer = %(consumer)s AND heartbeat_at >= now() - {_TTL} ORDER BY started_at
    """
    return [Process(*row) for row in db.execute(query)]
