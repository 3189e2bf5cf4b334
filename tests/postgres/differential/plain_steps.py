"""Steps that read, write, roll back and fail through `tx` alone."""

import copy
import random
import sys
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from uuid import UUID

import psycopg
lazy import django.db.transaction

import tailbox
from postgres.differential.async_adapter import AsyncTxAdapter
from postgres.differential.reference import PlainTx
from postgres.differential.step import HandlerError, define_function, register_step

BALANCES = """
    CREATE TABLE balances (aggregate text PRIMARY KEY, history text NOT NULL, amount int NOT NULL CHECK (amount < 500))
"""
UPSERT = """
    INSERT INTO balances VALUES (%s, %s, %s) ON CONFLICT (aggregate)
    DO UPDATE SET history = balances.history || ',' || excluded.history, amount = balances.amount + excluded.amount
"""
ORDERS = """
    CREATE TABLE orders (id bigserial, aggregate text, n int, total int, PRIMARY KEY (aggregate, n));
    CREATE TABLE lines (
        id bigserial, aggregate text, n int, amount int, FOREIGN KEY (aggregate, n) REFERENCES orders ON DELETE CASCADE
    )
"""
COUNTERS = "CREATE TABLE counters (name text PRIMARY KEY, total int); INSERT INTO counters VALUES ('shared', 0)"


@register_step(BALANCES)
def upsert(context):
    for _ in range(context.rng.choice([1, 1, 2])):
        context.tx.defer(UPSERT, (context.aggregate, str(context.n), 400 if context.choose(0.05) else 20))


@register_step(BALANCES)
def insert_unless_present(context):
    context.tx.defer(t"INSERT INTO balances VALUES ({context.aggregate}, {str(context.n)}, 0) ON CONFLICT DO NOTHING")


@register_step(BALANCES)
def update_merge_and_delete(context):
    merge = """
        MERGE INTO balances USING (SELECT %(key)s::text AS key) source ON aggregate = key
        WHEN MATCHED THEN UPDATE SET amount = amount + 1 WHEN NOT MATCHED THEN INSERT VALUES (key, %(n)s::text, 0)
    """
    update = "UPDATE balances SET history = history || '%%' || %(n)s::text WHERE aggregate = %(key)s"
    statement = context.rng.choice([merge, merge, update, update, "DELETE FROM balances WHERE aggregate = %(key)s"])
    context.tx.defer(statement, {"key": context.aggregate, "n": context.n})


@register_step(BALANCES)
def read_then_write(context):
    row = context.tx.execute("SELECT amount FROM balances WHERE aggregate = %s", (context.aggregate,)).fetchone()
    context.tx.defer(UPSERT, (context.aggregate, f"{context.n}:{row}", 1))


@register_step(COUNTERS)
def increment_shared_row(context):
    total = context.fetch_value("SELECT total FROM counters WHERE name = %s FOR UPDATE", "shared")
    context.tx.defer("UPDATE counters SET total = %s", (total + context.n,))


@register_step(ORDERS)
def insert_parent_and_children(context):
    key = {"aggregate": context.aggregate, "n": context.n}
    if context.choose(0.05):
        context.tx.insert("lines", **key, amount=0)  # refused, although its parent follows
    context.tx.insert("orders", **key)
    for amount in range(3):
        context.tx.insert("lines", **key, amount=amount)
        if context.choose(0.1):
            total = "UPDATE orders SET total = (SELECT count(*) FROM lines l WHERE l.aggregate = %(aggregate)s)"
            context.tx.defer(f"{total} WHERE aggregate = %(aggregate)s AND n = %(n)s", key)
    if context.choose(0.1):
        context.tx.defer("DELETE FROM orders WHERE aggregate = %(aggregate)s AND n < %(n)s", key)


@register_step(
    "CREATE TABLE deposits (id bigserial, aggregate text); CREATE TABLE statements (LIKE deposits, row_count int)",
    "ALTER TABLE statements ALTER id SET DEFAULT nextval('deposits_id_seq')",
    "CREATE VIEW deposits_and_statements AS SELECT *, NULL AS row_count FROM deposits UNION ALL TABLE statements",
)
def write_tables_that_share_a_sequence(context):
    context.tx.insert("deposits", aggregate=context.aggregate)
    context.tx.insert("statements", aggregate=context.aggregate, row_count=context.n)


@register_step(
    "CREATE TABLE inputs (aggregate text); CREATE TABLE summaries (id bigserial, aggregate text, input_count int)",
    define_function(
        "count_inputs(key text)", "RETURN count(*) FROM public.inputs WHERE aggregate = key", "int", "STABLE"
    ),
)
def queue_statement_that_reads_another_queued_table(context):
    context.tx.insert("inputs", aggregate=context.aggregate)
    statement = "INSERT INTO summaries (aggregate, input_count) VALUES (%s, count_inputs(%s))"
    context.tx.defer(statement, (context.aggregate, context.aggregate))


