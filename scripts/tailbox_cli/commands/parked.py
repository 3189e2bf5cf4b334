"""`tailbox parked`."""

import functools
from collections.abc import Callable
from typing import Any

import click

from tailbox.errors import SetupError
from tailbox.settings import Settings
from tailbox_cli.commands import options
from tailbox_cli.formatting import format_count, get_first_line
from tailbox_cli.terminal import json_formats, output
from tailbox_cli.terminal.output import print_line
lazy from tailbox.storage.parked_selection import ParkedSelection
lazy from tailbox_cli.consumer_databases import ConsumerDatabase, open_consumer_databases
lazy from tailbox_cli.maintenance import parked as operations
lazy from tailbox_cli.maintenance.parked import FailureGroup, ParkedEvent

_STATES = ("stuck", "retrying", "early", "behind", "late")
_NO_MATCH = "No parked event matches. See `tailbox parked summary`."


@click.group()
def parked() -> None:
    """Inspect, retry or discard events that could not be applied."""


def _pass_selection(*, is_required: bool) -> Callable[[options.Command], options.Command]:
    """Add the options that select events, and pass the command the open databases and a ParkedSelection."""

    def decorate(command: options.Command) -> options.Command:
        @click.argument("names", nargs=-1, metavar="[ID]...")
        @click.option("--aggregate", metavar="[TYPE/]ID", help="Only this aggregate's events.")
        @click.option("--error", metavar="TEXT", help="Only those with TEXT in the error's class or message.")
        @click.option("--location", "error_location", metavar="TEXT", help="Only those that failed at this line.")
        @click.option("--type", "event_type", metavar="NAME", help="Only those of this event type.")
        @click.option("--state", type=click.Choice(_STATES, case_sensitive=False), help="Only those in this state.")
        @options.consumer
        @click.option("--all", "select_all", is_flag=True, hidden=not is_required, help="Every parked event.")
        @options.with_consumer_database_settings
        @functools.wraps(command)
        def wrapper(settings: Settings, names: tuple[str, ...], select_all: bool, **arguments: Any) -> None:
            filters = {name: arguments.pop(name) for name in ("aggregate", "error", "error_location", "event_type")}
            if "" in filters.values():  # an unset shell variable must not select everything
                raise click.UsageError("--aggregate, --error, --location and --type must not be empty.")
            filters["state"] = arguments.pop("state")
            if select_all and (names or filters["aggregate"]):
                raise click.UsageError("--all cannot be combined with an ID or --aggregate.")
            if is_required and not (names or select_all or any(filters.values())):
                raise click.UsageError("Select events by ID, or with --aggregate, --error, --type, --state or --all.")
            event_ids, seqs = operations.parse_event_names(names)
            selection = ParkedSelection(consumer=arguments.pop("consumer"), event_ids=event_ids, seqs=seqs, **filters)
            with open_consumer_databases(settings) as databases:
                command(databases, selection, **arguments)

        return wrapper

    return decorate


def _is_filtered(selection: ParkedSelection) -> bool:
    return selection != ParkedSelection(consumer=selection.consumer, event_ids=[], seqs=[])


def _print_items[T](items: list[T], print_item: Callable[[T], None], selection: ParkedSelection, limit: int) -> None:
    for index, item in enumerate(items):
        if index:
            print_line("")
        print_item(item)
    if not items:
        print_line("No parked event matches." if _is_filtered(selection) else "Nothing is parked.")
    output.print_limit_notice(len(items), limit)


def _print_group(group: FailureGroup) -> None:
    example = group.example
    title = example.error_class or ("not run yet" if example.error is None else "no exception")
    print_line(f"{format_count(group.count, 'event')}  {example.consumer}  {example.type or '(no type)'}  {title}")
    if example.error_location:
        print_line(f"  at {example.error_location}")
    print_line(f"  first {group.first_parked_at:%F %T %Z}, last {group.last_parked_at:%F %T %Z}")
    print_line(f"  example: {example.id}  {example.aggregate}")
    print_line(f"    {get_first_line(example.error) or 'Waits for an earlier event of its aggregate, or for a retry.'}")


