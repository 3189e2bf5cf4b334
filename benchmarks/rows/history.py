"""Applying a million events from the outbox, against the rate at which the same events come from Kafka."""

import time
from collections.abc import Callable

from benchmarks.harness import TAILBOX, Bench, fill_outbox, reset_consumer_database, wait_for_success
from lab import pipeline as lab_pipeline
from lab.pipeline import Pipeline
from lab.servers import make_unique_name

EVENT_COUNT = 1_000_000


class Projection:
    """A consumer on empty tables. Each method returns the peak memory of its process, in MB."""

    def __init__(self, pipeline: Pipeline, start: str = "earliest") -> None:
        self.pipeline, self.name, self._start = pipeline, make_unique_name("g"), start

    def consume(self) -> float:
        topic = self.pipeline.get_topic_name()
        process = TAILBOX.start(
            self.pipeline, TOPIC=topic, GROUP=self.name, WORK="insert", RECORD_COUNT="1", START=self._start
        )
        return max(wait_for_success(self.pipeline, process))

    def run_cli(self, *arguments: str) -> float:
        return max(wait_for_success(self.pipeline, self.pipeline.spawn(lab_pipeline.TAILBOX, *arguments)))


def _measure_history(bench: Bench, *paths: str) -> None:
    """Each path is timed from the start of its first process to the exit of its last."""
    pipeline, event_count = bench.pipeline, bench.scale_count(EVENT_COUNT)
    pipeline.values["TAILBOX_PARTITIONS"] = "6"
    rates, peaks = {}, {}

    def measure(name: str, *steps: Callable[[], float]) -> None:
        pipeline.sink.execute("TRUNCATE orders")
        pipeline.sink.execute("CHECKPOINT")
        started_at = time.perf_counter()
        peaks[name] = [max([step() for step in steps])]
        rates[name] = [event_count / (time.perf_counter() - started_at)]
        if (row_count := pipeline.sink.execute("SELECT count(*) FROM orders").fetchone()[0]) != event_count:
            raise RuntimeError(f"{name} applied {row_count} of {event_count} events")

    reset_consumer_database(pipeline)
    live, behind = Projection(pipeline), Projection(pipeline)
    behind.consume()  # it subscribes before the first event, and reads nothing until its records have expired
    fill_outbox(pipeline, event_count, per_transaction=10)
    pipeline.relay_once()
    measure("live", live.consume)
    if "replay" in paths:
        measure("replay", lambda: live.run_cli("replay", live.name, "--yes", "--no-wait"), live.consume)
    if 'start="outbox"' in paths:
        measure('start="outbox"', Projection(pipeline, "outbox").consume)
    if "recover --consumer" in paths:
        pipeline.expire_records({partition: high for partition, (_, high) in enumerate(pipeline.get_watermarks())})
        measure("recover --consumer", lambda: behind.run_cli("recover", "--consumer", behind.name), behind.consume)

    bench.report.record(f"apply {event_count:,} events", "events/s", rates)
    for name in paths:
        bench.report.compare(name, "live", at_least=0.5)
    for name, megabytes in bench.report.record("peak memory of a process", "MB", peaks).items():
        bench.report.check_target(name, megabytes, at_most=250)


def measure_history(bench: Bench) -> None:
    """The next three rows on one load of events."""
    _measure_history(bench, 'start="outbox"', "replay", "recover --consumer")


def measure_start_outbox(bench: Bench) -> None:
    _measure_history(bench, 'start="outbox"')


def measure_replay(bench: Bench) -> None:
    _measure_history(bench, "replay")


def measure_recover(bench: Bench) -> None:
    _measure_history(bench, "recover --consumer")