@register_step("CREATE TABLE numbered (id bigserial, aggregate text, row_number int)")
def queue_statement_that_reads_its_own_table(context):
    key = context.aggregate
    context.tx.defer(
        t"INSERT INTO numbered (aggregate, row_number) VALUES ({key}, (SELECT count(*) FROM numbered "
        t"WHERE aggregate = {key}))"
    )


@register_step(
    define_function("count_tickets()", "RETURN count(*) FROM public.tickets", "int", "STABLE"),
    define_function("count_stubs()", "RETURN count(*) FROM public.stubs", "int", "STABLE"),
    "CREATE DOMAIN stub_number AS int DEFAULT count_stubs()",
    "CREATE TABLE tickets (kind text, number int DEFAULT count_tickets())",
    "CREATE TABLE stubs (kind text, n stub_number)",
    is_composable=False,
)
def insert_with_default_that_reads_the_table(context):
    # The lock makes the numbers independent of concurrency, and the rows do not say which event wrote them.
    context.tx.execute("LOCK tickets, stubs")
    for table in ("tickets", "stubs"):
        for _ in range(20 if context.choose(0.3) else 1):
            context.tx.insert(table, kind="any")


@register_step("CREATE TABLE serials (id int GENERATED ALWAYS AS IDENTITY, aggregate text, n int)")
def read_generated_key(context):
    context.tx.insert("serials", aggregate=context.aggregate, n=context.n)
    if context.choose(0.03):
        for _ in range(20):
            context.tx.insert("serials", id=0, aggregate=context.aggregate)  # COPY would accept this
    if context.choose(0.3):
        context.record("last", context.fetch_value("SELECT n FROM serials WHERE id = (SELECT lastval())"))


@dataclass
class Address:
    lines: list[str]


@register_step(
    "CREATE TABLE documents (id bigserial, aggregate text, body jsonb, address jsonb, tags int[], raw bytea)"
)
def change_values_after_queueing(context):
    body, address, tags, raw = {"items": [context.n]}, Address(["a"]), [context.n], bytearray(b"a")
    context.tx.insert("documents", aggregate=context.aggregate, body=body, address=address, tags=tags, raw=raw)
    context.tx.defer("INSERT INTO documents (aggregate, tags) VALUES (%s, %s)", (context.aggregate, tags))
    context.tx.defer(t"INSERT INTO documents (aggregate, tags, raw) VALUES ({context.aggregate}, {tags}, {raw})")
    for container in (body["items"], address.lines, tags, raw):
        container.clear()


@register_step("CREATE TABLE mixed (id bigserial, aggregate text, value text DEFAULT 'default', amount numeric)")
def vary_types_and_columns(context):
    value = context.rng.choice(["a", None, 1, 2**40, 1.0, True, UUID(int=context.n)])
    amount = context.rng.choice([1, 0.1, 2**40, "1.50", None])
    context.tx.insert("mixed", aggregate=context.aggregate, value=value, amount=amount)
    if context.choose(0.2):
        context.tx.insert("mixed", amount=amount, aggregate=context.aggregate)
    if context.choose(0.5):
        context.tx.defer(
            t"INSERT INTO mixed (aggregate, value, amount) VALUES ({context.aggregate}, {value}, {amount})"
        )


@register_step(define_function("negate_n()", "NEW.n = -NEW.n; RETURN NEW", "trigger"))
def alter_table_between_inserts(context):
    table = f"log_{context.aggregate}"
    context.tx.execute(t"CREATE TABLE IF NOT EXISTS public.{table:i} (id bigserial, aggregate text, n int, key uuid)")
    for _ in range(20):
        context.tx.insert(f"public.{table}", aggregate=context.aggregate, n=context.n, key=UUID(int=context.n))
    if context.choose(0.2):
        context.defer_any_statement(f"ALTER TABLE public.{table} ALTER key TYPE text")
    elif context.choose(0.2):
        trigger = f"negate BEFORE INSERT ON public.{table} FOR EACH ROW EXECUTE FUNCTION public.negate_n()"
        context.tx.execute(f"CREATE OR REPLACE TRIGGER {trigger}")


@register_step()
def use_connection_directly(context):
    context.record("before")
    cursor = context.tx.connection.cursor()
    context.record("while a cursor is held")
    context.tx.execute("SELECT")
    row = (context.aggregate, context.n)
    if context.choose(0.5):
        cursor.executemany("INSERT INTO public.observations (aggregate, n) VALUES (%s, %s)", [row] * 2)
    else:
        with cursor.copy("COPY public.observations (aggregate, n) FROM STDIN") as copy:
            copy.write_row(row)
    update = "UPDATE public.observations SET value = 'seen' WHERE aggregate = %s AND n = %s AND label IS NULL"
    context.record("updated", context.tx.execute(update, row).rowcount)


