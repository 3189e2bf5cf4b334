"""`recover --consumer`: stage a consumer's unprocessed outbox rows as a backfill, and move it past the gap.

Resending to the topic instead would put old events behind newer ones.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import datetime

import msgspec

from tailbox.clients.kafka import Brokers
from tailbox.errors import SetupError, TailboxError
from tailbox.settings import Settings
from tailbox.storage import backfills, consumers, offsets, operator_actions, subscriptions
from tailbox.storage.backfill_plans import OutboxAccess, stage_unprocessed
from tailbox.storage.consumer_connection import ConsumerConnection
from tailbox.storage.gaps import TopicOffsets
from tailbox.storage.outbox import open_outbox
from tailbox.storage.outbox_history import get_own_topics
from tailbox.storage.publisher_state import read_publisher
from tailbox.storage.staging import StagedCounts, open_staging_transaction
from tailbox_cli.consumer_databases import open_consumer_databases, require_consumer


class ConsumerRecovery(msgspec.Struct):
    """What `recover_consumer` did, or with `dry_run` would do."""

    gaps: list[str]
    losses: list[str]  # what no repair can bring back
    counts: StagedCounts
    restaged_count: int  # of those, how many an earlier repair or start had staged


@contextmanager
def find_consumer(settings: Settings, name: str) -> Iterator[tuple[ConsumerConnection, list[str]]]:
    """Yields the consumer's database and its topics."""
    with open_consumer_databases(settings) as databases:
        require_consumer(databases, name)
        if (database := next((database for database in databases if name in database.subscriptions), None)) is None:
            raise SetupError(f"Consumer {name} is retired. Start it to bring it back, then run this again.")
        yield database.bind(name), database.subscriptions[name]


def _find_losses(topics: list[TopicOffsets], pruned_before: datetime | None, prefix: str) -> list[str]:
    losses = []
    for topic in (t for t in topics if t.gap or (t.stored_id and not t.topic)):
        is_replaced = topic.is_recreated or not topic.topic
        times = [partition.last_created_at for partition in topic.partitions if is_replaced or partition.lag]
        if not get_own_topics([topic.name], prefix):
            losses.append(
                f"{topic.name} comes from another outbox; run this with that outbox's settings, or with --skip-gap"
            )
        elif pruned_before and any(time is None or time < pruned_before for time in times):
            since = f"between {min(filter(None, times)):%F %T %Z} and" if all(times) else "before"
            losses.append(
                f"events of {topic.name} created {since} {pruned_before:%F %T %Z} were pruned from the outbox, "
                "so any that were unread cannot be repaired"
            )
    return losses


def _discard_earlier_repair(db: ConsumerConnection) -> None:
    """What an earlier repair or start has staged is still unprocessed, so it is staged again with the rest."""
    if (backfill := backfills.read_backfill(db)) and backfill.kind == "replay":
        raise TailboxError(
            f"Consumer {db.consumer} has not finished its replay of {backfill.description}. "
            "Let it run until it has, then run this again."
        )
    backfills.delete_backfill(db)


def recover_consumer(
    settings: Settings,
    name: str,
    *,
    actor: str,
    dry_run: bool = False,
    accept_losses: Callable[[list[str]], None] = lambda _: None,
) -> ConsumerRecovery:
    """`accept_losses` is called before anything changes, and may raise."""
    prefix, brokers = settings.topic_prefix, Brokers(settings)
    with open_outbox(settings) as outbox, find_consumer(settings, name) as (db, topic_names):
        topics = offsets.read_consumer_offsets(db, brokers, topic_names)
        losses = _find_losses(topics, read_publisher(outbox).pruned_before, prefix)
        if losses and not dry_run:
            accept_losses(losses)
        access = OutboxAccess(outbox, prefix, get_own_topics(topic_names, prefix))
        with open_staging_transaction(db, dry_run=dry_run):
            earlier = backfills.read_backfill(db)
            if not dry_run:
                _discard_earlier_repair(db)
            counts = stage_unprocessed(db, access, brokers, "recover", dry_run=dry_run)
            if not dry_run:
                operator_actions.record_action(db, actor, "recover", "unprocessed events", counts.event_count)
    restaged_count = min(counts.event_count, earlier.record_count - earlier.next_index) if earlier else 0
    return ConsumerRecovery([topic.gap for topic in topics if topic.gap], losses, counts, restaged_count)


def skip_gaps(settings: Settings, name: str, *, actor: str, confirm: Callable[[list[str]], None]) -> list[str]:
    """Let the consumer continue without the events of its gaps, and return the gaps. It needs no outbox."""
    brokers = Brokers(settings)
    with find_consumer(settings, name) as (db, topic_names):
        if gaps := [topic.gap for topic in offsets.read_consumer_offsets(db, brokers, topic_names) if topic.gap]:
            confirm(gaps)
            with open_staging_transaction(db):
                for topic in offsets.read_consumer_offsets(db, brokers, topic_names):
                    if topic.gap:
                        offsets.move_offsets_into_range(db, topic)
                        subscriptions.finish_start_or_repair(db, topic.name)
                consumers.mark_partial_history(db)
                operator_actions.record_action(db, actor, "skip gap", "; ".join(gaps), len(gaps))
    return gaps
