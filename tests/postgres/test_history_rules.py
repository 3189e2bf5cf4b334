"""The rules of a consumer's history that need no Kafka."""

import random
from datetime import UTC, datetime, timedelta

import pytest

import released
from history_support import make_consumer
from support import make_event
from tailbox.codec.records import LATE
from tailbox.errors import Reject
from tailbox.storage import backfills, consumers, migrations, outbox_history, parked_events, parked_selection, staging
from tailbox.storage.consumer_connection import ConsumerConnection
from tailbox.storage.parked_selection import ParkedSelection


def retry_all(db):
    parked_events.retry_events(db, parked_selection.find_selected(db.connection, ParkedSelection())["steps"])


@pytest.mark.parametrize("seed", range(3))
def test_a_missing_event_is_late_exactly_if_a_later_one_of_its_aggregate_was_applied(pipeline, monkeypatch, seed):
    monkeypatch.setattr(outbox_history, "_PAGE_ROWS", 16)
    generator, db = random.Random(seed), ConsumerConnection(pipeline.sink, "steps")
    event_ids = pipeline.emit_steps(200, aggregates=40)
    outcomes = [generator.choice([None, None, "applied", "ignored"]) for _ in event_ids]
    claim = "INSERT INTO tailbox.processed_events (consumer, event_id, outcome) VALUES ('steps', %s, %s)"
    pipeline.sink.cursor().executemany(claim, [row for row in zip(event_ids, outcomes, strict=True) if row[1]])

    with (
        staging.open_staging_transaction(db),
        outbox_history.open_snapshot(pipeline.outbox),
        staging.open_stager(db, "recover", "test") as stager,
    ):
        pages = outbox_history.iter_pages(pipeline.outbox, "p", ["p.order"])
        stager.add_outbox_pages(pages, lambda outcome, _: None if outcome else 0, lambda _: None)

    pages = backfills.read_pages(db, 0, 1000)
    records = [record for end, data in pages for record in backfills.decode_page(data).build_records(end, None)]
    expected = [(event_ids[n], "applied" in outcomes[n::40]) for n in range(200) if not outcomes[n]]
    assert [(record.event.id, bool(record.flags & LATE)) for record in records] == expected


def test_an_operator_can_apply_events_that_are_older_than_the_pruned_ids(pipeline):
    consumer, db = make_consumer(), ConsumerConnection(pipeline.sink, "steps")
    pipeline.deliver(consumer)
    consumers.advance_pruned_before(db, datetime.now(UTC) + timedelta(hours=1))
    pipeline.deliver(consumer, make_event("a", 0), make_event("a", 1))
    pipeline.deliver(consumer, retry=True)
    assert pipeline.fetch_applied() == []
    retry_all(db)
    pipeline.deliver(consumer, retry=True)
    assert (pipeline.fetch_applied(), pipeline.fetch_parked()) == ([0, 1], [])


def test_version_1_does_not_overtake_a_failed_event_without_a_version(pipeline):
    failing = make_consumer("Other", versions="in_order")

    @failing.on("Step")
    def reject(event, tx):
        raise Reject

    pipeline.deliver(failing, make_event("a", 0))
    consumer = make_consumer(versions="in_order")
    pipeline.deliver(consumer, make_event("a", 1, version=1))
    pipeline.deliver(consumer, retry=True)
    assert pipeline.fetch_applied() == [0, 1]


def test_the_upgrade_gives_a_released_subscription_its_start(pipeline):
    sink = pipeline.sink
    released.install_schema(sink, {})
    older_id, read_id, unread_id = (str(pipeline.emit("a", n)) for n in range(3))
    created_at = pipeline.outbox.execute(t"SELECT created_at FROM tailbox.outbox WHERE id = {read_id}").fetchone()[0]
    sink.execute("INSERT INTO tailbox.consumers (consumer) VALUES ('steps')")
    sink.execute("INSERT INTO tailbox.subscriptions VALUES ('steps', 'p.order', 'id')")
    sink.execute(t"INSERT INTO tailbox.positions VALUES ('steps', 'id', 0, 2, {created_at})")
    sink.execute(t"INSERT INTO tailbox.processed_events VALUES ({read_id}, now(), 'steps')")

    migrations.migrate(sink, "consumer")

    boundary = outbox_history.HistoryBoundary(ConsumerConnection(sink, "steps"), pipeline.outbox, "p")
    assert boundary.find_excluded([older_id, read_id, unread_id]) == {older_id}
