"""What a handler leaves in the transaction does not reach the next, and a batch ends before it exhausts the server."""

from contextlib import suppress
from uuid import UUID

import psycopg
import pytest

from lab.servers import make_unique_name
from support import build_consumer, fetch_column, fetch_value, insert_applied_row, make_event

COUNT_SUBTRANSACTIONS = """
    SELECT subxact_count + 1000 * subxact_overflowed::int
    FROM pg_stat_clear_snapshot(), pg_stat_get_backend_idset() b, pg_stat_get_backend_subxact(b)
    WHERE pg_stat_get_backend_pid(b) = pg_backend_pid()
"""


def make_events(count):
    return [make_event(n, n) for n in range(count)]


def test_a_uuid_in_a_text_column_keeps_its_dashes(pipeline):
    consumer = build_consumer(lambda event, tx: tx.insert("applied", aggregate=UUID(int=1), n=0))
    pipeline.deliver(consumer, *make_events(100))
    assert fetch_column(pipeline.sink, "SELECT DISTINCT aggregate FROM applied") == [str(UUID(int=1))]


@pytest.mark.parametrize("volatility", ["STABLE", "IMMUTABLE"])
def test_a_check_that_reads_its_table_sees_each_earlier_row(pipeline, volatility):
    pipeline.sink.execute(f"""
        CREATE FUNCTION count_before(int) RETURNS bigint {volatility} LANGUAGE plpgsql
            AS 'BEGIN RETURN (SELECT count(*) FROM applied); END';
        ALTER TABLE applied ADD CHECK (count_before(n) < 10)
    """)
    result = pipeline.deliver(build_consumer(insert_applied_row), *make_events(40))
    assert (result.applied, result.parked, pipeline.fetch_applied()) == (10, 30, list(range(10)))


def test_a_run_of_inert_inserts_is_sent_as_one_statement(pipeline):
    pipeline.deliver(build_consumer(insert_applied_row), *make_events(100))
    assert fetch_value(pipeline.sink, "SELECT count(DISTINCT cmin::text) FROM applied") == 1


@pytest.mark.parametrize(
    "set_search_path",
    [
        lambda tx: tx.execute("SET LOCAL search_path = acme"),
        lambda tx: tx.execute("SET search_path = acme"),
        lambda tx: tx.defer("SELECT set_config('search_path', %s, true)", ("acme",)),
        lambda tx: tx.defer("SELECT public.use_acme()"),
        lambda tx: tx.connection.execute("SELECT public.use_acme()"),
    ],
    ids=["SET LOCAL", "SET", "queued", "queued function", "connection"],
)
def test_a_search_path_applies_to_its_own_event_only(pipeline, set_search_path):
    pipeline.sink.execute("""
        CREATE SCHEMA acme; CREATE TABLE acme.applied (aggregate text, n int);
        CREATE FUNCTION use_acme() RETURNS void LANGUAGE plpgsql AS 'BEGIN SET LOCAL search_path = acme; END'
    """)

    def handle(event, tx):
        if event.payload["n"] % 25 == 0:
            set_search_path(tx)
        insert_applied_row(event, tx)

    pipeline.deliver(build_consumer(handle), *make_events(100))
    assert fetch_column(pipeline.sink, "SELECT n FROM acme.applied ORDER BY n") == [0, 25, 50, 75]
    assert pipeline.fetch_applied() == [n for n in range(100) if n % 25]


def test_a_role_does_not_make_other_events_fail(pipeline):
    role = make_unique_name("role")
    pipeline.sink.execute(t"CREATE ROLE {role:i}")

    def handle(event, tx):
        insert_applied_row(event, tx)
        tx.execute(t"SET LOCAL ROLE {role:i}")
        if event.payload["n"] == 7:
            raise ValueError

    result = pipeline.deliver(build_consumer(handle), *make_events(20))
    assert (result.applied, [error.partition("\n")[0] for error in result.errors]) == (19, ["ValueError"])


@pytest.mark.parametrize(
    "open_savepoint", [lambda tx: tx.savepoint(), lambda tx: tx.connection.transaction()], ids=["tx", "psycopg"]
)
def test_a_rolled_back_savepoint_undoes_queued_writes_hooks_and_effects(pipeline, open_savepoint):
    calls = []

    def handle(event, tx):
        with suppress(ValueError), open_savepoint(tx):
            tx.insert("applied", aggregate="undone", n=99)
            tx.on_commit(lambda: calls.append("hook"))
            tx.effect(event, "call")
            raise ValueError
        insert_applied_row(event, tx)

    consumer = build_consumer(handle)
    consumer.effect("call")(calls.append)
    pipeline.deliver(consumer, *make_events(3))
    assert (pipeline.fetch_applied(), calls) == ([0, 1, 2], [])


