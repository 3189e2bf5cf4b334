"""Counts violations. It imports nothing from tailbox, and reads only the writers' journals and the business tables."""

import json
from collections import Counter
from collections.abc import Set
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import NamedTuple, Self

import psycopg


class Move(NamedTuple):
    account: int
    rank: tuple[int, int]  # among the account's moves, in commit order
    amount: int


@dataclass(frozen=True)
class Counts:
    expected: int = 0
    lost: int = 0
    doubled: int = 0
    out_of_order: int = 0
    applied_but_rolled_back: int = 0
    turnover_error: int = 0
    scheduled: int = 0
    cancelled: int = 0
    early: int = 0
    delivered_but_cancelled: int = 0

    def __add__(self, other: Self) -> Self:
        return type(self)(*(a + b for a, b in zip(astuple(self), astuple(other), strict=True)))

    @property
    def is_clean(self) -> bool:
        return self.expected > 0 and self == Counts(self.expected, scheduled=self.scheduled, cancelled=self.cancelled)


def read_committed_moves(directory: Path, source: psycopg.Connection) -> dict[str, Move]:
    """The moves of every committed transfer, by entry."""
    stored_ids = {transfer_id for (transfer_id,) in source.execute("SELECT id FROM transfers")}
    attempts, outcomes = {}, {}
    for journal in directory.glob("journal-*"):
        # What follows the last newline was cut short by a kill, before its transaction could commit.
        for line in journal.read_text().split("\n")[:-1]:
            record_type, transfer_id, *moves = json.loads(line)
            if record_type == "attempted":
                attempts[transfer_id] = moves[0]
            else:
                outcomes[transfer_id] = record_type
    # A writer that died, or lost its connection, never saw the outcome. The business table has it.
    return {
        f"{transfer_id}:{index}": Move(account, (version, index), amount)
        for transfer_id, moves in attempts.items()
        if outcomes.get(transfer_id, "committed" if transfer_id in stored_ids else None) == "committed"
        for index, (account, version, amount) in enumerate(moves)
    }


def read_ledger(sink: psycopg.Connection, consumer: str) -> list[str]:
    return [entry for (entry,) in sink.execute(t"SELECT entry FROM ledger WHERE consumer = {consumer} ORDER BY id")]


def check_ledger(ledger: list[str], moves: dict[str, Move], expected_entries: Set[str]) -> Counts:
    """`ledger` must have each of `expected_entries`, and may have other committed `moves`: each once, and in order."""
    times_applied: Counter[str] = Counter()
    highest_ranks: dict[int, tuple[int, int]] = {}
    out_of_order_count = 0
    for entry in ledger:
        times_applied[entry] += 1
        if entry in moves and times_applied[entry] == 1:
            account, rank, _ = moves[entry]
            if rank < highest_ranks.get(account, rank):
                out_of_order_count += 1
                if out_of_order_count <= 10:
                    print(f"  out of order: {entry} of account {account}, rank {rank}, after {highest_ranks[account]}")
            highest_ranks[account] = max(rank, highest_ranks.get(account, rank))
    return Counts(
        expected=len(expected_entries),
        lost=len(expected_entries - times_applied.keys()),
        doubled=len(ledger) - len(times_applied),
        out_of_order=out_of_order_count,
        applied_but_rolled_back=len(times_applied.keys() - moves.keys()),
    )


def check_turnover(sink: psycopg.Connection, moves: dict[str, Move]) -> Counts:
    ((turnover,),) = sink.execute("SELECT sum(total) FROM turnover")
    return Counts(turnover_error=abs(int(turnover) - sum(move.amount for move in moves.values() if move.amount > 950)))


def check_reminders(source: psycopg.Connection, sink: psycopg.Connection) -> Counts:
    """Both servers run on this machine, so their clocks agree."""
    due_times = dict(source.execute("SELECT event_id, due_at FROM reminders").fetchall())
    cancelled_ids = {event_id for (event_id,) in source.execute("SELECT event_id FROM reminders WHERE is_cancelled")}
    deliveries = sink.execute("SELECT event_id, delivered_at FROM delivered_reminders").fetchall()
    delivered_ids = {event_id for event_id, _ in deliveries}
    return Counts(
        expected=len(due_times) - len(cancelled_ids),
        lost=len(due_times.keys() - cancelled_ids - delivered_ids),
        doubled=len(deliveries) - len(delivered_ids),
        applied_but_rolled_back=len(delivered_ids - due_times.keys()),
        scheduled=len(due_times),
        cancelled=len(cancelled_ids),
        early=sum(delivered_at < due_times.get(event_id, delivered_at) for event_id, delivered_at in deliveries),
        delivered_but_cancelled=len(delivered_ids & cancelled_ids),
    )
