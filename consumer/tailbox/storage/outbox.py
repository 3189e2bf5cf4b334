"""tailbox.outbox and tailbox.commits: the backlog, the watermark, and the repair of the commit order."""

import msgspec

from tailbox.clients import postgres
from tailbox.clients.postgres import COUNT_LIMIT, Connection, fetch_value
from tailbox.clients.waiting import poll_until
from tailbox.errors import SetupError
from tailbox.settings import NAME, TOPIC_PREFIX, Settings
from tailbox.storage.migrations import require_schema
from tailbox.storage.publisher_state import Publisher, read_publisher, record_sequence_repair
from tailbox.storage.slots import Slot, get_wal_lsn, has_slot_confirmed, read_slots

# Joins `tailbox.commits c` to its rows, `tailbox.outbox o`.
ROWS_OF_COMMIT = "o.txid = c.txid AND o.seq >= c.first_seq AND o.seq < c.stamp"
# For `tailbox.commits c` and `tailbox.publisher p`: the watermark had passed this stamp before it was drawn.
_STAMPED_BELOW_WATERMARK = "c.stamp <= p.published_stamp AND c.stamped_at > p.watermark_at"


class Backlog(msgspec.Struct):
    event_count: int = 0  # counted up to COUNT_LIMIT
    oldest_age_seconds: float = 0.0


class Outbox(msgspec.Struct):
    publisher: Publisher
    slot: Slot | None
    slots: list[Slot]
    gap: str | None
    backlog: Backlog
    synchronized_standby_slots: list[str]
    last_stamp: int

    @property
    def has_sequence_gap(self) -> bool:
        return "tailbox.outbox_seq" in (self.gap or "")

    @property
    def unfinished_adopted_slot(self) -> Slot | None:
        """The old connector's slot, while it has not delivered every event from before `tailbox adopt`."""
        slot = next((slot for slot in self.slots if slot.name == self.publisher.adopted_slot), None)
        return slot if slot and (slot.confirmed_lsn or 0) < (self.publisher.adopted_lsn or 0) else None


def open_outbox(settings: Settings) -> Connection:
    """Connect to a migrated outbox. If it has a publisher, its name and topic prefix must match `settings`."""
    connection = postgres.connect(settings.database)
    try:
        require_schema(connection, "outbox")
        publisher = read_publisher(connection)
        if publisher.mode and (publisher.name, publisher.topic_prefix) != (settings.name, settings.topic_prefix):
            raise SetupError(
                f"This outbox is published with {NAME}={publisher.name} and {TOPIC_PREFIX}={publisher.topic_prefix}. "
                "Use those, or first run `tailbox unregister` with them."
            )
    except BaseException:
        connection.close()
        raise
    return connection


def read_outbox(connection: Connection, slot_name: str) -> Outbox:
    publisher, slots, gap = read_publisher(connection), read_slots(connection), read_gap(connection)
    slot = next((slot for slot in slots if slot.name == slot_name), None)
    backlog = _read_backlog(connection, _estimate_delivered_stamp(connection, publisher, slot, gap))
    standby_setting = fetch_value(connection, "SELECT current_setting('synchronized_standby_slots', true)") or ""
    standby_slots = [name.strip(' "') for name in standby_setting.split(",") if name.strip()]
    return Outbox(publisher, slot, slots, gap, backlog, standby_slots, get_last_stamp(connection))


def read_gap(connection: Connection) -> str | None:
    """Why the publisher can no longer be trusted to deliver every event, or None."""
    gap: str | None = fetch_value(connection, "SELECT tailbox.gap()")
    return gap


def get_last_stamp(connection: Connection) -> int:
    return int(fetch_value(connection, "SELECT coalesce(max(stamp), 0) FROM tailbox.commits"))


def count_retained_events(connection: Connection) -> int:
    """Rows from before an adoption have no stamp, and are not counted."""
    return int(fetch_value(connection, "SELECT count(*) FROM tailbox.outbox WHERE seq > 0"))


def _find_stamp_before_lsn(connection: Connection, lsn: int, min_stamp: int) -> int:
    """The latest commit stamped before `lsn` that bisection finds. Stamps and LSNs increase together."""
    query = "SELECT stamp, lsn - '0/0' FROM tailbox.commits WHERE stamp >= %s ORDER BY stamp LIMIT 1"
    low, high = min_stamp, get_last_stamp(connection)
    while low < high:
        middle = (low + high + 1) // 2
        commit = connection.execute(query, (middle,)).fetchone()
        if commit and commit[1] < lsn:
            low = commit[0]
        else:
            high = middle - 1
    return low


def _estimate_delivered_stamp(connection: Connection, publisher: Publisher, slot: Slot | None, gap: str | None) -> int:
    """For reports only. `find_published_watermark` is the bound to act on."""
    watermark, cursor = publisher.published_stamp, publisher.cursor
    if publisher.mode == "relay" and cursor:
        return max(watermark, cursor.stamp - 1 if cursor.batch_snapshot else cursor.stamp)
    if publisher.mode != "connector" or publisher.pending_step:
        return watermark
    lsn = slot.confirmed_lsn if slot and not gap else publisher.confirmed_lsn
    return _find_stamp_before_lsn(connection, lsn or 0, watermark)


