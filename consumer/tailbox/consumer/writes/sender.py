"""Sending queued writes in bulk and in order, each under the session state in which it was queued."""

from collections import Counter
from itertools import batched, chain, groupby, takewhile
from operator import itemgetter
from typing import Any

import psycopg
from psycopg.pq import TransactionStatus

from tailbox.clients.postgres import Connection
from tailbox.consumer.writes import upserts
from tailbox.consumer.writes.buffer import Target, Write, WriteError, format_column_list, format_statement
from tailbox.consumer.writes.catalog import MIN_USE_COUNT, Catalog, TableFacts
from tailbox.consumer.writes.copy import PendingCopy, can_send_as_text
from tailbox.consumer.writes.inserts import InsertShape, parse_insert
from tailbox.consumer.writes.pipeline import StatementPipeline
from tailbox.consumer.writes.regrouping import regroup_writes
from tailbox.consumer.writes.session_state import SessionBaseline, UsageBudget
from tailbox.consumer.writes.statements import parse_statement
from tailbox.storage import event_rows

_OUTBOX_ROWS_PER_INSERT = 200
# They name their sequence in a string, or not at all, so no footprint has it.
_SEQUENCE_FUNCTIONS = frozenset({"nextval", "currval", "lastval", "setval"})

_get_target = itemgetter(0)
_get_values = itemgetter(1)
_get_call_index = itemgetter(2)


class BatchTooLargeError(Exception):
    """The batch had to end before its record number `max_size`, but later handlers have run."""

    def __init__(self, max_size: int) -> None:
        self.max_size = max_size


