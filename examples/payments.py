"""An effect outside the database: charge a card once the order's handler has committed."""

import os
from decimal import Decimal

import msgspec
import requests

import tailbox

PROVIDER = os.environ.get("PAYMENT_PROVIDER_URL", "http://127.0.0.1:8400")


class Charge(msgspec.Struct):
    amount: Decimal


consumer = tailbox.Consumer("payments", aggregates=["order"])


@consumer.on("OrderPlaced")
def order_placed(event: tailbox.Event, tx: tailbox.Tx) -> None:
    tx.effect(event, "charge", Charge(Decimal(event.payload["total"])))


@consumer.effect("charge", idempotent=True)
def charge(call: tailbox.Call[Charge]) -> None:
    body = {"order": call.aggregate_id, "amount": str(call.payload.amount)}
    response = requests.post(f"{PROVIDER}/charges", json=body, headers={"Idempotency-Key": call.key}, timeout=20)
    if response.status_code == 402:
        raise tailbox.Reject("the card was declined")
    response.raise_for_status()
