"""Metadata and scheduled events through the real publishers."""

from datetime import timedelta

import pytest

import tailbox
from lab.pipeline import TAILBOX
from lab.servers import wait_until
from support import fetch_value
from tailbox.codec.records import ROW_AS_RECORD, build_record
from tailbox_cli.connector.rest_client import Connect

METADATA = {"tenant": 'é😀"\\\n', "": ""}


@pytest.mark.parametrize("publisher", ["connector", "relay"])
def test_a_publisher_sends_metadata_and_releases_scheduled_events(pipeline, publisher):
    if publisher == "connector":
        pipeline.register()
    else:
        pipeline.spawn(TAILBOX, "relay")
    with pipeline.outbox.transaction():
        due = fetch_value(pipeline.outbox, "SELECT now()") + timedelta(seconds=3)
        scheduled_id, cancelled_id = (
            tailbox.emit(pipeline.outbox, "order", 1, "Due", {}, deliver_at=due, metadata=METADATA) for _ in range(2)
        )
        tailbox.emit(pipeline.outbox, "order", 1, "With", {}, metadata=METADATA)
        tailbox.emit(pipeline.outbox, "order", 1, "Without", {})
        tailbox.cancel_event(pipeline.outbox, cancelled_id)
    pipeline.wait_for_records(3)
    rows = pipeline.outbox.execute(f"SELECT {ROW_AS_RECORD} FROM tailbox.outbox o ORDER BY seq")
    assert [message.headers() for message in pipeline.read_records()] == [build_record("", row).headers for row in rows]
    assert fetch_value(pipeline.outbox, "SELECT created_at FROM tailbox.outbox WHERE id = %s", scheduled_id) >= due


def test_metadata_is_refused_while_the_connector_has_the_config_of_version_0_1(pipeline):
    def emit_with_metadata():
        with pipeline.outbox.transaction():
            return tailbox.emit(pipeline.outbox, "order", 1, "With", {}, metadata={"a": "b"})

    pipeline.register()
    connect = Connect(pipeline.settings)
    connect.put_config(
        {
            name: value.removesuffix(" AS with_metadata").removesuffix(",metadata:header:metadata")
            for name, value in connect.read_connector().config.items()
        }
    )
    wait_until(lambda: fetch_value(pipeline.outbox, "SELECT drops_metadata FROM tailbox.publisher"))
    with pytest.raises(tailbox.SetupError, match="tailbox register"):
        emit_with_metadata()
    pipeline.emit(1, 0)
    pipeline.wait_for_records(1)
    pipeline.register()
    emit_with_metadata()
    wait_until(lambda: dict(pipeline.read_records()[-1].headers()).get("metadata") == b'{"a": "b"}')
