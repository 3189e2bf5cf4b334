"""What to do about events whose runs never finished, because the process died. No I/O.

Each source stores a count that it raises before a run and clears after it.
"""

from tailbox.consumer.batch.bisection import FIRST_BATCH_SIZE, BatchQueue
from tailbox.consumer.batch.failures import FailureKind, build_failure

CRASHES_BEFORE_ISOLATION = 2
CRASHES_BEFORE_PARK = 4
# The crashes may have had another cause, so a partition is first searched in small batches, and only the records of
# one that crashes too run alone. A process's first batch is no larger than the searched range.
MAX_SEARCHED_COUNT = FIRST_BATCH_SIZE
SEARCH_BATCH_SIZE = 50

_CRASHED = build_failure(FailureKind.PERMANENT, "the process died or hung on this event twice, while running it alone")


def isolate_after_crashes(queue: BatchQueue, crash_count: int) -> None:
    """Run the first record alone, so that the next crash is certainly its own, or park it if two have been."""
    if queue.records and crash_count >= CRASHES_BEFORE_ISOLATION:
        queue.isolate_first_record(_CRASHED if crash_count >= CRASHES_BEFORE_PARK else None)
