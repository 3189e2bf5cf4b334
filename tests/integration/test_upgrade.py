"""Work that release 0.1.0 left unfinished is finished after the upgrade."""

import pytest

import released
import tailbox
from support import fetch_column, get_problems, insert_applied_row


@pytest.mark.parametrize("publisher", ["connector", "relay"])
def test_an_upgraded_pipeline_finishes_the_work(pipeline, publisher):
    pipeline.values["TAILBOX_PARTITIONS"] = "1"
    outbox = pipeline.outbox
    released.install_schema(outbox, {"connector": "tailbox_connector"})
    released.install_schema(pipeline.sink, {})
    released.store_request_key(outbox)
    if publisher == "connector":
        released.start_connector(pipeline)
    aggregates = ["a", "bad", "bad", "b", "c", "a", "bad"]
    events = [released.emit_event(outbox, aggregate, n) for n, aggregate in enumerate(aggregates[:5])]
    events.append(released.emit_event(outbox, "a", 99, "Unhandled"))
    events += [released.emit_event(outbox, aggregate, n) for n, aggregate in enumerate(aggregates[5:], 5)]  # unread
    if publisher == "relay":
        released.produce_records(pipeline, events)
        released.store_relay_cursor(pipeline)
    pipeline.wait_for_records(len(events))
    released.produce_records(pipeline, events[:1])  # redelivered
    old_consumer = released.ReleasedConsumer(pipeline)
    old_consumer.apply(events[0], "confirmed")
    old_consumer.park(events[1], "ValueError: boom\n  in apply (/app/steps.py:6)")
    old_consumer.park(events[2])
    unconfirmed_keys = {old_consumer.apply(events[3], "pending"), old_consumer.apply(events[4], "sent")}
    old_consumer.ignore(events[5])
    released.emit_event(outbox, "b", 7)  # unpublished under the relay
    pipeline.emit("bad", 8)  # by today's library, before the migration

    pipeline.run_cli("migrate")

    released.emit_event(outbox, "a", 9)  # by a producer that still has the old library
    pipeline.emit("b", 10)
    if publisher == "relay":
        assert pipeline.relay_once() == 4
    pipeline.wait_for_records(len(events) + 5)
    consumer, calls = tailbox.Consumer("steps", aggregates=["order"], versions="skip_stale"), []
    consumer.on("Step")(insert_applied_row)
    consumer.effect("call", idempotent=True)(lambda call: calls.append(call.key))
    consumer.run(until_idle=True, settings=pipeline.settings)
    assert pipeline.fetch_applied("bad") == [] and len(pipeline.fetch_parked()) == 4
    pipeline.run_cli("parked", "retry", "--all")
    consumer.run(until_idle=True, settings=pipeline.settings)

    pipeline.assert_once_and_in_order(11)
    assert sorted(calls) == sorted(unconfirmed_keys)
    assert fetch_column(pipeline.sink, "SELECT DISTINCT state FROM tailbox.effects") == ["confirmed"]
    with outbox.transaction():
        assert (
            tailbox.once(outbox, released.REQUEST_KEY, released.REQUEST, lambda: pytest.fail("ran again"))
            == released.REPLY
        )
    audit = pipeline.run_cli_json("audit", expect=0)["consumers"][0]["counts"]
    assert (audit["applied"], audit["ignored"], audit["missing"]) == (11, 1, 0)
    if publisher == "connector":
        problems = get_problems(pipeline.run_cli_json("health"))
        assert [key for key in problems if key[0] != "consumer"] == [("connector", "metadata")]
        pipeline.run_cli("register")
        pipeline.emit("a", 11)
        pipeline.wait_for_records(len(events) + 6)
