"""`tailbox consume` and `retire`."""

import click

from tailbox.settings import Settings
from tailbox_cli.commands import options
from tailbox_cli.terminal import output
lazy from tailbox_cli.commands.loading import load_consumer
lazy from tailbox_cli.consumer_databases import open_consumer_databases, require_consumer
lazy from tailbox_cli.maintenance.consumers import retire_consumer


@click.command()
@click.argument("target", metavar="MODULE:NAME")
@click.option("--until-idle", is_flag=True, help="Exit once it has caught up.")
@click.option("--listen", metavar="[HOST:]PORT", help="Serve /livez, /readyz and /metrics.")
@options.log_json
@options.with_consumer_settings
def consume(settings: Settings, target: str, until_idle: bool, listen: str | None, log_json: bool) -> None:
    """Run a consumer until SIGTERM or Ctrl-C."""
    consumer = load_consumer(target)
    output.start_logging(log_json)
    consumer.run(until_idle=until_idle, listen=listen, settings=settings)


@click.command()
@click.argument("consumer")
@options.yes
@options.with_consumer_database_settings
def retire(settings: Settings, consumer: str, yes: bool) -> None:
    """Stop counting a consumer that is gone for good."""
    with open_consumer_databases(settings) as databases:
        require_consumer(databases, consumer)
        options.confirm(f"Retire {consumer}? `prune` will no longer wait for it.", yes)
        retire_consumer(databases, consumer, options.get_actor())
    output.print_line(
        f"Retired {consumer}. Starting it again brings it back. If it stays retired for TAILBOX_RETENTION, "
        "`prune` deletes its parked events, effects and aggregate versions."
    )


COMMANDS = (consume, retire)
