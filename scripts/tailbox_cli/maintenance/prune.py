"""Deleting what is old, published and read by every consumer."""

import math
from collections import Counter
from collections.abc import Collection
from contextlib import ExitStack
from datetime import UTC, datetime, timedelta
from itertools import batched

import msgspec

from tailbox.clients.kafka import Brokers
from tailbox.clients.postgres import Connection, fetch_value
from tailbox.errors import SetupError, Unreachable
from tailbox.settings import CONSUMER_DATABASE, DATABASE, Settings
from tailbox.storage import (
    aggregate_versions,
    backfills,
    consumers,
    effects,
    offsets,
    operator_actions,
    parked_events,
    parked_selection,
    processed_events,
    processes,
    pruning,
    request_keys,
    subscriptions,
)
from tailbox.storage.consumer_connection import ConsumerConnection
from tailbox.storage.locks import lock_consumer
from tailbox.storage.outbox import find_published_watermark, open_outbox
from tailbox.storage.parked_selection import ParkedSelection
from tailbox_cli.connector.gaps import find_publisher_gap
from tailbox_cli.consumer_databases import open_consumer_databases
from tailbox_cli.diagnostics.collectors.pipeline import SnapshotCollector
from tailbox_cli.diagnostics.collectors.topics import list_reading_groups

TABLES = (
    "outbox",
    "commits",
    "requests",
    "processed_events",
    "effects",
    "parked_events",
    "aggregate_versions",
    "operator_actions",
)
_DISCARD_PAGE_ROWS = 10_000
# Creation order and commit order differ a little, and so may the two databases' clocks.
_CLOCK_MARGIN = timedelta(seconds=5)
_BEFORE_ANY_EVENT = datetime(1900, 1, 1, tzinfo=UTC)


class PruneResult(msgspec.Struct):
    deleted: Counter[str] = msgspec.field(default_factory=Counter)  # by table
    held_back: list[str] = []


def _subtract_retention(now: datetime, seconds: float) -> datetime:
    return _BEFORE_ANY_EVENT if math.isinf(seconds) else now - timedelta(seconds=seconds)


def _find_unread_since(db: ConsumerConnection, brokers: Brokers, topics: list[str]) -> datetime | None:
    """A time after which everything that this consumer has yet to read was committed."""
    if backfills.read_backfill(db) or subscriptions.list_pending_starts(db):
        return _BEFORE_ANY_EVENT  # the outbox is, or may become, its source
    times = []
    for topic in offsets.read_consumer_offsets(db, brokers, topics):
        is_broken = topic.gap or (topic.stored_id and not topic.topic)
        times += [partition.last_created_at for partition in topic.partitions if partition.lag or is_broken]
        if topic.lag and not topic.partitions:
            times.append(None)
    return min((time or _BEFORE_ANY_EVENT) - _CLOCK_MARGIN for time in times) if times else None


def _prune_retired_consumer(db: ConsumerConnection, cutoff: datetime) -> Counter[str]:
    """Its offsets stay, and its parked events count as discarded, so it applies nothing twice if it comes back."""
    deleted = Counter[str]()
    with db.connection.transaction():
        if consumers.lock_if_retired_before(db, cutoff) and not processes.list_live_processes(db):
            seqs = parked_selection.find_selected(db.connection, ParkedSelection(consumer=db.consumer)).get(
                db.consumer, []
            )
            for page in batched(seqs, _DISCARD_PAGE_ROWS, strict=False):
                deleted["parked_events"] += parked_events.discard_events(db, list(page))
            deleted["effects"] = effects.delete_consumer_effects(db.connection, db.consumer)
            deleted["aggregate_versions"] = aggregate_versions.delete_versions(db)
            if backfills.read_backfill(db):
                backfills.delete_backfill(db)
                for topic in subscriptions.list_all_topics(db):
                    subscriptions.store_gap(db, topic, "its staged events were pruned while it was retired")
            consumers.mark_partial_history(db)
    return deleted


def _prune_ids_and_effects(db: ConsumerConnection, cutoff: datetime) -> Counter[str]:
    deleted = Counter(effects=effects.delete_confirmed(db.connection, db.consumer, cutoff))
    # A parked event that is older than the pruned ids could not be told from one that was applied.
    cutoff = min(cutoff, parked_events.read_oldest_created_at(db) or cutoff)
    if processed_events.has_claims_before(db, cutoff):
        consumers.advance_pruned_before(db, cutoff)
        deleted["processed_events"] = processed_events.delete_claims_before(db, cutoff)
    return deleted