@register_step()
def interleave_result_sets(context):
    first = context.tx.execute("SELECT generate_series(1, %s::int)", (3,))
    context.record("first", first.fetchone())
    second = context.tx.execute("SELECT count(*) FROM public.observations WHERE aggregate = %s", (context.aggregate,))
    context.record("both", (first.fetchall(), second.fetchone(), second.description[0].name))


@register_step()
def register_hook_and_effect(context):
    context.tx.on_commit(context.build_hook("tx"))
    if context.choose(0.3):
        context.tx.effect(context.event, "call", context.n)


@register_step()
def emit_follow_up(context):
    context.record("emitting")
    tx = context.tx
    target = tx.connection if isinstance(tx, PlainTx) else tx.target if isinstance(tx, AsyncTxAdapter) else tx
    for index in range(context.rng.choice([1, 1, 2])):
        tailbox.emit(target, context.outbox_type, context.aggregate, "Followed", [context.n, index])


@contextmanager
def _open_sql_savepoint(tx):
    tx.execute("SAVEPOINT by_hand")
    try:
        yield
        tx.execute("RELEASE by_hand")
    except Exception:
        tx.execute("ROLLBACK TO by_hand")
        tx.execute("RELEASE by_hand")
        raise


@contextmanager
def _open_sqlalchemy_savepoint(tx):
    with tx.session.begin_nested():
        tx.session.connection()  # a plain session sends SAVEPOINT only with its own next statement
        yield


SAVEPOINTS = {
    "tx": (None, lambda tx: tx.savepoint()),
    "psycopg": (None, lambda tx: tx.connection.transaction()),
    "sql": (None, _open_sql_savepoint),
    "atomic": ("django", lambda tx: django.db.transaction.atomic()),
    "begin_nested": ("sqlalchemy", _open_sqlalchemy_savepoint),
}


def _register_savepoint_step(kind, orm, open_savepoint):
    def write_block(context, depth):
        # A queued write fails later than an immediate one, so the block's choices must not depend on where it ends.
        context = copy.replace(context, rng=random.Random(context.rng.random()))
        context.record(f"before savepoint {depth}")
        with suppress(HandlerError, psycopg.DataError), open_savepoint(context.tx):
            context.record(f"in savepoint {depth}")
            if kind != "sql":  # no library knows of a savepoint made in SQL
                context.tx.on_commit(context.build_hook(f"savepoint {depth}"))
                if context.choose(0.1):
                    context.tx.effect(context.event, "call", -context.n)
            if depth == 0 and context.choose(0.3):
                write_block(context, 1)
            if context.choose(0.2):
                context.tx.execute("SELECT 1 / 0")
            if kind == "tx" and context.choose(0.2):
                context.tx.insert("public.observations", n="not a number")
            context.record(f"at the end of savepoint {depth}")
            if context.choose(0.3):
                raise HandlerError
        context.record(f"after savepoint {depth}")

    register_step(name=f"savepoint_by_{kind}", orm=orm)(lambda context: write_block(context, 0))


for _kind, (_orm, _open_savepoint) in SAVEPOINTS.items():
    _register_savepoint_step(_kind, _orm, _open_savepoint)


def _raise(error):
    raise error


def _swallow_sql_error(context):
    with suppress(psycopg.Error):
        context.tx.execute("SELECT 1 / 0")


FAILURES = {
    "exception": lambda context: _raise(HandlerError()),
    "exception_after_statement": lambda context: (context.tx.execute("SELECT"), _raise(HandlerError())),
    "reject": lambda context: _raise(tailbox.Reject("rejected")),
    "later": lambda context: _raise(tailbox.Later(3600)),
    "exit": lambda context: sys.exit(0),
    "sql_error": lambda context: context.tx.execute("SELECT 1 / 0"),
    "swallowed_sql_error": _swallow_sql_error,
    "queued_insert": lambda context: context.tx.insert("public.observations", aggregate="", n="x", label="", value=""),
    "queued_statement": lambda context: context.tx.defer("SELECT 1 / %s", (0,)),
    "unadaptable_value": lambda context: context.tx.insert("public.observations", value=object()),
}


def _register_failure_step(kind, fail):
    @register_step(name=f"fail_by_{kind}")
    def fail_sometimes(context):
        context.record("before the failure")
        context.tx.on_commit(context.build_hook(kind))
        is_failing, is_transient = context.choose(0.1), context.choose(0.5)
        if is_failing and not (is_transient and context.is_retry):
            fail(context)


for _kind, _fail in FAILURES.items():
    _register_failure_step(_kind, _fail)
