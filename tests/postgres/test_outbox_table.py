"""What tailbox.outbox accepts and refuses, and the commit order that it records."""

import random
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

import tailbox
from lab.servers import make_unique_name
from support import fetch_column, fetch_value
from tailbox.clients import postgres
from tailbox.settings import Database
from tailbox.storage import migrations, publisher_state
from tailbox.storage.outbox import ROWS_OF_COMMIT, get_last_stamp

INSERT = "INSERT INTO tailbox.outbox (aggregatetype, aggregateid, type, payload) VALUES (%s, %s, %s, %s)"
IMMEDIATE = "SET CONSTRAINTS ALL IMMEDIATE"


def insert_step(connection, n, **columns):
    columns = {"aggregatetype": "order", "aggregateid": "a", "type": "Step", "payload": f'{{"n": {n}}}', **columns}
    values = ", ".join(["%s"] * len(columns))
    connection.execute(f"INSERT INTO tailbox.outbox ({', '.join(columns)}) VALUES ({values})", list(columns.values()))


def fetch_in_commit_order(connection):
    query = f"""
        SELECT (payload ->> 'n')::int FROM tailbox.commits c JOIN tailbox.outbox o ON {ROWS_OF_COMMIT}
        ORDER BY stamp, seq
    """
    return fetch_column(connection, query)


def test_a_plain_insert_is_a_complete_producer(pipeline):
    pipeline.outbox.execute(INSERT, ("order", "1", "Placed", "{}"))
    assert fetch_value(pipeline.outbox, "SELECT id FROM tailbox.outbox").version == 7
    assert fetch_value(pipeline.outbox, "SELECT count(*) FROM tailbox.commits") == 1


INVALID_ROWS = [
    *(((name, "1", "T", "{}"), "aggregatetype") for name in ("order item", "a#b", "", "a.b", "é", "a\n", "x" * 201)),
    *((("order", key, "T", "{}"), "aggregateid") for key in ("", "x" * 256)),
    *((("order", "1", name, "{}"), "type must") for name in ("", "x" * 256)),
    *((("order", "1", "T", text), "1,000,000") for text in (f'"{"x" * 999_999}"', f"[{'1e100000,' * 10}1]")),
]


@pytest.mark.parametrize(("row", "message"), INVALID_ROWS, ids=range(len(INVALID_ROWS)))
def test_a_row_that_would_stop_the_publisher_is_refused(pipeline, row, message):
    with pytest.raises(psycopg.errors.CheckViolation, match=message):
        pipeline.outbox.execute(INSERT, row)


def test_a_row_at_the_limits_is_accepted(pipeline):
    assert pipeline.outbox.execute(INSERT, ("x" * 200, "é" * 255, "T", f'"{"x" * 999_998}"')).rowcount == 1


def test_a_latin1_payload_is_measured_as_utf8(pipeline):
    name = make_unique_name("latin")
    pipeline.outbox.execute(t"CREATE DATABASE {name:i} ENCODING LATIN1 LOCALE 'C' TEMPLATE template0")
    try:
        with postgres.connect(Database("test", pipeline.settings.database.parameters | {"dbname": name})) as latin1:
            migrations.migrate(latin1, "outbox")
            latin1.execute(INSERT, ("order", "1", "T", f'"{"é" * 499_999}"'))
            with pytest.raises(psycopg.errors.CheckViolation, match="1200002 bytes"):
                latin1.execute(INSERT, ("order", "1", "T", f'"{"é" * 600_000}"'))
    finally:
        pipeline.outbox.execute(t"DROP DATABASE {name:i} WITH (FORCE)")


@pytest.mark.parametrize("role", ["origin", "replica"])
def test_an_update_is_refused(pipeline, role):
    insert_step(pipeline.outbox, 0)
    pipeline.outbox.execute(f"SET session_replication_role = {role}")
    with pytest.raises(psycopg.errors.RestrictViolation, match="insert-only"):
        pipeline.outbox.execute("UPDATE tailbox.outbox SET type = 'Other'")