class WriteSender:
    """Lives for one transaction.

    A call is dirty from its first statement that is not known to be inert. The session is reset after a dirty call's
    last statement, in the same round trip.
    """

    def __init__(self, connection: Connection, baseline: SessionBaseline) -> None:
        self._connection = connection
        self._baseline = baseline
        self._catalog = Catalog(connection, baseline.frequent_statements)
        self._pipeline = StatementPipeline(connection)
        self._copy: PendingCopy | None = None
        self._budget = UsageBudget()
        self._first_call_index: int | None = None
        self.dirty_call_index: int | None = None
        self.last_allowed_call_index: int | None = None  # set once the batch must end after that call

    def add_writes(self, writes: list[Write]) -> None:
        """Start sending. The connection is busy until `wait` returns."""
        self._record_call(writes[0][2])
        if self.dirty_call_index is not None:
            self._add_runs(writes, set())
            return
        use_counts = Counter(map(_get_target, writes))
        emit_targets = set(filter(event_rows.is_single_outbox_insert, use_counts))
        inert_targets = [
            target
            for target, use_count in use_counts.items()
            if target not in emit_targets and self._catalog.is_known_inert(format_statement(target), use_count)
        ]
        can_reorder = len(writes) >= MIN_USE_COUNT and len(inert_targets) + len(emit_targets) == len(use_counts)
        if can_reorder and emit_targets:
            has_many_emits = sum(map(use_counts.__getitem__, emit_targets)) >= MIN_USE_COUNT
            can_reorder = has_many_emits and self._catalog.is_outbox_self_contained()
        if not can_reorder:
            self._add_runs(writes, set(inert_targets))
            return
        table_writes = [write for write in writes if write[0] not in emit_targets] if emit_targets else writes
        self._add_runs(self._regroup(table_writes, inert_targets), set(inert_targets))
        if emit_targets:
            self._add_outbox_rows([write[1] for write in writes if write[0] in emit_targets])

    def _regroup(self, writes: list[Write], targets: list[Target]) -> list[Write]:
        texts = list(map(format_statement, targets))
        if len(targets) < 2 or any(_SEQUENCE_FUNCTIONS.intersection(parse_statement(text).names) for text in texts):
            return writes
        footprints = dict(zip(targets, map(self._catalog.get_footprint, texts), strict=True))
        return regroup_writes(writes, footprints, self._catalog.read_foreign_keys(footprints.values()))

    def _add_outbox_rows(self, rows: list[event_rows.EventRow]) -> None:
        """No inert write can see these rows, so they may follow all of them. An error names no call, as with COPY."""
        self._wait_for_copy()
        unknown_call_index: Any = None
        for chunk in batched(rows, _OUTBOX_ROWS_PER_INSERT, strict=False):
            self._pipeline.add((*insert, unknown_call_index) for insert in event_rows.build_inserts(chunk))

    def _add_runs(self, writes: list[Write], inert_targets: set[Target]) -> None:
        for target, group in groupby(writes, _get_target):
            run = list(group)
            if target not in inert_targets:
                for call_index, call_writes in groupby(run, _get_call_index):
                    self.begin_call(call_index)
                    self.dirty_call_index = call_index
                    self._add_run(target, list(call_writes))
                continue
            if self.dirty_call_index is not None:
                dirty_run = list(takewhile(lambda write: write[2] == self.dirty_call_index, run))
                self._add_run(target, dirty_run)
                if not (run := run[len(dirty_run) :]):
                    continue
                self.begin_call(run[0][2])
            self._add_run(target, run)

    def _add_run(self, target: Target, writes: list[Write]) -> None:
        shape = parse_insert(target) if len(writes) >= MIN_USE_COUNT else None
        if shape is None or not self._add_combined(target, shape, writes):
            self._wait_for_copy()
            self._pipeline.add(writes)

    def _add_combined(self, target: Target, shape: InsertShape, writes: list[Write]) -> bool:
        """Send the inserts as a COPY or as multi-row upserts. Returns False, with none sent, if that could differ."""
        self.wait()
        table, rows = self._get_table_facts(target, shape), list(map(_get_values, writes))
        columns = shape.columns or tuple(table.column_types)[: shape.value_count]
        if len(columns) != shape.value_count or not can_send_as_text(columns, rows, table.column_types):
            return False
        if not shape.conflict_clause:
            statement = f"COPY {shape.table} ({shape.column_list or format_column_list(('', *columns))}) FROM STDIN"
            self._copy = PendingCopy(self._connection, statement, writes, rows)
            return True
        if not upserts.can_combine(shape, columns, table):
            return False
        for chunk in upserts.split_rows(shape, columns, upserts.sum_increments(shape, columns, rows, table)):
            statement = upserts.format_multi_row_statement(shape, len(chunk))
            self._pipeline.add_untyped(statement, list(chain.from_iterable(chunk)), target)
        return True

    def _get_table_facts(self, target: Target, shape: InsertShape) -> TableFacts:
        if self.dirty_call_index is None:
            return self._catalog.get_table_facts(shape.table)
        # The name may resolve to another table now, so nothing cached applies.
        statement = format_statement(target)
        if self._catalog.is_known_not_inert(statement) or self._catalog.prove_inert(statement) is None:
            return TableFacts()
        return self._catalog.read_table_facts(shape.table)

    def add_statements(self, call_index: int, *statements: str) -> None:
        self._wait_for_copy()
        self._pipeline.add((statement, (), call_index) for statement in statements)

    def begin_call(self, call_index: int) -> None:
        """Reset what an earlier call may have changed, before a statement of this one."""
        if self.dirty_call_index not in (None, call_index) and self.add_reset(count_usage=True):
            self.wait()
        self._require_allowed(call_index)

    def add_reset(self, *, count_usage: bool) -> bool:
        """End the dirty call. Returns whether a usage check was added, whose result is needed before more is sent."""
        call_index, self.dirty_call_index = self.dirty_call_index, None
        if call_index is None:
            return False
        self.add_statements(call_index, *self._baseline.reset_statements)
        if needs_check := count_usage and self._budget.count_call():
            self.add_statements(call_index, self._baseline.usage_statement)
        return needs_check

    def record_statement(self, call_index: int, text: str, *, is_dml: bool) -> None:
        """Take note of a statement that the handler is about to run itself. The connection must be idle."""
        self._record_call(call_index)
        if not is_dml:
            self._catalog.clear()
            self.forget_prepared()
        if self.dirty_call_index is None and not (is_dml and self._catalog.is_known_inert(text)):
            self.dirty_call_index = call_index

    def is_known_inert(self, text: str) -> bool:
        """For a statement that is much cheaper if it is, so the proof is made at its first use."""
        return self.dirty_call_index is None and self._catalog.is_known_inert(text, MIN_USE_COUNT)

    def has_proof(self, text: str) -> bool:
        return self._catalog.has_proof(text)

    def can_pipeline(self, writes: list[Write], text: str) -> bool:
        """Whether `execute_after_writes` may run these, which takes no reset and gains nothing from bulk sending."""
        if (
            len(writes) >= MIN_USE_COUNT
            or self.dirty_call_index is not None
            or self.last_allowed_call_index is not None
        ):
            return False
        pgconn = self._connection.pgconn
        if pgconn.transaction_status != TransactionStatus.INTRANS or pgconn.pipeline_status:
            return False
        return self.has_proof(text) and all(self.has_proof(format_statement(write[0])) for write in writes)

    def execute_after_writes(self, writes: list[Write], cursor: psycopg.Cursor[Any], text: str, values: Any) -> None:
        """In one round trip. Raises WriteError if a write fails, and the statement's own error otherwise."""
        write_cursors = [psycopg.Cursor(self._connection) for _ in writes]
        try:
            with self._connection.pipeline():
                for write_cursor, (target, write_values, _) in zip(write_cursors, writes, strict=True):
                    write_cursor.execute(format_statement(target), write_values)
                cursor.execute(text, values)
        except Exception as error:
            for write_cursor, (target, _, call_index) in zip(write_cursors, writes, strict=True):
                if write_cursor.pgresult is None:
                    raise WriteError(error, target, call_index) from None
            raise

    def _record_call(self, call_index: int) -> None:
        if self._first_call_index is None:
            self._first_call_index = call_index

    def forget_prepared(self) -> None:
        self._pipeline.forget_prepared()

    def send(self) -> None:
        self._pipeline.send()

    def wait(self) -> None:
        """Raises WriteError for the first statement that failed."""
        self._wait_for_copy()
        for (target, _, call_index), result in self._pipeline.wait():
            if target is self._baseline.reset_statements[-1]:
                can_continue = result.get_value(0, 0) == b"f"
                if (
                    not can_continue
                    and self._first_call_index not in (None, call_index)
                    and self.last_allowed_call_index is None
                ):
                    # A statement that an earlier call prepared ignores a temporary table that now hides its table.
                    raise BatchTooLargeError(call_index)
            elif target is self._baseline.usage_statement:
                can_continue = self._budget.record_usage(
                    *(int(result.get_value(0, column) or 0) for column in range(3))
                )
            else:
                continue
            if not can_continue and self.last_allowed_call_index is None:
                self.last_allowed_call_index = call_index

    def _wait_for_copy(self) -> None:
        if self._copy is not None:
            copy, self._copy = self._copy, None
            copy.wait()

    def _require_allowed(self, call_index: int) -> None:
        if self.last_allowed_call_index not in (None, call_index):
            assert self.last_allowed_call_index is not None
            raise BatchTooLargeError(self.last_allowed_call_index + 1)

    def wait_for_calls_up_to(self, call_index: int) -> None:
        """Wait, and raise BatchTooLargeError if the batch had to end before the call `call_index`."""
        self.wait()
        self._require_allowed(call_index)

    def close(self) -> None:
        self._catalog.store_frequent_statements()
        self._pipeline.close()
