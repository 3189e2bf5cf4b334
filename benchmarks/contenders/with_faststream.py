"""FastStream's batch subscriber, with its parsing, validation and logging out of the way."""

import asyncio

import psycopg
from faststream import Context
from faststream.confluent import KafkaBroker

from benchmarks.contenders.batch_transaction import apply_batch
from benchmarks.contenders.common import BROKERS, GROUP, KAFKA_TUNING, RECORD_COUNT, TOPIC, URL, convert_messages

connection = psycopg.connect(URL, autocommit=True)
broker = KafkaBroker(BROKERS, config=KAFKA_TUNING, logger=None, serializer=None)
finished, read_count = asyncio.Event(), 0


async def skip_decoding(message):
    return None


@broker.subscriber(
    TOPIC, group_id=GROUP, auto_offset_reset="earliest", batch=True, max_records=2000, decoder=skip_decoding
)
async def handle(body, message=Context()):  # noqa: B008
    global read_count
    apply_batch(connection, convert_messages(message.raw_message))
    if (read_count := read_count + len(message.raw_message)) >= RECORD_COUNT:
        finished.set()


async def main():
    await broker.start()
    await finished.wait()
    await broker.stop()


asyncio.run(main())
