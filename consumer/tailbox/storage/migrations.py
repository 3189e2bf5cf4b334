"""The migrations in sql/: reading, applying and checking them."""

import functools
from importlib.resources import files
from importlib.resources.abc import Traversable
from typing import Literal

from tailbox.clients.postgres import Connection, fetch_value
from tailbox.errors import SetupError
from tailbox.storage.locks import lock_migrations

type Side = Literal["outbox", "consumer"]

SIDES: tuple[Side, ...] = ("outbox", "consumer")


def get_packaged_file(path: str) -> Traversable:
    """A file of the repository that is included in the wheel."""
    return files("tailbox_data").joinpath(path)


def _get_side(migration_name: str) -> str:
    """Names have the form NNNN_<side>_<topic>."""
    return migration_name.split("_")[1]


@functools.cache
def _list_migrations(*sides: str) -> tuple[str, ...]:
    names = sorted(file.name.removesuffix(".sql") for file in get_packaged_file("sql").iterdir() if file.is_file())
    return tuple(name for name in names if _get_side(name) in sides)


def _read_migration(name: str) -> str:
    return get_packaged_file(f"sql/{name}.sql").read_text(encoding="utf-8")


def schema_sql(*sides: Side) -> list[str]:
    """The statements that install or upgrade these sides (default: both).

    The list is the same for an installation and an upgrade: a statement does nothing if it has been applied.
    """
    if unknown_sides := set(sides) - set(SIDES):
        raise SetupError(f"The schema's sides are 'outbox' and 'consumer', not {unknown_sides.pop()!r}.")
    return [_read_migration(name) for name in _list_migrations("schema", *(sides or SIDES))]


def _read_applied_migrations(connection: Connection) -> list[str]:
    if not fetch_value(connection, "SELECT to_regclass('tailbox.migrations') IS NOT NULL"):
        return []
    return list(fetch_value(connection, "SELECT array(SELECT name FROM tailbox.migrations ORDER BY name)"))


def find_missing_migrations(connection: Connection, *sides: Side) -> list[str]:
    applied = _read_applied_migrations(connection)
    return [name for name in _list_migrations(*sides) if name not in applied]


def _refuse_newer_schema(connection: Connection, *sides: Side) -> None:
    known = _list_migrations(*sides)
    if unknown := [
        name for name in _read_applied_migrations(connection) if _get_side(name) in sides and name not in known
    ]:
        raise SetupError(
            f"Database {connection.info.dbname!r} has migration {unknown[-1]}, which is newer than this program. "
            "Upgrade tailbox here: pip install --upgrade tailbox."
        )


def create_schema(connection: Connection) -> None:
    """Create the schema and tailbox.migrations, if they do not exist."""
    connection.execute(_read_migration("0000_schema").encode())


def migrate(connection: Connection, *sides: Side) -> list[str]:
    """Apply the missing migrations of `sides` in one transaction, and return their names."""
    with connection.transaction():
        lock_migrations(connection)
        create_schema(connection)
        _refuse_newer_schema(connection, *sides)
        missing = find_missing_migrations(connection, *sides)
        for name in missing:
            connection.execute(_read_migration(name).encode())
    return missing


def require_schema(connection: Connection, side: Side) -> None:
    """Raise SetupError unless the database has exactly this release's migrations for `side`."""
    _refuse_newer_schema(connection, side)
    missing = find_missing_migrations(connection, side)
    if len(missing) == len(_list_migrations(side)):
        raise SetupError(
            f"Database {connection.info.dbname!r} lacks the {side} tables of the tailbox schema. Run `tailbox migrate`."
        )
    if missing:
        raise SetupError(
            f"Database {connection.info.dbname!r} has the {side} tables of an older release, without "
            f"{', '.join(missing)}. Run `tailbox migrate`, or a migration of your own that executes "
            "tailbox.schema_sql()."
        )
