"""Tables with the features under which several rows in one statement differ from a statement per row."""

from dataclasses import dataclass

from psycopg import sql

from postgres.differential.step import TENANT_ROLE, Step, define_function


@dataclass(frozen=True)
class Trait:
    """SQL fragments in which {table} is the table's name, and {cap} a row count that busy aggregates exceed."""

    columns: str = ""
    before: tuple[str, ...] = ()
    after: tuple[str, ...] = ()
    options: str = ""
    target: str = "{table}"
    role: str | None = None


_COUNT_NEW = "(SELECT count(*) FROM public.{table} WHERE aggregate = NEW.aggregate)"
_OBSERVE = "INSERT INTO public.{table}_audit (aggregate, n, value)"
_PARTITIONS = tuple(
    f"CREATE TABLE {{table}}_{index} PARTITION OF {{table}} FOR VALUES WITH (MODULUS 2, REMAINDER {index})"
    for index in (0, 1)
)


def _build_cap_check(volatility):
    body = "RETURN (SELECT count(*) FROM public.{table} WHERE aggregate = key) < {cap}"
    name = f"{{table}}_{volatility}"
    return Trait(f"CHECK (public.{name}(aggregate))", (define_function(f"{name}(key text)", body, "bool", volatility),))


def _define_trigger(name, timing, body, level="FOR EACH ROW", on="{table}", kind="TRIGGER"):
    function = f"{{table}}_{name}()"
    trigger = f"CREATE {kind} {name} {timing} INSERT ON {on} {level} EXECUTE FUNCTION {function}"
    return define_function(function, body, "trigger"), trigger


TRAITS = {
    "plain": Trait(),
    "check": Trait("CHECK (value >= 0)"),
    "stable_check": _build_cap_check("stable"),
    "volatile_check": _build_cap_check("volatile"),
    "falsely_immutable_check": _build_cap_check("immutable"),
    "check_through_operator": Trait(
        "CHECK (aggregate OPERATOR(public.<<<) value::{table}_value)",
        (
            "CREATE DOMAIN {table}_value AS int",
            define_function(
                "{table}_fits(key text, {table}_value)",
                "RETURN (SELECT count(*) FROM public.{table} WHERE aggregate = key) < {cap}",
                "bool",
                "STABLE",
            ),
            "CREATE OPERATOR <<< (FUNCTION = {table}_fits, LEFTARG = text, RIGHTARG = {table}_value)",
        ),
    ),
    "generated_columns": Trait(
        "doubled int GENERATED ALWAYS AS (value * 2) STORED, quotient int GENERATED ALWAYS AS (1 / (value + 1)) STORED"
    ),
    "default_from_setting": Trait("tenant text DEFAULT nullif(current_setting('app.tenant', true), '')"),
    "unique": Trait("UNIQUE (aggregate, value)"),
    "deferrable_unique": Trait("UNIQUE (value, aggregate) DEFERRABLE"),
    "deferred_unique": Trait("UNIQUE (aggregate, n, value) DEFERRABLE INITIALLY DEFERRED"),
    "self_reference": Trait(
        "UNIQUE (aggregate, value), FOREIGN KEY (aggregate, next_value) REFERENCES {table} (aggregate, value)"
    ),
    "before_trigger": Trait(
        "earlier_count int", after=_define_trigger("count", "BEFORE", f"NEW.earlier_count = {_COUNT_NEW}; RETURN NEW")
    ),
    "filtering_trigger": Trait(
        after=_define_trigger("filter", "BEFORE", "RETURN CASE WHEN NEW.value % 2 = 0 THEN NEW END")
    ),
    "after_trigger": Trait(
        after=_define_trigger("audit", "AFTER", f"{_OBSERVE} VALUES (NEW.aggregate, NEW.n, {_COUNT_NEW}); RETURN NULL")
    ),
    "statement_trigger": Trait(
        after=_define_trigger(
            "summary",
            "AFTER",
            f"{_OBSERVE} SELECT aggregate, n, count(*) FROM inserted GROUP BY 1, 2; RETURN NULL",
            "REFERENCING NEW TABLE AS inserted FOR EACH STATEMENT",
        )
    ),
    "deferred_trigger": Trait(
        after=_define_trigger(
            "validate",
            "AFTER",
            "IF NEW.value < 0 THEN RAISE check_violation; END IF; RETURN NULL",
            "DEFERRABLE INITIALLY DEFERRED FOR EACH ROW",
            kind="CONSTRAINT TRIGGER",
        )
    ),
    "partitioned": Trait(options="PARTITION BY HASH (aggregate)", after=_PARTITIONS),
    "partition_with_trigger": Trait(
        options="PARTITION BY HASH (aggregate)",
        after=_PARTITIONS
        + _define_trigger(
            "leaf", "AFTER", f"{_OBSERVE} VALUES (NEW.aggregate, NEW.n, {_COUNT_NEW}); RETURN NULL", on="{table}_1"
        ),
    ),
    "partition_with_check": Trait(
        options="PARTITION BY HASH (aggregate)",
        before=(
            define_function(
                "{table}_has_room(key text)",
                "RETURN (SELECT count(*) FROM public.{table} WHERE aggregate = key) < {cap}",
                "bool",
                "STABLE",
            ),
        ),
        after=(
            *_PARTITIONS,
            *(f"ALTER TABLE {{table}}_{index} ADD CHECK ({{table}}_has_room(aggregate))" for index in (0, 1)),
        ),
    ),
    "rule": Trait(
        after=(f"CREATE RULE copy AS ON INSERT TO {{table}} DO ALSO {_OBSERVE} VALUES (NEW.aggregate, 0, 0)",)
    ),
    "view": Trait(
        after=("CREATE VIEW {table}_view AS SELECT * FROM {table} WHERE value >= 0 WITH CHECK OPTION",),
        target="{table}_view",
    ),
    "row_security": Trait(
        after=(
            "ALTER TABLE {table} ENABLE ROW LEVEL SECURITY",
            "CREATE POLICY own_rows ON {table} USING (aggregate = current_setting('app.tenant', true) AND value >= 0)",
        ),
        role=TENANT_ROLE,
    ),
}


