"""tailbox.subscriptions: the topics that each consumer reads, and the id of each topic."""

from tailbox.clients.postgres import Connection
from tailbox.storage.consumer_connection import ConsumerConnection


def list_subscriptions(connection: Connection) -> dict[str, list[str]]:
    """Return each consumer in this database that is not retired, with the topics that it reads."""
    query = "SELECT consumer, array_agg(topic ORDER BY topic) FROM tailbox.subscriptions WHERE active GROUP BY 1"
    return dict(sorted(connection.execute(query).fetchall()))


def store_subscriptions(db: ConsumerConnection, topics: list[str]) -> None:
    """Make `topics` the consumer's active subscriptions. The start of each new one is pending."""
    query = """
        UPDATE tailbox.subscriptions SET active = NOT active
        WHERE consumer = %(consumer)s AND active <> (topic = ANY (%(topics)s))
    """
    db.execute(query, topics=topics)
    query = """
        INSERT INTO tailbox.subscriptions (consumer, topic, is_start_pending)
        SELECT %(consumer)s, unnest(%(topics)s::text[]), true ON CONFLICT DO NOTHING
    """
    db.execute(query, topics=topics)


def list_pending_starts(db: ConsumerConnection) -> list[str]:
    query = "SELECT topic FROM tailbox.subscriptions WHERE consumer = %(consumer)s AND active AND is_start_pending"
    return sorted(topic for (topic,) in db.execute(query))


def store_gap(db: ConsumerConnection, topic: str, reason: str) -> None:
    query = "UPDATE tailbox.subscriptions SET gap = %(reason)s WHERE consumer = %(consumer)s AND topic = %(topic)s"
    db.execute(query, topic=topic, reason=reason)


def list_gaps(db: ConsumerConnection) -> list[str]:
    query = "SELECT gap FROM tailbox.subscriptions WHERE consumer = %(consumer)s AND active AND gap IS NOT NULL"
    return [gap for (gap,) in db.execute(query)]


def finish_start_or_repair(db: ConsumerConnection, topic: str) -> None:
    """The topic's offsets are now right: its start is no longer pending, and it has no gap."""
    query = "UPDATE tailbox.subscriptions SET is_start_pending = false, gap = NULL"
    db.execute(f"{query} WHERE consumer = %(consumer)s AND topic = %(topic)s", topic=topic)


def store_topic_id(db: ConsumerConnection, topic: str, topic_id: str) -> None:
    """Record the id of a topic, unless another process has done so."""
    query = """
        INSERT INTO tailbox.subscriptions AS s (consumer, topic, topic_id) VALUES (%(consumer)s, %(topic)s, %(id)s)
        ON CONFLICT (consumer, topic) DO UPDATE SET topic_id = coalesce(s.topic_id, excluded.topic_id)
    """
    db.execute(query, topic=topic, id=topic_id)


def clear_topic_id(db: ConsumerConnection, topic: str) -> None:
    query = "UPDATE tailbox.subscriptions SET topic_id = NULL WHERE consumer = %(consumer)s AND topic = %(topic)s"
    db.execute(query, topic=topic)


def deactivate_subscriptions(db: ConsumerConnection) -> bool:
    """Returns whether the consumer has any."""
    return bool(db.execute("UPDATE tailbox.subscriptions SET active = false WHERE consumer = %(consumer)s").rowcount)


def list_all_topics(db: ConsumerConnection) -> list[str]:
    """Return the topics of its subscriptions, active or not."""
    return [topic for (topic,) in db.execute("SELECT topic FROM tailbox.subscriptions WHERE consumer = %(consumer)s")]
