"""Queued writes that run while later handlers do, share a round trip with a statement, or travel as CSV."""

import pytest

from support import build_consumer, fetch_column, fetch_value, make_event

EVENT_COUNT = 4000
FAILING_N = 1500  # the first batch has 1,000 events, and the second is the first to send writes early
QUEUE_WRITE = {
    "copy": lambda tx, n: (tx.defer("SELECT 1"), tx.insert("items", n=n)),
    "pipeline": lambda tx, n: tx.defer("INSERT INTO items SELECT %s", (n,)),
    "not inert": lambda tx, n: tx.defer("INSERT INTO items SELECT %s FROM set_config('app.n', 'x', true)", (n,)),
}


@pytest.fixture
def deliver(pipeline):
    pipeline.sink.execute(f"CREATE TABLE items (n int CHECK (n <> {FAILING_N}))")
    return lambda handle, numbers: pipeline.deliver(build_consumer(handle), *(make_event(n, n) for n in numbers))


@pytest.mark.parametrize("method", QUEUE_WRITE)
@pytest.mark.parametrize("later_action", ["queue", "read", "raise"])
def test_a_write_that_fails_during_later_calls_parks_only_its_event(pipeline, deliver, method, later_action):
    def handle(event, tx):
        if (n := event.payload["n"]) == 2100 and later_action == "read":
            row = tx.execute("SELECT count(*), coalesce(current_setting('app.n', true), '') FROM items").fetchone()
            assert row == (n - 1, "")
        if n == 2100 and later_action == "raise":
            raise ValueError
        QUEUE_WRITE[method](tx, n)

    result = deliver(handle, range(EVENT_COUNT))
    failed = {FAILING_N, 2100} if later_action == "raise" else {FAILING_N}
    assert len(result.errors) == len(failed)
    assert fetch_column(pipeline.sink, "SELECT n FROM items ORDER BY n") == sorted(set(range(EVENT_COUNT)) - failed)


def test_a_read_sees_the_writes_that_were_sent_early(pipeline, deliver):
    counts = {}

    def handle(event, tx):
        if (n := event.payload["n"]) % 700 == 0:
            counts[n] = tx.execute("SELECT count(*) FROM items").fetchone()[0]
        QUEUE_WRITE["pipeline"](tx, -n)

    assert deliver(handle, range(EVENT_COUNT)).applied == EVENT_COUNT
    assert counts == {n: n for n in range(0, EVENT_COUNT, 700)}


@pytest.mark.parametrize("failing_part", ["write", "statement", "parameter"])
def test_an_error_in_a_shared_round_trip_belongs_to_its_own_event(pipeline, deliver, failing_part):
    def handle(event, tx):
        is_failing = event.payload["n"] == 40
        divisor = {"statement": 0, "parameter": object()}.get(failing_part, 1) if is_failing else 1
        (count,) = tx.execute("SELECT count(*) / %s FROM items", (divisor,)).fetchone()
        tx.insert("items", n=FAILING_N if is_failing else count)

    result = deliver(handle, range(60))
    assert (result.applied, len(result.errors)) == (59, 1)
    assert fetch_value(pipeline.sink, "SELECT convert_from(aggregate, 'UTF8') FROM tailbox.parked_events") == "40"
    assert fetch_column(pipeline.sink, "SELECT n FROM items ORDER BY n") == list(range(59))


@pytest.mark.parametrize("text", ["", "null", "a,b", "],[", " é😀 ", "\x7f", "\u2028", '"', "]\n[", "\\.", "\\N", None])
def test_a_run_of_simple_rows_is_stored_unchanged(pipeline, text):
    pipeline.sink.execute("CREATE TABLE notes (n numeric, note text, is_even bool, event_id uuid)")
    expected_rows = []

    def handle(event, tx):
        n = event.payload["n"]
        expected_rows.append(row := (n * 10**30, text, n % 2 == 0, event.id))
        tx.insert("notes", **dict(zip(("n", "note", "is_even", "event_id"), row, strict=True)))

    pipeline.deliver(build_consumer(handle), *(make_event(n, n) for n in range(20)))
    assert pipeline.sink.execute("SELECT * FROM notes ORDER BY n").fetchall() == expected_rows