@pytest.mark.parametrize("method", ["execute", "defer"])
def test_each_event_can_create_the_same_temporary_table(pipeline, method):
    pipeline.sink.execute("""
        CREATE FUNCTION create_scratch() RETURNS void LANGUAGE plpgsql
            AS 'BEGIN CREATE TEMP TABLE scratch (n int) ON COMMIT DROP; END'
    """)
    consumer = build_consumer(lambda event, tx: getattr(tx, method)("SELECT create_scratch()"))
    result = pipeline.deliver(consumer, *make_events(200))
    assert (result.applied, result.parked) == (200, 0)


@pytest.mark.parametrize("method", ["execute", "defer"])
def test_a_batch_ends_before_its_advisory_locks_fill_the_lock_table(pipeline, method):
    pipeline.sink.execute("ALTER TABLE applied ADD transaction_id xid8 DEFAULT pg_current_xact_id()")

    def handle(event, tx):
        lock = "SELECT pg_advisory_xact_lock(%s, key) FROM generate_series(1, 3) key"
        getattr(tx, method)(lock, (event.payload["n"],))
        insert_applied_row(event, tx)

    assert pipeline.deliver(build_consumer(handle), *make_events(1000)).applied == 1000
    batch_sizes = fetch_column(pipeline.sink, "SELECT count(*) FROM applied GROUP BY transaction_id")
    assert 3 * max(batch_sizes) <= 2 * int(fetch_value(pipeline.sink, "SHOW max_locks_per_transaction"))


@pytest.mark.parametrize("is_in_function", [False, True], ids=["savepoint", "exception block"])
def test_a_batch_stays_under_64_subtransactions(pipeline, is_in_function):
    pipeline.sink.execute("""
        CREATE FUNCTION insert_guarded() RETURNS void LANGUAGE plpgsql
            AS 'BEGIN INSERT INTO applied (aggregate) VALUES (1); EXCEPTION WHEN check_violation THEN NULL; END'
    """)
    subtransaction_counts = []

    def handle(event, tx):
        if is_in_function:
            tx.execute("SELECT insert_guarded()")
        else:
            with tx.savepoint():
                insert_applied_row(event, tx)
        subtransaction_counts.append(tx.execute(COUNT_SUBTRANSACTIONS).fetchone()[0])

    assert pipeline.deliver(build_consumer(handle), *make_events(300)).applied == 300
    assert 1 < max(subtransaction_counts) < 64


def test_an_awaitable_hook_is_run(pipeline):
    calls = []

    async def notify():
        calls.append("called")

    pipeline.deliver(build_consumer(lambda event, tx: tx.on_commit(notify)), make_event("a", 0))
    assert calls == ["called"]


def test_a_failed_queued_write_names_its_handler_and_statement(pipeline):
    (error,) = pipeline.deliver(build_consumer(insert_applied_row), make_event("a", -1)).errors
    assert 'insert_applied_row: INSERT INTO "applied"' in error
    assert "support.py:" in fetch_value(pipeline.sink, "SELECT error_location FROM tailbox.parked_events")


def test_a_t_string_is_queued_with_the_values_that_it_had(pipeline):
    def handle(event, tx):
        values = [event.payload["n"]]
        tx.defer(t"INSERT INTO applied (aggregate, n) VALUES ('100%', ({values}::int[])[1])")
        values[0] = -1

    pipeline.deliver(build_consumer(handle), *make_events(3))
    assert pipeline.fetch_applied("100%") == [0, 1, 2]


def test_no_prepared_statement_outlives_its_batch(pipeline):
    prepared_counts = []

    def handle(event, tx):
        if event.payload["n"] == 10:
            query = "SELECT count(*) FROM pg_prepared_statements WHERE name LIKE 'tailbox%'"
            prepared_counts.append(psycopg.Cursor(tx.connection).execute(query).fetchone()[0])
        tx.defer("INSERT INTO applied (aggregate, n) VALUES ('a', %s)", (event.payload["n"],))

    pipeline.deliver(build_consumer(handle, batch_size=10), *make_events(11))
    assert prepared_counts == [0]
