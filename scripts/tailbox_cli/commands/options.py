"""Options that several commands share."""

import functools
import getpass
import os
import socket
import sys
from collections.abc import Callable
from typing import Any

import click

from tailbox import settings as names
from tailbox.errors import SetupError
from tailbox.settings import Settings

type Command = Callable[..., None]

_FLAGS = frozendict(
    {
        "--database-url": names.DATABASE,
        "--consumer-database-url": names.CONSUMER_DATABASE,
        "--connector-database-url": names.CONNECTOR_DATABASE,
        "--bootstrap-servers": names.BROKERS,
        "--connect-url": names.CONNECT,
        "--name": names.NAME,
        "--topic-prefix": names.TOPIC_PREFIX,
    }
)

as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
yes = click.option("--yes", "-y", is_flag=True, help="Do not ask.")
dry_run = click.option("--dry-run", is_flag=True, help="Say what would be done, and change nothing.")
consumer = click.option("--consumer", metavar="NAME", help="Only this consumer's.")
limit = click.option(
    "--limit", type=click.IntRange(1, 10**9), default=100, show_default=True, metavar="N", help="Show at most N."
)
log_json = click.option("--log-json", is_flag=True, help="Log one JSON object a line.")
timeout = click.option(
    "--timeout",
    type=click.FloatRange(1),
    default=180,
    show_default=True,
    help="Seconds to wait for events to flow.",
)
move = click.option("--move", is_flag=True, help="The connector's database is the same one at a new address.")


def pass_settings(*listed_names: str) -> Callable[[Command], Command]:
    """Pass the command its Settings as the first argument. It takes every flag; its help lists `listed_names`."""

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def wrapper(**options: Any) -> None:
            command(Settings.load({name: options.pop(name) for name in _FLAGS.values()}), **options)

        for flag, name in reversed(_FLAGS.items()):
            is_hidden = name not in listed_names
            metavar = "URL" if name.endswith("_URL") else "TEXT"
            click.option(flag, name, metavar=metavar, help=f"Overrides {name}.", hidden=is_hidden)(wrapper)
        return wrapper

    return decorate


_OUTBOX_NAMES = (names.DATABASE, names.BROKERS, names.NAME, names.TOPIC_PREFIX)

with_settings = pass_settings(*_FLAGS.values())
with_database_settings = pass_settings(names.DATABASE, names.CONSUMER_DATABASE)
with_consumer_database_settings = pass_settings(names.CONSUMER_DATABASE)
with_consumer_settings = pass_settings(names.CONSUMER_DATABASE, names.BROKERS, names.TOPIC_PREFIX)
with_relay_settings = pass_settings(*_OUTBOX_NAMES)
with_publisher_settings = pass_settings(*_OUTBOX_NAMES, names.CONNECT, names.CONNECTOR_DATABASE)
with_pipeline_settings = pass_settings(*_OUTBOX_NAMES, names.CONNECT, names.CONSUMER_DATABASE)


def get_actor() -> str:
    """Who runs this command, for the log of operators' actions."""
    try:
        user = getpass.getuser()
    except OSError:  # a container's uid often has no name
        user = f"uid {os.getuid()}"
    return f"{user}@{socket.gethostname()}"


def confirm(question: str, yes: bool) -> None:
    if yes:
        return
    try:
        is_confirmed = click.confirm(question, err=True)
    except click.Abort:
        is_confirmed = False
    if not is_confirmed:
        raise SetupError(
            "Nothing was changed." + ("" if sys.stdin.isatty() else " To go ahead without asking, pass --yes.")
        )


def parse_pairs(values: tuple[str, ...], option: str) -> list[tuple[str, str]]:
    if any("=" not in value.lstrip("=") for value in values):
        raise click.BadParameter("write it as NAME=VALUE", param_hint=option)
    return [(name.strip(), value.strip()) for name, _, value in (value.partition("=") for value in values)]
