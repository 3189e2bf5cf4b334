"""The role grants in sql/grants/."""

from psycopg import sql

from tailbox.clients.postgres import Connection
from tailbox.storage.locks import lock_migrations
from tailbox.storage.migrations import Side, get_packaged_file

SIDE_BY_KIND: frozendict[str, Side] = frozendict(
    producer="outbox", connector="outbox", relay="outbox", consumer="consumer"
)


def build_grant_sql(kind: str, role: str) -> str:
    template = get_packaged_file(f"sql/grants/{kind}.sql").read_text(encoding="utf-8")
    return template.replace(':"role"', sql.Identifier(role).as_string())


def grant_privileges(connection: Connection, kind: str, role: str) -> None:
    with connection.transaction():
        # Concurrent grants on one object fail with "tuple concurrently updated".
        lock_migrations(connection)
        connection.execute(build_grant_sql(kind, role).encode())
