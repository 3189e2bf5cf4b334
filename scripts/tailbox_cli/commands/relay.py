"""`tailbox relay`."""

import click

from tailbox.settings import Settings
from tailbox_cli.commands import options
from tailbox_cli.formatting import format_count
from tailbox_cli.terminal import output
from tailbox_cli.terminal.output import print_line
lazy from tailbox.relay.app import Relay


@click.command()
@click.option("--rate", type=click.FloatRange(1), metavar="N", help="At most this many events a second.")
@click.option("--until-idle", is_flag=True, help="Exit once the backlog is published.")
@options.log_json
@options.with_relay_settings
def relay(settings: Settings, rate: float | None, until_idle: bool, log_json: bool) -> None:
    """Publish by polling, with no Connect cluster and no slot. Run several for failover."""
    output.start_logging(log_json)
    published_count = Relay(rate=rate, settings=settings).run(until_idle=until_idle)
    print_line(f"Published {format_count(published_count, 'event')}.")


COMMANDS = (relay,)
