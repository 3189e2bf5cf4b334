"""Printing. Whatever comes from users or servers is shown as text, never as markup or escape codes."""

import json
import logging
import shutil
import sys
import textwrap
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TextIO

import click
lazy import msgspec
lazy from pythonjsonlogger.json import JsonFormatter
lazy from rich import box
lazy from rich.console import Console
lazy from rich.progress import Progress
lazy from rich.table import Table
lazy from rich.text import Text

from tailbox.errors import escape_control_characters

# In a pipe nothing is wrapped, so that a fix can be copied or matched whole.
_PIPE_WIDTH = 100_000


def _get_width(stream: TextIO) -> int:
    return shutil.get_terminal_size().columns if stream.isatty() else _PIPE_WIDTH


def wrap_text(text: str, width: int) -> str:
    """Break lines only at spaces, so that no id is split. A continuation keeps its line's indent."""
    lines = []
    for line in text.split("\n"):
        indent = line[: len(line) - len(line.lstrip(" "))]
        parts = textwrap.wrap(line, width, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False)
        lines += parts if len(line) > width else [line]
    return "\n".join(lines)


def print_line(text: str) -> None:
    click.echo(wrap_text(escape_control_characters(text), _get_width(sys.stdout)))


def print_verbatim(text: str, *, to_stderr: bool = False) -> None:
    """For payloads and tracebacks, whose line breaks have a meaning."""
    click.echo(escape_control_characters(text), err=to_stderr)


def print_progress(text: str) -> None:
    click.echo(wrap_text(escape_control_characters(text), _get_width(sys.stderr)), err=True)


def print_limit_notice(row_count: int, limit: int) -> None:
    if row_count == limit:
        print_progress(f"Showing the first {limit:,}; --limit shows more.")


def print_json(value: Any) -> None:
    click.echo(json.dumps(msgspec.to_builtins(value), indent=2))


def build_text(value: object, style: str = "") -> Text:
    return Text(escape_control_characters("" if value is None else str(value)), style)


def build_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for heading in headings:
        table.add_column(heading, overflow="fold")
    for row in rows:
        table.add_row(*map(build_text, row))
    return table


def print_renderable(renderable: Any) -> None:
    console = Console(width=_get_width(sys.stdout))
    with console.capture() as captured:
        console.print(renderable)
    click.echo("\n".join(line.rstrip() for line in captured.get().splitlines()))


@contextmanager
def show_progress_bar(description: str) -> Iterator[Callable[..., None]]:
    """Yields a function of the completed count and the total, if that is known. Draws only on a terminal."""
    with Progress(console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty()) as bar:
        task = bar.add_task(description, total=None)
        yield lambda completed, total=None: bar.update(task, completed=completed, total=total)


class _SafeFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return escape_control_characters(super().format(record))


def start_logging(as_json: bool) -> None:
    handler = logging.StreamHandler()
    layout = "%(asctime)s %(levelname)s %(name)s %(message)s"
    handler.setFormatter(JsonFormatter(layout) if as_json else _SafeFormatter(layout))
    logging.basicConfig(level=logging.INFO, handlers=[handler], force=as_json)
    # tailbox reports the client's errors itself, once and with the next step.
    logging.getLogger("tailbox.librdkafka").setLevel(logging.CRITICAL)
