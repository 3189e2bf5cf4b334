from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from uuid import uuid7

import psycopg
import pytest

import tailbox
from lab.servers import make_unique_name, wait_until
from support import fetch_value
from tailbox import testing
from tailbox.storage import scheduled_events
from tailbox.storage.scheduled_events import release_due_events

PAST = datetime(2020, 1, 1, tzinfo=UTC)
FUTURE = datetime(2100, 1, 1, tzinfo=UTC)


def schedule(pipeline, deliver_at, aggregate_id=1, payload=None, **options):
    with pipeline.outbox.transaction():
        return tailbox.emit(pipeline.outbox, "cart", aggregate_id, "Due", payload, deliver_at=deliver_at, **options)


def read_released_ids(pipeline):
    return [event.id for event in testing.emitted(pipeline.outbox)]


def test_only_due_events_are_released_and_only_once(pipeline):
    schedule(pipeline, FUTURE)
    event_id = schedule(pipeline, PAST, payload={"a": 1}, version=2, schema_version=3, metadata={"tenant": "acme"})
    assert read_released_ids(pipeline) == []
    assert [release_due_events(pipeline.outbox) for _ in range(2)] == [1, 0]
    (event,) = testing.emitted(pipeline.outbox)
    assert (event.id, event.payload, event.version, event.schema_version) == (event_id, {"a": 1}, 2, 3)
    assert event.metadata == {"tenant": "acme"}


def test_a_rollback_undoes_scheduling_and_cancelling(pipeline):
    event_id = schedule(pipeline, PAST)
    with pipeline.outbox.transaction(force_rollback=True):
        tailbox.emit(pipeline.outbox, "cart", 1, "Due", {}, deliver_at=PAST)
        assert tailbox.cancel_event(pipeline.outbox, str(event_id))
    release_due_events(pipeline.outbox)
    assert read_released_ids(pipeline) == [event_id]


def test_events_are_released_by_due_time_and_then_as_emitted(pipeline):
    delays = [index * 7 % 5 for index in range(250)]
    events = [tailbox.NewEvent("cart", 1, "Due", {}, deliver_at=PAST + timedelta(seconds=delay)) for delay in delays]
    with pipeline.outbox.transaction():
        *event_ids, immediate_id = tailbox.emit_many(
            pipeline.outbox, [*events, tailbox.NewEvent("cart", 1, "Paid", {})]
        )
    wait_until(lambda: not release_due_events(pipeline.outbox))
    expected_ids = [event_ids[index] for index in sorted(range(250), key=delays.__getitem__)]
    assert read_released_ids(pipeline) == [immediate_id, *expected_ids]


def test_one_call_releases_a_bounded_part_of_a_backlog(pipeline):
    pipeline.outbox.execute("""
        CREATE FUNCTION sleep_briefly() RETURNS trigger LANGUAGE plpgsql
            AS 'BEGIN PERFORM pg_sleep(0.2); RETURN NULL; END';
        CREATE TRIGGER slow AFTER INSERT ON tailbox.outbox EXECUTE FUNCTION sleep_briefly();
        INSERT INTO tailbox.scheduled_events (aggregatetype, aggregateid, type, payload, deliver_at)
        SELECT 'cart', n, 'Due', '{}', now() FROM generate_series(1, 1000) n""")
    assert 0 < release_due_events(pipeline.outbox) <= 200


@pytest.mark.parametrize("commits", [True, False])
def test_an_open_cancellation_holds_up_only_its_own_aggregate(pipeline, commits):
    first_id, second_id, other_id = schedule(pipeline, PAST), schedule(pipeline, PAST), schedule(pipeline, PAST, 2)
    with psycopg.connect(pipeline.url) as canceller:
        assert tailbox.cancel_event(canceller, first_id)
        release_due_events(pipeline.outbox)
        assert read_released_ids(pipeline) == [other_id]
        if not commits:
            canceller.rollback()
    release_due_events(pipeline.outbox)
    assert read_released_ids(pipeline) == ([other_id, second_id] if commits else [other_id, first_id, second_id])


