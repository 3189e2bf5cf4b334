"""Staging a backfill: choosing events from an ordered stream, and finding those that have been overtaken.

It runs in one transaction of the consumer's database, with no batch in flight. So the claims cannot change while they
are compared with the stream, and a run that is killed changes nothing.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from datetime import UTC, datetime
from uuid import UUID, uuid7

import msgspec

from tailbox.clients.disk_map import DiskMap
from tailbox.codec.records import LATE, MAX_KEY_BYTES, REPLAYED, RESET, RESET_EVENT_TYPE, SKIPS_VERSION_CHECK, Aggregate
from tailbox.storage import backfills, blocked_aggregates, parked_events, processed_events
from tailbox.storage.backfills import BackfillKind, Page
from tailbox.storage.consumer_connection import ConsumerConnection
from tailbox.storage.locks import lock_consumer
from tailbox.storage.outbox_history import EVENT_ID, KEY, TOPIC, Row

# Takes an event's outcome (None if the consumer has no trace of it) and its row. Returns its flags if it is staged.
type Chooser = Callable[[str | None, Row], int | None]
type ProgressCallback = Callable[[int], None]


class StagedCounts(msgspec.Struct):
    event_count: int = 0
    late_count: int = 0  # of those; a dry run does not count them


@contextmanager
def open_staging_transaction(db: ConsumerConnection, *, dry_run: bool = False) -> Iterator[None]:
    with db.connection.transaction():
        db.connection.execute("SET LOCAL idle_in_transaction_session_timeout = 0; SET LOCAL jit = off")
        if not dry_run:
            lock_consumer(db.connection, db.consumer)
        yield


def _get_aggregate(row: Row) -> Aggregate:
    return row[TOPIC].decode(), row[KEY][:MAX_KEY_BYTES]


def _get_aggregate_key(row: Row) -> bytes:
    return b"%b/%b" % (row[TOPIC], row[KEY])


class Stager:
    """Appends to the consumer's backfill. Use it through `open_stager`, inside `open_staging_transaction`."""

    def __init__(self, db: ConsumerConnection, overtaken: DiskMap, *, dry_run: bool) -> None:
        self._db = db
        self._dry_run = dry_run
        backfill = backfills.read_backfill(db)
        self.first_index = self.end_index = backfill.record_count if backfill else 0
        self.counts = StagedCounts()
        self._overtaken = overtaken  # by aggregate: the staged records before this index precede an applied event
        self._overtaken_until = 0
        self._has_blocked_aggregates = bool(blocked_aggregates.count_blocked(db, 1))
        self._requeued: set[Aggregate] = set()  # blocked, and with a staged event, which later ones must follow

    def add_reset(self) -> None:
        """Stage the call of the consumer's on_reset hook. Like an event's, its claim makes it run once."""
        headers = (str(uuid7()), RESET_EVENT_TYPE, datetime.now(UTC).isoformat())
        row = (b"", b"reset", b"null", *(header.encode() for header in headers), None, b"1", None, None)
        self._store_page(Page([row], [RESET]))

    def add_outbox_pages(self, pages: Iterable[list[Row]], choose: Chooser, on_progress: ProgressCallback) -> None:
        row_count = 0
        for rows in pages:
            self.add_rows(rows, [row[EVENT_ID].decode() for row in rows], choose, is_from_outbox=True)
            on_progress(row_count := row_count + len(rows))

    def add_rows(self, rows: list[Row], event_ids: list[str], choose: Chooser, *, is_from_outbox: bool) -> None:
        """`rows` continue the stream, which has each aggregate's events in order. See `Page` for their form."""
        outcomes: dict[str, str | None] = {}
        for outcome, ids in processed_events.group_by_outcome(self._db, event_ids).items():
            outcomes |= dict.fromkeys(ids, outcome)
        blocked: set[Aggregate] = set()
        if self._has_blocked_aggregates and not self._dry_run:
            blocked = blocked_aggregates.lock_blocked(self._db, set(map(_get_aggregate, rows)))
        page, overtaken = Page([], [], is_from_outbox), {}
        claimed_ids: list[str] = []
        parked_indexes: dict[UUID, int] = {}
        for row, event_id in zip(rows, event_ids, strict=True):
            outcome = outcomes[event_id]
            flags = choose(outcome, row)
            if flags is None and outcome == "parked" and _get_aggregate(row) in self._requeued:
                flags = 0
            if flags is None:
                if outcome == "applied" and (page.rows or self.counts.event_count):
                    overtaken[_get_aggregate_key(row)] = self._overtaken_until = self.end_index + len(page.rows)
                continue
            if outcome:
                claimed_ids.append(event_id)
                if outcome in ("parked", "late"):
                    parked_indexes[UUID(event_id)] = len(page.rows)
            if blocked and _get_aggregate(row) in blocked:
                self._requeued.add(_get_aggregate(row))
            page.rows.append(row)
            page.flags.append(flags)
        self.counts.event_count += len(page.rows)
        if not self._dry_run:
            self._overtaken.update(overtaken)
            self._release(claimed_ids, parked_indexes, page)
            self._store_page(page)

    def _release(self, claimed_ids: Sequence[str], parked_indexes: dict[UUID, int], page: Page) -> None:
        """Make the events unprocessed again. One that was parked during a replay stays a replayed event."""
        processed_events.delete_claims(self._db, claimed_ids)
        if parked_indexes:
            for event_id, flags in parked_events.remove_events(self._db, list(parked_indexes)).items():
                page.flags[parked_indexes[event_id]] |= flags & ~SKIPS_VERSION_CHECK

    def _store_page(self, page: Page) -> None:
        if page.rows and not self._dry_run:
            self.end_index += len(page.rows)
            backfills.store_page(self._db, self.end_index, page)

    def mark_late_records(self) -> None:
        index = self.first_index
        while index < self._overtaken_until:
            ((end_index, data),) = backfills.read_pages(self._db, index, 1)
            page, previous_count = backfills.decode_page(data), self.counts.late_count
            keys = list(map(_get_aggregate_key, page.rows))
            overtaken = self._overtaken.get_many(keys)
            for position, key in enumerate(keys):
                if index + position < overtaken.get(key, 0) and not page.flags[position] & (REPLAYED | RESET):
                    page.flags[position] |= LATE
                    self.counts.late_count += 1
            if self.counts.late_count > previous_count:
                backfills.store_page(self._db, end_index, page)
            index = end_index


@contextmanager
def open_stager(
    db: ConsumerConnection, kind: BackfillKind, description: str, *, dry_run: bool = False
) -> Iterator[Stager]:
    with closing(DiskMap()) as overtaken:
        stager = Stager(db, overtaken, dry_run=dry_run)
        yield stager
        if stager.end_index > stager.first_index:
            stager.mark_late_records()
            backfills.store_backfill(db, kind, description, stager.end_index)
