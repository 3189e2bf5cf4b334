"""Steps whose queued writes the engine may regroup, combine into multi-row upserts, or sum."""

from postgres.differential.step import register_step

ADD = "INSERT INTO {table} AS t VALUES (%s, %s) ON CONFLICT (key) DO UPDATE SET amount = t.amount + excluded.amount"

# For each table: its columns after `key`, and the amounts to add.
SUM_CASES = {
    "plain": ("amount bigint NOT NULL", [1, 2, 3]),
    "null": ("amount bigint", [1] * 30 + [None]),
    "overflow": ("amount smallint", [9000, 1]),
    "mixed_signs": ("amount smallint", [20000, -20000]),
    "check": ("amount int CHECK (amount % 7 <> 3)", [1, 2]),
    "serial": ("amount int, aggregate text, id serial", [1]),
    "rounding": ("amount numeric(9, -1)", [4]),
}


def _register_sum_step(name, columns, amounts):
    table = f"sums_{name}"

    @register_step(
        f"CREATE TABLE {table} (key text PRIMARY KEY, {columns})",
        name=f"sum_{name}",
        is_composable=False,
        is_order_dependent="serial" in columns,
    )
    def add_amount(context):
        context.tx.defer(ADD.format(table=table), (context.aggregate, context.rng.choice(amounts)))


for case_name, case in SUM_CASES.items():
    _register_sum_step(case_name, *case)


@register_step("CREATE TABLE nullable_keys (key text UNIQUE, amount int)")
def upsert_with_null_key(context):
    context.tx.defer(ADD.format(table="nullable_keys"), (None if context.choose(0.3) else context.aggregate, 1))


@register_step("CREATE TABLE numeric_keys (key int PRIMARY KEY, amount int)")
def upsert_with_keys_that_only_postgresql_finds_equal(context):
    number = int(context.aggregate[1:])
    context.tx.defer(ADD.format(table="numeric_keys"), (context.rng.choice([number, str(number), f" {number}"]), 1))


@register_step(
    "CREATE TABLE totals (key text PRIMARY KEY, amount bigint)", is_composable=False, is_order_dependent=True
)
def upsert_with_subquery(context):
    statement = """
        INSERT INTO totals VALUES (%s, %s)
        ON CONFLICT (key) DO UPDATE SET amount = (SELECT sum(amount) FROM totals) / 7 + 1"""
    context.tx.defer(statement, (context.aggregate, context.n))


@register_step("CREATE TABLE latest (key text PRIMARY KEY, n int, label varchar(2))")
def upsert_with_condition(context):
    statement = """
        INSERT INTO latest (key, n, label) VALUES (%s, %s, %s)
        ON CONFLICT (key) DO UPDATE SET n = excluded.n, label = excluded.label WHERE excluded.n > latest.n
    """
    context.tx.defer(
        statement, (context.aggregate, context.rng.randrange(99), "long" if context.choose(0.03) else "ok")
    )


FAMILY = """
    CREATE TABLE mothers (n int PRIMARY KEY, aggregate text, id serial);
    CREATE TABLE daughters (n int REFERENCES mothers, aggregate text, id serial)
"""


@register_step(FAMILY, is_composable=False)
def insert_parent_then_children(context):
    context.tx.insert("mothers", n=context.n, aggregate=context.aggregate)
    for _ in range(2):
        context.tx.defer(t"INSERT INTO daughters (n, aggregate) VALUES ({context.n}, {context.aggregate})")


@register_step(FAMILY, is_composable=False, is_order_dependent=True)
def insert_child_of_a_later_parent(context):
    context.tx.insert("mothers", n=context.n, aggregate=context.aggregate)
    context.tx.insert("daughters", n=context.n + (context.n == 30), aggregate=context.aggregate)


@register_step(
    "CREATE SEQUENCE tickets; CREATE TABLE lefts (n int, aggregate text, id int DEFAULT nextval('tickets'))",
    "CREATE TABLE rights (LIKE lefts INCLUDING DEFAULTS); CREATE VIEW sides AS TABLE lefts UNION ALL TABLE rights",
    is_composable=False,
)
def insert_into_tables_with_one_sequence(context):
    context.tx.insert("lefts", n=context.n, aggregate=context.aggregate)
    context.tx.insert("rights", n=-context.n, aggregate=context.aggregate)


@register_step(
    "CREATE TABLE heads (n int, aggregate text, id serial); CREATE TABLE tails (n int, aggregate text, id int)",
    "CREATE VIEW pairs AS SELECT heads.n AS head, tails.n AS tail FROM heads JOIN tails USING (id)",
    is_composable=False,
)
def insert_with_the_last_sequence_value(context):
    context.tx.insert("heads", n=context.n, aggregate=context.aggregate)
    context.tx.defer("INSERT INTO tails VALUES (%s, %s, currval('heads_id_seq'))", (context.n, context.aggregate))


@register_step(
    "CREATE TABLE facts (n int); CREATE TABLE snapshots (n int, fact_count bigint)",
    is_composable=False,
    is_order_dependent=True,
)
def insert_then_count_in_another_table(context):
    context.tx.insert("facts", n=context.n)
    context.tx.defer("INSERT INTO snapshots SELECT %s, count(*) FROM facts", (context.n,))