@pytest.mark.parametrize("commits", [True, False])
def test_a_cancellation_waits_for_an_open_release_and_wins_only_if_that_rolls_back(pipeline, commits):
    event_id = schedule(pipeline, PAST)
    with psycopg.connect(pipeline.url) as canceller, ThreadPoolExecutor(1) as pool:
        with pipeline.outbox.transaction(force_rollback=not commits):
            assert release_due_events(pipeline.outbox) == 1
            is_cancelled = pool.submit(tailbox.cancel_event, canceller, event_id)
            wait_until(lambda: fetch_value(pipeline.sink, "SELECT pg_blocking_pids(%s)", canceller.info.backend_pid))
        assert is_cancelled.result() is not commits
    assert read_released_ids(pipeline) == ([event_id] if commits else [])


def test_a_locked_outbox_delays_the_release_without_an_error(pipeline):
    schedule(pipeline, PAST)
    with psycopg.connect(pipeline.url) as other:
        other.execute("LOCK tailbox.outbox")
        assert release_due_events(pipeline.outbox) == 0
    assert release_due_events(pipeline.outbox) == 1


@pytest.mark.parametrize(
    "values",
    ["'a b', '1', now(), NULL", "'cart', '', now(), NULL", "'cart', '1', 'infinity', NULL", "'a', '1', now(), '1'"],
)
def test_the_table_refuses_what_could_not_be_released(pipeline, values):
    columns = "type, payload, aggregatetype, aggregateid, deliver_at, metadata"
    with pytest.raises(psycopg.errors.CheckViolation):
        pipeline.outbox.execute(f"INSERT INTO tailbox.scheduled_events ({columns}) VALUES ('T', '1', {values})")


def test_cancelling_an_unknown_id_returns_false_and_a_malformed_one_is_refused(pipeline):
    with pipeline.outbox.transaction():
        assert not tailbox.cancel_event(pipeline.outbox, uuid7())
        with pytest.raises(tailbox.InvalidEvent, match=r"event_id .*got 17"):
            tailbox.cancel_event(pipeline.outbox, 17)


def test_reports_see_waiting_and_overdue_events(pipeline):
    future_id, past_id = schedule(pipeline, FUTURE), schedule(pipeline, PAST)
    backlog = scheduled_events.read_backlog(pipeline.outbox)
    assert (backlog.waiting_count, backlog.overdue_count) == (2, 1) and backlog.overdue_seconds > 86400
    assert scheduled_events.find_event(pipeline.outbox, future_id).deliver_at == FUTURE
    assert [event.id for event in scheduled_events.list_next_events(pipeline.outbox, 5)] == [past_id, future_id]


def test_the_upgrade_lets_existing_producers_schedule_and_the_relay_release(pipeline):
    connection, producer, relay = pipeline.sink, make_unique_name("producer"), make_unique_name("relay")
    statements = tailbox.schema_sql("outbox")
    with connection.transaction(force_rollback=True):
        connection.execute("".join(statements[:2]).encode())
        connection.execute(f"""
            CREATE ROLE {producer}; CREATE ROLE {relay}; GRANT USAGE ON SCHEMA tailbox TO {producer}, {relay};
            GRANT INSERT ON tailbox.outbox TO {producer}; GRANT SELECT, UPDATE ON tailbox.publisher TO {relay}""")
        connection.execute("".join(statements[2:]).encode())
        connection.execute(f"SET ROLE {producer}")
        event_ids = [tailbox.emit(connection, "a", 1, "T", {}, deliver_at=PAST, metadata={"a": "b"}) for _ in range(2)]
        assert tailbox.cancel_event(connection, event_ids[0])
        connection.execute(f"SET ROLE {relay}")
        assert release_due_events(connection) == 1
