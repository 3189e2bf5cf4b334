"""tailbox.Relay inside an asyncio application."""

import asyncio
import gc
import signal
import threading

import pytest

import tailbox
from lab.servers import wait_until
from support import fetch_value
from tailbox.storage import publisher_state
from tailbox_cli.stack.state import find_free_port


def read_process_state():
    handlers = [signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR2)]
    return handlers, gc.isenabled(), gc.get_threshold(), gc.get_freeze_count()


def get_lease_holder(pipeline):
    return fetch_value(pipeline.outbox, "SELECT lease_holder FROM tailbox.publisher")


def test_it_publishes_during_the_block_and_leaves_the_process_as_it_was(pipeline):
    async def run_host():
        state_before = read_process_state()
        async with tailbox.Relay(settings=pipeline.settings).run_in_background():
            pipeline.emit_steps(5)
            await asyncio.to_thread(pipeline.wait_for_records, 5)
            assert read_process_state() == state_before

    asyncio.run(run_host())
    assert get_lease_holder(pipeline) is None
    wait_until(lambda: not any(thread.name == "tailbox-relay" for thread in threading.enumerate()))


def test_arun_returns_the_number_published_and_can_run_again(pipeline):
    relay = tailbox.Relay(settings=pipeline.settings)
    for count in (3, 4):
        pipeline.emit_steps(count)
        assert asyncio.run(relay.arun(until_idle=True)) == count


def test_cancelling_arun_releases_the_lease(pipeline):
    async def run_host():
        task = asyncio.create_task(tailbox.Relay(settings=pipeline.settings).arun())
        await asyncio.to_thread(wait_until, lambda: get_lease_holder(pipeline))
        task.cancel()
        await task

    with pytest.raises(asyncio.CancelledError):
        asyncio.run(run_host())
    assert get_lease_holder(pipeline) is None


def test_a_setup_error_is_raised_before_the_block(pipeline):
    async def run_host():
        async with tailbox.Relay(settings=pipeline.settings).run_in_background():
            pytest.fail("the block ran")

    pipeline.outbox.execute("DROP SCHEMA tailbox CASCADE")
    with pytest.raises(tailbox.SetupError, match="tailbox migrate"):
        asyncio.run(run_host())


def test_a_later_fatal_error_is_raised_from_the_block(pipeline):
    async def run_host():
        async with tailbox.Relay(settings=pipeline.settings).run_in_background():
            publisher_state.record_sequence_gap(pipeline.outbox)
            await asyncio.sleep(60)

    with pytest.raises(tailbox.GapError):
        asyncio.run(run_host())


def test_an_error_of_the_host_stops_the_relay_and_passes_through(pipeline):
    async def run_host():
        async with tailbox.Relay(settings=pipeline.settings).run_in_background():
            raise KeyError("host")

    with pytest.raises(KeyError, match="host"):
        asyncio.run(run_host())
    assert get_lease_holder(pipeline) is None


def test_the_host_starts_while_the_database_is_down():
    async def run_host():
        url, brokers = f"postgresql://127.0.0.1:{find_free_port()}/shop", f"127.0.0.1:{find_free_port()}"
        async with tailbox.Relay(database_url=url, bootstrap_servers=brokers).run_in_background():
            return "served"

    assert asyncio.run(run_host()) == "served"
