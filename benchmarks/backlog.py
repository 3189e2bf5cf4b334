"""Records in the real broker, and contenders that drain them."""

import math
import random
import uuid
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import partial

import confluent_kafka
from confluent_kafka.admin import NewTopic

from benchmarks.harness import Bench, Contender, reset_consumer_database, wait_for_success
from lab.pipeline import Pipeline
from lab.servers import make_unique_name, wait_until
from tailbox.codec.records import HEADER_NAMES
from tailbox.storage.locks import CONSUMER_LOCK

# For each kind of work, the tables whose amounts must add up to those of the claimed events.
_RESULT_TABLES = frozendict(
    upsert=["balances"],
    read_write=["balances"],
    update_or_create=["balances"],
    order_lines=["orders", "balances", "(SELECT aggregate, l.amount FROM order_lines l JOIN orders USING (n)) l"],
    follow_up=[
        "orders",
        "(SELECT aggregateid AS aggregate, (payload -> 'amount')::int AS amount FROM tailbox.outbox) o",
    ],
    effect=[
        "(SELECT aggregate_id AS aggregate, payload::int AS amount FROM tailbox.effects WHERE state = 'confirmed') e"
    ],
)


def create_topic(pipeline: Pipeline, aggregate_type: str, partition_count: int = 6) -> None:
    topic = pipeline.get_topic_name(aggregate_type)
    pipeline.brokers.admin.create_topics([NewTopic(topic, partition_count)])[topic].result()
    wait_until(lambda: pipeline.get_watermarks(aggregate_type))


def create_producer(pipeline: Pipeline) -> confluent_kafka.Producer:
    config = {"enable.idempotence": True, "compression.type": "lz4", "linger.ms": 5, "partitioner": "murmur2_random"}
    return pipeline.brokers.create_client(confluent_kafka.Producer, config)


def build_headers(event_id: object, **values: str | None) -> list[tuple[str, str | None]]:
    created_at = datetime.now(UTC).strftime("%FT%T.%fZ")
    values |= {"id": str(event_id), "type": "Ordered", "created_at": created_at, "schema_version": "1"}
    return [(name, values.get(name)) for name in HEADER_NAMES]