@pytest.mark.parametrize("created_at", ["infinity", "-infinity", "9999-01-01", "0044-03-15 BC", "tomorrow"])
def test_an_impossible_created_at_is_replaced_by_the_current_time(pipeline, created_at):
    insert_step(pipeline.outbox, 0, created_at=created_at)
    query = "SELECT created_at BETWEEN now() - interval '1 minute' AND now() FROM tailbox.outbox"
    assert fetch_value(pipeline.outbox, query)


def test_a_past_created_at_is_kept(pipeline):
    insert_step(pipeline.outbox, 0, created_at="2020-02-03 04:05:06Z")
    assert fetch_value(pipeline.outbox, "SELECT created_at = '2020-02-03 04:05:06Z' FROM tailbox.outbox")


@pytest.mark.parametrize("seq", [-1, 0, 1, 10**15])
def test_an_explicit_seq_is_replaced(pipeline, seq):
    insert_step(pipeline.outbox, 0)
    with pipeline.outbox.transaction():
        insert_step(pipeline.outbox, 1)
        insert_step(pipeline.outbox, 2, seq=seq)
    assert fetch_in_commit_order(pipeline.outbox) == [0, 1, 2]


def test_an_explicit_txid_is_refused(pipeline):
    with pytest.raises(psycopg.errors.CheckViolation, match="omit them"):
        insert_step(pipeline.outbox, 0, txid="7")


def test_an_insert_in_the_replica_role_is_stamped(pipeline):
    pipeline.outbox.execute("SET session_replication_role = replica")
    insert_step(pipeline.outbox, 0)
    pipeline.emit("a", 1)
    assert fetch_in_commit_order(pipeline.outbox) == [0, 1]


def test_a_replicated_row_keeps_its_numbers_and_gets_no_second_stamp(pipeline):
    pipeline.outbox.execute("SET session_replication_role = replica")
    insert_step(pipeline.outbox, 0, txid="7", seq=41)
    assert pipeline.outbox.execute("SELECT txid::text, seq FROM tailbox.outbox").fetchall() == [("7", 41)]
    assert get_last_stamp(pipeline.outbox) == 0


def test_stamps_follow_commit_order_where_the_sequence_does_not(pipeline):
    pipeline.outbox.execute(
        "CREATE TABLE counter (n int); INSERT INTO counter VALUES (0); CREATE TABLE increments (id uuid, n int)"
    )
    increment = "WITH c AS (UPDATE counter SET n = n + 1 RETURNING n) INSERT INTO increments SELECT %s, n FROM c"

    def write_events(seed):
        rng = random.Random(seed)
        with psycopg.connect(pipeline.url) as connection:
            for _ in range(100):
                event_id = tailbox.emit(connection, "order", 1, "T", {})
                connection.execute(rng.choice([IMMEDIATE, "SELECT"]))
                connection.execute("SELECT pg_sleep(%s)", (rng.random() / 1000,))
                connection.execute(increment, (event_id,))
                connection.commit()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write_events, range(4)))
    query = "SELECT n FROM increments JOIN tailbox.outbox USING (id) JOIN tailbox.commits USING (txid) ORDER BY "
    assert fetch_column(pipeline.outbox, query + "stamp") == list(range(1, 401))
    assert fetch_column(pipeline.outbox, query + "seq") != list(range(1, 401))


@pytest.mark.parametrize("commit", ["COMMIT", "Commit /* traced */"])
@pytest.mark.parametrize(
    "steps",
    [
        [IMMEDIATE, "emit"],
        ["emit", IMMEDIATE],
        ["emit", "emit", IMMEDIATE, IMMEDIATE, "emit", IMMEDIATE],
        ["SET CONSTRAINTS tailbox.stamp_commit IMMEDIATE", "emit", "emit"],
        ["emit", "SAVEPOINT s", IMMEDIATE, "ROLLBACK TO s"],
        ["emit", IMMEDIATE, "SET CONSTRAINTS ALL DEFERRED", "emit"],
        ["emit", IMMEDIATE, "RESET ALL", "emit", "RESET ALL", IMMEDIATE, "RESET ALL", "emit"],
        ["emit", IMMEDIATE, "RESET ALL", "emit", "SAVEPOINT s", IMMEDIATE, "ROLLBACK TO s", "emit"],
    ],
    ids=lambda steps: ",".join(step.split()[-1] for step in steps),
)
def test_immediate_constraints_do_not_stamp_a_transaction_before_its_commit(pipeline, steps, commit):
    with psycopg.connect(pipeline.url, autocommit=True) as last_to_commit:
        last_to_commit.execute("BEGIN")
        numbers = iter(range(1, 10))
        for step in steps:
            insert_step(last_to_commit, next(numbers)) if step == "emit" else last_to_commit.execute(step)
        pipeline.emit("a", 0)
        last_to_commit.execute(commit)
    assert fetch_in_commit_order(pipeline.outbox) == list(range(steps.count("emit") + 1))
    assert fetch_value(pipeline.outbox, "SELECT count(*) FROM tailbox.stamp_requests") == 0


