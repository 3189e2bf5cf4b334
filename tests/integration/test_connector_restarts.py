"""The replication link hangs at a moment that Debezium cannot restart from, if its own heartbeat is stored then."""

import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psycopg
import pytest

import tailbox
from lab.proxy import Proxy
from lab.servers import wait_until
from support import PipelineFixture, fetch_value, write_in_background
from tailbox_cli.connector.rest_client import Connect

pytestmark = pytest.mark.native

START_OF_STREAM = rb"W\0\0\0\x07\0\0\0"  # CopyBothResponse
BEGIN_OF = rb"w.{24}B.{16}"  # XLogData with a Begin message, up to its transaction id


@pytest.fixture
def link(stack):
    with Proxy(stack.state.ports["postgres"]) as proxy:
        yield proxy


@pytest.fixture
def pipeline(stack, link, tmp_path):
    with closing(PipelineFixture.create_on_server(stack, link.port, tmp_path)) as made:
        yield made


def restart_after_heartbeats(pipeline, link):
    """Wait for three: the first may precede the hang, and the third follows a flush of the second's offset."""
    wait_until(lambda: link.has_hung)
    link.hang_after, beats = None, set()
    wait_until(
        lambda: beats.add(fetch_value(pipeline.outbox, "SELECT heartbeat_at FROM tailbox.publisher")) or len(beats) > 3
    )
    pipeline.outbox.execute(
        "SELECT pg_terminate_backend(active_pid) FROM pg_replication_slots WHERE database = %s", (pipeline.name,)
    )
    Connect(pipeline.settings).restart()


def test_a_restart_before_the_first_message_loses_nothing(pipeline, link):
    link.hang_after = re.compile(START_OF_STREAM)
    with ThreadPoolExecutor() as pool, write_in_background(pipeline) as written:
        registering = pool.submit(pipeline.register)
        restart_after_heartbeats(pipeline, link)
        registering.result()
    pipeline.run_cli("resume")
    pipeline.consume()
    pipeline.assert_once_and_in_order(len(written))


def test_a_restart_just_after_a_begin_loses_nothing(pipeline, link):
    pipeline.register()
    with psycopg.connect(pipeline.url) as slow:
        txid = int(fetch_value(slow, "SELECT pg_current_xact_id()::text")).to_bytes(4)
        link.hang_after = re.compile(BEGIN_OF + re.escape(txid), re.DOTALL)
        tailbox.emit(slow, "order", "slow", "Step", {"n": 0})
        pipeline.emit("quick", 1)
        # Unless something else writes just now, this row begins where that commit ends.
        tailbox.emit(slow, "order", "slow", "Step", {"n": 2})
        tailbox.emit(slow, "order", "slow", "Step", {"n": 3})
    restart_after_heartbeats(pipeline, link)
    pipeline.run_cli("resume")
    pipeline.consume()
    pipeline.assert_once_and_in_order(4)
