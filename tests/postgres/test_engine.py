"""The batch engine, through tailbox.testing: real PostgreSQL, no Kafka."""

import contextlib
import gc
import random
import sys
import time
import weakref
from datetime import UTC, datetime, timedelta, timezone
from decimal import Decimal
from uuid import UUID

import msgspec
import psycopg
import pytest
from psycopg.types.json import Jsonb

import tailbox
from support import build_consumer, fetch_column, fetch_value, insert_applied_row, make_event


def ignore_sql_error(tx):
    with contextlib.suppress(psycopg.Error):
        tx.execute("SELECT 1 / 0")


def ignore_queued_error(tx):
    tx.insert("applied", aggregate="x", n=-1)
    with contextlib.suppress(psycopg.Error):
        tx.execute("SELECT 1")


def ignore_errors_of(statement):
    def inject_fault(tx):
        with contextlib.suppress(Exception):
            tx.execute(statement)
        with contextlib.suppress(Exception):
            tx.execute("INSERT INTO applied (aggregate, n) VALUES ('stray', 99)")

    return inject_fault


def roll_back_then_write(tx):
    connection = tx.connection
    connection.execute("ROLLBACK")
    connection.execute("INSERT INTO applied (aggregate, n) VALUES ('stray', 99)")


def build_raiser(error):
    def inject_fault(tx):
        raise error

    return inject_fault


FAULTS = {
    "raises": (build_raiser(ValueError("boom \x00 \ud800")), "boom"),
    "raises after SQL": (lambda tx: tx.execute("SELECT 1") and 1 / 0, "ZeroDivisionError"),
    "raises Rollback": (build_raiser(psycopg.Rollback()), "Rollback"),
    "another database is down": (build_raiser(psycopg.OperationalError("connection refused")), "refused"),
    "bad SQL": (lambda tx: tx.execute("SELECT nothing"), "UndefinedColumn"),
    "bad insert": (lambda tx: tx.insert("applied", aggregate="x", n=-1), "CheckViolation"),
    "unadaptable insert": (lambda tx: tx.insert("applied", aggregate="x", n=object()), "adapt"),
    "bad defer": (lambda tx: tx.defer("SELECT 1 / %s", (0,)), "DivisionByZero"),
    "deferred constraint": (lambda tx: tx.defer("INSERT INTO late VALUES (1), (1)"), "UniqueViolation"),
    "ignores an SQL error": (ignore_sql_error, "caught an SQL error"),
    "ignores a queued error": (ignore_queued_error, "CheckViolation"),
    "commits": (ignore_errors_of("COMMIT"), "transaction"),
    "defers a commit": (lambda tx: tx.defer("COMMIT"), "must not commit"),
    "defers a rollback": (lambda tx: tx.defer("ROLLBACK", ()), "ended the transaction"),
    "calls commit()": (lambda tx: tx.connection.commit(), "commit"),
    "rolls back": (ignore_errors_of("ROLLBACK"), "ended the transaction"),
    "rolls back and chains": (ignore_errors_of("ROLLBACK AND CHAIN"), "ended the transaction"),
    "rolls back, then writes": (roll_back_then_write, "ended the transaction"),
    "kills its connection": (lambda tx: tx.execute("SELECT pg_terminate_backend(pg_backend_pid())"), "lost"),
    "exits": (lambda tx: sys.exit(0), "SystemExit"),
    "always conflicts": (lambda tx: tx.execute("DO $$ BEGIN RAISE serialization_failure; END $$"), "Serialization"),
    "another database is read-only": (build_raiser(psycopg.errors.ReadOnlySqlTransaction("replica")), "ReadOnly"),
    "a linked database is read-only": (
        lambda tx: tx.execute("DO $$ BEGIN RAISE read_only_sql_transaction; END $$"),
        "ReadOnly",
    ),
    "rolls back and chains unobserved": (
        lambda tx: psycopg.Cursor(tx.connection).execute("ROLLBACK AND CHAIN"),
        "tailbox_call",
    ),
    "commits unobserved": (lambda tx: psycopg.Cursor(tx.connection).execute("COMMIT"), "must not commit"),
    "sleeps": (lambda tx: time.sleep(3600), "deadline"),
    "sleeps in SQL": (lambda tx: tx.execute("SELECT pg_sleep(3600)"), "deadline"),
}


