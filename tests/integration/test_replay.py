"""`tailbox replay`."""

from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import pytest

import tailbox
from history_support import count_outcomes, expire_all_records, make_consumer, publish, run_until_idle, stage_replay
from lab.pipeline import TAILBOX
from support import fetch_column, fetch_value, insert_applied_row, write_in_background
from tailbox.errors import SetupError, TailboxError
from tailbox.storage import migrations


def add_reset(consumer):
    consumer.on_reset(lambda tx: tx.execute("TRUNCATE applied"))
    return consumer


@pytest.mark.parametrize("concurrency", [1, pytest.param(8, marks=pytest.mark.slow)])
def test_a_full_replay_rebuilds_the_tables_while_two_processes_run_and_events_arrive(pipeline, concurrency):
    pipeline.emit_steps(6000, aggregates=7)
    pipeline.spawn(TAILBOX, "relay")
    pipeline.start_consumer(concurrency=concurrency)
    pipeline.start_consumer(concurrency=concurrency)
    pipeline.wait_for_applied(6000)
    with write_in_background(pipeline, first=6000) as written:
        assert "finished" in pipeline.run_cli("replay", "steps", "--yes").stdout
    pipeline.wait_for_applied(6000 + len(written))
    pipeline.assert_once_and_in_order(6000 + len(written))
    assert fetch_value(pipeline.sink, "SELECT min(id) FROM applied") > 6000


def test_a_replay_resumes_after_a_kill_and_resets_once(pipeline):
    pipeline.emit_steps(20)
    pipeline.emit("a", 20, do="die_once")
    pipeline.relay_once()
    run_until_idle(pipeline)
    expire_all_records(pipeline)
    stage_replay(pipeline)
    pipeline.consume(expect=-9, batch_size=10)
    assert count_outcomes(pipeline) == {"applied": 20, "in_flight": 1}
    first_row_id = fetch_value(pipeline.sink, "SELECT min(id) FROM applied")
    pipeline.sink.execute("UPDATE tailbox.backfills SET lease_until = now()")
    run_until_idle(pipeline, add_reset(make_consumer()))
    pipeline.assert_once_and_in_order(21)
    assert fetch_value(pipeline.sink, "SELECT min(id) FROM applied") == first_row_id


@pytest.mark.parametrize(
    ("selection", "expected"),
    [({"aggregate": "order/a"}, [0, 2]), ({"event_types": ["Other"]}, [1]), ({"since": "the second"}, [1, 2])],
)
def test_a_selection_is_replayed_without_a_reset(pipeline, selection, expected):
    publish(pipeline, ("a", 0), ("b", 1, "Other"), ("a", 2))
    consumer = add_reset(make_consumer("Step", "Other"))
    run_until_idle(pipeline, consumer)
    if "since" in selection:
        selection = {"since": fetch_column(pipeline.outbox, "SELECT stamped_at FROM tailbox.commits ORDER BY 1")[1]}
    stage_replay(pipeline, **selection)
    run_until_idle(pipeline, consumer)
    assert pipeline.fetch_applied()[3:] == expected


@pytest.mark.parametrize(
    ("style", "concurrency", "with_effects"),
    [("single", 1, False), ("batch", 1, False), ("batch", 1, True), ("single", 8, False), ("async", 8, False)],
)
def test_effects_and_emits_are_repeated_only_if_asked(pipeline, style, concurrency, with_effects):
    migrations.migrate(pipeline.sink, "outbox")
    consumer, calls, replay_flags = tailbox.Consumer("steps", aggregates=["order"], concurrency=concurrency), [], []
    consumer.effect("notify")(lambda call: calls.append(call.payload))
    expected_repeats = [0, 0, 1] if with_effects else [0, 1]

    def queue_outputs(event, tx):
        replay_flags.append(event.is_replay)
        tx.effect(event, "notify", event.payload["n"])
        with ThreadPoolExecutor(1) as executor:  # its thread does not have the handler's context
            executor.submit(tailbox.emit, tx, "invoice", "x", "Queued", event.payload).result()

    def handle(events, tx):
        for event in events:
            queue_outputs(event, tx)
            tailbox.emit(tx.connection, "invoice", "x", "Direct", event.payload)

    async def handle_async(event, tx):
        queue_outputs(event, tx)
        await tx.execute("SELECT 1")
        await tailbox.aemit(tx, "invoice", "x", "Direct", event.payload)

    if style == "batch":
        consumer.on_batch("Step")(handle)
    else:
        consumer.on("Step")(handle_async if style == "async" else lambda event, tx: handle([event], tx))
    publish(pipeline, ("a", 0))
    run_until_idle(pipeline, consumer)
    publish(pipeline, ("a", 1))
    stage_replay(pipeline, with_effects=with_effects)
    run_until_idle(pipeline, consumer)
    query = "SELECT (payload ->> 'n')::int FROM tailbox.outbox WHERE type = %s ORDER BY seq"
    assert replay_flags == [False, True, False]
    assert calls == fetch_column(pipeline.sink, query, "Queued") == expected_repeats
    assert fetch_column(pipeline.sink, query, "Direct") == expected_repeats


