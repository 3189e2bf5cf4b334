"""The examples in the README and in docs/ are run, or at least parsed, so that they cannot go stale."""

import re
import shlex
import subprocess
import sys

import click
import pytest
import yaml

from lab.pipeline import ROOT
from support import read_code_blocks
from tailbox_cli.main import cli

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "connect-config/README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize("page", [p for p in PAGES[1:] if read_code_blocks(p, "python")], ids=lambda page: page.name)
def test_the_python_and_sql_examples_run(pipeline, page):
    pipeline.sink.execute("CREATE TABLE shipments (order_id text, total numeric)")
    subprocess.run(
        [sys.executable, "-c", "\n".join(read_code_blocks(page, "python"))],
        env=pipeline.build_environment(),
        check=True,
    )
    for statement in read_code_blocks(page, "sql"):
        pipeline.outbox.execute(statement)


def parse_command(arguments):
    command = cli
    while isinstance(command, click.Group):
        command, arguments = command.commands[arguments[0]], arguments[1:]
    command.make_context("tailbox", arguments)


def test_every_command_line_parses():
    lines = [line for page in PAGES for block in read_code_blocks(page, "sh") for line in block.splitlines()]
    commands = [shlex.split(line, comments=True) for line in lines if line.startswith("tailbox ")]
    manifests = [text for page in PAGES for text in read_code_blocks(page, "yaml") if list(yaml.safe_load_all(text))]
    commands += [yaml.safe_load(line) for text in manifests for line in re.findall(r"command: (.*)", text)]
    assert len(commands) > 20
    for command in commands:
        parse_command(command[1:])


def test_every_command_is_documented_and_every_link_resolves():
    manual = (ROOT / "docs/cli.md").read_text()
    assert [name for name in cli.commands if f"`{name}" not in manual] == []
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page, path)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
                assert anchor in [heading.lower().replace(" ", "-") for heading in headings], (page, anchor)
