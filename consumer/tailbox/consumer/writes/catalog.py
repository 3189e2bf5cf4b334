"""Proofs from the system catalog that a shortcut gives the same result as the plain statement.

A statement is inert if it can run no user-defined code and none of the built-in functions that change the session.
It then needs no session reset, and a run of inert inserts cannot tell COPY from INSERT.
"""

from collections import Counter
from collections.abc import Iterable

import msgspec
import psycopg
from psycopg.rows import tuple_row

from tailbox.clients.postgres import Connection
from tailbox.consumer.writes.statements import parse_statement
from tailbox.storage import event_rows

# Below this many uses in a transaction, a proof costs more than it saves.
MIN_USE_COUNT = 16

# Objects with a lower oid are built in. The declared volatility of a function in SQL or PL/pgSQL proves nothing.
_IS_UNSAFE_FUNCTION = """
    CASE WHEN f.oid < 16384 THEN f.proname ~ '^(set_config|pg_(try_)?advisory|lo_|query_to_|cursor_to_|ts_(stat|rew))'
         WHEN f.prolang IN (SELECT oid FROM pg_language WHERE lanname IN ('c', 'internal'))
             THEN f.provolatile = 'v' AND f.proname !~ '^(uuid_generate|gen_random)'
         ELSE true END
"""

# In a subquery, so that the value does not change the plan. The server then reuses one, at a quarter of the time.
_NAMES = "(SELECT %(names)s::name[])::name[]"

# The footprint, and whether the statement is inert.
# Any word of the statement may name a relation, a function or a type, so each is looked up as all three.
_IS_INERT = f"""
    WITH RECURSIVE relations(oid) AS (
        SELECT oid FROM pg_class c
        WHERE relname = ANY ({_NAMES}) AND relkind NOT IN ('i', 'I', 'S', 't') AND (pg_table_is_visible(oid)
            OR relpersistence = 't' OR (SELECT nspname FROM pg_namespace WHERE oid = relnamespace) = ANY ({_NAMES}))
        UNION
        SELECT related.oid FROM relations r, LATERAL (
            SELECT inhrelid FROM pg_inherits WHERE inhparent = r.oid
            UNION ALL
            SELECT tgconstrrelid FROM pg_trigger
            WHERE (SELECT %(changes_rows)s) AND tgrelid = r.oid AND tgfoid::regproc::text ~ 'RI_FKey_(cascade|set)'
            OFFSET 0) related(oid)
    )
    SELECT array(TABLE relations UNION SELECT sequence_oid FROM relations r, LATERAL (
               SELECT refobjid FROM pg_attrdef d JOIN pg_depend ON classid = 'pg_attrdef'::regclass AND objid = d.oid
               WHERE adrelid = r.oid AND refclassid = 'pg_class'::regclass
               UNION ALL
               SELECT objid FROM pg_depend
               WHERE refclassid = 'pg_class'::regclass AND refobjid = r.oid AND classid = refclassid AND deptype = 'i'
               OFFSET 0) s(sequence_oid)),
           NOT EXISTS (SELECT FROM pg_proc f WHERE proname = ANY ({_NAMES}) AND {_IS_UNSAFE_FUNCTION})
       AND NOT EXISTS (SELECT FROM pg_type WHERE typname = ANY ({_NAMES}) AND typtype = 'd' AND oid >= 16384)
       AND NOT EXISTS (
        SELECT FROM pg_class c WHERE c.oid = ANY (array(TABLE relations)) AND (
            relkind NOT IN ('r', 'p') OR relpersistence = 't' OR relhasrules OR relrowsecurity
            OR (SELECT bool_or(NOT tgisinternal OR tgfoid >= 16384) FROM pg_trigger WHERE tgrelid = c.oid)
            OR (SELECT bool_or((SELECT coalesce((SELECT typtype FROM pg_type WHERE oid = t.typelem), typtype)
                                FROM pg_type t WHERE oid = atttypid) NOT IN ('b', 'e'))
                FROM pg_attribute WHERE attrelid = c.oid AND atttypid >= 16384)
            OR (SELECT bool_or((SELECT {_IS_UNSAFE_FUNCTION} FROM pg_proc f WHERE f.oid = call[1]::oid))
                FROM (SELECT adbin::text FROM pg_attrdef WHERE adrelid = c.oid
                      UNION ALL SELECT conbin::text FROM pg_constraint WHERE conrelid = c.oid) e(tree),
                     regexp_matches(tree, 'funcid ([0-9]+)', 'g') call)))
"""

