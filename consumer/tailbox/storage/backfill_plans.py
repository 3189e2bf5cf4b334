"""What each kind of backfill takes from the outbox. Call these inside `open_staging_transaction`."""

from collections.abc import Collection
from datetime import datetime

import msgspec

from tailbox.clients.kafka import Brokers
from tailbox.clients.postgres import Connection
from tailbox.clients.scanning import read_last_event_ids
from tailbox.codec.records import MUTED, REPLAYED, SKIPS_PRUNED_CHECK, SKIPS_VERSION_CHECK, WAS_IGNORED
from tailbox.storage import aggregate_versions, consumers, offsets, outbox_history, subscriptions
from tailbox.storage.backfills import BackfillKind
from tailbox.storage.consumer_connection import ConsumerConnection
from tailbox.storage.outbox_history import EVENT_TYPE, HistoryBoundary, Row
from tailbox.storage.publisher_state import read_publisher
from tailbox.storage.staging import Chooser, ProgressCallback, StagedCounts, open_stager

IGNORED_EVENT_FLAGS = WAS_IGNORED | SKIPS_PRUNED_CHECK | SKIPS_VERSION_CHECK


class OutboxAccess(msgspec.Struct, frozen=True):
    connection: Connection
    prefix: str
    topics: list[str]  # the consumer's, of this outbox
    on_progress: ProgressCallback = lambda _: None  # gets the number of rows read


class ReplaySelection(msgspec.Struct, frozen=True, kw_only=True):
    since: datetime | None = None
    aggregate: str | None = None  # ID or TYPE/ID
    event_types: Collection[str] = ()  # empty for all
    only_ignored: bool = False
    with_effects: bool = False

    @property
    def has_whole_aggregates(self) -> bool:
        return not (self.since or self.event_types or self.only_ignored)

    @property
    def is_full(self) -> bool:
        return self.has_whole_aggregates and self.aggregate is None

    def describe(self) -> str:
        parts = ["ignored events" if self.only_ignored else "all events" if self.is_full else "events"]
        parts += [f"of type {', '.join(sorted(self.event_types))}"] * bool(self.event_types)
        parts += [f"of aggregate {self.aggregate}"] * (self.aggregate is not None)
        parts += [f"since {self.since:%F %T %Z}"] if self.since else []
        return " ".join(parts) + (", with effects" if self.with_effects else "")


def stage_unprocessed(
    db: ConsumerConnection, outbox: OutboxAccess, brokers: Brokers, kind: BackfillKind, *, dry_run: bool = False
) -> StagedCounts:
    """Stage every event of the consumer's history that it has no trace of, and move it to the end of its topics."""
    # Kafka first: whatever is below these ends was committed before the snapshot. The claims absorb the overlap.
    topics = offsets.read_consumer_offsets(db, brokers, outbox.topics)
    group = f"{outbox.prefix}.{db.consumer}" if kind == "start" else None  # the one that the caller's ACLs allow
    last_event_ids = read_last_event_ids(brokers, outbox.prefix, {t.name: t.watermarks for t in topics}, group=group)
    boundary = HistoryBoundary(db, outbox.connection, outbox.prefix)

    def choose(outcome: str | None, row: Row) -> int | None:
        return None if outcome or boundary.excludes_row(row) else 0

    description = "the outbox's history" if kind == "start" else "unprocessed events"
    with outbox_history.open_snapshot(outbox.connection), open_stager(db, kind, description, dry_run=dry_run) as stager:
        is_pruned = read_publisher(outbox.connection).pruned_before is not None
        pages = outbox_history.iter_pages(outbox.connection, outbox.prefix, outbox.topics)
        stager.add_outbox_pages(pages, choose, outbox.on_progress)
    if not dry_run:
        if is_pruned and subscriptions.list_pending_starts(db):
            consumers.mark_partial_history(db)
        for topic in topics:
            offsets.move_offsets_to_end(db, topic, last_event_ids)
            subscriptions.finish_start_or_repair(db, topic.name)
    return stager.counts


def _build_replay_chooser(
    selection: ReplaySelection, boundary: HistoryBoundary, pruned_before: datetime | None
) -> Chooser:
    event_types = {event_type.encode() for event_type in selection.event_types}
    has_whole_aggregates = selection.has_whole_aggregates
    # Whole aggregates start again from no version. Other selections leave holes in the versions.
    common_flags = SKIPS_PRUNED_CHECK | (0 if has_whole_aggregates else SKIPS_VERSION_CHECK)
    replay_flags = common_flags | REPLAYED | (0 if selection.with_effects else MUTED)
    flags_by_outcome: dict[str | None, int] = {"ignored": common_flags | WAS_IGNORED}
    if not selection.only_ignored:
        flags_by_outcome["applied"] = replay_flags
    if has_whole_aggregates:
        flags_by_outcome |= dict.fromkeys(("stale", "late", "parked", None), common_flags)

    def choose(outcome: str | None, row: Row) -> int | None:
        if event_types and row[EVENT_TYPE] not in event_types:
            return None
        if outcome is None:
            if boundary.excludes_row(row):
                return None
            # Its claim may have been pruned, so its effects may have been made.
            if pruned_before and datetime.fromisoformat(row[EVENT_TYPE + 1].decode()) < pruned_before:
                return flags_by_outcome.get("applied")
        return flags_by_outcome.get(outcome)

    return choose


def stage_replay(
    db: ConsumerConnection, outbox: OutboxAccess, selection: ReplaySelection, *, dry_run: bool = False
) -> StagedCounts:
    """Stage the selected events, and delete their claims. The offsets stay, and the new claims absorb any overlap."""
    boundary = HistoryBoundary(db, outbox.connection, outbox.prefix)
    choose = _build_replay_chooser(selection, boundary, consumers.read_pruned_before(db))
    with (
        outbox_history.open_snapshot(outbox.connection),
        open_stager(db, "replay", selection.describe(), dry_run=dry_run) as stager,
    ):
        is_pruned = read_publisher(outbox.connection).pruned_before is not None
        if selection.is_full:
            stager.add_reset()
        pages = outbox_history.iter_pages(
            outbox.connection, outbox.prefix, outbox.topics, since=selection.since, aggregate=selection.aggregate
        )
        stager.add_outbox_pages(pages, choose, outbox.on_progress)
    if selection.has_whole_aggregates and stager.counts.event_count and not dry_run:
        deleted_count = aggregate_versions.delete_selected_versions(db, outbox.topics, selection.aggregate)
        if deleted_count and is_pruned:
            consumers.mark_partial_history(db)
    return stager.counts
