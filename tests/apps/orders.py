"""A consumer with three ways to fail, and an effect, for the tests of triage."""

import tailbox

consumer = tailbox.Consumer("orders", aggregates=["order"], max_attempts=1)


@consumer.on("OrderPlaced")
def place_order(event, tx):
    if "address" in event.payload:
        try:
            int(event.payload["address"])
        except ValueError as error:
            raise tailbox.Reject(f"no such address: {event.payload['address']}") from error
    tx.insert("applied", aggregate=event.aggregate_id, n=event.payload["n"])


@consumer.on("OrderPaid")
def pay(event, tx):
    tx.effect(event, "refund", {"cents": event.payload["cents"]})
    tailbox.emit(tx, "invoice", event.aggregate_id, "InvoiceIssued", {})


@consumer.effect("refund")
def refund(call):
    raise TimeoutError("the provider did not answer")
