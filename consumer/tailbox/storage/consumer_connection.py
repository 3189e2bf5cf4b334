"""A connection bound to one consumer, which the modules of the consumer-side tables take."""

from collections.abc import Iterable, Sequence
from typing import Any
from uuid import UUID

import msgspec
import psycopg
from psycopg.rows import TupleRow, tuple_row

from tailbox.clients.postgres import Connection
from tailbox.codec.records import Aggregate

# A FROM item for the parameters that `build_aggregate_arrays` returns.
AGGREGATES = "unnest(%(topics)b::text[], %(aggregates)b::bytea[]) u(topic, aggregate)"


class ConsumerConnection:
    def __init__(self, connection: Connection, consumer: str) -> None:
        self.connection = connection
        self.consumer = consumer

    def execute(self, query: str, **parameters: Any) -> psycopg.Cursor[TupleRow]:
        """Run `query` with %(consumer)s bound. Results are binary, so no output setting can affect them."""
        # Never prepared: a plan that was made while these tables were empty would scan them once they are full.
        cursor = psycopg.Cursor(self.connection, row_factory=tuple_row)
        return cursor.execute(query.encode(), {"consumer": self.consumer, **parameters}, prepare=False, binary=True)

    def fetch_value(self, query: str, **parameters: Any) -> Any:
        ((value,),) = self.execute(query, **parameters)
        return value


def build_aggregate_arrays(aggregates: Iterable[Aggregate]) -> dict[str, Any]:
    """A set is sorted, so that every transaction locks rows in the same order."""
    ordered = sorted(aggregates) if isinstance(aggregates, set | frozenset) else list(aggregates)
    return {"topics": [topic for topic, _ in ordered], "aggregates": [key for _, key in ordered]}


def format_id_array(event_ids: Sequence[UUID | str]) -> str:
    """Return an array literal. msgspec formats UUIDs many times faster than psycopg does."""
    return "{" + msgspec.json.encode(event_ids)[1:-1].decode() + "}"
