"""Snapshots of a healthy pipeline. A test passes only the fields that it changes."""

from copy import replace

from tailbox.storage.outbox import Backlog, Outbox
from tailbox.storage.publisher_state import Publisher
from tailbox.storage.slots import Slot
from tailbox_cli.connector.rest_client import Connector
from tailbox_cli.diagnostics import snapshot as model

GB = 10**9


def build_struct(struct_class, **fields):
    """Required fields that are not given are None."""
    required = struct_class.__struct_fields__[: -len(struct_class.__struct_defaults__) or None]
    return struct_class(**dict.fromkeys(required) | fields)


def build_publisher(**changes):
    fields = {"mode": "connector", "attempts": 0, "failures": 0, "slot_start_lsn": 10, "config": {"a": "1"}}
    timings = {
        "heartbeat_age_seconds": 1.0,
        "seconds_since_confirm": 1.0,
        "wal_bytes_since_confirm": 100,
        "confirm_interval_seconds": 1.0,
    }
    return build_struct(Publisher, **fields | timings | changes)


def build_slot(**changes):
    fields = {
        "name": "tailbox",
        "database": "shop",
        "is_in_current_database": True,
        "active": True,
        "wal_status": "reserved",
    }
    sizes = {"confirmed_lsn": 100, "retained_bytes": 1000, "lag_bytes": 10, "safe_wal_bytes": 10 * GB}
    return build_struct(Slot, **fields | sizes | changes)


def build_outbox(*, publisher=(), slot=(), other_slots=(), **changes):
    """`publisher` and `slot` are changes to those parts. `slot=None` leaves it out."""
    own_slot = None if slot is None else build_slot(**dict(slot))
    fields = {
        "publisher": build_publisher(**dict(publisher)),
        "slot": own_slot,
        "slots": [*filter(None, [own_slot]), *other_slots],
        "backlog": Backlog(),
        "synchronized_standby_slots": [],
    }
    return build_struct(Outbox, **fields | changes)


def build_connector(**changes):
    fields = {"state": "RUNNING", "task_state": "RUNNING", "config": {"a": "1"}, "offset_lsn": 100}
    return build_struct(Connector, **fields | changes)


def build_consumer(**changes):
    return replace(
        model.ConsumerSnapshot("billing", "db:5432/billing", ["outbox.event.order"], partitions=[]), **changes
    )


def build_server(settings=(), **changes):
    values = {
        "server_version_num": "180001",
        "server_encoding": "UTF8",
        "wal_level": "logical",
        "max_replication_slots": "10",
        "max_wal_senders": "10",
        "max_slot_wal_keep_size": "10240",
    }
    return replace(model.ServerConfig("shop", "owner", values | dict(settings), None, 1, 0), **changes)


def build_login(**changes):
    return replace(model.ConnectorLogin("debezium", "shop", model.Role("debezium", True, []), False), **changes)


def build_publication(**changes):
    return replace(model.Publication(["tailbox.outbox"], True, True, False), **changes)


def build_outbox_config(**changes):
    return replace(model.OutboxConfig(False, True, True, build_publication(), [], build_login()), **changes)


def build_cluster(broker_count=3, **topic_changes):
    topic = model.TopicConfig("outbox.event.order", 3, 2, 2**21, 7 * 86_400_000, "delete", False)
    return model.ClusterConfig(broker_count, [replace(topic, **topic_changes)])


def build_snapshot(**changes):
    snapshot = model.PipelineSnapshot(
        "tailbox",
        "outbox.event",
        has_connect_api=True,
        outbox=build_outbox(),
        connector=build_connector(),
        record_counts={"outbox.event.order": 5},
        consumers=[build_consumer()],
        server=build_server(),
        outbox_config=build_outbox_config(),
        debezium_version="3.7.1.Final",
        cluster=build_cluster(),
    )
    return replace(snapshot, **changes)


def get_problem_levels(report):
    return {f"{finding.stage} {finding.check}": finding.level for finding in report.problems}
