"""`tailbox doctor`, `health` and `monitor`."""

import sys
from contextlib import suppress

import click

from tailbox.settings import CONNECTOR_DATABASE, Settings
from tailbox_cli.commands import options
from tailbox_cli.maintenance.retention import get_retention_seconds
from tailbox_cli.terminal import json_formats, output
lazy from tailbox_cli.diagnostics.checks.doctor import check_setup
lazy from tailbox_cli.diagnostics.checks.external import check_external
lazy from tailbox_cli.diagnostics.checks.health import check_health
lazy from tailbox_cli.diagnostics.collectors.external import collect_external
lazy from tailbox_cli.diagnostics.collectors.pipeline import SnapshotCollector
lazy from tailbox_cli.diagnostics.findings import EXIT_CODES, Report
lazy from tailbox_cli.monitor.server import Monitor
lazy from tailbox_cli.terminal.reports import print_report, watch_health

_connector = click.option(
    "--connector", metavar="NAME", help="Check a Debezium connector that tailbox did not register."
)
_slot = click.option("--slot", metavar="NAME", help="The slot of such a connector, where Connect has no REST API.")


def _check_setup(settings: Settings, *, for_relay: bool) -> Report:
    snapshot = SnapshotCollector(settings).collect_setup()
    has_connector = snapshot.outbox is not None and snapshot.outbox.publisher.mode == "connector"
    expects_connector = has_connector or snapshot.has_connect_api or CONNECTOR_DATABASE in settings.values
    return check_setup(snapshot, get_retention_seconds(settings), for_relay=for_relay or not expects_connector)


@click.command(short_help="Check how the servers are configured.")
@click.option("--relay", is_flag=True, help="Check for the relay, which needs no slot and no Connect.")
@_connector
@_slot
@options.as_json
@options.with_publisher_settings
def doctor(settings: Settings, relay: bool, connector: str | None, slot: str | None, as_json: bool) -> None:
    """Check the database, Connect and the brokers. Changes nothing.

    Exits 0 if fine, 1 on a warning, 2 if critical, 3 if it could not tell.
    """
    if connector or slot:
        report = check_external(collect_external(settings, connector, slot))
    else:
        report = _check_setup(settings, for_relay=relay)
    if as_json:
        output.print_json(json_formats.format_doctor(report))
    else:
        print_report(report)
    sys.exit(EXIT_CODES[report.status])


@click.command(short_help="Report whether events flow and the slot is safe.")
@click.option("--watch", is_flag=True, help="A live view, until Ctrl-C.")
@click.option("--interval", type=click.FloatRange(0.1), default=1, show_default=True, help="Seconds between checks.")
@_connector
@_slot
@options.as_json
@options.with_pipeline_settings
def health(
    settings: Settings, watch: bool, interval: float, connector: str | None, slot: str | None, as_json: bool
) -> None:
    """Report whether events are being delivered and applied, and whether the slot is safe.

    Exits 0 if fine, 1 on a warning, 2 if critical, 3 if it could not tell.
    """
    collector = SnapshotCollector(settings)

    def get_report() -> Report:
        if connector or slot:
            return check_external(collect_external(settings, connector, slot))
        return check_health(collector.collect_pipeline())

    if watch:
        if as_json or not sys.stdout.isatty():
            raise click.UsageError("--watch draws on a terminal. For machines, use --json alone or `tailbox monitor`.")
        with suppress(KeyboardInterrupt):
            watch_health(get_report, interval)
        return
    report = get_report()
    if as_json:
        output.print_json(json_formats.format_health(report))
    else:
        print_report(report)
    sys.exit(EXIT_CODES[report.status])


@click.command(short_help="Serve health as metrics, and restart failed tasks.")
@click.option("--listen", default="127.0.0.1:9465", show_default=True, metavar="[HOST:]PORT", help="For /metrics.")
@click.option("--interval", type=click.FloatRange(0.1), default=5, show_default=True, help="Seconds between checks.")
@click.option("--no-restart", is_flag=True, help="Only report; do not restart failed tasks.")
@options.log_json
@options.with_pipeline_settings
def monitor(settings: Settings, listen: str, interval: float, no_restart: bool, log_json: bool) -> None:
    """Serve health as Prometheus metrics, and restart failed tasks."""
    output.start_logging(log_json)
    Monitor(SnapshotCollector(settings), may_restart=not no_restart).run(listen, interval)


COMMANDS = (doctor, health, monitor)
