"""Streaming many statements through libpq's pipeline mode.

psycopg's executemany does the same at five times the cost for each statement, and cannot say which one failed.
"""

import functools
import re
import secrets
from collections.abc import Iterable, Mapping
from typing import Any, Never

import psycopg
from psycopg.adapt import PyFormat, Transformer
from psycopg.pq import ExecStatus
from psycopg.pq.abc import PGresult

from tailbox.clients import libpq
from tailbox.clients.postgres import Connection
from tailbox.consumer.writes.buffer import Target, Write, WriteError, format_statement

_PLACEHOLDER = re.compile(r"%(?:\(([^)]+)\))?(.?)")


@functools.lru_cache(maxsize=1024)
def _number_placeholders(target: Target, encoding: str) -> tuple[bytes, list[str], list[PyFormat]]:
    """Return the statement with $n for psycopg's placeholders, their names, and their formats."""
    names: list[str] = []
    formats: list[PyFormat] = []

    def replace_placeholder(match: re.Match[str]) -> str:
        if match[0] == "%%":
            return "%"
        if match[2] not in ("s", "b", "t"):
            raise psycopg.ProgrammingError(f"{match[0]!r} is not a placeholder; write a percent sign as %%")
        if not (name := match[1] or "") or name not in names:
            names.append(name)
            formats.append(PyFormat(match[2]))
        return f"${names.index(name) + 1 if name else len(names)}"

    return _PLACEHOLDER.sub(replace_placeholder, format_statement(target)).encode(encoding), names, formats


def _order_parameters(values: Any, names: list[str]) -> Any:
    if isinstance(values, Mapping) and all(name in values for name in names):
        return [values[name] for name in names]
    if isinstance(values, Mapping) or any(names) or len(values) != len(names):
        raise psycopg.ProgrammingError(
            f"the statement has {len(names)} placeholders, which the parameters do not match"
        )
    return values


class StatementPipeline:
    """`add` statements, `send` them, and `wait` for them. The connection is busy from `add` until `wait` returns.

    A statement is prepared from its second use until `close`, so that none outlives the transaction on a pooler.
    """

    def __init__(self, connection: Connection) -> None:
        self._pgconn = connection.pgconn
        self._encoding = connection.info.encoding
        self._transformer = Transformer(connection)
        self._name_prefix = b"tailbox_" + secrets.token_hex(4).encode()
        self._names: list[bytes] = []
        self._prepared: dict[tuple[bytes, Any], bytes] = {}  # b"" for a statement that has been used once
        self._pending: list[Write] = []  # for each result to come
        self._is_active = self._is_sent = False

    def add(self, writes: Iterable[Write]) -> None:
        transformer, encoding, send_statement = self._transformer, self._encoding, self._send_statement
        self._activate()
        for write in writes:
            target, values, _ = write
            try:
                text, names, formats = _number_placeholders(target, encoding)
                if type(values) is not tuple or len(values) != len(names) or any(names):
                    values = _order_parameters(values, names)
                parameters = transformer.dump_sequence(values, formats)
            except Exception as error:
                self._raise_unsendable(error, write)
            send_statement(write, text, parameters, transformer.types, transformer.formats)

    def add_untyped(self, statement: str, values: list[Any], target: Target) -> None:
        """Add a statement with $n placeholders, whose values are sent as text. It stands for several calls' writes."""
        write: Any = (target, None, None)
        self._activate()
        try:
            parameters = self._transformer.dump_sequence(values, [PyFormat.TEXT] * len(values))
        except Exception as error:
            self._raise_unsendable(error, write)
        self._send_statement(write, statement.encode(self._encoding), parameters, None, None)

    def _activate(self) -> None:
        if not self._is_active:
            self._pgconn.enter_pipeline_mode()
            self._is_active = True

    def _raise_unsendable(self, error: Exception, write: Write) -> Never:
        self.wait()  # the failure of an earlier statement comes first
        raise WriteError(error, write[0], write[2]) from None

    def _send_statement(self, write: Write, text: bytes, parameters: Any, types: Any, formats: Any) -> None:
        self._pending.append(write)
        if not (name := self._prepared.get(signature := (text, types))):
            if name is None:
                self._prepared[signature] = b""
                self._pgconn.send_query_params(text, parameters, types, formats)
                return
            name = self._prepared[signature] = b"%s_%d" % (self._name_prefix, len(self._names))
            self._names.append(name)
            self._pgconn.send_prepare(name, text, types)
            self._pending.append(write)
        self._pgconn.send_query_prepared(name, parameters, formats)

    def send(self) -> None:
        if self._is_active and not self._is_sent:
            self._pgconn.pipeline_sync()
            self._is_sent = True

    def wait(self) -> list[tuple[Write, PGresult]]:
        """Return the results that have rows, or raise the first failure."""
        if not self._is_active:
            return []
        self.send()
        results, failure = self._read_results()
        self._pgconn.exit_pipeline_mode()
        self._is_active = self._is_sent = False
        self._pending.clear()
        if failure:
            self.forget_prepared()  # those after the failure were skipped
            raise failure
        return results

    def _read_results(self) -> tuple[list[tuple[Write, PGresult]], WriteError | None]:
        pgconn, pending = self._pgconn, self._pending
        results: list[tuple[Write, PGresult]] = []
        failure, position = None, 0
        while True:
            if (result := libpq.read_result(pgconn)) is None:
                position += 1
            elif (status := result.status) == ExecStatus.PIPELINE_SYNC:
                return results, failure
            elif status == ExecStatus.TUPLES_OK:
                results.append((pending[position], result))
            elif status == ExecStatus.FATAL_ERROR and failure is None:
                target, _, call_index = pending[min(position, len(pending) - 1)] if pending else (None, None, None)
                failure = WriteError(psycopg.errors.error_from_result(result, self._encoding), target, call_index)

    def forget_prepared(self) -> None:
        """Call this after anything that may have run DEALLOCATE ALL, as psycopg does after a rollback or DDL."""
        self._prepared.clear()

    def close(self) -> None:
        """Deallocate the prepared statements. It also works in an aborted transaction."""
        if not self._names or self._is_active:
            return
        self._activate()
        for name in self._names:
            self._pgconn.send_close_prepared(name)
        self._names.clear()
        self.forget_prepared()
        self.wait()
