"""Install the tailbox schema. After upgrading tailbox, add another revision just like this one."""

import sqlalchemy
from alembic import op

import tailbox

revision = "0001"
down_revision = None


def upgrade() -> None:
    for statement in tailbox.schema_sql():
        op.execute(sqlalchemy.text(statement.replace(":", r"\:")))
