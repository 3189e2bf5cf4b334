"""The consumer. Up to 64 orders wait for their quotes at once, and each order's events stay in order."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from decimal import Decimal

import pydantic

import tailbox
from shop.database import Shipment


class OrderPlaced(pydantic.BaseModel):
    weight_kg: Decimal = pydantic.Field(gt=0)


class Carrier:
    """Stands for the client of another service."""

    async def get_quote(self, weight_kg: Decimal) -> Decimal:
        if weight_kg > 30:
            raise tailbox.Reject(f"the carrier takes at most 30 kg, got {weight_kg}")
        return 5 + weight_kg * Decimal("0.80")


@asynccontextmanager
async def open_carrier() -> AsyncIterator[Carrier]:
    yield Carrier()


consumer = tailbox.Consumer("shipping", aggregates=["order"], orm="sqlalchemy", concurrency=64, lifespan=open_carrier)


@consumer.on("OrderPlaced")
async def book_shipment(event: tailbox.Event[OrderPlaced], tx: tailbox.AsyncTx) -> None:
    # Wait first and write afterwards: a handler has the transaction to itself from its first statement on.
    price = await tx.state.get_quote(event.payload.weight_kg)
    tx.session.add(Shipment(order_id=int(event.aggregate_id), price=price))
    tailbox.emit(tx, "shipment", event.aggregate_id, "ShipmentBooked", {"price": price})
