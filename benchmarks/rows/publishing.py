"""The relay, against the usual polling publisher and against another checkout's relay."""

import time
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path

from benchmarks.backlog import create_producer, create_topic
from benchmarks.harness import Bench, Contender, fill_outbox, run_checkout_cli, wait_for_success
from lab.pipeline import ROOT, Pipeline
from lab.servers import make_unique_name
from tailbox.codec.records import HEADER_NAMES, ROW_AS_RECORD

BACKLOG_SIZE = 200_000
# For its first three million records, the broker's JVM takes up to four times its settled CPU.
_WARM_UP_RUN_COUNT = 14


def _poll_and_mark(pipeline: Pipeline, *, has_all_headers: bool) -> float:
    """It sends the relay's records, or ones with only an id and a type header. Returns the seconds that it took."""
    connection, topic = pipeline.outbox, pipeline.get_topic_name()
    connection.execute("""
        DROP TABLE IF EXISTS polled;
        CREATE TABLE polled AS SELECT *, NULL::timestamptz AS published_at FROM tailbox.outbox;
        ALTER TABLE polled ADD PRIMARY KEY (seq);
        CREATE INDEX ON polled (seq) WHERE published_at IS NULL;
        ANALYZE polled""")
    connection.execute("CHECKPOINT")
    columns = ROW_AS_RECORD if has_all_headers else "aggregatetype, aggregateid, payload::text, id::text, type"
    poll = (
        f"SELECT seq, {columns} FROM polled o WHERE published_at IS NULL ORDER BY seq LIMIT 500 FOR UPDATE SKIP LOCKED"
    )
    mark = "UPDATE polled SET published_at = now() WHERE seq = ANY (%b::bigint[])"
    started_at, producer = time.perf_counter(), create_producer(pipeline)
    producer.list_topics(topic)
    while True:
        with connection.transaction():
            if not (rows := connection.execute(poll).fetchall()):
                return time.perf_counter() - started_at
            if has_all_headers:
                for row in rows:
                    producer.produce(topic, row[3], row[2], headers=list(zip(HEADER_NAMES, row[4:], strict=True)))
            else:
                for _, _, key, payload, event_id, event_type in rows:
                    producer.produce(topic, payload, key, headers=[("id", event_id), ("type", event_type)])
            producer.flush()
            connection.execute(mark, ([row[0] for row in rows],))


def _time_call(function: Callable[[], object]) -> float:
    started_at = time.perf_counter()
    function()
    return time.perf_counter() - started_at


def _time_relay_command(checkout: Path, pipeline: Pipeline) -> float:
    wait_for_success(pipeline, Contender("with_relay", ("seconds",), checkout=checkout).start(pipeline))
    return float((pipeline.directory / "seconds").read_text())


def _measure_rate(pipeline: Pipeline, event_count: int, publish: Callable[[Pipeline], float]) -> float:
    """Publish the whole outbox to a new topic. `publish` returns its seconds."""
    pipeline.values["TAILBOX_TOPIC_PREFIX"] = make_unique_name("p")
    pipeline.outbox.execute("UPDATE tailbox.publisher SET mode = NULL, cursor = NULL, published_stamp = 0")
    create_topic(pipeline, "order")
    seconds = publish(pipeline)
    if pipeline.count_records() != event_count:
        raise RuntimeError(f"Kafka has {pipeline.count_records()} of {event_count} records")
    return event_count / seconds


def measure_relay(bench: Bench) -> None:
    pipeline, event_count = bench.pipeline, bench.scale_count(BACKLOG_SIZE)
    fill_outbox(pipeline, event_count)
    measure_rate = partial(_measure_rate, pipeline, event_count)
    runs = {"tailbox": partial(measure_rate, lambda pipeline: _time_call(pipeline.relay_once))}
    for _ in range(_WARM_UP_RUN_COUNT):
        runs["tailbox"]()
    peer_names = {"poll and mark": True, "poll and mark with two headers": False} if bench.peers == "all" else {}
    for name, has_all_headers in peer_names.items():
        runs[name] = partial(measure_rate, partial(_poll_and_mark, has_all_headers=has_all_headers))
    bench.report.alternate("publish a backlog by polling", "events/s", runs)
    for name in peer_names:
        bench.report.compare("tailbox", name, at_least=3)
    if bench.baseline:
        _compare_with_baseline(bench, event_count)


def _compare_with_baseline(bench: Bench, event_count: int) -> None:
    with closing(Pipeline(bench.pipeline.stack, bench.pipeline.directory)) as baseline_pipeline:
        for connection in (baseline_pipeline.outbox, baseline_pipeline.sink):
            connection.execute("DROP SCHEMA tailbox CASCADE")
        run_checkout_cli(baseline_pipeline, bench.baseline, "migrate")
        fill_outbox(baseline_pipeline, event_count)
        contenders = {"tailbox": (bench.pipeline, ROOT), "baseline": (baseline_pipeline, bench.baseline)}
        runs = {
            name: partial(_measure_rate, pipeline, event_count, partial(_time_relay_command, checkout))
            for name, (pipeline, checkout) in contenders.items()
        }
        bench.report.alternate("tailbox relay --until-idle", "events/s", runs)
        bench.report.compare("tailbox", "baseline", at_least=0.95)
