"""From the outbox to the consumer's commit: through the connector, through the relay, and through stock Debezium."""

import copy
import random
import statistics
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager

import psutil
import psycopg

import tailbox
from benchmarks.backlog import create_topic
from benchmarks.harness import HAND_BATCHED, TAILBOX, Bench, Contender, fill_outbox, reset_consumer_database
from benchmarks.rows.emitting import NOTE
from lab import pipeline as lab_pipeline
from lab.pipeline import Pipeline
from lab.servers import make_unique_name, restart_service, wait_until
from tailbox_cli.connector import config as connector_config
from tailbox_cli.connector import registration
from tailbox_cli.connector.rest_client import Connect
from tailbox_cli.stack.native import NativeStack

# What tailbox tunes for speed. Everything else stays, since the records must be the same.
_TUNED_PREFIXES = ("producer.override.", "poll.", "max.", "transaction.", "statistics.", "extended.")
_BACKLOG_SIZE = 150_000
_LATENCY_RATES = (10, 500)


def _read_commit_times(connection: psycopg.Connection, key: str, rows: str) -> dict[int, float]:
    query = f"SELECT {key}, extract(epoch FROM pg_xact_commit_timestamp(xmin))::float8 FROM {rows}"
    return dict(connection.execute(query).fetchall())


class EventPath:
    """A publisher and a consumer, both of which run only during a measurement."""

    def __init__(self, bench: Bench, pipeline: Pipeline, contender: Contender, *, uses_relay: bool = False) -> None:
        self.bench, self.pipeline, self._contender, self._uses_relay = bench, pipeline, contender, uses_relay

    def stop_connector(self) -> None:
        connect = Connect(self.pipeline.settings)
        connect.stop()
        wait_until(lambda: connect.read_connector().task_state is None)

    @contextmanager
    def run(self, aggregate_type: str) -> Iterator[dict[str, psutil.Process]]:
        pipeline, topic = self.pipeline, self.pipeline.get_topic_name(aggregate_type)
        reset_consumer_database(pipeline)
        create_topic(pipeline, aggregate_type)
        consumer = self._contender.start(
            pipeline, TOPIC=topic, GROUP=make_unique_name("g"), WORK="insert", RECORD_COUNT="0"
        )
        processes = {"consumer": psutil.Process(consumer.pid)}
        time.sleep(1.5)  # so that the consumer does not start behind the publisher
        with ExitStack() as cleanup:
            cleanup.callback(consumer.kill)
            if self._uses_relay:
                relay = pipeline.spawn(lab_pipeline.TAILBOX, "relay")
                cleanup.callback(relay.wait)
                cleanup.callback(relay.terminate)
                yield processes | {"relay": psutil.Process(relay.pid)}
            else:
                Connect(pipeline.settings).resume()
                cleanup.callback(self.stop_connector)
                yield processes | {"Connect": pipeline.stack.connect.process}

    def _wait_for_orders(self, count: int) -> None:
        sink = self.pipeline.sink
        # The first query is cheap enough not to slow the consumer.
        for query in ("SELECT coalesce(max(n), -1) + 1 FROM orders", "SELECT count(*) FROM orders"):
            wait_until(lambda: sink.execute(query).fetchone()[0] == count, interval_seconds=0.2)  # noqa: B023

    def measure_backlog_rate(self) -> float:
        aggregate_type, event_count = make_unique_name("k"), self.bench.scale_count(_BACKLOG_SIZE)
        fill_outbox(self.pipeline, event_count, aggregate_type, per_transaction=10)
        with self.run(aggregate_type):
            self._wait_for_orders(event_count)
        times = sorted(_read_commit_times(self.pipeline.sink, "n", "orders").values())
        return sum(at > times[0] for at in times) / (times[-1] - times[0])

    def measure_latencies(self, rate: int) -> list[float]:
        """Milliseconds from each event's commit to its consumer's, with Poisson arrivals."""
        pipeline, aggregate_type = self.pipeline, make_unique_name("k")
        event_count = max(round(max(60, rate * 4) * self.bench.size_factor), 10)

        def write_event(n: int) -> None:
            with pipeline.outbox.transaction():
                tailbox.emit(pipeline.outbox, aggregate_type, n, "Ordered", {"n": n, "amount": 1, "note": NOTE})

        with self.run(aggregate_type):
            write_event(0)
            self._wait_for_orders(1)
            rng, due_at = random.Random(rate), time.monotonic()
            for n in range(1, event_count + 1):
                due_at += rng.expovariate(rate)
                time.sleep(max(0, due_at - time.monotonic()))
                write_event(n)
            self._wait_for_orders(event_count + 1)
        rows = f"tailbox.outbox WHERE aggregatetype = '{aggregate_type}'"
        written_at = _read_commit_times(pipeline.outbox, "aggregateid::int", rows)
        applied_at = _read_commit_times(pipeline.sink, "n", "orders")
        return [1000 * (applied_at[n] - written_at[n]) for n in range(1, event_count + 1)]

    def record_idle_cpu(self, settle_seconds: float, sample_seconds: float, at_most: float) -> None:
        with self.run(make_unique_name("k")) as processes:
            samples: dict[str, list[float]] = {name: [] for name in processes}
            for seconds in [settle_seconds] + [sample_seconds] * self.bench.report.round_count:
                time.sleep(max(seconds * self.bench.size_factor, 0.5))
                for name, process in processes.items():
                    samples[name].append(process.cpu_percent())
        title = f"idle, with the {'relay' if self._uses_relay else 'connector'}"
        medians = self.bench.report.record(title, "% of a core", {name: s[1:] for name, s in samples.items()})
        for name, percent in medians.items():
            self.bench.report.check_target(name, percent, at_most=at_most)


