"""The consumer under test. Its ledger has no unique key, so whatever is applied twice shows twice.

Environment variables give each process its consumer's name and start, its handler style and its release.
"""

import asyncio
import os
import time
from pathlib import Path

import tailbox
from drill.writer import KILL_AFTER_COMMIT, KILL_BEFORE_COMMIT, kill_self_if_signalled, received_signals, record_signals

TABLES = """
    CREATE TABLE ledger (
        id bigserial, consumer text NOT NULL, entry text NOT NULL, account integer NOT NULL, amount bigint NOT NULL,
        is_replay boolean NOT NULL
    );
    CREATE INDEX canaries ON ledger (entry) WHERE account < 0;
    CREATE TABLE turnover AS SELECT id, 0::bigint AS total FROM generate_series(0, 9) id;
    CREATE TABLE delivered_reminders (event_id uuid NOT NULL, delivered_at timestamptz DEFAULT clock_timestamp());
"""
MAIN_CONSUMER = "bank"
POISON_SECONDS = 1
# While these files exist, the events of a burst fail, and so does each call to the dependency.
BURST_FLAG, OUTAGE_FLAG = "poison-burst", "dependency-outage"
CONCURRENCY_BY_STYLE = frozendict(sync=1, threads=8, coroutines=32)

NAME = os.environ.get("DRILL_CONSUMER", MAIN_CONSUMER)
STYLE = os.environ.get("DRILL_HANDLER_STYLE", "sync")

consumer = tailbox.Consumer(
    NAME,
    aggregates=["account"],
    start=os.environ.get("DRILL_START", "earliest"),
    concurrency=CONCURRENCY_BY_STYLE[STYLE],
    handler_timeout=5,
    max_attempts=1000,
    retry_seconds=(0.5, 8),
)


def is_failing(entry: str, failure: str | None) -> bool:
    """Every failure is temporary, so that every event can be applied in the end without an operator."""
    if failure in (None, BURST_FLAG):
        return failure is not None and Path(BURST_FLAG).exists()
    first_failure = Path(f"poison-{entry}")
    if not first_failure.exists():
        first_failure.touch()
    return time.time() - first_failure.stat().st_mtime < POISON_SECONDS


def queue_writes(event: tailbox.Event, tx: tailbox.Tx | tailbox.AsyncTx) -> str | None:
    """Everything that both handler styles do alike. Returns a statement to execute, if any."""
    entry, amount, failure = event.payload["entry"], event.payload["amount"], event.payload["failure"]
    account = int(event.aggregate_id)
    tx.insert("ledger", consumer=NAME, entry=entry, account=account, amount=amount, is_replay=event.is_replay)
    if amount > 950 and NAME == MAIN_CONSUMER:
        # Rows that all processes share, in no fixed order: batches deadlock.
        tx.defer("UPDATE turnover SET total = total + %s WHERE id = %s", (amount, amount % 10))
    if is_failing(entry, failure):
        if failure == "sql":
            return "SELECT 1 / 0"
        if failure != "queued":
            raise ValueError("poison")
        tx.defer("SELECT 1 / 0")
    if received_signals:
        tx.on_commit(lambda: kill_self_if_signalled(KILL_AFTER_COMMIT))
        return "SELECT 1"
    return None


def get_wait_seconds(event: tailbox.Event) -> float:
    """How long the handler waits for another service. The differences make concurrent handlers finish out of order."""
    if event.type == "Verified" and Path(OUTAGE_FLAG).exists():
        return 1
    return 0.005 if event.payload["amount"] % 50 == 1 else 0


def require_dependency(event: tailbox.Event) -> None:
    if event.type == "Verified" and Path(OUTAGE_FLAG).exists():
        raise ConnectionError("the verification service did not answer")


def book_entry(event: tailbox.Event, tx: tailbox.Tx) -> None:
    if wait_seconds := get_wait_seconds(event):
        time.sleep(wait_seconds)
    require_dependency(event)
    if statement := queue_writes(event, tx):
        tx.execute(statement)
        kill_self_if_signalled(KILL_BEFORE_COMMIT)


async def book_entry_async(event: tailbox.Event, tx: tailbox.AsyncTx) -> None:
    await asyncio.sleep(get_wait_seconds(event))
    require_dependency(event)
    if statement := queue_writes(event, tx):
        await tx.execute(statement)
        kill_self_if_signalled(KILL_BEFORE_COMMIT)


@consumer.on("ReminderDue")
def record_reminder(event: tailbox.Event, tx: tailbox.Tx) -> None:
    if NAME == MAIN_CONSUMER:
        tx.insert("delivered_reminders", event_id=event.id)


@consumer.on_reset
def delete_entries(tx: tailbox.Tx) -> None:
    tx.execute(t"DELETE FROM ledger WHERE consumer = {NAME}")


event_types = ["Moved", "Verified", *(["Adjusted"] if os.environ.get("DRILL_HANDLES_ADJUSTED") else [])]
consumer.on(*event_types)(book_entry_async if STYLE == "coroutines" else book_entry)

if os.environ.get("IN_DRILL"):
    record_signals(KILL_BEFORE_COMMIT, KILL_AFTER_COMMIT)
