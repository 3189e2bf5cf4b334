"""tailbox with its defaults, as its documentation says to write each kind of handler.

The insert, upsert and read_write handlers also run on the first release, for --baseline.
"""

import contextvars
import os
import sys
from collections import Counter

import tailbox
from benchmarks.contenders import common
from benchmarks.contenders.common import GROUP, READ, RECORD_COUNT, TOPIC, UPSERT, WORK, WRITE, Order

options = {"start": os.environ["START"]} if "START" in os.environ else {}
consumer = tailbox.Consumer(GROUP, topics=[TOPIC], versions="in_order" if WORK == "in_order" else None, **options)
Payload = common.define_pydantic_order() if WORK == "pydantic" else Order
current_key = contextvars.ContextVar("key")


def handle_insert(event: tailbox.Event[Payload], tx: tailbox.Tx) -> None:
    tx.insert("orders", n=event.payload.n, aggregate=event.aggregate_id, amount=event.payload.amount)


def handle_upsert(event: tailbox.Event[Order], tx: tailbox.Tx) -> None:
    tx.defer(UPSERT, (event.aggregate_id, event.payload.amount))


def handle_read_write(event: tailbox.Event[Order], tx: tailbox.Tx) -> None:
    row = tx.execute(READ, (event.aggregate_id,)).fetchone()
    tx.defer(WRITE, (event.aggregate_id, event.payload.amount + (row[0] if row else 0)))


def handle_set_based(events: list[tailbox.Event[Order]], tx: tailbox.Tx) -> None:
    totals: Counter[str] = Counter()
    for event in events:
        totals[event.aggregate_id] += event.payload.amount
    statement = UPSERT.replace("VALUES (%s, %s)", "SELECT * FROM unnest(%b::text[], %b::bigint[])")
    tx.execute(statement, (list(totals), list(totals.values())))


def handle_order_lines(event: tailbox.Event[Order], tx: tailbox.Tx) -> None:
    order = event.payload
    tx.insert("orders", n=order.n, aggregate=event.aggregate_id, amount=order.amount)
    for line, amount in common.split_amount(order.amount):
        tx.insert("order_lines", n=order.n, line=line, amount=amount)
    tx.defer(UPSERT, (event.aggregate_id, order.amount))


def handle_template(event: tailbox.Event[Order], tx: tailbox.Tx) -> None:
    order = event.payload
    tx.defer(t"INSERT INTO orders (n, aggregate, amount) VALUES ({order.n}, {event.aggregate_id}, {order.amount})")


def handle_follow_up(event: tailbox.Event[Order], tx: tailbox.Tx) -> None:
    tx.insert("orders", n=event.payload.n, aggregate=event.aggregate_id, amount=event.payload.amount)
    tailbox.emit(tx, "invoice", event.aggregate_id, "Due", {"amount": event.payload.amount})


def handle_effect(event: tailbox.Event[Order], tx: tailbox.Tx) -> None:
    tx.effect(event, "charge", event.payload.amount)


def handle_metadata(event: tailbox.Event[Order], tx: tailbox.Tx) -> None:
    if event.metadata["tenant"]:
        tx.insert("orders", n=event.payload.n, aggregate=event.aggregate_id, amount=event.payload.amount)


def handle_raising_poison(event: tailbox.Event[Order], tx: tailbox.Tx) -> None:
    tx.insert("orders", n=event.payload.n, aggregate=event.aggregate_id, amount=event.payload.amount)
    if event.payload.n % 1000 == 500:
        raise ValueError("poison")


def handle_sql_poison(event: tailbox.Event[Order], tx: tailbox.Tx) -> None:
    amount = None if event.payload.n % 1000 == 500 else event.payload.amount
    tx.insert("orders", n=event.payload.n, aggregate=event.aggregate_id, amount=amount)


def handle_shared_rows(event: tailbox.Event[Order], tx: tailbox.Tx) -> None:
    tx.defer(UPSERT, (str(event.payload.n % 200), event.payload.amount))


def bind_key(event, tx, call_next):
    token = current_key.set(event.aggregate_id)
    try:
        call_next(event, tx)
    finally:
        current_key.reset(token)


if WORK == "effect":
    consumer.effect("charge", idempotent=True)(lambda call: None)
if WORK == "middleware":
    consumer.middleware(bind_key)
if WORK == "tracing":
    common.start_tracing()
if "START" in os.environ:
    consumer.on_reset(lambda tx: tx.execute("TRUNCATE orders"))

style = sys.argv[1] if sys.argv[1:] else WORK
handler = globals().get(f"handle_{style}", handle_insert)
(consumer.on_batch if style == "set_based" else consumer.on)("Ordered")(handler)
consumer.run(until_idle=bool(RECORD_COUNT))
