"""The state machine of tailbox.publisher, and the gap that a sequence set back leaves."""

import pytest

import tailbox
from support import fetch_column, fetch_value
from tailbox.storage import outbox, publisher_state
from tailbox.storage.publisher_state import read_publisher
from tailbox_cli.connector import registration


def advance_to_connector(connection):
    assert publisher_state.begin_connector_setup(connection, "name", "prefix", resend_all=False)
    publisher_state.begin_slot_creation(connection, 0)
    publisher_state.record_slot_created(connection, 1, 0)
    publisher_state.record_resend_finished(connection)
    publisher_state.record_connector_started(connection, {})


def test_the_setup_steps_lead_to_the_connector_state(pipeline):
    advance_to_connector(pipeline.outbox)
    publisher = read_publisher(pipeline.outbox)
    assert (publisher.mode, publisher.pending_step, publisher.slot_start_lsn) == ("connector", None, 1)


def test_a_transition_from_the_wrong_state_is_refused(pipeline):
    with pytest.raises(tailbox.TailboxError, match="expected state resend"):
        publisher_state.record_resend_finished(pipeline.outbox)


def test_the_relay_cannot_take_an_outbox_from_the_connector(pipeline):
    advance_to_connector(pipeline.outbox)
    publisher_state.assign_relay(pipeline.outbox, "name", "prefix")
    assert publisher_state.acquire_lease(pipeline.outbox, "relay", "holder", 60, force=True) is None


def test_the_connector_cannot_take_an_outbox_from_a_relay_with_a_lease(pipeline):
    publisher_state.assign_relay(pipeline.outbox, "name", "prefix")
    publisher_state.acquire_lease(pipeline.outbox, "relay", "holder", 60)
    assert not publisher_state.begin_connector_setup(pipeline.outbox, "name", "prefix", resend_all=False)


@pytest.mark.parametrize(("new_prefix", "expected_watermark"), [("prefix", 2), ("other", 0)])
def test_the_watermark_is_kept_only_for_the_same_topic_prefix(pipeline, new_prefix, expected_watermark):
    publisher_state.assign_relay(pipeline.outbox, "name", "prefix")
    publisher_state.begin_unassign(pipeline.outbox, 2)
    publisher_state.unassign(pipeline.outbox)
    publisher_state.assign_relay(pipeline.outbox, "name", new_prefix)
    assert read_publisher(pipeline.outbox).published_stamp == expected_watermark


@pytest.mark.parametrize("is_pruned", [False, True])
@pytest.mark.parametrize("new_event_count", [0, 3, 30], ids=["at once", "below the watermark", "past the watermark"])
def test_a_sequence_that_was_set_back_is_a_gap_until_recover_renumbers_the_commits(
    pipeline, new_event_count, is_pruned
):
    connection = pipeline.outbox
    publisher_state.assign_relay(connection, pipeline.name, pipeline.settings.topic_prefix)
    for n in range(10):
        pipeline.emit("a", n)
    watermark = outbox.get_last_stamp(connection)
    publisher_state.record_prune(connection, watermark, None)
    if is_pruned:
        connection.execute("TRUNCATE tailbox.outbox, tailbox.commits")
    assert outbox.read_gap(connection) is None

    connection.execute(
        "SELECT setval('tailbox.outbox_seq', 1)"
    )  # an offset at which new stamps collide with no old one
    for n in range(10, 10 + new_event_count):
        pipeline.emit("a", n)
    assert outbox.read_outbox(connection, pipeline.name).has_sequence_gap

    pipeline.values.pop("TAILBOX_CONNECT_URL", None)
    assert registration.recover(pipeline.settings, registration.Options()).outcome == "sequence_repaired"
    pipeline.emit("a", 10 + new_event_count)
    unpublished = f"""
        SELECT (payload ->> 'n')::int FROM tailbox.commits c JOIN tailbox.outbox o ON {outbox.ROWS_OF_COMMIT}
        WHERE stamp > %s ORDER BY stamp, seq
    """
    assert fetch_column(connection, unpublished, watermark) == list(range(10, 11 + new_event_count))
    assert fetch_value(connection, "SELECT tailbox.gap()") is None
