"""`tailbox effects`."""

from uuid import UUID

import click

from tailbox.errors import SetupError
from tailbox.settings import Settings
from tailbox_cli.commands import options
from tailbox_cli.formatting import format_count, get_first_line
from tailbox_cli.terminal import json_formats, output
from tailbox_cli.terminal.output import print_line
lazy from tailbox_cli.consumer_databases import open_consumer_databases
lazy from tailbox_cli.maintenance import effects as operations

_keys = click.argument("keys", type=click.UUID, nargs=-1, required=True)


@click.group()
def effects() -> None:
    """Inspect and resolve external calls that are not confirmed."""


@effects.command("list")
@options.consumer
@options.limit
@options.as_json
@options.with_consumer_database_settings
def list_effects(settings: Settings, consumer: str | None, limit: int, as_json: bool) -> None:
    """List them, those that wait for an operator first."""
    with open_consumer_databases(settings) as databases:
        unconfirmed = operations.list_effects(databases, consumer, limit)
    if as_json:
        output.print_json([json_formats.format_effect(effect) for effect in unconfirmed])
    elif not unconfirmed:
        print_line("Every effect is confirmed.")
    else:
        for effect in unconfirmed:
            state = f"{effect.state}, stuck" if effect.stuck else effect.state
            print_line(f"{effect.key}  {state}  {format_count(effect.attempts, 'attempt')}")
            print_line(f"  {effect.consumer}  {effect.name}  {effect.aggregate_type}/{effect.aggregate_id}")
            if effect.error:
                print_line(f"  {get_first_line(effect.error)}")
    output.print_limit_notice(len(unconfirmed), limit)


def _resolve_effects(settings: Settings, keys: tuple[UUID, ...], decision: operations.Decision) -> str:
    with open_consumer_databases(settings) as databases:
        count = operations.resolve_effects(databases, keys, decision, options.get_actor())
    if count < len(set(keys)):
        raise SetupError(f"Changed {count} of {len(set(keys))}; the rest are running, confirmed or unknown.")
    return format_count(count, "effect")


@effects.command()
@_keys
@options.with_consumer_database_settings
def retry(settings: Settings, keys: tuple[UUID, ...]) -> None:
    """The call did not happen: make it again."""
    print_line(f"Due now: {_resolve_effects(settings, keys, 'retry')}.")


@effects.command()
@_keys
@options.with_consumer_database_settings
def confirm(settings: Settings, keys: tuple[UUID, ...]) -> None:
    """The call happened, or is not needed: continue without it."""
    print_line(f"Confirmed: {_resolve_effects(settings, keys, 'confirm')}.")


COMMANDS = (effects,)
