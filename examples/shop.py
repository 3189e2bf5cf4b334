"""The demo's two services: a checkout that places orders, and a fulfilment consumer with its own database."""

from decimal import Decimal
from uuid import UUID, uuid7

import msgspec
import psycopg

import tailbox

CHECKOUT_TABLES = (
    "CREATE TABLE IF NOT EXISTS demo_orders (id uuid PRIMARY KEY, run text NOT NULL, total numeric NOT NULL)"
)
# No unique key, so that an event applied twice would show as two rows.
FULFILMENT_TABLES = """
    CREATE TABLE IF NOT EXISTS demo_shipments (
        order_id uuid NOT NULL, run text NOT NULL, total numeric NOT NULL,
        ordered_at timestamptz NOT NULL, shipped_at timestamptz NOT NULL DEFAULT clock_timestamp()
    )
"""


class OrderPlaced(msgspec.Struct):
    run: str
    total: Decimal


def place_order(conn: psycopg.Connection, run: str, total: Decimal) -> UUID:
    order_id = uuid7()
    with conn.transaction():
        conn.execute("INSERT INTO demo_orders VALUES (%s, %s, %s)", (order_id, run, total))
        tailbox.emit(conn, "demo_order", order_id, "OrderPlaced", OrderPlaced(run, total))
    return order_id


fulfilment = tailbox.Consumer("demo_fulfilment", aggregates=["demo_order"])


@fulfilment.on("OrderPlaced")
def ship(event: tailbox.Event[OrderPlaced], tx: tailbox.Tx) -> None:
    order = event.payload
    tx.insert(
        "demo_shipments", order_id=event.aggregate_id, run=order.run, total=order.total, ordered_at=event.created_at
    )