@pytest.mark.parametrize("batch", [False, True], ids=["on", "on_batch"])
@pytest.mark.parametrize("fault_name", FAULTS)
def test_a_bad_event_holds_up_its_own_aggregate_and_nothing_is_lost_or_doubled(pipeline, fault_name, batch):
    pipeline.sink.execute("CREATE TABLE late (n int UNIQUE DEFERRABLE INITIALLY DEFERRED)")
    inject_fault, expected_cause = FAULTS[fault_name]
    is_broken = True

    def handle(event, tx):
        insert_applied_row(event, tx)
        if is_broken and event.payload["n"] == 21:
            inject_fault(tx)

    handler = (lambda events, tx: [handle(event, tx) for event in events]) if batch else handle
    consumer = build_consumer(handler, batch, handler_timeout=1 if "sleeps" in fault_name else 60)
    result = pipeline.deliver(consumer, *(make_event(n % 4, n) for n in range(40)))
    assert sorted(pipeline.fetch_applied()) == [n for n in range(40) if n not in (21, 25, 29, 33, 37)]
    claimed_and_parked = "SELECT count(*) FROM tailbox.processed_events JOIN tailbox.parked_events USING (event_id)"
    assert fetch_value(pipeline.sink, claimed_and_parked) == 0
    assert result.parked == 5 and len(result.errors) == 1 and expected_cause in result.errors[0]
    is_broken = False
    assert pipeline.deliver(consumer, retry=True).applied == 5
    pipeline.assert_once_and_in_order(40)


@pytest.mark.parametrize("prepare_threshold", [5, None], ids=["prepared", "as behind a pooler"])
def test_a_write_and_the_next_read_each_answer_for_their_own_failure(pipeline, monkeypatch, prepare_threshold):
    monkeypatch.setattr(psycopg.Connection, "prepare_threshold", prepare_threshold)
    counts = {}

    def read_then_write(event, tx):
        n, query = event.payload["n"], "SELECT count(*) / %s FROM applied"
        if n == 50:
            with pytest.raises(psycopg.ProgrammingError, match="adapt"):
                tx.execute(query, (object(),))
        (counts[n],) = tx.execute(query, (0 if n == 40 else 1,)).fetchone()
        tx.insert("applied", aggregate=event.aggregate_id, n=-1 if n == 20 else n)

    result = pipeline.deliver(build_consumer(read_then_write), *(make_event(n, n) for n in range(60)))
    good = [n for n in range(60) if n not in (20, 40)]
    assert pipeline.fetch_applied() == good and [counts[n] for n in good] == list(range(58))
    assert [error.split(":")[0].split(".")[-1] for error in result.errors] == ["CheckViolation", "DivisionByZero"]


def test_repeats_are_applied_once_and_other_types_are_recorded_as_ignored(pipeline, caplog):
    caplog.set_level("INFO")
    first, other = make_event("a", 0), make_event("a", 9, "Other")
    consumer = build_consumer(insert_applied_row)
    assert pipeline.deliver(consumer, first, first, other, make_event("a", 8, "Other")).duplicate == 1
    assert pipeline.deliver(consumer, first, other, make_event("a", 1)).duplicate == 2
    assert pipeline.fetch_applied() == [0, 1]
    outcomes = fetch_column(pipeline.sink, "SELECT outcome FROM tailbox.processed_events ORDER BY 1")
    assert outcomes == ["applied", "applied", "ignored", "ignored"]
    assert caplog.text.count("No handler for event type 'Other'") == 1
    assert (
        pipeline.deliver(build_consumer(insert_applied_row, unhandled="park"), make_event("b", 0, "Other")).parked == 1
    )


