"""Handlers and effects that wait for another service. The limit is concurrency divided by the mean wait."""

import statistics
import time
import uuid
from functools import partial

from benchmarks.backlog import Backlog, build_headers, create_producer, create_topic
from benchmarks.harness import HAND_BATCHED, Bench, Contender, reset_consumer_database
from benchmarks.rows.consuming import delay_database
from lab.servers import make_unique_name, wait_until

WAIT_SECONDS = 0.05
MEAN_WAIT_WITH_SLOW_CALLS = 0.99 * WAIT_SECONDS + 0.01 * 1
SLOW_CALL_INTERVAL = 100
CONCURRENCY_BY_STYLE = frozendict({"async": 256, "threads": 64})
_SECONDS_PER_RUN = 4


def _build_contender(style: str, concurrency: int) -> Contender:
    return Contender("with_tailbox_concurrently", (style, str(concurrency)))


def _compare_with_limit(
    bench: Bench, title: str, work: str, style: str, concurrency: int, at_least: float, has_slow_calls: bool = False
) -> None:
    limit = concurrency / (MEAN_WAIT_WITH_SLOW_CALLS if has_slow_calls else WAIT_SECONDS)
    # With slow calls, the run is longer so that the last one's second is a small part of it.
    backlog = Backlog(bench, round(limit * _SECONDS_PER_RUN * (2 if has_slow_calls else 1)), aggregate_count=100_000)
    environment = {"WAIT_SECONDS": str(WAIT_SECONDS), "SLOW_CALL_INTERVAL": str(SLOW_CALL_INTERVAL * has_slow_calls)}
    drain = partial(backlog.drain, _build_contender(style, concurrency), work, **environment)
    samples = {"tailbox": [drain() for _ in range(bench.report.round_count)], "at the limit": [limit]}
    bench.report.record(f"{title}, {style} at {concurrency}", "events/s", samples)
    bench.report.compare("tailbox", "at the limit", at_least=at_least)


def measure_wait_insert(bench: Bench) -> None:
    for style, concurrency in CONCURRENCY_BY_STYLE.items():
        _compare_with_limit(bench, "wait 50 ms, then insert", "insert", style, concurrency, 0.85)


def measure_read_wait_write(bench: Bench) -> None:
    for style in CONCURRENCY_BY_STYLE:
        _compare_with_limit(bench, "read, wait 50 ms, write", "read_write", style, 32, 0.8)


def measure_slow_calls(bench: Bench) -> None:
    title = "wait 50 ms, or 1 s in 1% of calls"
    _compare_with_limit(bench, title, "insert", "async", CONCURRENCY_BY_STYLE["async"], 0.7, has_slow_calls=True)


def measure_slow_calls_threads(bench: Bench) -> None:
    title = "wait 50 ms, or 1 s in 1% of calls"
    _compare_with_limit(bench, title, "insert", "threads", CONCURRENCY_BY_STYLE["threads"], 0.7, has_slow_calls=True)


def _measure_p99_beside_slow_calls(bench: Bench, style: str) -> float:
    """Milliseconds from producing to the commit, for the events whose own call is not slow."""
    pipeline, aggregate_type, concurrency = bench.pipeline, make_unique_name("k"), CONCURRENCY_BY_STYLE[style]
    rate = concurrency / MEAN_WAIT_WITH_SLOW_CALLS / 2
    event_count, topic = bench.scale_count(round(rate * _SECONDS_PER_RUN)), pipeline.get_topic_name(aggregate_type)
    reset_consumer_database(pipeline)
    create_topic(pipeline, aggregate_type)
    environment = {"WAIT_SECONDS": str(WAIT_SECONDS), "SLOW_CALL_INTERVAL": str(SLOW_CALL_INTERVAL)}
    process = _build_contender(style, concurrency).start(
        pipeline, TOPIC=topic, GROUP=make_unique_name("g"), WORK="insert", RECORD_COUNT="0", **environment
    )
    producer, produced_at = create_producer(pipeline), {}

    def produce_event(n: int) -> None:
        produced_at[n] = time.time()
        payload = f'{{"n": {n}, "note": "", "amount": 1}}'
        producer.produce(topic, payload, f"a{n}", headers=build_headers(uuid.uuid7()))

    def wait_for_orders() -> None:
        producer.flush()
        wait_until(lambda: pipeline.sink.execute("SELECT count(*) FROM orders").fetchone()[0] == len(produced_at))

    produce_event(-1)
    wait_for_orders()
    started_at = time.monotonic()
    for n in range(event_count):
        time.sleep(max(0, started_at + n / rate - time.monotonic()))
        produce_event(n)
    wait_for_orders()
    process.kill()
    commits = pipeline.sink.execute("SELECT n, extract(epoch FROM pg_xact_commit_timestamp(xmin))::float8 FROM orders")
    latencies = [1000 * (at - produced_at[n]) for n, at in commits if n > 0 and n % SLOW_CALL_INTERVAL]
    return statistics.quantiles(latencies, n=100)[98]


def measure_slow_calls_latency(bench: Bench) -> None:
    runs = {style: partial(_measure_p99_beside_slow_calls, bench, style) for style in CONCURRENCY_BY_STYLE}
    for style, p99 in bench.report.alternate("p99 of the other events, at half the limit", "ms", runs).items():
        bench.report.check_target(style, p99, at_most=500)


def measure_short_wait(bench: Bench) -> None:
    peers = {
        "asyncio by hand": Contender("with_asyncio", ("key_ordered",)),
        "FastStream": Contender("with_asyncio", ("faststream",), record_limit=6000),
    }
    Backlog(bench, 25_000, aggregate_count=1000).compare_contenders(
        "wait 5 ms, async at 256", "insert", {"tailbox": _build_contender("async", 256), **peers}, WAIT_SECONDS="0.005"
    )
    bench.report.compare("tailbox", *peers, at_least=2)


def measure_async_insert(bench: Bench) -> None:
    contenders = {"tailbox": _build_contender("async", 1), "hand-batched": HAND_BATCHED}
    Backlog(bench, 100_000).compare_contenders("an async handler that only inserts", "insert", contenders)
    bench.report.compare("tailbox", "hand-batched", at_least=2)


def measure_async_effects(bench: Bench) -> None:
    _compare_with_limit(bench, "effects with a 50 ms provider", "effect", "async", 256, 0.8)


def measure_remote_read_write(bench: Bench) -> None:
    title = "read, then write, 1 ms to the database, concurrency=8"
    contenders = {
        "tailbox": _build_contender("threads", 8),
        "hand-batched": Contender("by_hand", ("hand_batched",), record_limit=2000),
    }
    with delay_database(bench) as environment:
        Backlog(bench, 8000).compare_contenders(title, "read_write", contenders, BATCH_SIZE="500", **environment)
    bench.report.compare("tailbox", "hand-batched", at_least=4)
