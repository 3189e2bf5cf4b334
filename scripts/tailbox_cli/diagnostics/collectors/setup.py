"""How the outbox database is configured, for `doctor`."""

import psycopg
from psycopg.conninfo import make_conninfo

from tailbox.clients import postgres
from tailbox.clients.postgres import Connection, fetch_value
from tailbox.errors import Unreachable
from tailbox.settings import CONNECTOR_DATABASE, Database, Settings
from tailbox_cli.diagnostics.snapshot import Blocker, ConnectorLogin, OutboxConfig, Publication, Role, ServerConfig

_SETTINGS = [
    "server_encoding",
    "wal_level",
    "server_version_num",
    "max_replication_slots",
    "max_wal_senders",
    "max_slot_wal_keep_size",
    "idle_replication_slot_timeout",
]
# Each managed provider is known by a role of its own.
_PROVIDERS = frozendict(rds_replication="rds", cloudsqlsuperuser="cloudsql", azure_pg_admin="azure")


def read_publication(connection: Connection, name: str) -> Publication | None:
    query = """
        SELECT array(SELECT format('%%s.%%s', schemaname, tablename) FROM pg_publication_tables
            WHERE pubname = p.pubname),
               pubinsert, pubviaroot,
               EXISTS (SELECT FROM pg_publication_rel r WHERE prpubid = p.oid
                       AND coalesce(to_jsonb(r) ->> 'prqual', to_jsonb(r) ->> 'prattrs') IS NOT NULL)
        FROM pg_publication p WHERE pubname = %s
    """
    row = connection.execute(query, (name,)).fetchone()
    return Publication(*row) if row else None


def read_role(connection: Connection, name: str) -> Role | None:
    query = """
        SELECT rolname,
               rolreplication OR rolsuper OR EXISTS (
                   SELECT FROM pg_roles g WHERE g.rolname = 'rds_replication' AND pg_has_role(r.oid, g.oid, 'member')),
               array_remove(ARRAY[
                   CASE WHEN NOT has_schema_privilege(oid, 'tailbox', 'usage') THEN 'USAGE ON SCHEMA tailbox' END,
                   CASE WHEN NOT has_table_privilege(oid, 'tailbox.outbox', 'select')
                        THEN 'SELECT ON tailbox.outbox' END,
                   CASE WHEN NOT has_function_privilege(oid, 'tailbox.heartbeat()', 'execute')
                        THEN 'EXECUTE ON FUNCTION tailbox.heartbeat()' END], NULL)
        FROM pg_roles r WHERE rolname = %s
    """
    row = connection.execute(query, (name,)).fetchone()
    return Role(*row) if row else None


def read_blockers(connection: Connection) -> list[Blocker]:
    """Transactions that have written, in any database. A new slot waits for all of them."""
    query = """
        SELECT pid, extract(epoch FROM clock_timestamp() - xact_start)::float8 FROM pg_stat_activity
        WHERE backend_xid IS NOT NULL AND pid <> pg_backend_pid() ORDER BY age(backend_xid) DESC LIMIT 5
    """
    return [Blocker(*row) for row in connection.execute(query)]


def _accepts_replication_connection(database: Database) -> bool:
    try:
        with psycopg.connect(
            make_conninfo(**database.parameters, replication="database"), autocommit=True
        ) as connection:
            connection.execute("IDENTIFY_SYSTEM")
    except psycopg.Error:
        return False
    return True


def _is_pooled(database: Database) -> bool | None:
    """Neon's proxy announces a process id of its own as a pooler does, but it passes replication connections on."""
    database = Database(database.setting, {**database.parameters, "connect_timeout": 2})
    try:
        with postgres.connect(database) as connection:
            return postgres.is_pooled(connection) and not _accepts_replication_connection(database)
    except Unreachable:
        return None


def read_server_config(connection: Connection) -> ServerConfig:
    query = """
        SELECT current_database(), current_user,
               (SELECT json_object_agg(name, setting) FROM pg_settings WHERE name = ANY (%s)),
               (SELECT min(rolname::text) FROM pg_roles WHERE rolname = ANY (%s)),
               (SELECT count(*) FROM pg_stat_replication),
               greatest((SELECT count(*) FROM pg_replication_slots WHERE slot_type = 'physical'),
                        (SELECT count(*) FROM pg_stat_replication JOIN pg_stat_activity USING (pid)
                            WHERE datid IS NULL))
    """
    server = ServerConfig(*postgres.fetch_row(connection, query, (_SETTINGS, list(_PROVIDERS))))
    server.provider = _PROVIDERS.get(server.provider or "")
    return server


def read_outbox_config(connection: Connection, settings: Settings) -> OutboxConfig:
    query = """
        SELECT relkind = 'p',
               (SELECT count(*) = 2 FROM pg_trigger
                WHERE tgrelid = c.oid AND tgname IN ('publishable', 'stamp_commit') AND tgenabled IN ('O', 'A')),
               pg_has_role(relowner, 'usage') AND has_database_privilege(current_database(), 'create')
        FROM pg_class c WHERE oid = 'tailbox.outbox'::regclass
    """
    is_partitioned, has_triggers, can_publish = postgres.fetch_row(connection, query)
    login = None
    if CONNECTOR_DATABASE in settings.values:
        database = settings.connector_database
        user = database.parameters.get("user", "")
        role = read_role(connection, user)
        login = ConnectorLogin(user, database.parameters.get("dbname"), role, _is_pooled(database))
    publication = read_publication(connection, settings.name)
    return OutboxConfig(is_partitioned, has_triggers, can_publish, publication, read_blockers(connection), login)


def get_server_version(connection: Connection) -> int:
    return int(fetch_value(connection, "SHOW server_version_num")) // 10000