def test_a_handler_reads_what_was_queued_as_it_was_when_queued(pipeline):
    pipeline.sink.execute("CREATE TABLE documents (a jsonb, b jsonb, c int[], d bytea)")
    counts = []

    def handle(event, tx):
        document, numbers, raw = {"v": 1}, [1], bytearray(b"1")
        tx.insert("documents", a=document, b=Jsonb(document), c=numbers, d=raw)
        tx.defer("INSERT INTO documents VALUES (%(a)s, %(a)s, %(c)s, %(d)s)", {"a": document, "c": numbers, "d": raw})
        document["v"], numbers[0], raw[0] = 2, 2, 2
        counts.append(tx.execute(t"SELECT count(*) FROM documents WHERE a ->> 'v' = {'1'}").fetchone()[0])

    pipeline.deliver(build_consumer(handle), make_event("a", 0), make_event("b", 1))
    assert counts == [2, 4]
    assert pipeline.sink.execute("SELECT DISTINCT * FROM documents").fetchall() == [({"v": 1}, {"v": 1}, [1], b"1")]


NOON = datetime(2027, 1, 1, 12, tzinfo=timezone(timedelta(hours=5)))
TABLES = {
    "plain": ("CREATE TABLE {t} (v text)", "a\tb\\N\n'\""),
    "UUID in text": ("CREATE TABLE {t} (v text)", UUID(int=7)),
    "text in interval day": ("CREATE TABLE {t} (v interval day)", "1"),
    "null": ("CREATE TABLE {t} (v text DEFAULT 'x')", None),
    "aware time in timestamp": ("CREATE TABLE {t} (v timestamp)", NOON),
    "float in integer": ("CREATE TABLE {t} (v int)", 1.6),
    "decimal in integer": ("CREATE TABLE {t} (v int)", Decimal("2.5")),
    "bool in text": ("CREATE TABLE {t} (v text)", True),
    "int in boolean": ("CREATE TABLE {t} (v boolean)", 1),
    "always identity": ("CREATE TABLE {t} (v int GENERATED ALWAYS AS IDENTITY)", 5),
    "view": ("CREATE TABLE {t}_base (v int); CREATE VIEW {t} AS TABLE {t}_base", 1),
    "rule": ("CREATE TABLE {t} (v int); CREATE RULE r AS ON INSERT TO {t} DO INSTEAD NOTHING", 1),
    "statement trigger": (
        "CREATE TABLE {t} (v int); CREATE FUNCTION {t}_f() RETURNS trigger LANGUAGE plpgsql AS "
        "'BEGIN UPDATE {t} SET v = v + 1; RETURN NULL; END'; "
        "CREATE TRIGGER x AFTER INSERT ON {t} EXECUTE FUNCTION {t}_f()",
        0,
    ),
}


@pytest.mark.parametrize("table_kind", TABLES)
def test_a_run_of_queued_inserts_stores_what_single_inserts_do(pipeline, table_kind):
    definition, value = TABLES[table_kind]
    pipeline.sink.execute(f"{definition.format(t='queued')}; {definition.format(t='direct')}")
    consumer = build_consumer(lambda events, tx: [tx.insert("queued", v=value) for _ in range(40)], True)
    result = pipeline.deliver(consumer, make_event("a", 0))
    try:
        with pipeline.sink.transaction():
            pipeline.sink.cursor().executemany("INSERT INTO direct (v) VALUES (%s)", [(value,)] * 40)
        expected_parked_count = 0
    except psycopg.Error:
        expected_parked_count = 1
    queued, direct = (fetch_column(pipeline.sink, f"SELECT v FROM {name} ORDER BY 1") for name in ("queued", "direct"))
    assert (result.parked, queued) == (expected_parked_count, direct)


@pytest.mark.parametrize("event_count", [1, 3, 40])
def test_table_and_column_names_stay_text(pipeline, event_count):
    pipeline.sink.execute('CREATE TABLE "odd""; %s" ("a b%" int)')
    consumer = build_consumer(lambda event, tx: tx.insert('odd"; %s', **{"a b%": 1}))
    assert pipeline.deliver(consumer, *(make_event("'; --%s", n) for n in range(event_count))).applied == event_count


