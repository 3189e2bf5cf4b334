"""Steps that end with one pending SQLAlchemy object, which the engine may queue instead of flushing it.

None is composable, because a flush does not define the order of unrelated models that share a table.
"""

import enum
from datetime import UTC, datetime
from decimal import Decimal

import sqlalchemy
from sqlalchemy.orm import DeclarativeBase, Mapped, MappedAsDataclass, mapped_column

from postgres.differential.step import register_step

TABLE = """
    CREATE TABLE items (
        id bigserial PRIMARY KEY, aggregate text, n int, label text DEFAULT 'server', "the price" numeric(6, 2),
        kind text, document json, seen_at timestamptz
    )
"""


class Base(DeclarativeBase):
    pass


class Kind(enum.Enum):
    SMALL = "s"
    LARGE = "l"


class Uppercase(sqlalchemy.TypeDecorator):
    impl = sqlalchemy.Text
    cache_ok = True

    def process_bind_param(self, value, dialect):
        if value == "refused":
            raise ValueError(value)
        return value.upper() if value else "EMPTY"


class Reversed(sqlalchemy.TypeDecorator):
    impl = sqlalchemy.Text
    cache_ok = True

    def bind_expression(self, bindvalue):
        return sqlalchemy.func.reverse(bindvalue)


def _define_model(*bases, **columns):
    class ModelBase(*bases, DeclarativeBase):
        pass

    common_columns = {
        "id": mapped_column(sqlalchemy.BigInteger, primary_key=True),
        "aggregate": mapped_column(sqlalchemy.Text),
        "n": mapped_column(sqlalchemy.Integer),
    }
    return type("Item", (ModelBase,), {"__tablename__": "items", **common_columns, **columns})


def _get_label_from_context(context):
    return f"n={context.get_current_parameters()['n']}"


LABELS = ["a", None, None]
# For each case: the attribute, its column, and the values to set.
CASES = {
    "unknown_server_default": ("label", mapped_column(sqlalchemy.Text), LABELS),
    "server_default": ("label", mapped_column(sqlalchemy.Text, server_default="server"), LABELS),
    "scalar_default": ("label", mapped_column(sqlalchemy.Text, default="scalar"), LABELS),
    "function_default": ("label", mapped_column(Uppercase, default=lambda: "function"), LABELS),
    "context_default": ("label", mapped_column(sqlalchemy.Text, default=_get_label_from_context), LABELS),
    "sql_default": ("label", mapped_column(sqlalchemy.Text, default=sqlalchemy.func.lower("SQL")), LABELS),
    "sql_value": ("label", mapped_column(sqlalchemy.Text), ["a", sqlalchemy.func.lower("SQL"), sqlalchemy.null()]),
    "type_decorator": ("label", mapped_column(Uppercase), [*LABELS * 6, "refused"]),
    "bind_expression": ("label", mapped_column(Reversed), ["abc", None]),
    "cast_length": ("label", mapped_column(sqlalchemy.String(2)), ["ab", "abcd"]),
    "renamed_column": ("price", mapped_column("the price", sqlalchemy.Numeric), [Decimal("1.005"), 2.5, None]),
    "enum": ("kind", mapped_column(sqlalchemy.Enum(Kind, native_enum=False)), [Kind.SMALL, "LARGE", None]),
    "json": ("document", mapped_column(sqlalchemy.JSON), [{"a": [1]}, [2], "text", None]),
    "naive_cast": ("seen_at", mapped_column(sqlalchemy.DateTime), [datetime(2026, 1, 2, 3, tzinfo=UTC), None]),
    "version": ("version", mapped_column("kind", sqlalchemy.Text), [None]),
}


def _register_case(name, attribute, column, values):
    options = {"version_id_col": column, "version_id_generator": lambda _: "v1"} if name == "version" else {}
    model = _define_model(**{attribute: column, "__mapper_args__": options})

    @register_step(TABLE, name=f"sqlalchemy_add_with_{name}", orm="sqlalchemy", is_composable=False)
    def add_item(context):
        arguments = {attribute: context.rng.choice(values)} if context.choose(0.8) else {}
        context.tx.session.add(model(aggregate=context.aggregate, n=context.n, **arguments))


for case_name, case in CASES.items():
    _register_case(case_name, *case)


class DataclassItem(MappedAsDataclass, Base):
    __tablename__ = "items"
    id: Mapped[int] = mapped_column(primary_key=True, init=False)
    aggregate: Mapped[str]
    n: Mapped[int]
    label: Mapped[str | None] = mapped_column(default="dataclass")


@register_step(TABLE, orm="sqlalchemy", is_composable=False)
def sqlalchemy_add_a_dataclass(context):
    arguments = {"label": context.rng.choice(LABELS)} if context.choose(0.5) else {}
    context.tx.session.add(DataclassItem(context.aggregate, context.n, **arguments))


ObservedItem = _define_model(label=mapped_column(sqlalchemy.Text))
sqlalchemy.event.listen(ObservedItem, "before_insert", lambda _, __, item: setattr(item, "label", "listener"))


@register_step(TABLE, orm="sqlalchemy", is_composable=False)
def sqlalchemy_add_with_a_mapper_listener(context):
    context.tx.session.add(ObservedItem(aggregate=context.aggregate, n=context.n))
