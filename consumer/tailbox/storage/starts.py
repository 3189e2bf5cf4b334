"""tailbox.starts: where the history of each subscription begins. No repair applies what is older."""

from collections.abc import Mapping, Sequence
from uuid import UUID

import msgspec

from tailbox.clients.kafka import get_partition
from tailbox.storage.consumer_connection import ConsumerConnection


class Start(msgspec.Struct, frozen=True):
    """Of one partition."""

    time: float  # a Unix time; no event of the history was committed earlier
    first_event_id: UUID | None = None


type Starts = Mapping[str, Sequence[Start]]  # by topic and partition; a topic that is read from its beginning has none


def find_start(starts: Starts, topic: str, key: bytes) -> Start | None:
    """Return the start of the partition that `key` had when the subscription began."""
    partitions = starts.get(topic)
    return partitions[get_partition(key, len(partitions))] if partitions else None


def read_starts(db: ConsumerConnection) -> Starts:
    query = """
        SELECT topic, extract(epoch FROM start_time)::float8, first_event_id FROM tailbox.starts
        WHERE consumer = %(consumer)s ORDER BY topic, partition
    """
    starts: dict[str, list[Start]] = {}
    for topic, *fields in db.execute(query):
        starts.setdefault(topic, []).append(Start(*fields))
    return starts


def store_starts(db: ConsumerConnection, topic: str, starts: Sequence[Start]) -> None:
    query = """
        INSERT INTO tailbox.starts (consumer, topic, partition, start_time, first_event_id)
        SELECT %(consumer)s, %(topic)s, n - 1, to_timestamp(start_time), id
        FROM unnest(%(times)s::float8[], %(ids)s::uuid[]) WITH ORDINALITY u(start_time, id, n) ON CONFLICT DO NOTHING
    """
    db.execute(query, topic=topic, times=[s.time for s in starts], ids=[s.first_event_id for s in starts])
