"""`tailbox prune`."""

import math

import click

from tailbox.settings import Settings
from tailbox_cli.commands import options
from tailbox_cli.formatting import format_duration
from tailbox_cli.maintenance.retention import get_retention_seconds, parse_retention
from tailbox_cli.terminal import output
lazy from tailbox_cli.maintenance import prune as pruning
lazy from tailbox_cli.terminal import json_formats


def _describe_deletion(noun: str, retention_seconds: float) -> str:
    return f"no {noun}" if math.isinf(retention_seconds) else f"{noun} older than {format_duration(retention_seconds)}"


@click.command(short_help="Delete what is old, published and read.")
@click.option(
    "--older-than", metavar="DURATION", help="For outbox rows and request keys.  [default: TAILBOX_RETENTION, or 14d]"
)
@click.option("--ids-older-than", metavar="DURATION", help="For processed ids and effects.  [default: twice that]")
@click.option(
    "--versions-older-than",
    metavar="DURATION",
    default="unlimited",
    show_default=True,
    help="For the last version of each idle aggregate.",
)
@click.option(
    "--ignore-group",
    "ignored_groups",
    multiple=True,
    metavar="GROUP",
    help="A Kafka consumer group that never needs outbox rows. Can be repeated.",
)
@options.yes
@options.as_json
@options.with_pipeline_settings
def prune(
    settings: Settings,
    older_than: str | None,
    ids_older_than: str | None,
    versions_older_than: str,
    ignored_groups: tuple[str, ...],
    yes: bool,
    as_json: bool,
) -> None:
    """Delete what is old, published, and read by every known consumer."""
    event_retention = (
        get_retention_seconds(settings) if older_than is None else parse_retention(older_than, "--older-than")
    )
    id_retention = (
        2 * event_retention if ids_older_than is None else parse_retention(ids_older_than, "--ids-older-than")
    )
    events, ids = _describe_deletion("events", event_retention), _describe_deletion("ids", id_retention)
    version_retention = parse_retention(versions_older_than, "--versions-older-than")
    options.confirm(f"Delete {events}, {ids}, and {_describe_deletion('versions', version_retention)}?", yes)
    result = pruning.prune(
        settings, event_retention, id_retention, version_retention=version_retention, ignored_groups=ignored_groups
    )
    if as_json:
        output.print_json(json_formats.format_prune(result))
        return
    rows = [(table, f"{result.deleted[table]:,}") for table in pruning.TABLES]
    output.print_renderable(output.build_table(("table", "rows deleted"), rows))
    if math.isinf(event_retention):
        output.print_line("Kept every event: the retention is unlimited.")
    for reason in result.held_back:
        output.print_line(f"Kept {reason}.")


COMMANDS = (prune,)