def test_a_savepoint_lets_a_handler_catch_an_error_and_batches_use_none_of_their_own(pipeline):
    subtransactions = []
    query = (
        "SELECT subxact_count FROM pg_stat_get_backend_idset() b, pg_stat_get_backend_subxact(b) WHERE "
        "pg_stat_get_backend_pid(b) = pg_backend_pid()"
    )

    def handle(event, tx):
        insert_applied_row(event, tx)
        if event.payload["n"] == 199:
            subtransactions.append(tx.execute(query).fetchone()[0])
            with contextlib.suppress(psycopg.errors.CheckViolation), tx.savepoint():
                tx.insert("applied", aggregate="x", n=500)
                tx.insert("applied", aggregate="x", n=-1)

    pipeline.deliver(build_consumer(handle), *(make_event("a", n) for n in range(200)))
    pipeline.assert_once_and_in_order(200)
    assert subtransactions == [0]


def test_hooks_run_only_for_the_run_that_commits(pipeline):
    hooks = []

    def handle(event, tx):
        tx.on_commit(lambda: hooks.append(event.payload["n"]))
        tx.on_commit(lambda: 1 / 0)
        insert_applied_row(event, tx)

    pipeline.deliver(build_consumer(handle), make_event("a", 0), make_event("b", -1), make_event("c", 2))
    assert hooks == pipeline.fetch_applied() == [0, 2]


def test_reject_and_later_control_retries(pipeline):
    def handle(event, tx):
        raise {"never": tailbox.Reject("no"), "later": tailbox.Later(60), "plain": ValueError()}[event.aggregate_id]

    consumer = build_consumer(handle, max_attempts=2)
    schedule = """
        SELECT attempts, retry_at IS NULL FROM tailbox.parked_events
        JOIN tailbox.blocked_aggregates USING (aggregate) ORDER BY seq
    """
    pipeline.deliver(consumer, make_event("never", 0), make_event("later", 0), make_event("plain", 0))
    assert pipeline.sink.execute(schedule).fetchall() == [(1, True), (0, False), (1, False)]
    pipeline.deliver(consumer, retry=True)
    assert pipeline.sink.execute(schedule).fetchall()[1:] == [(0, False), (2, True)]


def test_a_serialization_failure_is_no_events_fault(pipeline):
    runs = []

    def handle(event, tx):
        insert_applied_row(event, tx)
        runs.append(event)
        if len(runs) < 15:
            tx.execute("DO $$ BEGIN RAISE serialization_failure; END $$")

    assert pipeline.deliver(build_consumer(handle), make_event("a", 0)).parked == 0
    assert pipeline.fetch_applied() == [0]


class Second(msgspec.Struct):
    n: int
    extra: str


def test_handlers_are_bound_to_schema_versions(pipeline):
    consumer = tailbox.Consumer("c", aggregates=["order"])
    consumer.on("Step", schema_version=1)(insert_applied_row)

    @consumer.on("Step", schema_version=2)
    def second(event: tailbox.Event[Second], tx):
        tx.insert("applied", aggregate=event.payload.extra, n=event.payload.n)

    events = [make_event("a", 1), make_event("b", 2, schema_version=2, extra="x"), make_event("c", 3, schema_version=3)]
    result = pipeline.deliver(consumer, *events, make_event("d", 4, schema_version=2))
    assert pipeline.fetch_applied() == [1, 2]
    assert "schema version 3" in result.errors[0] and "`extra`" in result.errors[1]


def test_stale_events_are_skipped(pipeline):
    consumer = build_consumer(insert_applied_row, versions="skip_stale")
    assert pipeline.deliver(consumer, *(make_event("a", v, version=v) for v in (2, 1, 5, 5))).stale == 2
    assert (
        pipeline.deliver(
            consumer, make_event("a", 4, version=4), make_event("a", 6, version=6), make_event("a", 0)
        ).stale
        == 1
    )
    assert pipeline.fetch_applied() == [2, 5, 6, 0]


