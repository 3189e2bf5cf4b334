"""Connections to the consumers' databases, for the commands that span all of them."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager

import msgspec
import psycopg

from tailbox.clients import postgres
from tailbox.clients.postgres import Connection
from tailbox.errors import SetupError, TailboxError, format_one_line
from tailbox.settings import CONSUMER_DATABASE, DATABASE, Database, Settings
from tailbox.storage import consumers, subscriptions
from tailbox.storage.consumer_connection import ConsumerConnection
from tailbox.storage.migrations import require_schema
from tailbox_cli.formatting import format_unknown_name

type DatabaseIdentity = tuple[object, ...]


class ConsumerDatabase(msgspec.Struct):
    address: str
    identity: DatabaseIdentity
    connection: Connection
    consumer_names: list[str]  # retired ones too
    subscriptions: dict[str, list[str]]  # the topics of each consumer that is not retired

    def bind(self, consumer: str) -> ConsumerConnection:
        return ConsumerConnection(self.connection, consumer)


def read_database_identity(connection: Connection) -> DatabaseIdentity:
    """Equal for two connections to one database, whatever their URLs. It needs no privilege."""
    return postgres.fetch_row(connection, "SELECT pg_postmaster_start_time(), current_database()")


def _open_database(database: Database, stack: ExitStack) -> ConsumerDatabase | None:
    connection = stack.enter_context(postgres.connect(database))
    # The outbox database is only the default, and need not have the consumers' tables.
    if database.setting == DATABASE and not consumers.is_installed(connection):
        return None
    require_schema(connection, "consumer")
    return ConsumerDatabase(
        repr(database),
        read_database_identity(connection),
        connection,
        consumers.list_consumer_names(connection),
        subscriptions.list_subscriptions(connection),
    )


@contextmanager
def open_consumer_databases(
    settings: Settings, on_error: Callable[[str], None] | None = None
) -> Iterator[list[ConsumerDatabase]]:
    """Each database once. One that cannot be read raises, or is reported to `on_error` and left out."""
    with ExitStack() as stack:
        by_identity: dict[DatabaseIdentity, ConsumerDatabase] = {}
        for database in settings.consumer_databases:
            try:
                if opened := _open_database(database, stack):
                    by_identity.setdefault(opened.identity, opened)
            except (TailboxError, psycopg.Error) as error:
                if on_error is None:
                    raise
                on_error(format_one_line(error))
        yield list(by_identity.values())


def require_consumer(databases: Iterable[ConsumerDatabase], name: str | None) -> None:
    """Raise unless a consumer has this name. `name=None` requires any consumer's tables."""
    if not (databases := list(databases)):
        raise SetupError(f"No database has the consumers' tables. Set {CONSUMER_DATABASE}, or run `tailbox migrate`.")
    known_names = {known for database in databases for known in database.consumer_names}
    if name is not None and name not in known_names:
        advice = f"If it has another database, set {CONSUMER_DATABASE}."
        raise SetupError(f"{format_unknown_name('consumer', name, known_names)} {advice}")


def require_aggregate_type(aggregate: str, topics: Iterable[str]) -> None:
    """For an `aggregate` that matched nothing: raise if it is TYPE/ID and none of `topics` has that type."""
    aggregate_type, separator, _ = aggregate.partition("/")
    known_types = {topic.rpartition(".")[2] for topic in topics}
    if separator and aggregate_type not in known_types:
        raise SetupError(format_unknown_name("aggregate type", aggregate_type, known_types))
