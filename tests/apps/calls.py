"""A consumer that charges through a provider, and dies at the step that DIE_AT names."""

import os

import requests

import tailbox
from apps.steps import die, first_time

PROVIDER, MODE = os.environ["PAYMENT_PROVIDER_URL"], os.environ["MODE"]
consumer = tailbox.Consumer("calls", aggregates=["order"], retry_seconds=(0.01, 0.05))


def reached(step):
    if os.environ.get("DIE_AT") == step and first_time("died"):
        die()


@consumer.on("Step")
def record_call(event, tx):
    tx.effect(event, "charge", event.payload)
    reached("handler")
    tx.on_commit(lambda: reached("pending"))


def was_charged(call):
    return call.key in requests.get(f"{PROVIDER}/charges").json()


@consumer.effect("charge", idempotent=MODE == "keys", reconcile=was_charged if MODE == "reconcile" else None)
def charge(call):
    reached("before_call")
    body = {"order": call.aggregate_id, **call.payload}
    requests.post(f"{PROVIDER}/charges", json=body, headers={"Idempotency-Key": call.key}).raise_for_status()
    reached("after_call")
