"""`tailbox replay`."""

from datetime import UTC, datetime, timedelta

import click

from tailbox.errors import SetupError
from tailbox.settings import Settings
from tailbox_cli.commands import options
from tailbox_cli.formatting import format_count
from tailbox_cli.terminal.output import print_line, print_progress, show_progress_bar
lazy from tailbox.storage.backfill_plans import ReplaySelection
lazy from tailbox_cli.maintenance import replay as operations
lazy from tailbox_cli.maintenance.retention import parse_duration


def parse_time(text: str) -> datetime:
    """An ISO 8601 time, in UTC unless it has a zone, or a duration before now."""
    try:
        time = datetime.fromisoformat(text.strip())
    except ValueError:
        try:
            return datetime.now(UTC) - timedelta(seconds=parse_duration(text, "--since"))
        except SetupError:
            raise SetupError(
                f"--since must be a time such as 2027-01-31T09:00Z, or a duration such as 36h, got {text!r}."
            ) from None
    return time.astimezone(UTC) if time.tzinfo else time.replace(tzinfo=UTC)


def _format_reach(reach: operations.Reach) -> str:
    if reach.oldest_commit_time is None:
        return "The outbox has no events."
    text = f"The outbox reaches back to {reach.oldest_commit_time:%F %T %Z}."
    if reach.pruned_before:
        text += " Older events have been pruned, so what on_reset deletes of their results is not rebuilt."
    return text + " Events from before the consumer's start are left out." * reach.has_partial_history


def _format_question(name: str, selection: ReplaySelection) -> str:
    question = f"Replay {selection.describe()} for {name}"
    if selection.is_full:
        return f"{question}, after calling its on_reset hook?"
    if selection.event_types and not selection.only_ignored:
        return f"{question}, after the later events of other types that it has applied?"
    return f"{question}?"


def _follow(name: str, replay: operations.Replay) -> None:
    with show_progress_bar("Replaying") as update_progress:
        unfinished = replay.follow(update_progress)
    print_line(f"{name} is not running. It applies them when it starts." if unfinished else "The replay is finished.")


@click.command(short_help="Apply a consumer's events again.")
@click.argument("consumer")
@click.option("--since", metavar="TIME", help="Only events committed since then: 2027-01-31T09:00Z, or 36h ago.")
@click.option("--aggregate", metavar="[TYPE/]ID", help="Only this aggregate's events.")
@click.option("--type", "event_types", metavar="TYPE", multiple=True, help="Only events of this type. Repeatable.")
@click.option("--ignored", is_flag=True, help="Only events that were ignored and have a handler now.")
@click.option("--dismiss", is_flag=True, help="With --ignored: stop reporting them, and apply nothing.")
@click.option("--with-effects", is_flag=True, help="Repeat effects and emitted events too.")
@click.option("--no-wait", is_flag=True, help="Return once the events are staged.")
@options.dry_run
@options.yes
@options.with_pipeline_settings
def replay(
    settings: Settings,
    consumer: str,
    since: str | None,
    aggregate: str | None,
    event_types: tuple[str, ...],
    ignored: bool,
    dismiss: bool,
    with_effects: bool,
    no_wait: bool,
    dry_run: bool,
    yes: bool,
) -> None:
    """Apply a consumer's events again, from the outbox and in commit order. Safe while the consumer runs.

    With no selection it replays everything, after calling the consumer's on_reset hook. Once the events are staged,
    the consumer finishes the replay even if this command is stopped.
    """
    if dismiss:
        if not ignored or since is not None or aggregate is not None or dry_run:
            raise click.UsageError("--dismiss needs --ignored, and can be narrowed only by --type.")
        count = operations.dismiss_ignored(settings, consumer, list(event_types), actor=options.get_actor())
        print_line(f"Dismissed {format_count(count, 'ignored event')}.")
        return
    selection = ReplaySelection(
        since=None if since is None else parse_time(since),
        aggregate=aggregate,
        event_types=event_types,
        only_ignored=ignored,
        with_effects=with_effects,
    )
    with operations.open_replay(settings, consumer, selection) as operation:
        if operation.is_under_way():
            print_line(f"This replay of {consumer} is already staged.")
        else:
            print_line(_format_reach(operation.read_reach()))
            if not dry_run:
                options.confirm(_format_question(consumer, selection), yes)
            with show_progress_bar("Reading the outbox") as update_progress:
                counts = operation.stage(actor=options.get_actor(), dry_run=dry_run, on_progress=update_progress)
            print_line(f"{'Would replay' if dry_run else 'Staged'} {format_count(counts.event_count, 'event')}.")
            if counts.late_count:
                print_progress(f"Later events have overtaken {counts.late_count:,} of them, which are parked as late.")
            if not counts.event_count:
                return
        if not (dry_run or no_wait):
            _follow(consumer, operation)


COMMANDS = (replay,)
