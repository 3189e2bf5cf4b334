"""Faults of the publishers, brokers and databases. Each is in force inside its `with` block."""

import os
import shutil
import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import requests

from drill.bank import MAIN_CONSUMER
from drill.environment import DrillEnvironment, Side
from lab.brokers import lose_log_tail
from lab.servers import restart_service, wait_until
from tailbox.settings import CONNECT
from tailbox_cli.connector.rest_client import Connect

_STORED_OFFSETS = f"FROM tailbox.positions WHERE consumer = '{MAIN_CONSUMER}'"


@contextmanager
def kill_server(service: str, environment: DrillEnvironment) -> Iterator[None]:
    getattr(environment.stack, service).stop(signal.SIGKILL)
    yield
    restart_service(environment.stack, service)


@contextmanager
def kill_partition_leader(environment: DrillEnvironment) -> Iterator[None]:
    environment.cluster.kill_leader(environment.pipeline.get_topic_name("account"))
    environment.wait_for_canaries()  # two brokers are enough
    yield
    environment.cluster.start()


@contextmanager
def pause_connector(environment: DrillEnvironment) -> Iterator[None]:
    pipeline = environment.pipeline
    requests.put(f"{pipeline.values[CONNECT]}/connectors/{pipeline.name}/pause", timeout=30).raise_for_status()
    yield
    Connect(pipeline.settings).resume()


@contextmanager
def stall_connector(environment: DrillEnvironment) -> Iterator[None]:
    query = "SELECT max(active_pid) FROM pg_replication_slots WHERE slot_type = 'logical'"
    wal_sender_pid = wait_until(lambda: environment.fetch_value("source", query))
    os.kill(wal_sender_pid, signal.SIGSTOP)
    try:
        yield
    finally:
        with suppress(ProcessLookupError):
            os.kill(wal_sender_pid, signal.SIGCONT)


@contextmanager
def signal_relays(signal_number: int, environment: DrillEnvironment) -> Iterator[None]:
    with environment.supervisor.suspend_restarts_temporarily("relay") as relays:
        for relay in relays:
            relay.send_signal(signal_number)
        yield
        for relay in relays:
            relay.send_signal(signal.SIGCONT)


@contextmanager
def freeze_lease_holder(environment: DrillEnvironment) -> Iterator[None]:
    def holds_lease(pid: int) -> bool:
        return f":{pid}:" in environment.fetch_value(
            "source", "SELECT coalesce(lease_holder, '') FROM tailbox.publisher"
        )

    (holder,) = wait_until(
        lambda: [p for p in environment.supervisor.get_live_processes("relay") if holds_lease(p.pid)]
    )
    holder.send_signal(signal.SIGSTOP)
    wait_until(lambda: not holds_lease(holder.pid))
    yield
    holder.send_signal(signal.SIGCONT)


@contextmanager
def crash_database(side: Side, environment: DrillEnvironment) -> Iterator[None]:
    getattr(environment, side).crash()
    yield
    getattr(environment, side).start()


@contextmanager
def hang_connections(side: Side, environment: DrillEnvironment) -> Iterator[None]:
    getattr(environment, f"{side}_proxy").hang()
    yield


def _sum_stored_offsets(environment: DrillEnvironment) -> int:
    return environment.fetch_value("sink", f"SELECT sum(next_offset) {_STORED_OFFSETS}")


def _require_no_missing_events(environment: DrillEnvironment) -> None:
    """A repair would otherwise hide an earlier loss, by bringing those events back too."""
    audit = wait_until(lambda: (report := environment.pipeline.run_cli_json("audit"))["status"] != "unknown" and report)
    if audit["status"] == "critical":
        raise TimeoutError(f"events were already missing: {audit['consumers']}")