def _read_backlog(connection: Connection, after_stamp: int) -> Backlog:
    query = f"""
        SELECT count(*), coalesce(extract(epoch FROM clock_timestamp() - min(stamped_at)), 0)::float8
        FROM (SELECT c.stamped_at FROM tailbox.commits c,
                  LATERAL (SELECT FROM tailbox.outbox o WHERE {ROWS_OF_COMMIT} ORDER BY seq LIMIT %(limit)s) o
              WHERE c.stamp > %(after)s ORDER BY c.stamp LIMIT %(limit)s) undelivered
    """
    with postgres.force_index_scans(connection):
        return Backlog(*postgres.fetch_row(connection, query, {"after": after_stamp, "limit": COUNT_LIMIT}))


def wait_for_stamped_commits(connection: Connection, timeout_seconds: float) -> bool:
    """Wait for the transactions that have drawn a stamp but are not visible yet. Return whether they ended."""
    query = """
        SELECT array(SELECT virtualtransaction FROM pg_locks
                     WHERE relation = 'tailbox.commits'::regclass AND mode = 'RowExclusiveLock' AND database =
                         (SELECT oid FROM pg_database WHERE datname = current_database()))
    """
    writers = set(fetch_value(connection, query))
    return bool(poll_until(lambda: writers.isdisjoint(fetch_value(connection, query)), timeout_seconds))


def find_published_watermark(connection: Connection, outbox: Outbox, has_gap: bool, timeout_seconds: float = 6) -> int:
    """A stamp up to which every commit is certainly in Kafka, including commits that are still in progress."""
    publisher, slot = outbox.publisher, outbox.slot
    if outbox.has_sequence_gap:
        return 0
    if publisher.mode == "relay":
        if publisher.has_live_lease and not publisher.last_error:
            poll_until(lambda: read_publisher(connection).published_stamp >= outbox.last_stamp, timeout_seconds)
        return read_publisher(connection).published_stamp
    if publisher.mode is None or publisher.pending_step or has_gap or slot is None:
        return publisher.published_stamp
    # A transaction that drew an earlier stamp had begun by then, and restart_lsn stays behind its first record.
    watermark = _find_stamp_before_lsn(connection, slot.restart_lsn or 0, publisher.published_stamp)
    # restart_lsn lags by many seconds. A tighter bound: let those writers end, then wait for the slot to pass.
    if watermark < outbox.last_stamp and slot.active and wait_for_stamped_commits(connection, timeout_seconds):
        lsn = get_wal_lsn(connection)
        if poll_until(lambda: has_slot_confirmed(connection, slot.name, lsn), timeout_seconds):
            watermark = outbox.last_stamp
    return publisher.published_stamp if read_gap(connection) else watermark


def has_commit_below_watermark(connection: Connection) -> bool:
    """Whether the watermark hides an unpublished commit. Unlike tailbox.gap(), it scans every commit."""
    query = f"SELECT EXISTS (SELECT FROM tailbox.commits c, tailbox.publisher p WHERE {_STAMPED_BELOW_WATERMARK})"
    return bool(fetch_value(connection, query))


def repair_sequence(connection: Connection) -> int:
    """Advance tailbox.outbox_seq past every stamp, and restamp the commits made since it was set back.

    They keep their order, which `stamped_at` has preserved. Returns their number. Writers wait until it commits.
    """
    highest_number = """
        SELECT greatest(last_value, published_stamp, (SELECT max(stamp) FROM tailbox.commits))
        FROM tailbox.outbox_seq, tailbox.publisher
    """
    # Concurrent commits draw their stamp and their time in either order, which the one second allows for.
    restamp = f"""
        WITH misnumbered AS (
            SELECT min(stamped_at) AS since FROM tailbox.publisher p, (
                SELECT stamp, stamped_at, min(stamped_at) OVER descending AS earliest_above,
                       first_value(stamped_at) OVER descending AS highest_at
                FROM tailbox.commits WINDOW descending AS (ORDER BY stamp DESC)) c
            WHERE {_STAMPED_BELOW_WATERMARK} OR stamped_at > highest_at OR stamped_at > earliest_above + interval '1 s')
        UPDATE tailbox.commits c SET stamp = %s + renumbered.number
        FROM (SELECT stamp, row_number() OVER (ORDER BY stamped_at, stamp) AS number
              FROM tailbox.commits, misnumbered WHERE stamped_at >= since) renumbered
        WHERE c.stamp = renumbered.stamp
    """
    with connection.transaction():
        connection.execute("SET LOCAL lock_timeout = '5s'; LOCK TABLE tailbox.outbox IN SHARE ROW EXCLUSIVE MODE")
        base = fetch_value(connection, highest_number)
        commit_count = connection.execute(restamp, (base,)).rowcount
        connection.execute("SELECT setval('tailbox.outbox_seq', %s)", (base + commit_count + 1,))
        record_sequence_repair(connection)
    return commit_count