# No rows if a constraint is checked only at the end of a statement, when a later row may have satisfied it.
# A column has no type if COPY would fill it unlike INSERT: COPY overrides an ALWAYS identity.
_TABLE_COLUMNS = """
    SELECT a.attname::text,
           (SELECT CASE WHEN a.attidentity = 'a' OR a.attgenerated <> '' THEN NULL
                        WHEN typtype = 'e' THEN 'enum' WHEN oid < 16384 THEN typname::text END
            FROM pg_type WHERE oid = a.atttypid),
           a.attnum = ANY (referenced_columns) OR cardinality(family) > 1 AND cardinality(referenced_columns) > 0,
           a.attidentity = '' AND a.attgenerated = '' AND has_only_a_key AND NOT EXISTS (
               SELECT FROM pg_attrdef WHERE adrelid = a.attrelid AND pg_get_expr(adbin, adrelid) ~ 'nextval')
    FROM pg_attribute a,
         (SELECT array(SELECT relid::oid FROM pg_partition_tree(t.oid)
                       UNION SELECT relid FROM pg_partition_ancestors(t.oid) UNION SELECT t.oid) AS family
          FROM (SELECT to_regclass(%(table)s)::oid) t(oid) OFFSET 0) f,
         LATERAL (SELECT array(SELECT unnest(confkey) FROM pg_constraint WHERE oid = ANY (array(
                      SELECT tgconstraint FROM pg_trigger WHERE tgrelid = ANY (family))) AND confrelid = ANY (family)),
                  cardinality(family) = 1
                  AND (SELECT count(*) FILTER (WHERE indisunique) = 1 AND bool_and(indexprs IS NULL AND indpred IS NULL)
                       FROM pg_index WHERE indrelid = family[1])
                  AND NOT EXISTS (SELECT FROM pg_constraint WHERE conrelid = family[1] AND contype IN ('c', 'f', 'x'))
                  OFFSET 0) c(referenced_columns, has_only_a_key)
    WHERE a.attrelid = to_regclass(%(table)s) AND a.attnum > 0 AND NOT a.attisdropped AND NOT EXISTS (
        SELECT FROM pg_constraint
        WHERE conrelid = ANY (family) AND (confrelid = ANY (family) OR condeferrable AND contype <> 'f'))
    ORDER BY a.attnum
"""

_FOREIGN_KEYS = """
    SELECT conrelid, confrelid,
           array(SELECT (SELECT attname::text FROM pg_attribute WHERE attrelid = conrelid AND attnum = n)
                 FROM unnest(conkey) n),
           array(SELECT (SELECT attname::text FROM pg_attribute WHERE attrelid = confrelid AND attnum = n)
                 FROM unnest(confkey) n)
    FROM pg_constraint WHERE contype = 'f' AND conrelid = ANY (%(oids)s::oid[]) AND confrelid = ANY (%(oids)s::oid[])
"""

# The oids of the tables and sequences that a statement may read or change.
type Footprint = frozenset[int]


class TableFacts(msgspec.Struct, frozen=True):
    column_types: dict[str, str | None] = {}  # in the table's order; empty if its rows must be inserted singly
    referenced_columns: frozenset[str] = frozenset()  # by foreign keys
    is_unconstrained: bool = False  # it has one unique key, and nothing else that an update could violate or advance


class ForeignKey(msgspec.Struct, frozen=True):
    table: int
    referenced_table: int
    columns: list[str]
    referenced_columns: list[str]


class Catalog:
    """Lives for one transaction, whose locks keep the tables that it has written from changing."""

    def __init__(self, connection: Connection, frequent_statements: set[str]) -> None:
        self._frequent_statements = frequent_statements
        self._cursor = psycopg.Cursor(connection, row_factory=tuple_row)
        self._use_counts: Counter[str] = Counter()
        self._proofs: dict[str, Footprint | None] = {}
        self._tables: dict[str, TableFacts] = {}

    def clear(self) -> None:
        """Call this after a statement that may have changed the schema."""
        self._use_counts.clear()
        self._proofs.clear()
        self._tables.clear()

    def is_known_inert(self, text: str, use_count: int = 1) -> bool:
        """Only valid while the session has its default state, in which names resolve as they did for the proof."""
        self._use_counts[text] += use_count
        if text not in self._proofs:
            if self._use_counts[text] < (2 if text in self._frequent_statements else MIN_USE_COUNT):
                return False
            self._proofs[text] = self.prove_inert(text)
        return self._proofs[text] is not None

    def store_frequent_statements(self) -> None:
        """The next transaction proves these at their second use. A proof is not kept, since DDL may intervene."""
        self._frequent_statements.clear()
        self._frequent_statements.update(text for text, count in self._use_counts.items() if count >= MIN_USE_COUNT)

    def has_proof(self, text: str) -> bool:
        """Like `is_known_inert`, but it never uses the connection."""
        return self._proofs.get(text) is not None

    def get_footprint(self, text: str) -> Footprint:
        """`text` must be known to be inert."""
        footprint = self._proofs[text]
        assert footprint is not None
        return footprint

    def is_outbox_self_contained(self) -> bool:
        ((is_self_contained,),) = self._cursor.execute(event_rows.IS_OUTBOX_SELF_CONTAINED, prepare=True)
        return bool(is_self_contained)

    def is_known_not_inert(self, text: str) -> bool:
        return text in self._proofs and self._proofs[text] is None

    def prove_inert(self, text: str) -> Footprint | None:
        """Return the statement's footprint if it is inert."""
        statement = parse_statement(text)
        if not statement.is_dml:
            return None
        parameters = {"names": list(statement.names), "changes_rows": statement.changes_rows}
        ((oids, is_inert),) = self._cursor.execute(_IS_INERT, parameters, prepare=True)
        return frozenset(oids) if is_inert else None

    def get_table_facts(self, table: str) -> TableFacts:
        """Like `is_known_inert`, only valid in the default state."""
        if table not in self._tables:
            self._tables[table] = self.read_table_facts(table)
        return self._tables[table]

    def read_table_facts(self, table: str) -> TableFacts:
        rows = self._cursor.execute(_TABLE_COLUMNS, {"table": table}, prepare=True).fetchall()
        return TableFacts(
            {name: type_name for name, type_name, *_ in rows},
            frozenset(name for name, _, is_referenced, _ in rows if is_referenced),
            all(is_unconstrained for *_, is_unconstrained in rows),
        )

    def read_foreign_keys(self, footprints: Iterable[Footprint]) -> list[ForeignKey]:
        """Return those between the tables of these footprints."""
        oids = list(frozenset[int]().union(*footprints))
        return [ForeignKey(*row) for row in self._cursor.execute(_FOREIGN_KEYS, {"oids": oids}, prepare=True)]
