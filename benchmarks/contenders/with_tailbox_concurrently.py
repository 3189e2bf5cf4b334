"""tailbox with async or threaded handlers that wait for another service. Arguments: style and concurrency."""

import asyncio
import os
import sys
import time

import tailbox
from benchmarks.contenders.common import GROUP, READ, RECORD_COUNT, TOPIC, WAIT_SECONDS, WORK, WRITE, Order

SLOW_CALL_INTERVAL = int(os.environ.get("SLOW_CALL_INTERVAL", "0"))

style, concurrency = sys.argv[1], int(sys.argv[2])
options = {"effect_workers" if WORK == "effect" else "concurrency": concurrency}
consumer = tailbox.Consumer(GROUP, topics=[TOPIC], **options)


def get_wait_seconds(order: Order) -> float:
    return 1 if SLOW_CALL_INTERVAL and order.n % SLOW_CALL_INTERVAL == 0 else WAIT_SECONDS


async def handle_insert_async(event: tailbox.Event[Order], tx: tailbox.AsyncTx) -> None:
    if WAIT_SECONDS:
        await asyncio.sleep(get_wait_seconds(event.payload))
    tx.insert("orders", n=event.payload.n, aggregate=event.aggregate_id, amount=event.payload.amount)


def handle_insert_threads(event: tailbox.Event[Order], tx: tailbox.Tx) -> None:
    time.sleep(get_wait_seconds(event.payload))
    tx.insert("orders", n=event.payload.n, aggregate=event.aggregate_id, amount=event.payload.amount)


async def handle_read_write_async(event: tailbox.Event[Order], tx: tailbox.AsyncTx) -> None:
    row = await (await tx.execute(READ, (event.aggregate_id,))).fetchone()
    await asyncio.sleep(WAIT_SECONDS)
    tx.defer(WRITE, (event.aggregate_id, event.payload.amount + (row[0] if row else 0)))


def handle_read_write_threads(event: tailbox.Event[Order], tx: tailbox.Tx) -> None:
    row = tx.execute(READ, (event.aggregate_id,)).fetchone()
    if WAIT_SECONDS:
        time.sleep(WAIT_SECONDS)
    tx.defer(WRITE, (event.aggregate_id, event.payload.amount + (row[0] if row else 0)))


def handle_effect_async(event: tailbox.Event[Order], tx: tailbox.Tx) -> None:
    tx.effect(event, "charge", event.payload.amount)


async def charge(call: tailbox.Call) -> None:
    await asyncio.sleep(WAIT_SECONDS)


if WORK == "effect":
    consumer.effect("charge", idempotent=True)(charge)
consumer.on("Ordered")(globals()[f"handle_{WORK}_{style}"])
consumer.run(until_idle=bool(RECORD_COUNT))
