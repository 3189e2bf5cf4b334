"""The entry point. Only here does an error become a message and an exit code."""

import sys

import click
lazy import psycopg

from tailbox.errors import TailboxError, format_one_line
from tailbox_cli.commands import (
    adopt,
    audit,
    connector,
    console,
    consumers,
    contracts,
    effects,
    parked,
    prune,
    recover,
    relay,
    repartition,
    replay,
    reports,
    setup,
)
from tailbox_cli.terminal import json_formats, output
lazy from tailbox.clients import sqlstates

# These exit as monitoring plugins do: 1 and 2 are results, so an error must exit with 3.
_PLUGIN_COMMANDS = ("doctor", "health", "audit", "contracts")
_UNKNOWN_EXIT_CODE = 3

_HELP_SECTIONS = frozendict(
    {
        "Set up": ("up", "down", "migrate", "doctor", "adopt"),
        "Publish": ("register", "pause", "resume", "restart", "unregister", "relay"),
        "Consume": ("consume", "contracts", "parked", "effects", "replay", "retire"),
        "Observe": ("health", "console", "monitor", "audit"),
    }
)
_DEFAULT_HELP_SECTION = "Maintain"


class _SectionedGroup(click.Group):
    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        listed = [name for names in _HELP_SECTIONS.values() for name in names]
        sections = {**_HELP_SECTIONS, _DEFAULT_HELP_SECTION: [name for name in self.commands if name not in listed]}
        width = max(map(len, self.commands))
        for title, names in sections.items():
            commands = [(name, self.commands[name]) for name in names if name in self.commands]
            with formatter.section(title):
                formatter.write_dl([(name.ljust(width), c.get_short_help_str(sys.maxsize)) for name, c in commands])


@click.group(cls=_SectionedGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="tailbox")
def cli() -> None:
    """The transactional outbox for PostgreSQL and Kafka.

    Settings come from flags, then TAILBOX_* variables, then ./.env. Start with `tailbox up`.
    """


for module in (
    adopt,
    audit,
    connector,
    console,
    consumers,
    contracts,
    effects,
    parked,
    prune,
    recover,
    relay,
    replay,
    repartition,
    reports,
    setup,
):
    for command in module.COMMANDS:
        cli.add_command(command)


def _format_error(error: Exception) -> str:
    """The message for an expected error. Any other is a bug, and is raised again with its traceback."""
    if isinstance(error, TailboxError):
        return str(error)
    if isinstance(error, OSError):
        return f"{error.strerror or error}{f': {error.filename}' if error.filename else ''}."
    if not isinstance(error, psycopg.Error):
        raise error
    advice = "Run this again once that is fixed."
    if error.sqlstate == sqlstates.INSUFFICIENT_PRIVILEGE:
        advice = "Run this as the schema's owner, or see `tailbox migrate --grant`."
    return f"PostgreSQL says: {format_one_line(error.diag.message_primary or error)}. {advice}"


def main() -> None:
    is_plugin = any(name in _PLUGIN_COMMANDS for name in sys.argv[1:2])
    try:
        sys.exit(cli.main(prog_name="tailbox", standalone_mode=False))
    except click.ClickException as error:
        error.show()
        exit_code = error.exit_code
    except click.Abort:
        click.echo("Stopped.", err=True)
        exit_code = 130
    except Exception as error:
        message = _format_error(error)
        for note in getattr(error, "__notes__", ()):
            output.print_verbatim(note, to_stderr=True)
        output.print_progress(f"Error: {message}")
        if is_plugin and "--json" in sys.argv:
            output.print_json(json_formats.format_failure(message))
        exit_code = 1
    sys.exit(_UNKNOWN_EXIT_CODE if is_plugin and exit_code else exit_code)
