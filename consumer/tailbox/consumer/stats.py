"""What this process has done, counted for each batch so that single events pay nothing."""

import bisect
import threading
import time
from collections import Counter

from tailbox.consumer.batch.result import BatchResult

LATENCY_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 300.0, 3600.0)
OUTCOMES = ("applied", "ignored", "stale", "duplicate", "parked")


class Stats:
    def __init__(self, *, measures_latency: bool = False) -> None:
        self.outcomes = Counter(dict.fromkeys(OUTCOMES, 0))
        self.retry_count = 0
        self.parked_count = 0
        self.partition_lags: dict[tuple[str, int], int] = {}
        self.circuits: dict[str, bool] = {}  # by event type: whether it is open, and not only failing
        self.measures_latency = measures_latency
        self.latency_bucket_counts = dict.fromkeys(LATENCY_BUCKETS, 0)
        self.latency_sum = 0.0
        self.lock = threading.Lock()

    def record_commit(self, result: BatchResult) -> None:
        with self.lock:
            self.outcomes.update(
                applied=len(result.applied),
                ignored=len(result.ignored),
                stale=len(result.stale),
                duplicate=result.duplicate_count,
                parked=sum(not parked.record.parked_seq for parked in result.parked) + len(result.late),
            )
            if result.records[0].parked_seq:
                self.retry_count += len(result.applied) + sum(parked.is_head for parked in result.parked)
            if self.measures_latency:
                now = time.time()
                latencies = sorted(
                    max(0.0, now - result.events[index].created_at.timestamp()) for index in result.applied
                )
                self.latency_sum += sum(latencies)
                for bound in LATENCY_BUCKETS:
                    self.latency_bucket_counts[bound] += bisect.bisect_right(latencies, bound)
