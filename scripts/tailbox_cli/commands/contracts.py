"""`tailbox contracts check` and `contracts export`."""

import sys
from contextlib import redirect_stdout
from typing import Literal

import click
lazy import msgspec
lazy import yaml

from tailbox import settings as names
from tailbox.settings import Settings
from tailbox_cli.commands import options
from tailbox_cli.terminal import output
lazy from tailbox.consumer.contract import Contract, build_contract
lazy from tailbox_cli.commands.loading import load_consumer
lazy from tailbox_cli.diagnostics.findings import EXIT_CODES
lazy from tailbox_cli.maintenance.contracts.asyncapi import build_document
lazy from tailbox_cli.maintenance.contracts.sources import check_contract
lazy from tailbox_cli.terminal.contracts import print_contract_report


def _load_contract(target: str, settings: Settings) -> Contract:
    with redirect_stdout(sys.stderr):  # what the module prints on import must not corrupt the document
        return build_contract(load_consumer(target), settings.topic_prefix)


@click.group(short_help="Check a consumer against real events, or export its AsyncAPI document.")
def contracts() -> None:
    """Check a consumer's payload types against real events, or export them for other teams."""


@contracts.command(short_help="Would this code accept the retained events?")
@click.argument("target", metavar="MODULE:NAME")
@click.option("--source", type=click.Choice(["outbox", "kafka"]), help="Default: the outbox, if it has the events.")
@click.option(
    "--sample", type=click.IntRange(100), default=1000, show_default=True, help="Events of each type to decode."
)
@click.option("--all", "check_all", is_flag=True, help="Decode every event.")
@options.as_json
@options.pass_settings(names.DATABASE, names.BROKERS, names.TOPIC_PREFIX)
def check(
    settings: Settings,
    target: str,
    source: Literal["outbox", "kafka"] | None,
    sample: int,
    check_all: bool,
    as_json: bool,
) -> None:
    """Decode retained events with the consumer's payload types. Runs no handler and writes nothing.

    Exits 0 if fine, 1 on a warning, 2 if an event would be parked, 3 if it could not tell.
    """
    report = check_contract(settings, _load_contract(target, settings), source, None if check_all else sample)
    if as_json:
        output.print_json(report)
    else:
        print_contract_report(report)
    sys.exit(EXIT_CODES[report.status])


@contracts.command(short_help="Print the consumer's AsyncAPI 3 document.")
@click.argument("target", metavar="MODULE:NAME")
@click.option("--document-version", default="1.0.0", show_default=True, help="The document's info.version.")
@click.option("--yaml", "as_yaml", is_flag=True, help="Print YAML instead of JSON.")
@options.pass_settings(names.TOPIC_PREFIX)
def export(settings: Settings, target: str, document_version: str, as_yaml: bool) -> None:
    """Print an AsyncAPI 3 document with the consumer's topics, headers and payload schemas. Needs no server."""
    document = build_document(_load_contract(target, settings), document_version)
    if as_yaml:
        output.print_verbatim(yaml.safe_dump(msgspec.to_builtins(document), sort_keys=False).rstrip())
    else:
        output.print_json(document)


COMMANDS = (contracts,)