def _prune_versions(db: ConsumerConnection, cutoff: datetime) -> int:
    if not aggregate_versions.has_versions_before(db, cutoff):
        return 0
    # With no batch in flight, so that none takes a deleted version for an aggregate's missing first events.
    with db.connection.transaction():
        db.execute("SET LOCAL lock_timeout = '10s'")
        lock_consumer(db.connection, db.consumer)
        consumers.mark_partial_history(db)
    return aggregate_versions.delete_versions_before(db, cutoff)


def _find_published_stamp(outbox: Connection, collector: SnapshotCollector, cutoff: datetime) -> int:
    """The stamp up to which rows may be deleted."""
    snapshot = collector.collect_publisher()
    if snapshot.outbox is None or snapshot.errors:
        raise Unreachable(f"{snapshot.errors[0].message} Nothing was pruned.")
    stamp = snapshot.outbox.publisher.published_stamp
    if not pruning.is_next_commit_old(outbox, stamp, cutoff):
        return stamp  # asking the publisher for a later one takes seconds
    return find_published_watermark(
        outbox, snapshot.outbox, bool(find_publisher_gap(snapshot.outbox, snapshot.connector))
    )


def _require_known_groups(brokers: Brokers, prefix: str, known_groups: Collection[str]) -> None:
    if unknown_groups := [group for group in list_reading_groups(brokers, prefix) if group not in known_groups]:
        raise SetupError(
            f"Nothing was pruned: no known consumer accounts for the consumer groups {', '.join(unknown_groups)}, "
            f"which read the topics. For a tailbox consumer, set {CONSUMER_DATABASE}_<NAME> to its database. "
            "For a group that never needs outbox rows, pass --ignore-group GROUP."
        )


def prune(
    settings: Settings,
    event_retention: float,
    id_retention: float,
    *,
    version_retention: float = math.inf,
    ignored_groups: Collection[str] = (),
) -> PruneResult:
    """The retentions are in seconds, and may be infinite."""
    result, collector, prefix = PruneResult(), SnapshotCollector(settings), settings.topic_prefix
    with ExitStack() as stack:
        databases = stack.enter_context(open_consumer_databases(settings))
        # A team that runs only consumers has no outbox to prune.
        outbox = stack.enter_context(open_outbox(settings)) if DATABASE in settings.values else None
        now: datetime = fetch_value(outbox or databases[0].connection, "SELECT now()")
        cutoff, id_cutoff = _subtract_retention(now, event_retention), _subtract_retention(now, id_retention)
        published_stamp = _find_published_stamp(outbox, collector, cutoff) if outbox else 0
        # After the published stamp: whatever is below it is in Kafka by now, and so counts in the consumers' lag.
        unread_since: dict[ConsumerConnection, datetime] = {}
        for database in databases:
            for name in database.consumer_names:
                db, topics = database.bind(name), database.subscriptions.get(name)
                unread_since[db] = (_find_unread_since(db, collector.brokers, topics) if topics else None) or now
        if outbox:
            if published_stamp and pruning.is_next_commit_old(outbox, 0, cutoff):
                own_groups = [f"{prefix}.{db.consumer}" for db in unread_since]
                _require_known_groups(collector.brokers, prefix, [*ignored_groups, *own_groups])
            if pruning.is_next_commit_old(outbox, published_stamp, cutoff):
                result.held_back.append("old events that are not known to be published yet")
            result.deleted["requests"] = request_keys.delete_expired(outbox, cutoff)
            result.deleted += pruning.delete_old_events(outbox, published_stamp, min([cutoff, *unread_since.values()]))
            id_cutoff = min(id_cutoff, pruning.find_oldest_deliverable_time(outbox))
        for db, since in unread_since.items():
            if since < cutoff and not math.isinf(event_retention):
                result.held_back.append(f"what consumer {db.consumer} has not read yet")
            result.deleted += _prune_retired_consumer(db, cutoff)
            result.deleted += _prune_ids_and_effects(db, min(id_cutoff, since))
            if not math.isinf(version_retention):
                version_cutoff = min(_subtract_retention(now, version_retention), since)
                result.deleted["aggregate_versions"] += _prune_versions(db, version_cutoff)
        for database in databases:
            result.deleted["operator_actions"] += operator_actions.delete_old_actions(database.connection, id_cutoff)
    return result
