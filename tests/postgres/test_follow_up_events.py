"""Events emitted from handlers travel in bulk only where that equals one INSERT for each."""

import pytest

import tailbox
from support import fetch_column, insert_applied_row, make_event
from tailbox import testing

EVENT_COUNT = 250


@pytest.fixture
def database(pipeline):
    pipeline.sink.execute("".join(tailbox.schema_sql("outbox")).encode())
    return pipeline.sink


def deliver_steps(pipeline, build_payload=lambda n: n, **options):
    consumer = tailbox.Consumer("c", aggregates=["order"], **options)

    @consumer.on("Step")
    def handle(event, tx):
        n = event.payload["n"]
        insert_applied_row(event, tx)
        tailbox.emit(tx, "invoice", 1, "Sent", build_payload(n), version=n if n % 2 else None, schema_version=n % 3)

    return pipeline.deliver(consumer, *(make_event(n, n) for n in range(EVENT_COUNT)))


@pytest.mark.parametrize("batch_size", [5, 10_000])
def test_the_rows_and_their_order_do_not_depend_on_the_batch_size(pipeline, database, batch_size):
    deliver_steps(pipeline, batch_size=batch_size)
    expected = [(n, n if n % 2 else None, n % 3) for n in range(EVENT_COUNT)]
    assert [(e.payload, e.version, e.schema_version) for e in testing.emitted(database)] == expected
    statement_count = len(fetch_column(database, "SELECT DISTINCT xmin::text, cmin::text FROM tailbox.outbox"))
    assert (statement_count == EVENT_COUNT) is (batch_size == 5)


def test_a_row_that_the_table_refuses_parks_only_its_event(pipeline, database):
    result = deliver_steps(pipeline, lambda n: [1e300] * 4000 if n == 100 else n)
    assert (result.applied, result.parked) == (EVENT_COUNT - 1, 1)
    assert [event.payload for event in testing.emitted(database)] == pipeline.fetch_applied()
    assert 100 not in pipeline.fetch_applied()


def test_a_trigger_of_the_application_sees_each_row_in_its_turn(pipeline, database):
    database.execute("""
        CREATE TABLE seen (applied_count int);
        CREATE FUNCTION record_count() RETURNS trigger LANGUAGE plpgsql
            AS 'BEGIN INSERT INTO seen SELECT count(*) FROM applied; RETURN NULL; END';
        CREATE TRIGGER record_count AFTER INSERT ON tailbox.outbox FOR EACH ROW EXECUTE FUNCTION record_count()""")
    deliver_steps(pipeline)
    assert fetch_column(database, "SELECT applied_count FROM seen ORDER BY 1") == list(range(1, EVENT_COUNT + 1))
