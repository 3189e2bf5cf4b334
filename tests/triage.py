"""What the tests of `parked` and of the console share."""

import json
import re

import requests
from click.testing import CliRunner

from apps.orders import consumer
from lab.pipeline import TAILBOX
from lab.servers import wait_until
from support import fetch_column
from tailbox import testing
from tailbox.storage.consumer_connection import ConsumerConnection
from tailbox.storage.migrations import migrate
from tailbox.storage.subscriptions import store_subscriptions
from tailbox_cli.main import cli

MARKUP = "<img src=x onerror=alert(1)>"
# By aggregate: two KeyErrors at one line, one at another, a Reject with a cause, and one event behind the first.
FAILING_EVENTS = [
    ("a", "OrderPlaced", {}),
    ("b", "OrderPlaced", {"secret": "4111"}),
    ("c", "OrderPaid", {}),
    (MARKUP, "OrderPlaced", {"address": MARKUP}),
    ("a", "OrderPlaced", {"n": 1}),
]


def install_consumer_outbox(pipeline):
    """The handler of OrderPaid emits into the consumer's database."""
    migrate(pipeline.sink, "outbox")


def park_events(pipeline, events=FAILING_EVENTS):
    install_consumer_outbox(pipeline)
    pipeline.deliver(consumer, *(testing.event("order", *event) for event in events))
    store_subscriptions(ConsumerConnection(pipeline.sink, "orders"), ["outbox.event.order"])


def fetch_parked_aggregates(pipeline):
    return fetch_column(pipeline.sink, "SELECT convert_from(key, 'UTF8') FROM tailbox.parked_events ORDER BY seq")


def run_command(pipeline, *arguments):
    """In this process, where an error is raised and not printed."""
    return CliRunner().invoke(cli, arguments, env=pipeline.values, catch_exceptions=False)


def run_json(pipeline, *arguments):
    return json.loads(run_command(pipeline, *arguments, "--json").stdout)


def start_console(pipeline, *arguments, **environment):
    """Returns the URL that it prints."""
    process = pipeline.spawn(TAILBOX, "console", "--listen", "0", *arguments, **environment)
    return wait_until(lambda: re.search(r"http://\S+", pipeline.read_log(process)))[0]


def create_session():
    session = requests.Session()
    session.trust_env = False
    return session
