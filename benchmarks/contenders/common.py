"""What every contender is told, the statements that they share, and the peers' way of reading Kafka."""

import os

import msgspec

URL = os.environ["TAILBOX_CONSUMER_DATABASE_URL"]
BROKERS = os.environ["TAILBOX_KAFKA_BOOTSTRAP_SERVERS"]
TOPIC, GROUP, WORK = os.environ["TOPIC"], os.environ["GROUP"], os.environ["WORK"]
RECORD_COUNT = int(os.environ["RECORD_COUNT"])  # exit after this many; 0 runs until killed
BATCH_SIZE = int(os.environ.get("BATCH_SIZE", "2000"))
WAIT_SECONDS = float(os.environ.get("WAIT_SECONDS", "0"))
# Header indexes, counted from the end because stock Debezium puts others first.
ID_INDEX, VERSION_INDEX, TRACEPARENT_INDEX, METADATA_INDEX = -7, -4, -2, -1

# The default backoff idles for a second whenever the client's queue has filled.
KAFKA_TUNING = {"fetch.queue.backoff.ms": 10, "fetch.wait.max.ms": 100}
KAFKA = {"bootstrap.servers": BROKERS, "group.id": GROUP, "auto.offset.reset": "earliest", **KAFKA_TUNING}

INSERT = "INSERT INTO orders (n, aggregate, amount) VALUES (%s, %s, %s)"
UPSERT = (
    "INSERT INTO balances AS b VALUES (%s, %s) "
    "ON CONFLICT (aggregate) DO UPDATE SET amount = b.amount + excluded.amount"
)
READ = "SELECT amount FROM balances WHERE aggregate = %s"
WRITE = "INSERT INTO balances VALUES (%s, %s) ON CONFLICT (aggregate) DO UPDATE SET amount = excluded.amount"
CLAIM_ONE = "INSERT INTO inbox VALUES (%s, %s) ON CONFLICT DO NOTHING"
CLAIM_MANY = "INSERT INTO inbox SELECT %s, unnest(%s::uuid[]) ON CONFLICT DO NOTHING RETURNING event_id::text"


class Order(msgspec.Struct):
    n: int
    amount: int
    note: str


decode_order = msgspec.json.Decoder(Order).decode


def define_pydantic_order():
    import pydantic

    return pydantic.create_model("PydanticOrder", n=int, amount=int, note=str)


def start_tracing():
    """The SDK with its default sampler and no exporter, so that spans are made and then dropped."""
    from opentelemetry import trace
    from opentelemetry.sdk.trace import TracerProvider

    trace.set_tracer_provider(TracerProvider())
    return trace.get_tracer("benchmark")


def split_amount(amount):
    """Three line amounts that add up to `amount`."""
    return enumerate((amount - 2, 1, 1))


def convert_messages(messages):
    return [(message.headers(), message.key().decode(), message.value()) for message in messages]


def claim_records(cursor, records):
    """Those (headers, key, value) records that were not claimed before, with one statement."""
    by_id = {record[0][ID_INDEX][1].decode(): record for record in records}
    cursor.execute(CLAIM_MANY, (GROUP, list(by_id)))
    new_ids = {event_id for (event_id,) in cursor.fetchall()}
    return [record for event_id, record in by_id.items() if event_id in new_ids]


def read_batches(size):
    """Records as (headers, key, value), up to `size` at a time. Offsets are committed in the background."""
    import confluent_kafka

    consumer = confluent_kafka.Consumer({**KAFKA, "enable.auto.offset.store": False})
    consumer.subscribe([TOPIC])
    read_count = 0
    while not RECORD_COUNT or read_count < RECORD_COUNT:
        if (first := consumer.poll(0.1)) is not None and not first.error():
            messages = [first, *consumer.consume(size - 1, 0)] if size > 1 else [first]
            yield convert_messages(messages)
            consumer.store_offsets(messages[-1])
            read_count += len(messages)
    consumer.close()
