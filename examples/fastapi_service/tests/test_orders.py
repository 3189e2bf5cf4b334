"""These need only PostgreSQL: set TAILBOX_TEST_DATABASE_URL."""

import pytest
from shop.events import consumer

import tailbox


async def test_an_order_gets_a_shipment(client, tailbox_harness):
    order_id = (await client.post("/orders", json={"weight_kg": "2"})).json()["id"]
    assert (await client.get(f"/orders/{order_id}/shipment")).status_code == 404

    await tailbox_harness.adeliver(consumer)

    assert (await client.get(f"/orders/{order_id}/shipment")).json() == {"price": "6.60"}


async def test_the_follow_up_event_names_its_request_and_its_cause(client, tailbox_harness):
    await client.post("/orders", json={"weight_kg": "2"}, headers={"X-Request-Id": "request-1"})
    await tailbox_harness.adeliver(consumer)

    placed, booked = tailbox_harness.assert_emitted("OrderPlaced"), tailbox_harness.assert_emitted("ShipmentBooked")
    assert booked.metadata == {"correlation_id": "request-1", "causation_id": str(placed.id)}


async def test_a_parcel_that_is_too_heavy_is_rejected(client, tailbox_harness):
    await client.post("/orders", json={"weight_kg": "31"})
    with pytest.raises(tailbox.Reject):
        await tailbox_harness.adeliver(consumer)
    assert tailbox_harness.emitted("ShipmentBooked") == []


async def test_an_invalid_order_emits_nothing(client, tailbox_harness):
    assert (await client.post("/orders", json={"weight_kg": "0"})).status_code == 422
    assert tailbox_harness.emitted() == []
