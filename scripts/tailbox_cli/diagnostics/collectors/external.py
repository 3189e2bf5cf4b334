"""Collecting a snapshot of a Debezium connector that tailbox did not register. It needs no schema and no privilege."""

import time

from tailbox.clients import postgres
from tailbox.errors import SetupError
from tailbox.settings import CONNECT, Settings
from tailbox.storage.slots import get_wal_lsn, read_slots
from tailbox_cli.connector.rest_client import CONNECTOR_CLASS, Connect
from tailbox_cli.diagnostics.collectors.pipeline import record_errors
from tailbox_cli.diagnostics.collectors.setup import read_server_config
from tailbox_cli.diagnostics.snapshot import ExternalSlot, PipelineSnapshot
from tailbox_cli.formatting import format_unknown_name

_DEFAULT_SLOT_NAME = "debezium"
_WAL_SAMPLE_SECONDS = 2.0


def _add_connector(snapshot: PipelineSnapshot, settings: Settings) -> None:
    connect = Connect(settings, name=snapshot.name, timeout_seconds=5)
    connector = connect.read_connector()
    if connector is None:
        raise SetupError(format_unknown_name("connector", snapshot.name, connect.read_all_configs().keys()))
    # Connect also accepts the simple class name, with or without "Connector".
    if (connector_class := connector.config["connector.class"]) not in CONNECTOR_CLASS:
        raise SetupError(f"Connector {snapshot.name} is a {connector_class}, not Debezium's PostgreSQL connector.")
    snapshot.connector, snapshot.debezium_version = connector, connect.get_debezium_version()


def _add_slot(snapshot: PipelineSnapshot, settings: Settings, slot_name: str) -> None:
    with postgres.connect(settings.database) as connection:
        snapshot.server = read_server_config(connection)
        # No heartbeat stores a history here, so the WAL rate has to be measured.
        started_at, start_lsn = time.monotonic(), get_wal_lsn(connection)
        time.sleep(_WAL_SAMPLE_SECONDS)
        end_lsn, slots = get_wal_lsn(connection), read_slots(connection)
    wal_rate = None if start_lsn is None or end_lsn is None else (end_lsn - start_lsn) / (time.monotonic() - started_at)
    snapshot.external_slot = ExternalSlot(slot_name, slots, wal_rate)


def collect_external(settings: Settings, connector_name: str | None, slot_name: str | None) -> PipelineSnapshot:
    """One of the names must be given. `slot_name` defaults to the one in the connector's config."""
    snapshot = PipelineSnapshot(connector_name or slot_name or "", "", has_connect_api=connector_name is not None)
    if connector_name is not None:
        if CONNECT not in settings.values:
            raise SetupError(f"--connector needs {CONNECT}. Where Connect has no REST API, pass --slot NAME instead.")
        with record_errors(snapshot, "connector"):
            _add_connector(snapshot, settings)
    if slot_name is None and snapshot.connector:
        slot_name = snapshot.connector.config.get("slot.name", _DEFAULT_SLOT_NAME)
    if slot_name is not None:
        with record_errors(snapshot, "slot"):
            _add_slot(snapshot, settings, slot_name)
    return snapshot
