"""`tailbox adopt`."""

from pathlib import Path

import click

from tailbox.errors import SetupError
from tailbox.settings import Settings
from tailbox_cli.commands import options
from tailbox_cli.terminal.output import print_line
lazy from tailbox_cli.connector.adoption.operations import apply_adoption, plan_adoption
lazy from tailbox_cli.connector.adoption.plan import AdoptionPlan

_ALTERNATIVE = (
    "Otherwise leave the table and its connector as they are: a consumer can read their topics with "
    "record_format=tailbox.DebeziumFormat(...). To move the producers, run `tailbox migrate` with a new "
    "TAILBOX_TOPIC_PREFIX, and switch them to tailbox.emit one aggregate type at a time."
)


def _print_section(title: str, lines: list[str]) -> None:
    if lines:
        print_line("\n".join([f"{title}:", *(f"  - {line}" for line in lines)]))


def _list_next_steps(plan: AdoptionPlan) -> list[str]:
    slot = plan.inputs.connector.slot_name
    steps = ["Run `tailbox migrate --grant connector=ROLE`."]
    if plan.keeps_old_connector:
        return [
            *steps,
            f"Run `tailbox register` or `tailbox relay`, which publish under {plan.inputs.topic_prefix}.",
            "Keep the old connector until its topics have no consumer.",
        ]
    return [
        *steps,
        f"Run `tailbox register` or `tailbox relay`. Each refuses until slot {slot} has delivered the older rows.",
        f"Unless it publishes other tables, delete the old connector, and drop slot {slot} and its publication.",
    ]


@click.command()
@click.argument("table")
@click.option("--slot", help="The old connector's slot, if several connectors read the table.")
@click.option("--publication", help="The old connector's publication, as a check of its config.")
@click.option(
    "--connector-config",
    "config_file",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="The old connector's config as JSON or YAML, if Connect's REST API is out of reach.",
)
@click.option("--type-column", metavar="NAME", help="The column with the event type, if it has an unusual name.")
@options.dry_run
@options.yes
@options.with_publisher_settings
def adopt(
    settings: Settings,
    table: str,
    slot: str | None,
    publication: str | None,
    config_file: Path | None,
    type_column: str | None,
    dry_run: bool,
    yes: bool,
) -> None:
    """Take over an existing Debezium outbox table.

    Its producers and the consumers of its topics need no change. docs/adopting.md has the procedure.
    """
    plan = plan_adoption(
        settings, table, slot=slot, publication=publication, config_file=config_file, type_column=type_column
    )
    _print_section("The old connector must keep running, because", plan.differences)
    _print_section("Changes", plan.changes)
    _print_section("Afterwards", plan.warnings)
    if plan.blockers:
        blockers = "".join(f"\n  - {blocker}" for blocker in plan.blockers)
        raise SetupError(f"{table} cannot be adopted yet, and nothing was changed:{blockers}\n{_ALTERNATIVE}")
    if not dry_run:
        options.confirm(f"Adopt {table}?", yes)
        apply_adoption(settings, plan)
    print_line("Nothing was changed." if dry_run else f"Adopted {table}.")
    _print_section("Steps after the adoption", _list_next_steps(plan))


COMMANDS = (adopt,)
