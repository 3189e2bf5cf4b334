"""The commands, at the usual size and at ten times that."""

import subprocess
import time
from contextlib import closing
from functools import partial

from benchmarks.harness import TAILBOX, Bench, fill_outbox, reset_consumer_database, wait_for_success
from lab import pipeline as lab_pipeline
from lab.pipeline import Pipeline, build_clean_environment

_CONSUMER_NAME = "bench"


def _consume(pipeline: Pipeline) -> None:
    topic = pipeline.get_topic_name()
    wait_for_success(
        pipeline, TAILBOX.start(pipeline, TOPIC=topic, GROUP=_CONSUMER_NAME, WORK="insert", RECORD_COUNT="1")
    )


def _time_commands(pipeline: Pipeline, event_count: int) -> dict[str, list[float]]:
    seconds = {}

    def time_command(*arguments: str, note: str = "") -> None:
        started_at = time.perf_counter()
        completed = pipeline.run_cli(*arguments, expect=None)
        if "Error" in completed.stderr:
            raise RuntimeError(completed.stderr)
        seconds[" ".join(arguments).removesuffix(" --yes") + note] = [time.perf_counter() - started_at]

    reset_consumer_database(pipeline)
    _consume(pipeline)
    fill_outbox(pipeline, event_count, per_transaction=10)
    pipeline.register()
    time_command("--help")
    time_command("audit", note=", all unread")
    _consume(pipeline)
    time_command("health")
    time_command("audit")
    time_command("recover", "--force")
    _consume(pipeline)
    time_command("prune", "--older-than", "0", "--yes")
    if pipeline.outbox.execute("SELECT FROM tailbox.outbox LIMIT 1").rowcount:
        raise RuntimeError("prune left rows behind")
    return seconds


def measure_commands(bench: Bench) -> None:
    for event_count in map(bench.scale_count, (100_000, 1_000_000)):
        with closing(Pipeline(bench.pipeline.stack, bench.pipeline.directory, partitions=6)) as pipeline:
            bench.report.record(f"commands at {event_count:,} events", "s", _time_commands(pipeline, event_count))


def measure_up(bench: Bench) -> None:
    def time_command(*arguments: str) -> list[float]:
        started_at, command = time.perf_counter(), [lab_pipeline.TAILBOX, *arguments]
        subprocess.run(
            command, cwd=bench.pipeline.directory, env=build_clean_environment(), check=True, capture_output=True
        )
        return [time.perf_counter() - started_at]

    try:
        seconds = {
            "new stack": time_command("up", "--native"),
            "already up": time_command("up"),
            "down": time_command("down"),
            "up again": time_command("up"),
        }
    finally:
        time_command("down", "--delete-data", "--yes")
    bench.report.record("tailbox up, with downloads cached", "s", seconds)


def measure_audit_memory(bench: Bench) -> None:
    pipeline, loaded_count, samples = bench.pipeline, 0, {}
    reset_consumer_database(pipeline)
    _consume(pipeline)
    for event_count in map(bench.scale_count, (1_000_000, 10_000_000)):
        # Small rows, loaded as a replication worker would, and stamped once: only their number matters here.
        ids = f"SELECT lpad(to_hex(n), 32, '0')::uuid AS id FROM generate_series({loaded_count + 1}, {event_count}) n"
        pipeline.outbox.execute(f"""
            SET LOCAL session_replication_role = replica;
            INSERT INTO tailbox.outbox (id, aggregatetype, aggregateid, type, payload, txid)
                SELECT id, 'order', 'a', 'T', '0', '1' FROM ({ids}) i;
            INSERT INTO tailbox.commits VALUES (nextval('tailbox.outbox_seq'), '1', 1, pg_current_wal_lsn(), now())""")
        pipeline.sink.execute(
            f"INSERT INTO tailbox.processed_events (consumer, event_id) SELECT '{_CONSUMER_NAME}', id FROM ({ids}) i"
        )
        started_at = time.perf_counter()
        samples[f"{event_count:,} events, MB"] = [
            max(wait_for_success(pipeline, pipeline.spawn(lab_pipeline.TAILBOX, "audit")))
        ]
        samples[f"{event_count:,} events, s"] = [time.perf_counter() - started_at]
        loaded_count = event_count
    bench.report.record("audit", "one run", samples)


def measure_parked_summary(bench: Bench) -> None:
    """Events of three errors, each in an aggregate of its own."""
    pipeline, event_count = bench.pipeline, bench.scale_count(1_000_000)
    reset_consumer_database(pipeline)
    _consume(pipeline)
    pipeline.sink.execute(t"""
        INSERT INTO tailbox.parked_events (consumer, event_id, topic, aggregate, key, value, headers, queue_version,
                                           created_at, error, event_type, error_class, error_location)
        SELECT {_CONSUMER_NAME}, tailbox.uuid7(), {pipeline.get_topic_name()}, n::text::bytea, n::text::bytea,
               repeat('x', 300)::bytea, '\\x90', -1, now(), 'Error' || n % 3 || E'\\n' || repeat('traceback ', 70),
               'Ordered', 'Error' || n % 3, 'handlers.py:' || n % 3
        FROM generate_series(1, {event_count}) n
    """)
    pipeline.sink.execute(
        "INSERT INTO tailbox.blocked_aggregates (consumer, topic, aggregate) "
        "SELECT consumer, topic, aggregate FROM tailbox.parked_events"
    )
    pipeline.sink.execute("VACUUM ANALYZE")

    def time_command(*arguments: str) -> float:
        started_at = time.perf_counter()
        pipeline.run_cli(*arguments)
        return time.perf_counter() - started_at

    runs = {f"parked {name}": partial(time_command, "parked", name) for name in ("summary", "list")}
    medians = bench.report.alternate(f"{event_count:,} parked events", "s", runs)
    bench.report.check_target("parked summary", medians["parked summary"], at_most=2)
