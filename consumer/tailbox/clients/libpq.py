"""Non-blocking COPY and result handling on psycopg's `pq` interface.

psycopg's own methods wait for the server before they return. These let the caller work in the meantime.
"""

import select

import psycopg
from psycopg.abc import Buffer
from psycopg.copy import Writer
from psycopg.pq import ExecStatus
from psycopg.pq.abc import PGconn, PGresult

from tailbox.clients.postgres import Connection


def _wait_for_socket(pgconn: PGconn, *, has_output: bool) -> None:
    poller = select.poll()
    poller.register(pgconn.socket, select.POLLIN | (select.POLLOUT if has_output else 0))
    poller.poll()
    pgconn.consume_input()


def flush_output(pgconn: PGconn) -> None:
    while pgconn.flush():
        _wait_for_socket(pgconn, has_output=True)


def read_result(pgconn: PGconn) -> PGresult | None:
    """Return the next result, or None at the end of a statement's results."""
    while pgconn.is_busy():
        _wait_for_socket(pgconn, has_output=bool(pgconn.flush()))
    result = pgconn.get_result()
    if result is None and pgconn.status:
        raise psycopg.OperationalError(pgconn.get_error_message())
    return result


class CopyIn(Writer):
    """One COPY FROM STDIN: `write` the data, `end` it, and `wait` for the server to store it."""

    def __init__(self, connection: Connection, statement: str) -> None:
        self._pgconn = connection.pgconn
        self._encoding = connection.info.encoding
        self._pgconn.send_query(statement.encode(self._encoding))
        result = read_result(self._pgconn)
        if result is not None and result.status != ExecStatus.COPY_IN:
            self._finish_statement(result)

    def write(self, data: Buffer) -> None:
        self._pgconn.put_copy_data(data)
        flush_output(self._pgconn)

    def end(self) -> None:
        # Until the end arrives, the server buffers its last thousand rows.
        self._pgconn.put_copy_end(None)
        flush_output(self._pgconn)

    def abort(self) -> None:
        self._pgconn.put_copy_end(b"aborted by the client")
        while read_result(self._pgconn) is not None:
            pass

    def wait(self) -> None:
        if (result := read_result(self._pgconn)) is not None:
            self._finish_statement(result)

    def _finish_statement(self, result: PGresult) -> None:
        while read_result(self._pgconn) is not None:
            pass
        if result.status != ExecStatus.COMMAND_OK:
            raise psycopg.errors.error_from_result(result, self._encoding)
