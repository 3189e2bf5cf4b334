"""An application's own outbox table: inspecting it, and connecting it to tailbox.outbox by a move or by triggers."""

from collections.abc import Mapping
from typing import Literal

import msgspec
import psycopg
from psycopg import sql

from tailbox.clients.postgres import Connection, fetch_row, fetch_value
from tailbox.storage import migrations

TEXT_TYPES = frozenset({"text", "character varying"})
_MAX_AGGREGATE_TYPES = 1000
_UUID_PATTERN = "^[0-9a-fA-F]{8}(-?[0-9a-fA-F]{4}){3}-?[0-9a-fA-F]{12}$"

# Debezium's usual recipe deletes each row at once. Rows must stay now, for `audit` and `recover`.
_KEEP_ROWS = """
    CREATE FUNCTION tailbox.keep_row() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN OLD; END';
    CREATE TRIGGER keep_rows INSTEAD OF DELETE ON {view} FOR EACH ROW EXECUTE FUNCTION tailbox.keep_row()
"""

# The setting stops each copy from being copied back. A logical replication worker receives both rows.
_COPY_FUNCTION_BODY = """
    #variable_conflict use_column
    DECLARE
        tailbox_copy record;
    BEGIN
        IF current_setting('tailbox.is_copying', true) = 'on' THEN
            RETURN NULL;
        ELSIF current_setting('session_replication_role') = 'replica' THEN
            IF EXISTS (SELECT FROM pg_stat_subscription WHERE pid = pg_backend_pid()) THEN
                RETURN NULL;
            END IF;
        END IF;
        PERFORM set_config('tailbox.is_copying', 'on', true);
        {statements}
        PERFORM set_config('tailbox.is_copying', 'off', true);
        RETURN NULL;
    END
"""


class Column(msgspec.Struct, frozen=True):
    type_name: str  # without a length
    is_required: bool = False  # NOT NULL, with no default


class SourceTable(msgspec.Struct):
    oid: int
    schema: str
    name: str
    columns: dict[str, Column]
    has_primary_key: bool

    @property
    def identifier(self) -> sql.Identifier:
        return sql.Identifier(self.schema, self.name)

    @property
    def qualified_name(self) -> str:
        return f"{self.schema}.{self.name}"


class EventColumns(msgspec.Struct, frozen=True):
    """The source table's name for each column of tailbox.outbox."""

    id: str = "id"
    aggregatetype: str = "aggregatetype"
    aggregateid: str = "aggregateid"
    type: str = "type"
    payload: str = "payload"


class RowSummary(msgspec.Struct):
    row_count: int = 0
    aggregate_types: list[str] = []
    null_payload_count: int = 0
    oversize_count: int = 0
    invalid_name_count: int = 0  # of rows whose aggregate type, aggregate id or type is NULL, empty or too long
    has_invalid_json: bool = False


class Publication(msgspec.Struct):
    name: str
    # How it includes the source table, or None if it does not.
    membership: Literal["all_tables", "schema", "table"] | None


def read_source_table(connection: Connection, name: str) -> SourceTable | None:
    table_query = """
        SELECT c.oid, nspname, relname, EXISTS (SELECT FROM pg_index WHERE indrelid = c.oid AND indisprimary)
        FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
        WHERE relkind IN ('r', 'p') AND (c.oid = to_regclass(%(name)s) OR nspname || '.' || relname = %(name)s)
        ORDER BY c.oid = to_regclass(%(name)s) DESC LIMIT 1
    """
    column_query = """
        SELECT attname::text, atttypid::regtype::text, attnotnull AND NOT atthasdef AND attidentity = ''
        FROM pg_attribute WHERE attrelid = %s AND attnum > 0 AND NOT attisdropped ORDER BY attnum
    """
    if (row := connection.execute(table_query, {"name": name}).fetchone()) is None:
        return None
    oid, schema, table_name, has_primary_key = row
    with connection.transaction():
        connection.execute("SET LOCAL search_path = pg_catalog")  # so that a custom type is named with its schema
        columns = {name: Column(*rest) for name, *rest in connection.execute(column_query, (oid,))}
    return SourceTable(oid, schema, table_name, columns, has_primary_key)


