"""A writer of money transfers, which keeps its own journal of what it attempted and what it saw commit."""

import json
import os
import random
import signal
import sys
import time
import uuid
from datetime import UTC, datetime, timedelta
from pathlib import Path

import psycopg

import tailbox

ACCOUNT_COUNT = 2000
HOT_ACCOUNT_COUNT = 20
TABLES = """
    CREATE TABLE accounts (id integer PRIMARY KEY, version bigint NOT NULL DEFAULT 0);
    CREATE TABLE transfers (id text PRIMARY KEY);
    CREATE TABLE reminders (event_id uuid PRIMARY KEY, due_at timestamptz NOT NULL, is_cancelled boolean DEFAULT false);
"""
# An account's version is incremented under its row lock, so versions are in commit order.
INCREMENT_VERSIONS = """
    INSERT INTO accounts AS a SELECT DISTINCT id FROM unnest(%s::integer[]) id ORDER BY id
    ON CONFLICT (id) DO UPDATE SET version = a.version + 1 RETURNING id, version
"""
KILL_BEFORE_COMMIT, KILL_AFTER_COMMIT = signal.SIGUSR1, signal.SIGHUP

received_signals: set[int] = set()


def record_signals(*signal_numbers: int) -> None:
    for signal_number in signal_numbers:
        signal.signal(signal_number, lambda number, _: received_signals.add(number))
    Path(f"ready-{os.getpid()}").touch()


def kill_self_if_signalled(signal_number: int) -> None:
    if signal_number in received_signals:
        os.kill(os.getpid(), signal.SIGKILL)


def append_to_journal(directory: Path, *entry: object) -> None:
    with (directory / f"journal-{os.getpid()}").open("a") as journal:
        journal.write(json.dumps(entry) + "\n")


def write_transfer(
    connection: psycopg.Connection,
    directory: Path,
    moves: list[tuple[int, int]],
    *,
    event_type: str = "Moved",
    failures: dict[int, str] = frozendict(),
    open_seconds: float = 0,
    roll_back: bool = False,
) -> list[str]:
    """Emit an event for each (account, amount), and return their entries. `failures` is by index in `moves`."""
    transfer_id = uuid.uuid4().hex[:16]
    entries = [f"{transfer_id}:{index}" for index in range(len(moves))]
    events = [
        tailbox.NewEvent(
            "account", account, event_type, {"entry": entries[index], "amount": amount, "failure": failures.get(index)}
        )
        for index, (account, amount) in enumerate(moves)
    ]
    # Not by raising Rollback, which escapes if the connection breaks just then.
    with connection.transaction(force_rollback=roll_back):
        # The events come first, so that their order of insertion is not their order of commit.
        tailbox.emit_many(connection, events)
        time.sleep(open_seconds)
        versions = dict(connection.execute(INCREMENT_VERSIONS, ([account for account, _ in moves],)).fetchall())
        connection.execute("INSERT INTO transfers VALUES (%s)", (transfer_id,))
        journal_moves = [(account, versions[account], amount) for account, amount in moves]
        append_to_journal(directory, "attempted", transfer_id, journal_moves)
        kill_self_if_signalled(KILL_BEFORE_COMMIT)
    if not roll_back:
        kill_self_if_signalled(KILL_AFTER_COMMIT)
    append_to_journal(directory, "rolled back" if roll_back else "committed", transfer_id)
    return entries


def write_random_transfer(connection: psycopg.Connection, rng: random.Random, is_slow_writer: bool) -> None:
    pair_count = rng.choice([1, 1500]) if is_slow_writer else 1
    amounts = [rng.randrange(1, 1000) for _ in range(pair_count)]
    # Half of the traffic is on a few accounts, so that writers contend and order matters.
    account_counts = [HOT_ACCOUNT_COUNT, ACCOUNT_COUNT]
    moves = [(rng.randrange(rng.choice(account_counts)), sign * amount) for amount in amounts for sign in (-1, 1)]
    write_transfer(
        connection,
        Path(),
        moves,
        failures={0: rng.choice(["raise", "sql", "queued"])} if rng.random() < 0.01 else {},
        open_seconds=rng.uniform(0.2, 2) if is_slow_writer else 0,
        roll_back=rng.random() < 0.1,
    )


def schedule_and_cancel_reminders(connection: psycopg.Connection, rng: random.Random) -> None:
    """Schedule one reminder, and sometimes cancel one that is about due, which races with its release."""
    with connection.transaction(force_rollback=rng.random() < 0.1):
        due_at = datetime.now(UTC) + timedelta(seconds=rng.uniform(0, 4))
        event_id = tailbox.emit(
            connection, "account", rng.randrange(ACCOUNT_COUNT), "ReminderDue", {}, deliver_at=due_at
        )
        connection.execute(t"INSERT INTO reminders VALUES ({event_id}, {due_at})")
    if rng.random() < 0.5:
        return
    with connection.transaction(force_rollback=rng.random() < 0.1):
        nearly_due = "SELECT event_id FROM reminders WHERE due_at BETWEEN now() - '1 s'::interval AND now() + '1 s'"
        for (event_id,) in connection.execute(f"{nearly_due} AND NOT is_cancelled ORDER BY random() LIMIT 1"):
            if tailbox.cancel_event(connection, event_id):
                connection.execute(t"UPDATE reminders SET is_cancelled = true WHERE event_id = {event_id}")
            time.sleep(rng.uniform(0, 0.1))


def main(seed: str, role: str) -> None:
    record_signals(KILL_BEFORE_COMMIT, KILL_AFTER_COMMIT, signal.SIGTERM)
    rng, options = random.Random(seed), "-c idle_in_transaction_session_timeout=8s"
    while signal.SIGTERM not in received_signals:
        try:
            with psycopg.connect(os.environ["TAILBOX_DATABASE_URL"], autocommit=True, options=options) as connection:
                while signal.SIGTERM not in received_signals:
                    signal.alarm(15)  # on a hung connection it dies, and is restarted
                    write_random_transfer(connection, rng, role == "slow")
                    if role == "scheduling" and rng.random() < 0.3:
                        schedule_and_cancel_reminders(connection, rng)
                    time.sleep(0.02)
        except psycopg.Error:
            signal.alarm(15)
            time.sleep(0.2)


if __name__ == "__main__":
    main(*sys.argv[1:])
