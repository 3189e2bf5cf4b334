"""A Quix Streams batching sink."""

import psycopg
from quixstreams import Application
from quixstreams.sinks import BatchingSink

from benchmarks.contenders.batch_transaction import apply_batch
from benchmarks.contenders.common import BROKERS, GROUP, KAFKA_TUNING, RECORD_COUNT, TOPIC, URL

connection = psycopg.connect(URL, autocommit=True)


class Postgres(BatchingSink):
    def write(self, batch):
        apply_batch(connection, [(item.headers, item.key.decode(), item.value) for item in batch])


app = Application(
    BROKERS,
    consumer_group=GROUP,
    auto_offset_reset="earliest",
    commit_every=10_000,
    consumer_extra_config=KAFKA_TUNING,
    use_changelog_topics=False,
    loglevel="WARNING",
)
app.dataframe(app.topic(TOPIC, value_deserializer="bytes")).sink(Postgres())
app.run(count=RECORD_COUNT, collect=False)
