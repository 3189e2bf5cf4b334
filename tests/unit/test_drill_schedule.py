"""The drill's schedule covers every fault, and its checker counts each kind of violation."""

import pytest

from drill.checker import Counts, Move, check_ledger
from drill.schedule import LASTING_FAULTS, PUBLISHERS, build_rounds, build_run_config

MOVES = {"first": Move(1, (0, 0), 5), "second": Move(1, (1, 0), 5), "other": Move(2, (0, 0), 5)}


@pytest.mark.parametrize("seed", range(4))
def test_every_seed_injects_every_lasting_fault(seed):
    rounds = [faults for publisher in PUBLISHERS for faults in build_rounds(build_run_config(seed, publisher))]
    assert {fault.name for faults in rounds for fault in faults} == LASTING_FAULTS.keys()


@pytest.mark.parametrize(
    ("ledger", "violation"),
    [
        (["first", "other", "second"], {}),
        (["first", "second"], {"lost": 1}),
        (["first", "other", "second", "first"], {"doubled": 1}),
        (["second", "other", "first"], {"out_of_order": 1}),
        (["first", "other", "second", "unknown"], {"applied_but_rolled_back": 1}),
    ],
)
def test_the_checker_counts_each_violation(ledger, violation):
    counts = check_ledger(ledger, MOVES, MOVES.keys())
    assert counts == Counts(3, **violation) and counts.is_clean == (not violation)