def summarize_rows(connection: Connection, table: SourceTable, columns: EventColumns) -> RowSummary:
    """Find the rows that tailbox.outbox would refuse. It scans the table, and blocks no writer."""
    source, payload = table.identifier, columns.payload
    summary = RowSummary()
    summary.row_count, summary.null_payload_count, summary.invalid_name_count = fetch_row(
        connection,
        t"""
        SELECT count(*), count(*) FILTER (WHERE {payload:i} IS NULL), count(*) FILTER (WHERE (
            length({columns.aggregatetype:i}::text) BETWEEN 1 AND 200
            AND length({columns.aggregateid:i}::text) BETWEEN 1 AND 255
            AND length({columns.type:i}::text) BETWEEN 1 AND 255) IS NOT TRUE)
        FROM {source:i}""",
    )
    summary.aggregate_types = fetch_value(
        connection,
        t"""
        SELECT array(SELECT DISTINCT {columns.aggregatetype:i}::text FROM {source:i}
                     WHERE {columns.aggregatetype:i}::text <> '' LIMIT {_MAX_AGGREGATE_TYPES:l})""",
    )
    try:
        summary.oversize_count = fetch_value(
            connection,
            t"""
            SELECT count(*) FROM {source:i}
            WHERE octet_length(convert_to({payload:i}::text::jsonb::text, 'UTF8')) > 1000000""",
        )
    except psycopg.DataError:
        summary.has_invalid_json = True
    return summary


def read_publication(connection: Connection, name: str, table: SourceTable) -> Publication | None:
    query = """
        SELECT CASE
            WHEN puballtables THEN 'all_tables'
            WHEN EXISTS (SELECT FROM pg_publication_rel WHERE prpubid = p.oid AND prrelid = %(table)s) THEN 'table'
            WHEN EXISTS (SELECT FROM pg_publication_tables t WHERE t.pubname = p.pubname
                         AND %(table)s IN (format('%%I.%%I', schemaname, tablename)::regclass::oid,
                                           pg_partition_root(format('%%I.%%I', schemaname, tablename)::regclass)))
                THEN 'schema' END
        FROM pg_publication p WHERE pubname = %(name)s
    """
    row = connection.execute(query, {"name": name, "table": table.oid}).fetchone()
    return Publication(name, row[0]) if row else None


def has_outbox_table(connection: Connection) -> bool:
    return bool(fetch_value(connection, "SELECT to_regclass('tailbox.outbox') IS NOT NULL"))


def has_adopted_table(connection: Connection) -> bool:
    query = "SELECT coalesce(to_regproc('tailbox.keep_row'), to_regproc('tailbox.copy_from_adopted_table')) IS NOT NULL"
    return bool(fetch_value(connection, query))


def narrow_publication(connection: Connection, name: str, excluded_table: SourceTable | None) -> None:
    """Recreate a FOR ALL TABLES publication, which no table can leave, with its tables listed and the same options."""
    tables_query = """
        SELECT schemaname, tablename FROM pg_publication_tables, LATERAL (
            SELECT format('%%I.%%I', schemaname, tablename)::regclass AS relation) r
        WHERE pubname = %s AND schemaname <> 'tailbox'
          AND coalesce(pg_partition_root(relation), relation)::oid IS DISTINCT FROM %s::oid
    """
    tables = connection.execute(tables_query, (name, excluded_table and excluded_table.oid)).fetchall()
    query = "SELECT to_jsonb(p), pg_get_userbyid(pubowner) FROM pg_publication p WHERE pubname = %s"
    options, owner = fetch_row(connection, query, (name,))
    operations = ", ".join(op for op in ("insert", "update", "delete", "truncate") if options[f"pub{op}"])
    connection.execute(t"DROP PUBLICATION {name:i}")
    connection.execute(
        t"CREATE PUBLICATION {name:i} "
        t"WITH (publish = {operations:l}, publish_via_partition_root = {options['pubviaroot']:l})"
    )
    if options.get("pubgencols") == "s":
        connection.execute(t"ALTER PUBLICATION {name:i} SET (publish_generated_columns = stored)")
    for table in tables:
        connection.execute(t"ALTER PUBLICATION {name:i} ADD TABLE ONLY {sql.Identifier(*table):i}")
    connection.execute(t"ALTER PUBLICATION {name:i} OWNER TO {owner:i}")


