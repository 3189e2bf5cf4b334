"""Reading tailbox.outbox as records, for `tailbox contracts check` and `tailbox.testing`."""

from collections.abc import Iterator, Mapping
from typing import Any

import msgspec

from tailbox.clients.postgres import Connection
from tailbox.codec.records import ROW_AS_RECORD

# Aggregate type, event type and schema version.
type EventKind = tuple[str, str, int]

# Runs on the application's connection, through any driver.
SELECT_ALL_RECORDS = f"SELECT {ROW_AS_RECORD} FROM tailbox.outbox o ORDER BY seq"


def count_events_by_kind(connection: Connection) -> dict[EventKind, int]:
    query = "SELECT aggregatetype, type, schema_version, count(*) FROM tailbox.outbox GROUP BY 1, 2, 3"
    return {(row[0], row[1], row[2]): row[3] for row in connection.execute(query)}


def stream_sample(connection: Connection, fractions: Mapping[EventKind, float]) -> Iterator[tuple[Any, ...]]:
    """Yield a random fraction of the rows of each kind, as ROW_AS_RECORD. The same rows are chosen every time."""
    query = f"""
        SELECT {ROW_AS_RECORD} FROM tailbox.outbox o
        JOIN (SELECT k ->> 0, k ->> 1, (k ->> 2)::integer, (k ->> 3)::float8 FROM json_array_elements(%s::json) k)
            kinds(aggregatetype, type, schema_version, fraction) USING (aggregatetype, type, schema_version)
        WHERE (hashtext(o.id::text) & 2147483647) < kinds.fraction * 2147483648
    """
    kinds = msgspec.json.encode([(*kind, fraction) for kind, fraction in fractions.items()]).decode()
    return connection.cursor().stream(query, (kinds,), size=20)
