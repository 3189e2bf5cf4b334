"""Async peers with 256 handlers in flight. After its wait, each claims and inserts in one statement on asyncpg."""

import asyncio
import sys
import threading
from collections import deque

import asyncpg
from faststream import Context
from faststream.confluent import KafkaBroker

from benchmarks.contenders import common
from benchmarks.contenders.common import GROUP, ID_INDEX, RECORD_COUNT, URL, WAIT_SECONDS, decode_order

CONCURRENCY = 256
POOL_SIZE = 32
CLAIM_AND_INSERT = """
    WITH claim AS (INSERT INTO inbox VALUES ($1, $2) ON CONFLICT DO NOTHING RETURNING 1)
    INSERT INTO orders SELECT $3, $4, $5 FROM claim
"""


class Handler:
    """A plain queue of connections, because asyncpg's pool spends a round trip on each release."""

    def __init__(self):
        self._connections = asyncio.Queue()
        self._handled_count = 0
        self.finished = asyncio.Event()

    async def connect(self):
        for _ in range(POOL_SIZE):
            self._connections.put_nowait(await asyncpg.connect(URL))

    async def handle_record(self, headers, key, value):
        order = decode_order(value)
        await asyncio.sleep(WAIT_SECONDS)
        connection = await self._connections.get()
        await connection.execute(CLAIM_AND_INSERT, GROUP, headers[ID_INDEX][1].decode(), order.n, key, order.amount)
        self._connections.put_nowait(connection)
        self._handled_count += 1
        if self._handled_count >= RECORD_COUNT:
            self.finished.set()


async def run_key_ordered(handler):
    """A queue for each key, and a task for each queue that is not empty."""
    loop, semaphore, queues = asyncio.get_running_loop(), asyncio.Semaphore(CONCURRENCY), {}

    async def drain_queue(key):
        while queues[key]:
            async with semaphore:
                await handler.handle_record(*queues[key].popleft())
        del queues[key]

    def enqueue_records(records):
        for record in records:
            if (key := record[1]) not in queues:
                queues[key] = deque()
                tasks.create_task(drain_queue(key))
            queues[key].append(record)

    def read_records():
        for records in common.read_batches(2000):
            loop.call_soon_threadsafe(enqueue_records, records)

    async with asyncio.TaskGroup() as tasks:
        (reader := threading.Thread(target=read_records)).start()
        await handler.finished.wait()
    reader.join()


async def run_faststream(handler):
    """`max_workers` does not keep a key's records in order, which favours it."""
    broker = KafkaBroker(common.BROKERS, config=common.KAFKA_TUNING, logger=None, serializer=None)

    async def skip_decoding(message):
        return None

    @broker.subscriber(
        common.TOPIC, group_id=GROUP, auto_offset_reset="earliest", max_workers=CONCURRENCY, decoder=skip_decoding
    )
    async def handle(body, message=Context()):  # noqa: B008
        await handler.handle_record(*common.convert_messages([message.raw_message])[0])

    await broker.start()
    await handler.finished.wait()
    await broker.stop()


async def main():
    handler = Handler()
    await handler.connect()
    await globals()[f"run_{sys.argv[1]}"](handler)


asyncio.run(main())
