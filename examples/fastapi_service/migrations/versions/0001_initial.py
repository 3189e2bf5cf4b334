"""The service's tables and the tailbox schema. After upgrading tailbox, run its statements in another revision."""

import sqlalchemy
from alembic import op

import tailbox

revision = "0001"
down_revision = None


def upgrade() -> None:
    for statement in tailbox.schema_sql():
        op.execute(sqlalchemy.text(statement.replace(":", r"\:")))
    op.create_table(
        "shop_orders",
        sqlalchemy.Column("id", sqlalchemy.Integer, primary_key=True),
        sqlalchemy.Column("weight_kg", sqlalchemy.Numeric, nullable=False),
    )
    op.create_table(
        "shop_shipments",
        sqlalchemy.Column("order_id", sqlalchemy.Integer, primary_key=True, autoincrement=False),
        sqlalchemy.Column("price", sqlalchemy.Numeric, nullable=False),
    )
