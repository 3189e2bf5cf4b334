"""`replay`: staging events that a consumer has processed, so that it applies them again."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import datetime

import msgspec
import psycopg

from tailbox.clients.postgres import Connection
from tailbox.errors import GapError, SetupError, TailboxError
from tailbox.settings import Settings
from tailbox.storage import backfills, consumers, ignored_types, operator_actions, outbox_history, processes
from tailbox.storage.backfill_plans import OutboxAccess, ReplaySelection, stage_replay
from tailbox.storage.backfills import Backfill
from tailbox.storage.consumer_connection import ConsumerConnection
from tailbox.storage.outbox import open_outbox
from tailbox.storage.publisher_state import read_publisher
from tailbox.storage.staging import ProgressCallback, StagedCounts, open_staging_transaction
from tailbox.storage.subscriptions import list_gaps
from tailbox_cli.consumer_databases import require_aggregate_type
from tailbox_cli.formatting import format_unknown_name
from tailbox_cli.maintenance.recover import find_consumer

_POLL_SECONDS = 0.25


class Reach(msgspec.Struct):
    """How far back a replay can go."""

    oldest_commit_time: datetime | None  # None if the outbox is empty
    pruned_before: datetime | None
    has_partial_history: bool  # the consumer started after the first event


class Replay:
    def __init__(
        self, db: ConsumerConnection, topics: list[str], outbox: Connection, prefix: str, selection: ReplaySelection
    ) -> None:
        self._db = db
        self._outbox = outbox
        self._prefix = prefix
        self._topics = outbox_history.get_own_topics(topics, prefix)
        self.selection = self._selection = selection
        foreign_topics = sorted(set(topics) - set(self._topics))
        # The reset of a full replay would also remove what the events of those topics wrote.
        if foreign_topics and (selection.is_full or not self._topics):
            advice = " Select events with --since, --aggregate or --type." if self._topics else ""
            raise SetupError(
                f"Consumer {db.consumer} reads {foreign_topics[0]}, whose events are not in this outbox and cannot be "
                f"replayed.{advice}"
            )
        if selection.only_ignored and not selection.event_types:
            handled_types = consumers.read_event_types(db)
            if processes.ANY_EVENT_TYPE not in handled_types:
                self._selection = msgspec.structs.replace(selection, event_types=handled_types)

    def read_reach(self) -> Reach:
        return Reach(
            outbox_history.read_oldest_commit_time(self._outbox),
            read_publisher(self._outbox).pruned_before,
            consumers.has_partial_history(self._db),
        )

    def is_under_way(self) -> bool:
        """Whether this very replay has been staged and is not finished. Raises if another backfill is."""
        backfill = backfills.read_backfill(self._db)
        if backfill and (backfill.kind, backfill.description) != ("replay", self._selection.describe()):
            raise TailboxError(
                f"Consumer {self._db.consumer} is still applying {backfill.description} "
                f"({backfill.next_index:,} of {backfill.record_count:,}). Let it finish, then run this again."
            )
        return backfill is not None

    def stage(
        self, *, actor: str, dry_run: bool = False, on_progress: ProgressCallback = lambda _: None
    ) -> StagedCounts:
        """A replay that selects no event changes nothing, and does not call on_reset."""
        db, selection = self._db, self._selection
        with open_staging_transaction(db, dry_run=dry_run):
            if self.is_under_way():
                raise TailboxError(f"This replay of consumer {db.consumer} is already under way.")
            if gaps := list_gaps(db):
                raise GapError(f"There is a gap: {gaps[0]}. Run `tailbox recover --consumer {db.consumer}` first.")
            access = OutboxAccess(self._outbox, self._prefix, self._topics, on_progress)
            counts = stage_replay(db, access, selection, dry_run=dry_run)
            if not counts.event_count:
                self._require_known_names()
                raise psycopg.Rollback
            if not dry_run:
                operator_actions.record_action(db, actor, "replay", selection.describe(), counts.event_count)
        return counts

    def _require_known_names(self) -> None:
        if self.selection.aggregate is not None:
            require_aggregate_type(self.selection.aggregate, self._topics)
        known_types = {*consumers.read_event_types(self._db)}
        known_types.update(ignored.event_type for ignored in ignored_types.list_ignored_types(self._db))
        if processes.ANY_EVENT_TYPE not in known_types and (unknown := set(self.selection.event_types) - known_types):
            raise SetupError(format_unknown_name("handled or ignored event type", min(unknown), known_types))

    def follow(self, on_progress: Callable[[int, int], None]) -> Backfill | None:
        """Wait while a process of the consumer runs. Returns the backfill if none is left to finish it."""
        first = backfills.read_backfill(self._db)
        while (backfill := backfills.read_backfill(self._db)) and first and backfill.id == first.id:
            if not processes.list_live_processes(self._db):
                return backfill
            on_progress(backfill.next_index, backfill.record_count)
            time.sleep(_POLL_SECONDS)
        return None


@contextmanager
def open_replay(settings: Settings, name: str, selection: ReplaySelection) -> Iterator[Replay]:
    with find_consumer(settings, name) as (db, topics), open_outbox(settings) as outbox:
        yield Replay(db, topics, outbox, settings.topic_prefix, selection)


def dismiss_ignored(settings: Settings, name: str, event_types: list[str], *, actor: str) -> int:
    """Stop reporting the ignored events of these types, or of all that have a handler now. Returns how many."""
    with find_consumer(settings, name) as (db, _), db.connection.transaction():
        ignored = ignored_types.list_ignored_types(db)
        known_types = {ignored_type.event_type for ignored_type in ignored}
        if unknown_types := set(event_types) - known_types:
            raise SetupError(format_unknown_name("ignored event type", min(unknown_types), known_types))
        event_types = event_types or [ignored_type.event_type for ignored_type in ignored if ignored_type.has_handler]
        event_count = ignored_types.delete_types(db, event_types)
        operator_actions.record_action(db, actor, "dismiss ignored", ", ".join(event_types), event_count)
    return event_count