@contextmanager
def _recover_stopped_consumer(environment: DrillEnvironment) -> Iterator[None]:
    """The consumers must stop by themselves. If they continue instead, the checker counts the loss."""
    exits, offset_sum = environment.supervisor.exits, _sum_stored_offsets(environment)
    exit_count = len(exits)

    def has_stopped() -> bool:
        return any(kind == "consumer" and process.returncode == 1 for kind, process in exits[exit_count:])

    wait_until(lambda: has_stopped() or _sum_stored_offsets(environment) > offset_sum + 5000, 120, interval_seconds=0.3)
    yield
    if has_stopped():
        environment.run_until_success("recover", "--consumer", MAIN_CONSUMER)


@contextmanager
def expire_unread_records(environment: DrillEnvironment) -> Iterator[None]:
    pipeline = environment.pipeline
    _require_no_missing_events(environment)
    with environment.supervisor.suspend_restarts_temporarily("consumer") as consumers:
        for consumer in consumers:
            consumer.kill()
        wait_until(lambda: pipeline.count_records("account") > _sum_stored_offsets(environment) + 200, 120)
        end_offsets = {partition: high for partition, (_, high) in enumerate(pipeline.get_watermarks("account"))}
        pipeline.expire_records(end_offsets, "account")
    with _recover_stopped_consumer(environment):
        yield


@contextmanager
def truncate_broker_log(environment: DrillEnvironment) -> Iterator[None]:
    """Each partition loses some records that the consumer has read, and all that it has not."""
    _require_no_missing_events(environment)
    with environment.connect("sink") as sink:
        end_offsets = dict(sink.execute(f"SELECT partition, next_offset - 5 {_STORED_OFFSETS}").fetchall())
    lose_log_tail(environment.pipeline, end_offsets, "account")
    with _recover_stopped_consumer(environment):
        yield


@contextmanager
def invalidate_slot(environment: DrillEnvironment) -> Iterator[None]:
    def execute(*statements: str) -> object:
        return [environment.fetch_value("source", statement) for statement in statements][-1]

    connect = Connect(environment.pipeline.settings)
    connect.stop()
    execute("ALTER SYSTEM SET max_slot_wal_keep_size = 0", "SELECT pg_reload_conf()")
    is_lost = "SELECT bool_or(wal_status = 'lost') FROM pg_replication_slots"
    wait_until(lambda: execute("SELECT pg_switch_wal()", "CHECKPOINT", is_lost), interval_seconds=0.5)
    execute("ALTER SYSTEM RESET max_slot_wal_keep_size", "SELECT pg_reload_conf()")
    connect.resume()
    yield
    environment.run_until_success("recover")


@contextmanager
def restore_consumer_database(environment: DrillEnvironment) -> Iterator[None]:
    sink = environment.sink
    backup_directory = sink.server.home / "backup"
    sink.take_base_backup(sink.port, backup_directory)
    environment.wait_for_canaries()  # so that the backup is out of date
    sink.crash()
    shutil.rmtree(sink.server.data)
    backup_directory.rename(sink.server.data)
    yield
    sink.start()


@contextmanager
def fail_over(with_slot: bool, environment: DrillEnvironment) -> Iterator[None]:
    """Replication is synchronous. Otherwise a failover loses committed business rows too, which nothing repairs."""
    primary, standby = environment.source, environment.create_database()
    standby.options = primary.options
    standby.start_as_standby(primary.port, sync_slots=with_slot)
    with environment.connect("source") as connection:
        for setting in ("synchronous_standby_names", "synchronized_standby_slots"):
            connection.execute(t"ALTER SYSTEM SET {setting:i} = {standby.name:l}")
        connection.execute("SELECT pg_reload_conf()")
        wait_until(lambda: connection.execute("SELECT FROM pg_stat_replication WHERE sync_state = 'sync'").rowcount)
        if with_slot:
            standby.wait_for_synced_slot(connection)
        # A commit that waited for the standby shows that it has all that came before.
        connection.execute("SELECT pg_logical_emit_message(true, 'drill', '')")
    primary.close()
    standby.promote()
    environment.source, environment.source_proxy.target_port = standby, standby.port
    yield
    if environment.config.publisher == "connector" and not with_slot:
        environment.run_until_success("recover")