def remove_from_publication(connection: Connection, publication: Publication, table: SourceTable) -> None:
    """A table that is included through its schema leaves the publication when it is moved."""
    if publication.membership == "all_tables":
        narrow_publication(connection, publication.name, table)
    elif publication.membership == "table":
        connection.execute(t"ALTER PUBLICATION {publication.name:i} DROP TABLE {table.identifier:i}")


def lock_source_table(connection: Connection, table: SourceTable) -> None:
    """Wait briefly for its writers, and block new ones until this transaction ends."""
    connection.execute("SET LOCAL lock_timeout = '5s'")
    connection.execute(t"LOCK TABLE {table.identifier:i} IN ACCESS EXCLUSIVE MODE")


def move_table(connection: Connection, table: SourceTable) -> None:
    """Make a five-column table tailbox.outbox, and leave a view with its grants under the old name."""
    old_name, columns = table.identifier, sql.SQL(", ").join(map(sql.Identifier, table.columns))
    migrations.create_schema(connection)
    connection.execute(t"ALTER TABLE {old_name:i} SET SCHEMA tailbox")
    if table.name != "outbox":
        connection.execute(t"ALTER TABLE tailbox.{table.name:i} RENAME TO outbox")
    migrations.migrate(connection, "outbox")
    connection.execute(t"CREATE VIEW {old_name:i} AS SELECT {columns:q} FROM tailbox.outbox")
    connection.execute(sql.SQL(_KEEP_ROWS).format(view=old_name))
    grants_query = """
        SELECT privilege_type, CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END
        FROM pg_class, aclexplode(relacl) WHERE oid = %s AND privilege_type IN ('SELECT', 'INSERT', 'DELETE')
    """
    for privilege, role in connection.execute(grants_query, (table.oid,)).fetchall():
        connection.execute(t"GRANT {sql.SQL(privilege):q} ON {old_name:i} TO {sql.SQL(role):q}")
        connection.execute(t"GRANT USAGE ON SCHEMA tailbox TO {sql.SQL(role):q}")


def _create_copy_trigger(
    connection: Connection, name: str, statements: sql.Composable, *tables: sql.Identifier
) -> None:
    body = sql.SQL(_COPY_FUNCTION_BODY).format(statements=statements).as_string(connection)
    trigger = f"tailbox_{name}"
    # The application's search path is kept, for the triggers that its table may have.
    schemas = fetch_value(connection, "SELECT current_schemas(false)::text[]")
    search_path = sql.SQL(", ").join(map(sql.Identifier, ["pg_catalog", *schemas, "pg_temp"]))
    connection.execute(
        t"CREATE FUNCTION tailbox.{name:i}() RETURNS trigger LANGUAGE plpgsql "
        t"SECURITY DEFINER SET search_path = {search_path:q} AS {body:l}"
    )
    connection.execute(t"REVOKE ALL ON FUNCTION tailbox.{name:i}() FROM PUBLIC")
    for table in tables:
        connection.execute(
            t"CREATE TRIGGER {trigger:i} AFTER INSERT ON {table:i} FOR EACH ROW EXECUTE FUNCTION tailbox.{name:i}()"
        )
        connection.execute(t"ALTER TABLE {table:i} ENABLE ALWAYS TRIGGER {trigger:i}")


