"""Handing an outbox to the connector: create the slot, resend the commits from before it, start the stream."""

from contextlib import ExitStack

from tailbox.clients.kafka import Brokers
from tailbox.errors import SetupError
from tailbox.relay.kafka_publisher import KafkaPublisher
from tailbox.relay.poller import OutboxPoller
from tailbox.storage import publisher_state
from tailbox.storage.outbox import get_last_stamp
from tailbox.storage.publisher_state import read_publisher
from tailbox.storage.slots import read_slot
from tailbox_cli.connector import slots
from tailbox_cli.connector.resend_headers import open_resend_headers
from tailbox_cli.connector.session import ProgressCallback, PublisherSession

_PROGRESS_INTERVAL_EVENTS = 250_000


def begin_handover(session: PublisherSession, *, resend_all: bool) -> None:
    name, topic_prefix = session.settings.name, session.settings.topic_prefix
    if not publisher_state.begin_connector_setup(session.connection, name, topic_prefix, resend_all=resend_all):
        raise SetupError("A relay is publishing this outbox, and the two never run at once. Stop the relay first.")


def _recreate_slot(session: PublisherSession) -> None:
    connection = session.connection
    slots.drop_slot(session.settings, connection, session.publisher, "stop")
    publisher_state.begin_slot_creation(connection, get_last_stamp(connection))
    slots.recreate_publication(connection, session.settings.name)
    start_lsn = slots.create_slot(session.settings, connection)
    publisher_state.record_slot_created(connection, start_lsn, get_last_stamp(connection))


def _resend_events(session: PublisherSession, report_progress: ProgressCallback) -> int:
    """Send the commits that precede the slot. The two overlap, and consumers drop the duplicates."""
    connection, settings, sent_count = session.connection, session.settings, 0
    watermark = read_publisher(connection).published_stamp
    if get_last_stamp(connection) > watermark:
        with ExitStack() as stack:
            headers = None
            if not watermark:  # a resend from a watermark continues the stream in order
                headers = stack.enter_context(open_resend_headers(connection, Brokers(settings), settings.topic_prefix))
            poller = OutboxPoller(KafkaPublisher(settings, headers.build_value if headers else None), "connector")
            poller.acquire_lease(connection, force=True)
            while poller.cursor.published_snapshot is None:
                previous_count = sent_count
                sent_count += poller.publish_page() or 0
                if sent_count // _PROGRESS_INTERVAL_EVENTS > previous_count // _PROGRESS_INTERVAL_EVENTS:
                    report_progress(f"Sent {sent_count:,} events")
            poller.release_lease()
    publisher_state.record_resend_finished(connection)
    return sent_count


def finish_handover(session: PublisherSession, config: dict[str, str], report_progress: ProgressCallback) -> int:
    """Run the pending steps, and return the number of events resent. A command that was killed can run it again."""
    connection, connect, resent_count = session.connection, session.connect, 0
    publisher = read_publisher(connection)
    managed_connect = None if publisher.operator_owned else connect
    if managed_connect:
        session.stop_connector()
    slot = read_slot(connection, session.settings.name)
    is_slot_intact = slot and slot.wal_status != "lost" and slot.confirmed_lsn == publisher.slot_start_lsn
    if publisher.pending_step == "slot" or not is_slot_intact:
        _recreate_slot(session)
    if read_publisher(connection).pending_step == "resend":
        resent_count = _resend_events(session, report_progress)
    if managed_connect:
        if session.connector:
            managed_connect.put_config(config)
        else:
            managed_connect.create_stopped(config)
        session.wait_until_stopped()
        # An offset left by an earlier connector of this name could make it skip events.
        managed_connect.delete_offsets()
    elif connect and session.connector and session.connector.state == "STOPPED":
        connect.delete_offsets()
    publisher_state.record_connector_started(connection, config if managed_connect else None)
    if managed_connect:
        managed_connect.resume()
    return resent_count
