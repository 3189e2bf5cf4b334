"""Registering the connector, and recovering the publisher from a gap."""

from collections.abc import Mapping, Sequence
from typing import Literal

import msgspec

from tailbox.errors import SetupError, TailboxError
from tailbox.settings import CONNECT, Settings
from tailbox.storage import outbox, publisher_state
from tailbox_cli.connector import config as connector_config
from tailbox_cli.connector.handover import begin_handover, finish_handover
from tailbox_cli.connector.rest_client import Connect
from tailbox_cli.connector.session import ProgressCallback, PublisherSession, ignore_progress, open_session
from tailbox_cli.diagnostics.checks.doctor import check_setup
from tailbox_cli.diagnostics.collectors.pipeline import SnapshotCollector
from tailbox_cli.diagnostics.fixes import format_fix
from tailbox_cli.maintenance.retention import get_retention_seconds


class Options(msgspec.Struct, kw_only=True):
    dry_run: bool = False
    database_only: bool = False
    move: bool = False
    timeout_seconds: float = 180.0
    overrides: Mapping[str, str] = {}  # added to those of earlier calls
    removed_overrides: Sequence[str] = ()


class Registration(msgspec.Struct):
    """What `register` did, or with `dry_run` would do."""

    creates_slot: bool
    config_diff: list[str]
    resent_count: int = 0


class Recovery(msgspec.Struct, kw_only=True):
    """What `recover` did, or with `dry_run` would do."""

    outcome: Literal["no_connector", "no_gap", "sequence_repaired", "slot_recreated"]
    gap: str | None = None
    event_count: int = 0  # resent, or with `dry_run` retained
    operator_fix: str | None = None  # how to start a connector that an operator owns


def _require_valid_setup(session: PublisherSession, report_progress: ProgressCallback) -> None:
    """Run the checks of `doctor`, except for what this command is about to fix."""
    settings = session.settings
    ignored_checks = ("drift", "gap") if session.publisher.pending_step else ("drift",)
    report = check_setup(SnapshotCollector(settings).collect_setup(), get_retention_seconds(settings), for_relay=False)
    errors = []
    for finding in report.findings:
        if finding.level == "ok" or finding.check in ignored_checks:
            continue
        # Kafka may be unreachable from this machine. It is needed only if there are rows to resend.
        if finding.level == "warning" or (finding.level, finding.stage) == ("unknown", "topic"):
            report_progress(f"Warning: {finding.summary}")
        else:
            errors.append(finding.summary)
    if errors:
        raise SetupError("\n".join(errors))


def _require_valid_config(connect: Connect, config: dict[str, str]) -> None:
    if errors := connect.validate_config(config):
        listing = "; ".join(f"{key}: {error}" for key, error in errors.items())
        raise SetupError(
            f"Connect refuses the config. {listing}\nThe workers must reach the database, and resolve its password "
            f"from {config['database.password']}; {connector_config.PASSWORD_REFERENCE} names another source."
        )


def register(settings: Settings, options: Options, report_progress: ProgressCallback = ignore_progress) -> Registration:
    """Create or update the publication, the slot and the connector, and wait until it streams."""
    connector_config.build_config(settings, options.overrides)  # refuses bad input before any connection
    if options.database_only:
        settings = Settings({name: value for name, value in settings.values.items() if name != CONNECT})
    with open_session(settings, use_connect=not options.database_only) as session:
        connect, connector, publisher = session.connect, session.connector, session.publisher
        stored_overrides = connector_config.get_stored_overrides(publisher)
        overrides = connector_config.merge_overrides(stored_overrides, options.overrides, options.removed_overrides)
        config = connector_config.build_config(settings, overrides)
        diff = connector_config.format_diff(connector.config if connector else {}, config) if connect else []
        session.require_own_connector(move=options.move)
        session.require_no_gap()
        if publisher.operator_owned and connector:
            message = f"An operator owns this connector, so {format_fix(publisher, 'register')}."
            raise SetupError("\n".join([message, *diff]))
        if connect:
            connect.require_supported_version()
        _require_valid_setup(session, report_progress)
        if connect and diff:
            _require_valid_config(connect, config)
            report_progress("\n".join(diff) if connector or options.dry_run else f"Creating connector {settings.name}")
        result = Registration(publisher.mode != "connector" or publisher.pending_step is not None, diff)
        if options.dry_run:
            return result
        if publisher.mode != "connector":
            begin_handover(session, resend_all=False)
        publisher_state.record_registration(session.connection, overrides, operator_owned=options.database_only)
        if result.creates_slot:
            result.resent_count = finish_handover(session, config, report_progress)
        elif connect:
            _update_connector(session, connect, config, has_changed=bool(diff))
        if connect:
            session.wait_until_streaming(options.timeout_seconds)
    return result


def _update_connector(
    session: PublisherSession, connect: Connect, config: dict[str, str], *, has_changed: bool
) -> None:
    connector = session.connector
    is_paused = connector is not None and connector.state in ("PAUSED", "STOPPED")
    if has_changed:
        # Stopped first, so that no task has the old config once the new one is recorded.
        session.stop_connector()
        connect.put_config(config)
    publisher_state.record_config(session.connection, config)
    if connector and is_paused:
        raise TailboxError(f"The config is applied, but the connector is {connector.state}. Run `tailbox resume`.")
    if has_changed:
        connect.resume()
    elif connector and connector.has_failed:
        connect.restart(only_failed=True)


def recover(
    settings: Settings, options: Options, report_progress: ProgressCallback = ignore_progress, *, force: bool = False
) -> Recovery:
    """Repair the publisher's gap. With `force`, recreate the connector's slot even if none was found."""
    with open_session(settings) as session:
        connection, publisher, slot = session.connection, session.publisher, session.outbox.slot
        has_sequence_gap = session.outbox.has_sequence_gap or outbox.has_commit_below_watermark(connection)
        has_foreign_slot = slot is not None and slot.is_in_current_database and publisher.mode != "connector"
        if publisher.mode != "connector" and not has_foreign_slot:
            if has_sequence_gap and not options.dry_run:
                outbox.repair_sequence(connection)
            return Recovery(outcome="sequence_repaired" if has_sequence_gap else "no_connector", gap=session.gap)
        if not (session.gap or has_sequence_gap or publisher.pending_step or has_foreign_slot or force):
            return Recovery(outcome="no_gap")
        if not publisher.operator_owned:
            Connect(settings).require_supported_version()
        session.require_own_connector(move=options.move)
        config = publisher.config or connector_config.build_config(settings, publisher.config_overrides or {})
        config |= connector_config.build_connection_keys(settings)
        result = Recovery(outcome="slot_recreated", gap=session.gap)
        if options.dry_run:
            result.event_count = outbox.count_retained_events(connection)
            return result
        if has_sequence_gap:
            outbox.repair_sequence(connection)
        if publisher.pending_step is None or has_sequence_gap:
            begin_handover(session, resend_all=True)
        result.event_count = finish_handover(session, config, report_progress)
        if publisher.operator_owned:
            result.operator_fix = format_fix(publisher, "resume")
        else:
            session.wait_until_streaming(options.timeout_seconds)
    return result
