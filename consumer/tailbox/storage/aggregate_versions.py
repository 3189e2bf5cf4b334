"""tailbox.aggregate_versions: the highest version that each aggregate has reached, for consumers that check it."""

from collections.abc import Mapping
from datetime import datetime

from tailbox.codec.records import Aggregate
from tailbox.storage.consumer_connection import AGGREGATES, ConsumerConnection, build_aggregate_arrays
from tailbox.storage.pruning import delete_by_page


def read_versions(db: ConsumerConnection, aggregates: set[Aggregate]) -> dict[Aggregate, int]:
    query = f"""
        SELECT topic, aggregate, version FROM {AGGREGATES}, LATERAL (
            SELECT version FROM tailbox.aggregate_versions
            WHERE consumer = %(consumer)s AND topic = u.topic AND aggregate = u.aggregate LIMIT 1) v
    """
    return {(topic, key): version for topic, key, version in db.execute(query, **build_aggregate_arrays(aggregates))}


def store_versions(db: ConsumerConnection, versions: Mapping[Aggregate, int]) -> None:
    if not versions:
        return
    query = """
        INSERT INTO tailbox.aggregate_versions AS v (consumer, topic, aggregate, version)
        SELECT %(consumer)s, * FROM unnest(%(topics)b::text[], %(aggregates)b::bytea[], %(versions)b::bigint[])
        ON CONFLICT (consumer, topic, aggregate) DO UPDATE
        SET version = greatest(v.version, excluded.version), updated_at = now()
    """
    db.execute(query, **build_aggregate_arrays(versions), versions=list(versions.values()))


def has_versions_before(db: ConsumerConnection, cutoff: datetime) -> bool:
    query = "SELECT FROM tailbox.aggregate_versions WHERE consumer = %(consumer)s AND updated_at < %(cutoff)s LIMIT 1"
    return bool(db.execute(query, cutoff=cutoff).rowcount)


def delete_versions_before(db: ConsumerConnection, cutoff: datetime) -> int:
    """Aggregates with parked events keep theirs. Call `consumers.mark_partial_history` first."""
    condition = """
        consumer = %(consumer)s AND updated_at < %(cutoff)s AND NOT EXISTS (
            SELECT FROM tailbox.blocked_aggregates b
            WHERE b.consumer = %(consumer)s
              AND (b.topic, b.aggregate) = (aggregate_versions.topic, aggregate_versions.aggregate))
    """
    return delete_by_page(db.connection, "aggregate_versions", condition, {"consumer": db.consumer, "cutoff": cutoff})


def delete_versions(db: ConsumerConnection) -> int:
    return db.execute("DELETE FROM tailbox.aggregate_versions WHERE consumer = %(consumer)s").rowcount


def delete_selected_versions(db: ConsumerConnection, topics: list[str], aggregate: str | None) -> int:
    """Delete those of `topics`: all of them, or those of `aggregate`, which is ID or TYPE/ID."""
    query = """
        DELETE FROM tailbox.aggregate_versions WHERE consumer = %(consumer)s AND topic = ANY (%(topics)s)
            AND (%(aggregate)b::bytea IS NULL OR %(aggregate)b::bytea IN (
                aggregate, convert_to(split_part(topic, '.', -1) || '/', 'UTF8') || aggregate))
    """
    return db.execute(query, topics=topics, aggregate=aggregate and aggregate.encode()).rowcount