def test_every_row_is_stamped_despite_savepoints_and_immediate_constraints(pipeline):
    outbox = pipeline.outbox
    with outbox.transaction():
        pipeline.emit("a", 0)
        with outbox.transaction():
            pipeline.emit("a", 99)
            outbox.execute(IMMEDIATE)
            raise psycopg.Rollback
        pipeline.emit("a", 1)
        outbox.execute(IMMEDIATE)
        pipeline.emit("a", 2)
    pipeline.emit("a", 3)
    assert fetch_in_commit_order(outbox) == [0, 1, 2, 3]


def test_an_insert_nested_in_another_is_stamped_with_it(pipeline):
    pipeline.outbox.execute("""
        CREATE FUNCTION emit_inner() RETURNS jsonb LANGUAGE sql AS $$
            INSERT INTO tailbox.outbox (aggregatetype, aggregateid, type, payload) VALUES ('o', 'a', 'T', '{"n": 1}');
            SELECT '{"n": 2}'::jsonb $$;
        INSERT INTO tailbox.outbox (aggregatetype, aggregateid, type, payload)
        VALUES ('o', 'a', 'T', '{"n": 0}'), ('o', 'a', 'T', emit_inner())""")
    assert fetch_in_commit_order(pipeline.outbox) == [0, 1, 2]


def test_serializable_producers_do_not_conflict_over_their_stamps(pipeline):
    with psycopg.connect(pipeline.url) as first, psycopg.connect(pipeline.url) as second:
        for n, connection in enumerate((first, second)):
            connection.execute("SET TRANSACTION ISOLATION LEVEL SERIALIZABLE")
            insert_step(connection, n)
        for connection in (first, second, first, second):
            connection.execute(IMMEDIATE)
    assert fetch_in_commit_order(pipeline.outbox) == [1, 0]


REMOVALS = [
    "DELETE FROM tailbox.outbox",
    "TRUNCATE tailbox.outbox",
    "DELETE FROM tailbox.commits",
    "TRUNCATE tailbox.commits",
    "SET LOCAL session_replication_role = replica; DELETE FROM tailbox.outbox",
]


@pytest.mark.parametrize("statement", REMOVALS)
def test_events_can_be_removed_only_once_they_are_published(pipeline, statement):
    publisher_state.assign_relay(pipeline.outbox, "name", "prefix")
    pipeline.emit("a", 0)
    with pytest.raises(psycopg.errors.RestrictViolation, match="not known to be published"):
        pipeline.outbox.execute(statement)
    publisher_state.record_prune(pipeline.outbox, get_last_stamp(pipeline.outbox), None)
    pipeline.outbox.execute(statement)
    assert fetch_in_commit_order(pipeline.outbox) == []


@pytest.mark.parametrize("statement", REMOVALS)
def test_an_outbox_that_never_had_a_publisher_can_be_emptied(pipeline, statement):
    pipeline.emit("a", 0)
    pipeline.outbox.execute(statement)
    assert fetch_in_commit_order(pipeline.outbox) == []


@pytest.mark.parametrize("has_relay", [True, False])
def test_insert_and_delete_in_one_transaction_is_refused_without_a_connector(pipeline, has_relay):
    if has_relay:
        publisher_state.assign_relay(pipeline.outbox, "name", "prefix")
    with pytest.raises(psycopg.errors.RestrictViolation), pipeline.outbox.transaction():
        insert_step(pipeline.outbox, 0)
        pipeline.outbox.execute("DELETE FROM tailbox.outbox")