def _write_row(tx, method, table, row):
    columns, values = ", ".join(row), tuple(row.values())
    statement = f"INSERT INTO {table} ({columns}) VALUES ({', '.join(['%s'] * len(row))})"
    match method:
        case "insert":
            tx.insert(table, **row)
        case "defer":
            tx.defer(statement, values)
        case "defer_named":
            tx.defer(f"INSERT INTO {table} ({columns}) VALUES ({', '.join(f'%({name})s' for name in row)})", row)
        case "defer_composed":
            tx.defer(sql.SQL(statement.replace(table, "{}")).format(sql.Identifier(table)), list(values))
        case "defer_template":
            aggregate, n, value, next_value = values
            tx.defer(t"INSERT INTO {table:i} ({sql.SQL(columns):q}) VALUES ({aggregate}, {n}, {value}, {next_value})")
        case "execute":
            tx.execute(statement, values)
        case "connection":
            tx.connection.execute(statement, values)


WRITE_METHODS = ["insert", "defer", "defer_named", "defer_composed", "defer_template", "execute", "connection"]


def build_table_step(table, trait_names, method, row_count):
    """A step that writes `row_count` rows to a new table. A few events write rows that constraints refuse."""
    traits = [TRAITS[name] for name in trait_names]
    columns = ["id bigserial, aggregate text, n int, value int, next_value int", *(t.columns for t in traits)]
    statements = [
        "CREATE TABLE {table}_audit (id bigserial, aggregate text, n int, value int)",
        *(statement for trait in traits for statement in trait.before),
        f"CREATE TABLE {{table}} ({', '.join(filter(None, columns))}) {' '.join(t.options for t in traits)}",
        *(statement for trait in traits for statement in trait.after),
    ]
    target = max((trait.target for trait in traits), key=len).format(table=table)
    role = next((trait.role for trait in traits if trait.role), None)

    def write_rows(context):
        has_bad_values, has_forward_references = context.choose(0.05), context.choose(0.05)
        if role:
            context.tx.execute(t"SET LOCAL ROLE {role:i}")
            if context.choose(0.9):
                context.tx.execute(t"SELECT set_config('app.tenant', {context.aggregate}, true)")
        for index in range(row_count):
            value = -1 if has_bad_values else context.n * 100 + index
            next_value = value + 1 if has_forward_references and index < row_count - 1 else None
            row = {"aggregate": context.aggregate, "n": context.n, "value": value, "next_value": next_value}
            _write_row(context.tx, method, target, row)

    setup = tuple(statement.format(table=table, cap=6 * row_count) for statement in statements)
    return Step(f"{method} {row_count} x {table}({', '.join(trait_names)})", write_rows, setup, is_stateless=not role)
