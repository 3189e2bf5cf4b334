"""Pausing, resuming, restarting and unregistering a registered connector."""

import msgspec

from tailbox.errors import GapError, SetupError
from tailbox.settings import CONNECT, Settings
from tailbox.storage import publisher_state
from tailbox.storage.outbox import find_published_watermark, read_outbox
from tailbox_cli.connector import slots
from tailbox_cli.connector.rest_client import Connect, Connector
from tailbox_cli.connector.session import PublisherSession, open_session
from tailbox_cli.diagnostics.fixes import format_fix


class Removal(msgspec.Struct):
    had_connector_or_slot: bool
    undelivered_count: int


def require_managed_connector(session: PublisherSession, command: str) -> tuple[Connect, Connector]:
    """Raise SetupError unless tailbox manages a connector for this outbox. `command` selects an operator's fix."""
    if session.publisher.operator_owned:
        fix = format_fix(session.publisher, command)
        raise SetupError(f"An operator owns this connector and would undo that; {fix}.")
    session.settings.require(CONNECT)
    if not session.connect or not session.connector or session.publisher.mode != "connector":
        raise SetupError(f"This outbox has no connector named {session.settings.name}. Run `tailbox register`.")
    session.require_own_connector()
    return session.connect, session.connector


def pause_connector(settings: Settings, timeout_seconds: float = 180) -> None:
    with open_session(settings) as session:
        require_managed_connector(session, "pause")
        # Stopped, not paused: a paused task keeps the slot open and fills its queue.
        session.stop_connector(timeout_seconds)


def resume_connector(settings: Settings, timeout_seconds: float = 180, *, restart: bool = False) -> None:
    """Start the connector if it is stopped or has failed, and wait until it streams. `restart` restarts it anyway."""
    with open_session(settings) as session:
        connect, connector = require_managed_connector(session, "restart" if restart else "resume")
        session.require_no_gap()
        if session.publisher.pending_step:
            raise GapError("A register or recover was interrupted. Run `tailbox recover` to finish it.")
        if connector.state in ("PAUSED", "STOPPED"):
            connect.resume()
        elif restart or connector.has_failed:
            connect.restart()
        session.wait_until_streaming(timeout_seconds)


def _require_removable(session: PublisherSession) -> None:
    publisher, slot = session.publisher, session.outbox.slot
    if publisher.mode == "relay" and publisher.has_live_lease:
        raise SetupError("A relay is publishing this outbox. Stop it first.")
    if publisher.operator_owned and session.connector:
        raise SetupError(f"An operator owns this connector, so first {format_fix(publisher, 'unregister')}.")
    if publisher.operator_owned and slot and slot.active:
        raise SetupError(f"The slot is being read, so first {format_fix(publisher, 'unregister')}.")
    if publisher.mode == "connector" and not publisher.operator_owned:
        session.settings.require(CONNECT)
    session.require_own_connector()


def unregister(session: PublisherSession) -> Removal:
    """Remove the connector, its offsets, the slot and the publication. The next publisher starts at the watermark."""
    settings, connection, connect, publisher = session.settings, session.connection, session.connect, session.publisher
    _require_removable(session)
    watermark = find_published_watermark(connection, session.outbox, has_gap=bool(session.gap))
    publisher_state.begin_unassign(connection, watermark)
    if connect and not session.connector and publisher.config:
        connect.create_stopped(publisher.config)  # deleted by hand, but its offsets are still stored
        session.connector = connect.read_connector()
    if connect and session.connector:
        session.stop_connector()
        connect.delete_offsets()
        connect.delete()
    had_slot = slots.drop_slot(settings, connection, publisher, "unregister")
    with connection.transaction():
        slots.drop_publication(connection, settings.name)
        publisher_state.unassign(connection)
    return Removal(had_slot or bool(session.connector), read_outbox(connection, settings.name).backlog.event_count)