@contextmanager
def _open_stock_path(bench: Bench) -> Iterator[EventPath]:
    """A worker and a connector without tailbox's tuning, and the hand-batched consumer."""
    stack, directory, name = bench.pipeline.stack, bench.pipeline.directory / "stock", make_unique_name("stock")
    directory.mkdir()
    ports = {service: port for service, port in stack.state.ports.items() if service != "connect"}
    worker = NativeStack(directory, copy.replace(stack.state, ports=ports))
    worker.worker_overrides = {"group.id": name, "offset.flush.interval.ms": "60000"}
    worker.worker_overrides |= {f"{topic}.storage.topic": f"{name}-{topic}" for topic in ("config", "offset", "status")}
    with ExitStack() as cleanup:
        cleanup.callback(worker.connect.stop)
        restart_service(worker, "connect")
        pipeline = cleanup.enter_context(closing(Pipeline(worker, directory)))
        registration.register(pipeline.settings, registration.Options(database_only=True))
        config = connector_config.build_config(pipeline.settings)
        Connect(pipeline.settings).create_stopped(
            {k: v for k, v in config.items() if not k.startswith(_TUNED_PREFIXES)}
        )
        yield _warm_up(EventPath(bench, pipeline, HAND_BATCHED))


def _open_connector_path(bench: Bench) -> EventPath:
    bench.pipeline.register()
    path = EventPath(bench, bench.pipeline, TAILBOX)
    path.stop_connector()
    return _warm_up(path)


def _warm_up(path: EventPath) -> EventPath:
    for _ in range(3):
        path.measure_backlog_rate()  # until about here, the JVM spends as much on compiling as on events
    return path


def _record_latencies(bench: Bench, publisher: str, rate: int, paths: dict[str, EventPath]) -> dict[str, float]:
    samples: dict[str, list[float]] = {f"{name} p{percentile}": [] for percentile in (50, 99) for name in paths}
    for _ in range(bench.report.round_count):
        for name, path in paths.items():
            percentiles = statistics.quantiles(path.measure_latencies(rate), n=100, method="inclusive")
            for percentile in (50, 99):
                samples[f"{name} p{percentile}"].append(percentiles[percentile - 1])
    return bench.report.record(f"commit to commit through the {publisher} at {rate} events/s", "ms", samples)


def measure_relay_pipeline(bench: Bench) -> None:
    relay_path = EventPath(bench, bench.pipeline, TAILBOX, uses_relay=True)
    with _open_stock_path(bench) as stock_path:
        runs = {"tailbox": relay_path.measure_backlog_rate, "stock": stock_path.measure_backlog_rate}
        bench.report.alternate("a backlog through the relay and the consumer", "events/s", runs)
    bench.report.compare("tailbox", "stock", at_least=2.5)


def measure_relay_latency(bench: Bench) -> None:
    paths = {"tailbox": EventPath(bench, bench.pipeline, TAILBOX, uses_relay=True)}
    for rate in _LATENCY_RATES:
        bench.report.check_target("p50", _record_latencies(bench, "relay", rate, paths)["tailbox p50"], at_most=10)


def measure_relay_idle(bench: Bench) -> None:
    EventPath(bench, bench.pipeline, TAILBOX, uses_relay=True).record_idle_cpu(4, 5, at_most=3)


def measure_connector_pipeline(bench: Bench) -> None:
    with _open_stock_path(bench) as stock_path:
        paths = {"tailbox": _open_connector_path(bench), "stock": stock_path}
        runs = {name: path.measure_backlog_rate for name, path in paths.items()}
        bench.report.alternate("a backlog through the connector and the consumer", "events/s", runs)
        bench.report.compare("tailbox", "stock")
        for rate in _LATENCY_RATES:
            _record_latencies(bench, "connector", rate, paths)
            bench.report.compare("tailbox p50", "stock p50", at_most=0.1)
            bench.report.compare("tailbox p99", "stock p99", at_most=0.2)
    paths["tailbox"].record_idle_cpu(60, 20, at_most=5)
