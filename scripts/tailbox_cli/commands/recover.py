"""`tailbox recover`."""

import sys

import click

from tailbox.settings import Settings
from tailbox_cli.commands import options
from tailbox_cli.formatting import format_count
from tailbox_cli.terminal.output import print_line, print_progress
lazy from tailbox_cli.connector import registration
lazy from tailbox_cli.maintenance import recover as operations


def _format_publisher_recovery(recovery: registration.Recovery, dry_run: bool) -> str:
    if recovery.outcome == "no_connector":
        return "There is no connector, and the outbox has no gap. For a consumer's gap, pass --consumer NAME."
    if recovery.outcome == "no_gap":
        return "There is no gap in the slot. For a consumer's gap, pass --consumer NAME; to resend anyway, --force."
    if recovery.outcome == "sequence_repaired":
        if dry_run:
            return "Would advance tailbox.outbox_seq, and renumber the commits made since it was set back."
        return "Advanced tailbox.outbox_seq, and renumbered the commits made since. Start the publisher."
    if dry_run:
        return (
            f"Found: {recovery.gap or 'no gap, or a repair that was interrupted'}. "
            "Would stop the connector, recreate the publication and the slot, "
            f"resend {format_count(recovery.event_count, 'retained event')} in commit order, and start it."
        )
    summary = f"Recreated the slot and resent {format_count(recovery.event_count, 'event')}."
    if recovery.operator_fix:
        return (
            f"{summary} Now reset the connector's offsets (Strimzi: annotate it with "
            "strimzi.io/connector-offsets=reset; MSK Connect: create it with a new offset topic), "
            f"then {recovery.operator_fix}."
        )
    return f"{summary} The connector is streaming."


def _format_consumer_recovery(name: str, recovery: operations.ConsumerRecovery, dry_run: bool) -> str:
    queue, move = ("Would queue", "move") if dry_run else ("Queued", "moved")
    new_count = recovery.counts.event_count - recovery.restaged_count
    sentences = [
        f"Found: {'; '.join(recovery.gaps) or 'no gap in its offsets'}.",
        f"{queue} {format_count(new_count, 'unprocessed event')} in commit order "
        f"and {move} {name} to the end of its topics.",
        *(f"Beyond repair: {loss}." for loss in recovery.losses),
    ]
    if recovery.restaged_count:
        sentences.append(f"{format_count(recovery.restaged_count, 'more event')} had been queued already.")
    if recovery.counts.event_count and not dry_run:
        sentences.append("The consumer applies them when it runs.")
    if late_count := recovery.counts.late_count:
        sentences.append(f"Later events have overtaken {late_count:,} of them, which it parks as late.")
    return " ".join(sentences)


def _recover_consumer(settings: Settings, name: str, *, dry_run: bool, yes: bool) -> None:
    def accept_losses(losses: list[str]) -> None:
        options.confirm(f"Beyond repair: {'; '.join(losses)}. Repair the rest?", yes)

    recovery = operations.recover_consumer(
        settings, name, actor=options.get_actor(), dry_run=dry_run, accept_losses=accept_losses
    )
    print_line(_format_consumer_recovery(name, recovery, dry_run))
    sys.exit(1 if recovery.losses else 0)


def _skip_gaps(settings: Settings, name: str, *, yes: bool) -> None:
    def confirm(gaps: list[str]) -> None:
        options.confirm(f"Found: {'; '.join(gaps)}. Let {name} continue without a repair?", yes)

    gaps = operations.skip_gaps(settings, name, actor=options.get_actor(), confirm=confirm)
    print_line(f"Skipped {format_count(len(gaps), 'gap')}. Start {name}." if gaps else f"{name} has no gap.")


@click.command()
@click.option("--consumer", metavar="NAME", help="Repair this consumer's gap, not the publisher's.")
@click.option("--force", is_flag=True, help="Recreate the slot and resend, even if no gap was found.")
@click.option("--skip-gap", is_flag=True, help="With --consumer: give the missing events up. It needs no outbox.")
@options.dry_run
@options.move
@options.timeout
@click.option("--yes", "-y", is_flag=True, help="Go on even if some events are beyond repair.")
@options.with_settings
def recover(
    settings: Settings,
    consumer: str | None,
    force: bool,
    skip_gap: bool,
    dry_run: bool,
    move: bool,
    timeout: float,
    yes: bool,
) -> None:
    """Repair a gap from the outbox table. Safe to run again if interrupted."""
    if skip_gap and (consumer is None or dry_run):
        raise click.UsageError("--skip-gap needs --consumer NAME, and has no --dry-run: it asks first.")
    if consumer is None:
        recover_options = registration.Options(dry_run=dry_run, move=move, timeout_seconds=timeout)
        recovery = registration.recover(settings, recover_options, print_progress, force=force)
        print_line(_format_publisher_recovery(recovery, dry_run))
    elif skip_gap:
        _skip_gaps(settings, consumer, yes=yes)
    else:
        _recover_consumer(settings, consumer, dry_run=dry_run, yes=yes)


COMMANDS = (recover,)