@dataclass
class Backlog:
    """Beside the consumer's tables, a table named like the aggregate type holds what each record should do."""

    bench: Bench
    event_count: int = 200_000
    payload_bytes: int = 300
    aggregate_count: int | None = 10_000  # None: one for each event
    partition_count: int = 6
    duplicate_fraction: float = 0.0
    has_versions: bool = False
    header_count: int = len(HEADER_NAMES)
    headers: Mapping[str, str] = frozendict()
    aggregate_type: str = field(default_factory=lambda: make_unique_name("k"))
    memory_samples: list[float] = field(default_factory=list)  # of the last contender, in MB

    def __post_init__(self) -> None:
        self.pipeline = pipeline = self.bench.pipeline
        self.event_count, self.record_count = self.bench.scale_count(self.event_count), 0
        self.topic = pipeline.get_topic_name(self.aggregate_type)
        create_topic(pipeline, self.aggregate_type, self.partition_count)
        producer = create_producer(pipeline)
        for key, payload, headers in self._generate_records():
            producer.produce(self.topic, payload, key, headers=headers)
            self.record_count += 1
            if self.record_count % 2000 == 0:
                producer.flush()
        producer.flush()
        self._read_once()

    def _generate_records(self) -> Iterator[tuple[str, str, list]]:
        rng, versions, sink = random.Random(1), Counter(), self.pipeline.sink
        sink.execute(f"CREATE UNLOGGED TABLE {self.aggregate_type} (id uuid, n bigint, aggregate text, amount bigint)")
        with sink.cursor().copy(f"COPY {self.aggregate_type} FROM STDIN") as expected_rows:
            for n in range(self.event_count):
                key = f"a{rng.randrange(self.aggregate_count) if self.aggregate_count else n}"
                event_id, amount = uuid.uuid7(), rng.randrange(100_000)
                note = rng.randbytes((self.payload_bytes - 42) // 2).hex()
                versions[key] += self.has_versions
                headers = build_headers(
                    event_id, version=str(versions[key]) if self.has_versions else None, **self.headers
                )
                expected_rows.write_row((event_id, n, key, amount))
                for _ in range(1 + (rng.random() < self.duplicate_fraction)):
                    yield key, f'{{"n": {n}, "note": "{note}", "amount": {amount}}}', headers[: self.header_count]

    def _read_once(self) -> None:
        """So that whoever goes first does not pay for the broker's cold code and cache."""
        config = {"group.id": "warm-up", "enable.auto.commit": False, "fetch.queue.backoff.ms": 10}
        with closing(self.pipeline.brokers.create_client(confluent_kafka.Consumer, config)) as reader:
            reader.assign([confluent_kafka.TopicPartition(self.topic, n, 0) for n in range(self.partition_count)])
            unread_count = self.record_count
            while unread_count:
                if not (messages := reader.consume(min(unread_count, 1000), 30)):
                    raise RuntimeError(f"the broker lacks {unread_count} records of the backlog")
                unread_count -= len(messages)

    def build_runs(
        self, work: str, contenders: dict[str, Contender], **environment: str
    ) -> dict[str, Callable[[], float]]:
        """For each contender that --peers selects, a function that drains the backlog and returns the rate."""
        return {
            name: partial(self.drain, contender, work, **environment)
            for name, contender in contenders.items()
            if contender.is_tailbox or self.bench.peers in ("all", name)
        }

    def compare_contenders(self, title: str, work: str, contenders: dict[str, Contender], **environment: str) -> None:
        self.bench.report.alternate(title, "events/s", self.build_runs(work, contenders, **environment))

    def drain(self, contender: Contender, work: str, *, old_id_count: int = 0, **environment: str) -> float:
        """Events a second, from the first commit to the last. Start-up is left out for everyone."""
        pipeline, group = self.pipeline, make_unique_name("g")
        reset_consumer_database(pipeline, contender.checkout)
        # Ids of the same consumer, time-ordered and older than the backlog's.
        pipeline.sink.execute(t"""
            INSERT INTO tailbox.processed_events (consumer, event_id, outcome)
            SELECT {group}, ('0100' || lpad(to_hex(n), 28, '0'))::uuid, 'ignored'
            FROM generate_series(1, {old_id_count}::integer) n
        """)
        pipeline.sink.execute("CHECKPOINT")
        record_count = min(contender.record_limit or self.record_count, self.record_count)
        environment |= {"TOPIC": self.topic, "GROUP": group, "WORK": work, "RECORD_COUNT": str(record_count)}
        with pipeline.sink.transaction():
            if contender.process_count > 1:  # no process may write until all have partitions
                pipeline.sink.execute(f"SELECT pg_advisory_xact_lock({CONSUMER_LOCK})", {"consumer": group})
            processes = [contender.start(pipeline, **environment) for _ in range(contender.process_count)]
            if contender.process_count > 1:
                wait_until(lambda: self._count_members(group) == contender.process_count, interval_seconds=0.2)
        for process in processes:
            self.memory_samples = wait_for_success(pipeline, process)
        self._verify(contender, work, is_complete=record_count == self.record_count)
        return self._measure_rate("SELECT xmin FROM tailbox.effects" if work == "effect" else contender.claims_query)

    def _measure_rate(self, rows_query: str) -> float:
        (rate,) = self.pipeline.sink.execute(f"""
            WITH commits AS (SELECT pg_xact_commit_timestamp(xmin) AS at, count(*) FROM ({rows_query}) c GROUP BY 1)
            SELECT sum(count) FILTER (WHERE at > (SELECT min(at) FROM commits))::float8
                   / extract(epoch FROM max(at) - min(at))
            FROM commits
        """).fetchone()
        return math.nan if rate is None else rate  # with a small --size, one commit can hold everything

    def _count_members(self, group: str) -> int:
        admin = self.pipeline.brokers.admin
        names = [listed.group_id for listed in admin.list_consumer_groups().result().valid if group in listed.group_id]
        descriptions = [admin.describe_consumer_groups([name])[name].result() for name in names]
        return sum(bool(member.assignment.topic_partitions) for group in descriptions for member in group.members)

    def _verify(self, contender: Contender, work: str, *, is_complete: bool) -> None:
        """The writes must be exactly those of the claimed events, and a complete run must claim or park all."""
        key = "(n % 200)::text" if "shared_rows" in contender.arguments else "aggregate"
        expected_parked_count = (self.event_count + 499) // 1000 if "poison" in "".join(contender.arguments) else 0
        for table in _RESULT_TABLES.get(work, ["orders"]):
            wrong_count, claimed_count, parked_count = self.pipeline.sink.execute(f"""
                WITH expected AS (SELECT {key} AS aggregate, sum(amount) AS amount, count(*)
                                  FROM {self.aggregate_type} JOIN ({contender.claims_query}) c USING (id) GROUP BY 1),
                     actual AS (SELECT aggregate, sum(amount) AS amount FROM {table} GROUP BY 1)
                SELECT count(*) FILTER (WHERE expected.amount IS DISTINCT FROM actual.amount),
                       coalesce(sum(expected.count), 0), (SELECT count(*) FROM tailbox.parked_events)
                FROM expected FULL JOIN actual USING (aggregate)
            """).fetchone()
            is_short = claimed_count + parked_count != self.event_count if is_complete else not claimed_count
            if wrong_count or is_short or parked_count != expected_parked_count:
                raise RuntimeError(
                    f"{contender}: {wrong_count} wrong totals in {table}; of {self.event_count} events, "
                    f"{claimed_count} are claimed and {parked_count} parked"
                )