def test_a_replayed_event_that_is_parked_is_still_a_replay_when_it_is_retried(pipeline):
    consumer, replay_flags = tailbox.Consumer("steps", aggregates=["order"], retry_seconds=(0, 0)), []

    @consumer.on("Step")
    def fail_second_call(event, tx):
        replay_flags.append(event.is_replay)
        assert len(replay_flags) != 2

    publish(pipeline, ("a", 0))
    run_until_idle(pipeline, consumer)
    stage_replay(pipeline)
    run_until_idle(pipeline, consumer)
    assert replay_flags == [False, True, True]


def test_a_full_replay_puts_parked_events_after_the_earlier_ones(pipeline):
    pipeline.emit("a", 0)
    pipeline.emit("a", 1, do="fail")
    pipeline.relay_once()
    pipeline.consume(max_attempts=1)
    stage_replay(pipeline)
    run_until_idle(pipeline, add_reset(make_consumer()))
    assert (pipeline.fetch_applied(), pipeline.fetch_parked()) == ([0, 1], [])


@pytest.mark.parametrize("selection", [{}, {"since": datetime(2020, 1, 1, tzinfo=UTC)}], ids=["full", "since"])
def test_replayed_versions_are_not_stale(pipeline, selection):
    with pipeline.outbox.transaction():
        for version in (1, 2):
            tailbox.emit(pipeline.outbox, "order", "a", "Step", {"n": version}, version=version)
    pipeline.relay_once()
    run_until_idle(pipeline, versions="in_order")
    stage_replay(pipeline, **selection)
    run_until_idle(pipeline, versions="in_order")
    assert pipeline.fetch_applied() == [1, 2, 1, 2]


def test_a_failing_reset_stops_the_consumer_before_any_event(pipeline):
    publish(pipeline, ("a", 0))
    run_until_idle(pipeline)
    stage_replay(pipeline)
    consumer = tailbox.Consumer("steps", aggregates=["order"])
    consumer.on("Step")(insert_applied_row)
    consumer.on_reset(lambda tx: tx.execute("TRUNCATE applied, no_such_table"))
    with pytest.raises(TailboxError, match="no_such_table"):
        run_until_idle(pipeline, consumer)
    assert (pipeline.fetch_applied(), pipeline.fetch_parked()) == ([0], [])
    run_until_idle(pipeline, add_reset(make_consumer()))
    assert fetch_column(pipeline.sink, "SELECT id FROM applied") == [2]


def test_the_command_reports_its_reach_and_changes_nothing_until_it_is_confirmed(pipeline):
    publish(pipeline, ("a", 0))
    run_until_idle(pipeline)
    output = pipeline.run_cli("replay", "steps", "--dry-run", "--since", "1h").stdout
    assert "reaches back to" in output and "Would replay 1 event" in output
    pipeline.run_cli("replay", "steps", expect=1)
    with pytest.raises(SetupError, match="Did you mean Step"):
        stage_replay(pipeline, event_types=["Stepp"])
    assert stage_replay(pipeline, aggregate="nobody").event_count == 0
    assert count_outcomes(pipeline) == {"applied": 1}
    assert fetch_value(pipeline.sink, "SELECT count(*) FROM tailbox.backfills") == 0


def test_a_second_replay_is_refused_until_the_first_has_finished(pipeline):
    publish(pipeline, ("a", 0))
    run_until_idle(pipeline)
    stage_replay(pipeline)
    with pytest.raises(TailboxError, match="still applying"):
        stage_replay(pipeline, aggregate="a")
    assert "already staged" in pipeline.run_cli("replay", "steps").stdout
