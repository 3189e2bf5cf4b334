"""Concurrent and embedded consumers against the real broker."""

import asyncio
import gc
import signal
import threading
from contextlib import suppress

import pytest

import tailbox
from lab.servers import wait_until
from support import build_consumer, fetch_value, insert_applied_row


def get_stored_offset(pipeline):
    return fetch_value(pipeline.sink, "SELECT coalesce(sum(next_offset), 0) FROM tailbox.positions")


def test_the_stored_offset_waits_for_a_slow_handler_and_a_kill_doubles_nothing(pipeline):
    pipeline.values["TAILBOX_PARTITIONS"] = "1"
    pipeline.emit_steps(50)
    pipeline.emit("slow", 50, do="wait")
    pipeline.emit_steps(149, first=51)
    pipeline.relay_once()
    options = {"concurrency": 8, "kafka": {"group.instance.id": "only"}}
    consumer = pipeline.start_consumer(**options)
    pipeline.wait_for_applied(199)
    wait_until(lambda: get_stored_offset(pipeline) == 50)
    consumer.kill()
    pipeline.consume(**options)
    pipeline.assert_once_and_in_order(200)
    assert get_stored_offset(pipeline) == 200


def test_sigterm_finishes_the_handlers_in_flight(pipeline):
    pipeline.emit("a", 0, do="wait")
    pipeline.relay_once()
    consumer = pipeline.start_consumer(concurrency=8)
    wait_until(pipeline.get_flag_path("waiting").exists)
    consumer.terminate()
    pipeline.get_flag_path("go").touch()
    assert (consumer.wait(60), pipeline.fetch_applied(), get_stored_offset(pipeline)) == (0, [0], 1)


def test_a_rebalance_with_a_handler_in_flight_keeps_the_order(pipeline):
    pipeline.emit("0", 0, do="wait")
    pipeline.emit_steps(199, first=1)
    pipeline.relay_once()
    pipeline.start_consumer(concurrency=8)
    wait_until(pipeline.get_flag_path("waiting").exists)
    pipeline.start_consumer(concurrency=8)
    query = "SELECT count(*) FROM tailbox.processes WHERE partitions <> '{}'"
    wait_until(lambda: fetch_value(pipeline.sink, query) == 2)
    pipeline.get_flag_path("go").touch()
    pipeline.wait_for_applied(200)
    wait_until(lambda: get_stored_offset(pipeline) == 200)
    pipeline.assert_once_and_in_order(200)


@pytest.mark.slow
def test_an_event_that_kills_a_concurrent_process_is_parked(pipeline):
    pipeline.emit_steps(20)
    pipeline.emit("bad", 20, do="die")
    pipeline.relay_once()
    options = {"expect": None, "concurrency": 8, "kafka": {"group.instance.id": "only"}}
    exit_codes = [pipeline.consume(**options).returncode]
    while exit_codes[-1] == -signal.SIGKILL and len(exit_codes) < 8:
        exit_codes.append(pipeline.consume(**options).returncode)
    assert exit_codes[-1] == 0 and "the process died" in pipeline.fetch_parked()[0][1]
    pipeline.assert_once_and_in_order(20)


def test_a_slow_outage_leaves_the_slots_to_other_types_and_is_caught_up_concurrently(pipeline):
    is_down, failed_calls = True, []

    async def call_dependency(event, tx):
        if is_down:
            failed_calls.append(event.id)
            await asyncio.sleep(1)
            raise ConnectionError
        await asyncio.sleep(0.01)
        insert_applied_row(event, tx)

    consumer = build_consumer(call_dependency, concurrency=8, max_attempts=1, retry_seconds=(0.5, 1))
    consumer.on("Other")(insert_applied_row)
    with pipeline.outbox.transaction():
        events = [tailbox.NewEvent("order", n, "Step" if n < 500 else "Other", {"n": n}) for n in range(600)]
        tailbox.emit_many(pipeline.outbox, events)
    pipeline.relay_once()

    async def main():
        nonlocal is_down
        async with consumer.run_in_background(settings=pipeline.settings):
            await asyncio.to_thread(pipeline.wait_for_applied, 100)
            assert len(failed_calls) < 100
            is_down = False
            await asyncio.to_thread(pipeline.wait_for_applied, 600)

    asyncio.run(main())
    pipeline.assert_once_and_in_order(600)


def test_embedded_it_uses_the_hosts_loop_and_leaves_its_signals_and_collector_alone(pipeline):
    observations = []

    def observe_host():
        signal_handlers = [signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR2)]
        observations.append((asyncio.get_running_loop(), signal_handlers, gc.get_threshold()))

    async def handle(event, tx):
        observe_host()

    async def main():
        observe_host()
        await build_consumer(handle).arun(until_idle=True, settings=pipeline.settings)

    pipeline.emit("a", 0)
    pipeline.relay_once()
    asyncio.run(main())
    assert observations == [observations[0]] * 2


def test_embedded_a_setup_error_is_raised_before_the_block(pipeline):
    pipeline.sink.execute("DROP SCHEMA tailbox CASCADE")

    async def main():
        async with build_consumer(insert_applied_row).run_in_background(settings=pipeline.settings):
            pytest.fail("the block ran")

    with pytest.raises(tailbox.SetupError, match="tailbox migrate"):
        asyncio.run(main())


@pytest.mark.slow
def test_embedded_a_handler_that_cannot_be_interrupted_raises_in_the_host(pipeline):
    resume = threading.Event()

    def handle(event, tx):
        with suppress(BaseException):
            resume.wait()

    async def main():
        async with build_consumer(handle, handler_timeout=0.5).run_in_background(settings=pipeline.settings):
            await asyncio.sleep(120)

    pipeline.emit("a", 0)
    pipeline.relay_once()
    with pytest.raises(tailbox.TailboxError, match="cannot be interrupted"):
        asyncio.run(main())
    resume.set()