@pytest.mark.parametrize("seed", range(3))
def test_early_events_wait_for_the_missing_version(pipeline, seed):
    rng = random.Random(seed)
    events = [make_event(n % 3, n, version=n // 3 + 1) for n in range(45)]
    rng.shuffle(events)
    consumer = build_consumer(insert_applied_row, versions="in_order")
    while events:
        pipeline.deliver(consumer, *events[: (size := rng.randrange(1, 12))])
        del events[:size]
    pipeline.assert_once_and_in_order(45)
    assert not pipeline.fetch_parked()


def test_an_event_from_before_the_prune_horizon_is_parked_unless_it_is_known(pipeline):
    consumer, known = build_consumer(insert_applied_row), make_event("a", 0)
    pipeline.deliver(consumer, known)
    unknown = make_event("b", 1)
    pipeline.sink.execute("UPDATE tailbox.consumers SET pruned_before = %s", (datetime.now(UTC),))
    result = pipeline.deliver(consumer, known, unknown, make_event("c", 2))
    assert (result.duplicate, result.parked, pipeline.fetch_applied()) == (1, 1, [0, 2])
    assert "may have been applied already" in result.errors[0]


def test_an_async_handler_hidden_by_a_decorator_is_parked_not_skipped(pipeline):
    async def awaited(event, tx): ...

    assert (
        "awaitable"
        in pipeline.deliver(build_consumer(lambda event, tx: awaited(event, tx)), make_event("a", 0)).errors[0]
    )


class Crash(BaseException):
    """Passes through the engine as a dying process would, with nothing cleaned up but the transaction."""


@pytest.mark.parametrize("seed", range(8))
def test_once_only_and_order_against_a_model(pipeline, seed):
    rng = random.Random(seed)
    kinds = ["Each", "Reads", "BatchA", "BatchB", "Unhandled"]
    events = [make_event(rng.randrange(12), n, rng.choice(kinds)) for n in range(400)]
    broken = {n: rng.choice(["raise", "sql", "queued", "reject"]) for n in rng.sample(range(400), 8)}
    crashes = set(rng.sample(range(400), 4))
    slow = set(rng.sample(range(400), 1))

    def handle(event, tx):
        insert_applied_row(event, tx)
        n = event.payload["n"]
        if event.type == "Reads":
            tx.execute("SELECT 1")
        if n in slow:
            slow.remove(n)
            tx.execute("SELECT pg_sleep(0.8)")  # ends the batch early
        if n in crashes:
            crashes.remove(n)
            raise Crash
        match broken.get(n):
            case "raise":
                raise ValueError
            case "reject":
                raise tailbox.Reject
            case "sql":
                tx.execute("SELECT 1 / 0")
            case "queued":
                tx.insert("applied", aggregate="x", n=-1)

    consumer = tailbox.Consumer("c", aggregates=["order"], batch_size=rng.choice([7, 60, 1000]))
    consumer.on("Each", "Reads")(handle)
    for kind in ("BatchA", "BatchB"):
        consumer.on_batch(kind)(lambda batch, tx: [handle(event, tx) for event in batch])

    def deliver(*batch, **options):
        while True:
            with contextlib.suppress(Crash):
                return pipeline.deliver(consumer, *batch, **options)

    def compute_expected():
        expected, blocked = {str(a): [] for a in range(12)}, set()
        for event in events:
            if event.type != "Unhandled" and event.payload["n"] in broken:
                blocked.add(event.aggregate_id)
            if event.type != "Unhandled" and event.aggregate_id not in blocked:
                expected[event.aggregate_id].append(event.payload["n"])
        return expected

    position = 0
    while position < len(events):
        end = position + rng.randrange(1, 120)
        deliver(*events[max(0, position - rng.choice([0, 0, 30])) : end])
        position = end
    while True:
        assert {aggregate: pipeline.fetch_applied(aggregate) for aggregate in compute_expected()} == compute_expected()
        if not broken:
            break
        for n in rng.sample(sorted(broken), min(3, len(broken))):
            del broken[n]
        deliver(*rng.sample(events, 20), retry=True)
    assert fetch_value(pipeline.sink, "SELECT count(*) FROM tailbox.processed_events") == 400
    assert not pipeline.fetch_parked() and not fetch_value(
        pipeline.sink, "SELECT count(*) FROM tailbox.blocked_aggregates"
    )


def test_a_finished_batch_is_freed_without_the_garbage_collector(pipeline):
    transactions, live_counts = weakref.WeakSet(), []

    def handle(event, tx):
        transactions.add(tx)
        live_counts.append(len(transactions))

    gc.disable()
    try:
        pipeline.deliver(build_consumer(handle, batch_size=1), *(make_event(n, n) for n in range(8)))
    finally:
        gc.enable()
    assert live_counts == [1] * 8
