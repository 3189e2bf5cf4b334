"""register, pause, resume, restart and unregister."""

import click

from tailbox.settings import Settings
from tailbox_cli.commands import options
from tailbox_cli.formatting import format_count
from tailbox_cli.terminal.output import print_line, print_progress
lazy from tailbox_cli.connector import lifecycle, manifests, registration
lazy from tailbox_cli.connector.session import open_session


def _print_manifest(settings: Settings, form: str, overrides: dict[str, str], cluster: str) -> None:
    if form == "json":
        click.echo(manifests.render_json(settings, overrides))
    elif form == "strimzi":
        click.echo(manifests.render_strimzi(settings, overrides, cluster))
    elif form == "msk-worker":
        click.echo(manifests.render_msk_worker(settings))
    else:
        click.echo(manifests.render_msk_connector(settings, overrides))
        print_progress("It needs the worker configuration that `tailbox register --render msk-worker` prints.")


def _format_dry_run(result: registration.Registration) -> str:
    steps = []
    if result.creates_slot:
        steps.append("create the publication and the slot, and send the unpublished rows")
    if result.config_diff:
        steps.append("apply the config above")
    return f"Would {', then '.join(steps)}." if steps else "No changes."


@click.command()
@options.dry_run
@click.option(
    "--render",
    type=click.Choice(["json", "strimzi", "msk", "msk-worker"]),
    help="Print the connector's manifest, and connect to nothing.",
)
@click.option(
    "--cluster", default="connect", show_default=True, help="The KafkaConnect resource, for --render strimzi."
)
@click.option(
    "--database-only", is_flag=True, help="Create the publication and slot; an operator deploys the connector."
)
@click.option("--set", "added", multiple=True, metavar="KEY=VALUE", help="A connector setting, kept until --unset.")
@click.option("--unset", "removed", multiple=True, metavar="KEY", help="Remove the setting of an earlier --set.")
@options.move
@options.timeout
@options.with_publisher_settings
def register(
    settings: Settings,
    dry_run: bool,
    render: str | None,
    cluster: str,
    database_only: bool,
    added: tuple[str, ...],
    removed: tuple[str, ...],
    move: bool,
    timeout: float,
) -> None:
    """Create or update the publication, slot and connector, and wait until events flow."""
    overrides = dict(options.parse_pairs(added, "--set"))
    if render:
        if removed:
            raise click.UsageError("--render reads no stored settings, so --unset has no effect on it.")
        _print_manifest(settings, render, overrides, cluster)
        return
    register_options = registration.Options(
        dry_run=dry_run,
        database_only=database_only,
        move=move,
        timeout_seconds=timeout,
        overrides=overrides,
        removed_overrides=[key.strip() for key in removed],
    )
    result = registration.register(settings, register_options, print_progress)
    if result.resent_count:
        print_progress(f"Sent {format_count(result.resent_count, 'event')} that came before the slot")
    if dry_run:
        print_line(_format_dry_run(result))
    elif database_only:
        print_line("The publication and the slot are ready. Deploy the output of `tailbox register --render` next.")
    else:
        has_changed = result.config_diff or result.creates_slot
        print_line(f"Connector {settings.name} is streaming{'.' if has_changed else '; no changes.'}")


@click.command()
@options.timeout
@options.with_publisher_settings
def pause(settings: Settings, timeout: float) -> None:
    """Stop the connector. The slot retains WAL until it resumes."""
    lifecycle.pause_connector(settings, timeout)
    print_line("Paused. The slot retains WAL until you run `tailbox resume`.")


@click.command()
@options.timeout
@options.with_publisher_settings
def resume(settings: Settings, timeout: float) -> None:
    """Start a paused connector, and wait until events flow."""
    lifecycle.resume_connector(settings, timeout)
    print_line(f"Connector {settings.name} is streaming.")


@click.command()
@options.timeout
@options.with_publisher_settings
def restart(settings: Settings, timeout: float) -> None:
    """Restart the connector and its task, and wait until events flow."""
    lifecycle.resume_connector(settings, timeout, restart=True)
    print_line(f"Connector {settings.name} is streaming.")


@click.command()
@options.yes
@options.with_publisher_settings
def unregister(settings: Settings, yes: bool) -> None:
    """Remove the connector, its offsets, the slot and the publication."""
    with open_session(settings) as session:
        question = "Stop publishing this outbox?"
        if backlog_count := session.outbox.backlog.event_count:
            question += f" {format_count(backlog_count, 'event')} may be undelivered, and will wait in the outbox."
        options.confirm(question, yes)
        removal = lifecycle.unregister(session)
    if removal.had_connector_or_slot:
        print_line("Removed the connector, its offsets, the slot and the publication.")
    else:
        print_line("There is no connector or slot to remove.")
    if removal.undelivered_count:
        events = format_count(removal.undelivered_count, "event")
        print_line(f"Warning: {events} may be undelivered; the next `register` or `relay` sends them.")


COMMANDS = (register, pause, resume, restart, unregister)
