"""up, down and migrate."""

import os
from pathlib import Path
from typing import Any

import click

from tailbox.errors import SetupError
from tailbox.settings import Settings
from tailbox_cli.commands import options
from tailbox_cli.terminal.output import print_line, print_progress
lazy from tailbox.clients import postgres
lazy from tailbox.storage import grants, migrations
lazy from tailbox_cli.stack import local


@click.command()
@click.option("--native", "kind", flag_value="native", default=None, help="Run the servers as plain processes.")
@click.option("--compose", "kind", flag_value="compose", help="Run them with Docker Compose.")
@click.option("--no-connect", is_flag=True, help="Leave out Kafka Connect, for use with `tailbox relay`.")
def up(kind: Any, no_connect: bool) -> None:
    """Start a local PostgreSQL, Kafka and Connect, and write ./.env.

    Uses Docker Compose where a suitable engine answers, and runs the servers natively elsewhere.
    """
    settings = local.up(Path.cwd(), kind, with_connect=not no_connect, on_progress=print_progress)
    print_line(
        f"Up: PostgreSQL at {settings.database}, Kafka at {settings.kafka['bootstrap.servers']}. Settings are in .env."
    )
    print_line("Next: `tailbox relay` publishes the outbox." if no_connect else "Next: `tailbox health`.")
    for name, value in settings.values.items():
        if os.environ.get(name, value) != value:
            print_progress(f"Warning: {name} is set in the environment, and wins over .env.")


@click.command()
@click.option("--delete-data", is_flag=True, help="Also delete the databases and topics.")
@options.yes
def down(delete_data: bool, yes: bool) -> None:
    """Stop the local stack, and keep its data."""
    if delete_data:
        options.confirm("Delete the local stack's databases and topics?", yes)
    if local.down(Path.cwd(), delete_data=delete_data, on_progress=print_progress):
        print_line(
            "Stopped, and deleted the data." if delete_data else "Stopped. The data is kept for the next `tailbox up`."
        )
    else:
        print_line("There is no stack in this directory.")


@click.command()
@click.option("--only", type=click.Choice(["outbox", "consumer"]), help="Install one side alone.")
@click.option("--grant", multiple=True, metavar="KIND=ROLE", help="KIND is producer, connector, relay or consumer.")
@click.option("--sql", "print_sql", is_flag=True, help="Print the SQL, and connect to nothing.")
@options.with_database_settings
def migrate(settings: Settings, only: Any, grant: tuple[str, ...], print_sql: bool) -> None:
    """Install or upgrade the schema. Safe to run again."""
    requested_grants = options.parse_pairs(grant, "--grant")
    if (
        not only
        and not print_sql
        and "TAILBOX_DATABASE_URL" not in settings.values
        and "TAILBOX_CONSUMER_DATABASE_URL" in settings.values
    ):
        only = "consumer"
    sides = (only,) if only else migrations.SIDES
    for kind, _ in requested_grants:
        if grants.SIDE_BY_KIND.get(kind) not in sides:
            kinds = ", ".join(name for name, side in grants.SIDE_BY_KIND.items() if side in sides)
            raise SetupError(f"--grant takes {kinds} here, not {kind!r}.")
    if print_sql:
        click.echo(
            "\n".join([*migrations.schema_sql(*sides), *(grants.build_grant_sql(*pair) for pair in requested_grants)]),
            nl=False,
        )
        return
    for side in sides:
        database = settings.database if side == "outbox" else settings.consumer_database
        with postgres.connect(database) as connection:
            applied = migrations.migrate(connection, side)
            for kind, role in requested_grants:
                if grants.SIDE_BY_KIND[kind] == side:
                    grants.grant_privileges(connection, kind, role)
        print_line(
            f"{side} tables at {database}: {'applied ' + ', '.join(applied) if applied else 'already up to date'}"
        )


COMMANDS = (up, down, migrate)
