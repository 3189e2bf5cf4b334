"""A consumer with every kind of payload type, for the contract tests. Its handlers must never run."""

from decimal import Decimal
from typing import Literal

import msgspec
import pydantic

import tailbox

print("imported")


class Line(msgspec.Struct):
    price: Decimal
    size: tuple[int, int] = (1, 1)


class Placed(msgspec.Struct):
    lines: list[Line]


class Card(pydantic.BaseModel):
    kind: Literal["card"]
    last_digits: int


class Cash(pydantic.BaseModel):
    kind: Literal["cash"]


class Paid(pydantic.BaseModel):
    method: Card | Cash = pydantic.Field(discriminator="kind")


consumer = tailbox.Consumer("billing", aggregates=["order", "invoise"])


@consumer.on("OrderPlaced")
def on_placed(event: tailbox.Event[Placed], tx):
    raise SystemExit


@consumer.on_batch("OrderPaid", schema_version=2)
def on_paid(events: list[tailbox.Event[Paid]], tx):
    raise SystemExit


@consumer.on("OrderCanceled")
def on_cancelled(event, tx):
    raise SystemExit


VALID_ORDER = {"lines": [{"price": "1.50"}]}


def emit_traffic(pipeline):
    """Emit 1,000 valid orders, and one event for each kind of problem. Returns the id of the one that fails."""
    events = [
        tailbox.NewEvent("order", 1, "OrderPaid", {"method": {"kind": "card"}}, schema_version=2),
        tailbox.NewEvent("order", 1, "OrderPaid", {}),
        tailbox.NewEvent("order", 1, "OrderCancelled", {}),
        tailbox.NewEvent("invoice", 1, "InvoiceSent", {}),
        *(tailbox.NewEvent("order", n, "OrderPlaced", VALID_ORDER) for n in range(1000)),
    ]
    with pipeline.outbox.transaction():
        return tailbox.emit_many(pipeline.outbox, events)[0]
