"""`tailbox repartition`."""

import click

from tailbox.settings import PARTITIONS, Settings
from tailbox_cli.commands import options
from tailbox_cli.terminal.output import print_line, print_progress
lazy from tailbox_cli.connector.repartition import apply_repartition, plan_repartition


@click.command()
@click.argument("count", type=click.IntRange(1, 9999))
@click.option("--aggregate-type", "aggregate_types", multiple=True, metavar="TYPE", help="Only this type's topic.")
@click.option("--ignore-group", "ignored_groups", multiple=True, metavar="GROUP", help="Do not wait for this group.")
@click.option(
    "--timeout", type=click.FloatRange(1), default=60, show_default=True, help="Seconds to wait for the consumers."
)
@options.dry_run
@options.yes
@options.with_settings
def repartition(
    settings: Settings,
    count: int,
    aggregate_types: tuple[str, ...],
    ignored_groups: tuple[str, ...],
    timeout: float,
    dry_run: bool,
    yes: bool,
) -> None:
    """Grow the topics to COUNT partitions, keeping each aggregate's order.

    Publishing is suspended until the consumers have caught up. Producers and consumers keep running.
    """
    plan = plan_repartition(settings, count, aggregate_types, ignored_groups)
    if not plan.topics:
        print_line(f"No topic has fewer than {count} partitions.")
        return
    for topic in plan.topics:
        print_line(f"{topic.name}: {topic.partitions} -> {count} partitions")
    print_line(f"Waits for: {', '.join([*plan.consumers, *plan.other_groups]) or 'no consumer'}")
    if plan.other_groups:
        groups = ", ".join(plan.other_groups)
        print_line(f"Warning: without auto.offset.reset=earliest, {groups} can skip a new partition's first records.")
    if dry_run:
        return
    options.confirm("Add the partitions? Kafka cannot remove them again.", yes)
    operator_fix = apply_repartition(settings, plan, timeout, print_progress)
    print_line(f"Added the partitions. Now {operator_fix}." if operator_fix else "Added the partitions.")
    if settings.partitions < count and not aggregate_types:
        print_line(f"New topics still get {settings.partitions}. To change that, set {PARTITIONS}.")


COMMANDS = (repartition,)