def _print_event_briefly(event: ParkedEvent) -> None:
    print_line(f"{event.id}  {event.state}  {format_count(event.attempts, 'attempt')}")
    print_line(f"  {event.consumer}  {event.type or '(no type)'}  {event.aggregate}")
    if event.error:
        print_line(f"  {get_first_line(event.error)}")


def _print_event(event: ParkedEvent) -> None:
    _print_event_briefly(event)
    location = "" if event.offset is None else f" partition {event.partition} offset {event.offset}"
    print_line(f"  record: {event.topic}{location}")
    print_line(f"  created {event.created_at:%F %T %Z}, parked {event.parked_at:%F %T %Z}")
    if event.retry_at and event.state == "retrying":
        print_line(f"  next attempt by {event.retry_at:%F %T %Z}")
    headers = "\n".join(f"{name}: {value}" for name, value in event.headers.items() if value is not None)
    for title, text in (("Error", event.error), ("Headers", headers), ("Payload", event.payload)):
        if text:
            output.print_verbatim(f"\n{title}:\n{text}")


@parked.command()
@options.limit
@options.as_json
@_pass_selection(is_required=False)
def summary(databases: list[ConsumerDatabase], selection: ParkedSelection, limit: int, as_json: bool) -> None:
    """Group them by consumer, event type and error."""
    groups = operations.summarize_parked_events(databases, selection, limit)
    if as_json:
        output.print_json([json_formats.format_failure_group(group) for group in groups])
    else:
        _print_items(groups, _print_group, selection, limit)


@parked.command("list")
@options.limit
@options.as_json
@_pass_selection(is_required=False)
def list_parked(databases: list[ConsumerDatabase], selection: ParkedSelection, limit: int, as_json: bool) -> None:
    """List them, oldest first."""
    events = operations.list_parked_events(databases, selection, limit)
    if as_json:
        output.print_json([json_formats.format_parked_event(event) for event in events])
        output.print_limit_notice(len(events), limit)
    else:
        _print_items(events, _print_event_briefly, selection, limit)


@parked.command()
@options.limit
@options.as_json
@_pass_selection(is_required=True)
def show(databases: list[ConsumerDatabase], selection: ParkedSelection, limit: int, as_json: bool) -> None:
    """Show their tracebacks, headers and payloads."""
    events = operations.list_parked_events(databases, selection, limit, with_payload=True)
    if not events and _is_filtered(selection):
        raise SetupError(_NO_MATCH)
    if as_json:
        output.print_json([json_formats.format_parked_record(event) for event in events])
        output.print_limit_notice(len(events), limit)
    else:
        _print_items(events, _print_event, selection, limit)


def _select_events(databases: list[ConsumerDatabase], selection: ParkedSelection) -> operations.SelectedEvents:
    events = operations.SelectedEvents(databases, selection)
    if not events.count and _is_filtered(selection):
        raise SetupError(_NO_MATCH)
    return events


@parked.command()
@_pass_selection(is_required=True)
def retry(databases: list[ConsumerDatabase], selection: ParkedSelection) -> None:
    """Have their consumer try them again now."""
    events = _select_events(databases, selection)
    count = events.retry(options.get_actor())
    if count < events.count and not selection.names_late_events:
        print_line("Late events are retried only by their ids or with --state late, since they run out of order.")
    print_line(f"Due now: {format_count(count, 'event')}. Their consumer retries them in order while it runs.")


@parked.command()
@options.yes
@_pass_selection(is_required=True)
def discard(databases: list[ConsumerDatabase], selection: ParkedSelection, yes: bool) -> None:
    """Never apply them. Later events of their aggregates continue."""
    events = _select_events(databases, selection)
    if events.count:
        options.confirm(f"Discard {format_count(events.count, 'event')}? They will never be applied.", yes)
    print_line(f"Discarded {format_count(events.discard(options.get_actor()), 'event')}.")


COMMANDS = (parked,)
