"""Publishing from the table in commit order, under a lease: for the relay, and for `register` and `recover`."""

import os
import secrets
import socket
import time

from tailbox.clients.postgres import Connection
from tailbox.errors import GapError, TailboxError
from tailbox.relay.kafka_publisher import KafkaPublisher
from tailbox.storage import commit_batches, outbox, publisher_state
from tailbox.storage.publisher_state import Cursor, Mode

PAGE_ROWS = 30_000
LEASE_SECONDS = 4.0


class LeaseLostError(TailboxError):
    """Another process holds the lease."""


def make_lease_holder_id() -> str:
    return f"{socket.gethostname()}:{os.getpid()}:{secrets.token_hex(3)}"


class OutboxPoller:
    def __init__(self, kafka_publisher: KafkaPublisher, mode: Mode) -> None:
        self._kafka_publisher = kafka_publisher
        self._mode = mode
        self.holder = make_lease_holder_id()
        self.cursor = Cursor()
        self._watermark = 0
        self._saved_at = 0.0

    def acquire_lease(self, connection: Connection, *, force: bool = False) -> bool:
        """Take the lease and resume from the stored cursor. Return False if another process holds the lease."""
        stored = publisher_state.acquire_lease(connection, self._mode, self.holder, LEASE_SECONDS, force=force)
        if stored is None:
            return False
        self._connection = connection
        self._kafka_publisher.reset()
        self.cursor, self._watermark = stored
        cluster_id = commit_batches.get_cluster_id(connection)
        if self.cursor.cluster_id != cluster_id:
            if self.cursor.cluster_id and outbox.has_commit_below_watermark(connection):
                publisher_state.record_sequence_gap(connection)
            self.cursor = Cursor(cluster_id, stamp=self._watermark)
        self._require_no_gap()
        return True

    def release_lease(self) -> None:
        publisher_state.release_lease(self._connection, self.holder)

    def _require_no_gap(self) -> None:
        """In the states that publish from the table, the only possible gap is that of the sequence."""
        if gap := outbox.read_gap(self._connection):
            publisher_state.record_sequence_gap(self._connection)
            self.release_lease()
            raise GapError(f"There is a gap: {gap}. Run `tailbox recover`.")

    def save_cursor(self, *, attempt_count: int = 0, error: str | None = None) -> None:
        """Store the cursor and renew the lease, or raise LeaseLostError."""
        cursor = self.cursor
        txid = publisher_state.save_cursor(
            self._connection,
            self.holder,
            LEASE_SECONDS,
            cursor,
            self._watermark,
            attempt_count=attempt_count,
            error=error,
        )
        if txid is None:
            raise LeaseLostError("Another process has taken over publishing.")
        self._saved_at = time.monotonic()
        if cursor.batch_snapshot is None and not cursor.next_watermark_txid and cursor.last_stamp > self._watermark:
            cursor.next_watermark, cursor.next_watermark_txid = cursor.last_stamp, txid

    def renew_lease(self) -> None:
        if time.monotonic() - self._saved_at > LEASE_SECONDS / 4:
            self._require_no_gap()
            self.save_cursor()

    def advance_watermark(self) -> None:
        """Store the cursor, with the highest watermark that the transactions in progress allow."""
        self.save_cursor()
        while self.cursor.batch_snapshot is None and self.cursor.next_watermark_txid:
            previous_watermark = self._watermark
            self._open_batch()
            self.save_cursor()
            if self._watermark == previous_watermark:
                break

    def _open_batch(self) -> bool:
        cursor = self.cursor
        batch = commit_batches.read_next_batch(self._connection, cursor.published_snapshot, self._watermark)
        if batch.first_stamp is None:
            self._finish_batch(batch.snapshot)
            return False
        cursor.batch_snapshot, cursor.last_stamp = batch.snapshot, batch.last_stamp
        cursor.stamp, cursor.seq = batch.first_stamp, 0
        return True

    def _finish_batch(self, snapshot: str) -> None:
        cursor = self.cursor
        cursor.published_snapshot, cursor.batch_snapshot = snapshot, None
        cursor.stamp = cursor.last_stamp = max(cursor.stamp, cursor.last_stamp)
        if 0 < cursor.next_watermark_txid < commit_batches.get_snapshot_xmin(snapshot):
            self._watermark, cursor.next_watermark_txid = max(self._watermark, cursor.next_watermark), 0

    def has_new_commits(self) -> bool:
        """Whether any transaction on the server has ended since `publish_page` returned None."""
        snapshot = self.cursor.published_snapshot
        return snapshot is None or not commit_batches.is_current_snapshot(self._connection, snapshot)

    def publish_page(self, max_rows: int = PAGE_ROWS) -> int | None:
        """Publish one page and return its row count, or None if there is nothing to publish."""
        cursor = self.cursor
        if cursor.batch_snapshot is None and not self._open_batch():
            self.renew_lease()
            return None
        with commit_batches.stream_page(self._connection, cursor, max_rows) as rows:
            page = self._kafka_publisher.queue_rows(rows)
        self._kafka_publisher.flush(self.renew_lease)
        if page.last_row:
            cursor.stamp, cursor.seq = page.last_row[-2:]
        if page.is_complete and page.row_count < max_rows:
            self._finish_batch(cursor.batch_snapshot or "")
        self.save_cursor(attempt_count=int(page.row_count > 0))
        return page.row_count