def copy_inserts_to_outbox(
    connection: Connection, table: SourceTable, columns: EventColumns, *, converts: bool
) -> None:
    """Copy each new row of `table` to tailbox.outbox, in the transaction that inserts it.

    With `converts`, a NULL payload becomes JSON null and each illegal character of an aggregate type becomes _.
    """
    aggregate_type, payload = "NEW.{aggregatetype}::text", "NEW.{payload}::text::jsonb"
    if converts:
        aggregate_type = f"regexp_replace({aggregate_type}, '[^A-Za-z0-9_-]', '_', 'g')"
        payload = f"coalesce({payload}, 'null')"
    event_id = "NEW.{id}"
    if table.columns[columns.id].type_name != "uuid":
        event_id = "CASE WHEN NEW.{id}::text ~ {uuid_pattern} THEN NEW.{id}::text::uuid ELSE tailbox.uuid7() END"
    insert = sql.SQL(f"""
        INSERT INTO tailbox.outbox (id, aggregatetype, aggregateid, type, payload)
        VALUES ({event_id}, {aggregate_type}, NEW.{{aggregateid}}::text, NEW.{{type}}::text, {payload});""")
    identifiers = {field: sql.Identifier(name) for field, name in msgspec.structs.asdict(columns).items()}
    statements = insert.format(uuid_pattern=sql.Literal(_UUID_PATTERN), **identifiers)
    _create_copy_trigger(connection, "copy_from_adopted_table", statements, table.identifier)


def copy_outbox_inserts_back(
    connection: Connection, table: SourceTable, sources: Mapping[str, str], old_types: Mapping[str, str] | None
) -> None:
    """Copy each event that is inserted directly into tailbox.outbox to `table`, for its connector.

    `sources` maps columns of `table` to columns of tailbox.outbox. `old_types` maps the aggregate types to copy to
    their spelling in `table`; None copies all.
    """
    aggregate_type: sql.Composable = sql.SQL("NEW.aggregatetype")
    if old_types is not None:
        aggregate_type = sql.SQL("({}::jsonb ->> NEW.aggregatetype)").format(msgspec.json.encode(old_types).decode())
    values: list[sql.Composable] = []
    for column, source in sources.items():
        type_name = table.columns[column].type_name
        value = aggregate_type if source == "aggregatetype" else sql.SQL("NEW.{}").format(sql.Identifier(source))
        if source == "created_at":
            is_naive = type_name == "timestamp without time zone"
            values.append(sql.SQL("clock_timestamp() AT TIME ZONE 'UTC'" if is_naive else "clock_timestamp()"))
        elif type_name == "character":  # a cast to it would cut the text to one character
            values.append(sql.SQL("{}::text").format(value))
        else:
            values.append(sql.SQL("{}::text::{}").format(value, sql.SQL(type_name)))
    # Without a primary key, PostgreSQL refuses a DELETE on a published table.
    delete = "DELETE FROM {table} WHERE tableoid = tailbox_copy.tableoid AND ctid = tailbox_copy.ctid;"
    statements = sql.SQL(f"""
        IF {{aggregate_type}} IS NOT NULL AND TG_TABLE_NAME = 'scheduled_events' THEN
            -- A trial, which is rolled back. An event that failed at its release would block every later one.
            BEGIN
                INSERT INTO {{table}} ({{columns}}) VALUES ({{values}});
                RAISE SQLSTATE 'TB001';
            EXCEPTION WHEN SQLSTATE 'TB001' THEN
            END;
        ELSIF {{aggregate_type}} IS NOT NULL THEN
            INSERT INTO {{table}} ({{columns}}) VALUES ({{values}}) RETURNING tableoid, ctid INTO tailbox_copy;
            {delete if table.has_primary_key else ""}
        END IF;""").format(
        aggregate_type=aggregate_type,
        table=table.identifier,
        columns=sql.SQL(", ").join(map(sql.Identifier, sources)),
        values=sql.SQL(", ").join(values),
    )
    sources_of_events = (sql.Identifier("tailbox", "outbox"), sql.Identifier("tailbox", "scheduled_events"))
    _create_copy_trigger(connection, "copy_to_adopted_table", statements, *sources_of_events)
