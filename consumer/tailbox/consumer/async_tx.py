"""AsyncTx: an async handler's view of the batch's transaction."""

import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import ExitStack, asynccontextmanager
from typing import Any, Self

import psycopg
from psycopg.rows import TupleRow
lazy import sqlalchemy.ext.asyncio

from tailbox.consumer.event_loop import RunSync, active_run_sync
from tailbox.consumer.writes.buffer import Parameters
from tailbox.errors import SetupError
from tailbox.event import Event
from tailbox.storage.event_rows import EventRow
lazy from tailbox.consumer.tx import Tx


class AsyncResult:
    """The rows of a statement, read as from a psycopg AsyncCursor. They have all arrived, so no method waits."""

    def __init__(self, cursor: psycopg.Cursor[TupleRow]) -> None:
        self._cursor = cursor

    @property
    def rowcount(self) -> int:
        return self._cursor.rowcount

    @property
    def description(self) -> list[psycopg.Column] | None:
        return self._cursor.description

    async def fetchone(self) -> TupleRow | None:
        return self._cursor.fetchone()

    async def fetchmany(self, size: int = 0) -> list[TupleRow]:
        return self._cursor.fetchmany(size)

    async def fetchall(self) -> list[TupleRow]:
        return self._cursor.fetchall()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> TupleRow:
        if (row := self._cursor.fetchone()) is None:
            raise StopAsyncIteration
        return row


class AsyncCall:
    """One call of an async handler. Its tasks can outlive it, as `gather`'s do after an error, but not its access."""

    __slots__ = ("_get_orm_session", "_has_ended", "_pending_count", "_run_sync", "_tx", "savepoints")

    def __init__(self, tx: Tx, run_sync: RunSync, get_orm_session: Callable[..., Any]) -> None:
        self._tx = tx
        self._run_sync = run_sync
        self._get_orm_session = get_orm_session
        self._has_ended = False
        self._pending_count = 0  # of the functions that were passed to `run_sync` and may not have finished
        self.savepoints: tuple[ExitStack, ...] = ()  # the open ones, outermost first

    async def run[T](self, function: Callable[..., Awaitable[T]], *args: Any) -> T:
        """Await `function(*args, async_tx)`. Afterwards the connection's thread has no work of this call left."""
        try:
            with active_run_sync.set(self.run_sync):
                result = await function(*args, AsyncTx(self))
        finally:
            self._has_ended = True
            savepoints = self.savepoints
            if self._pending_count or savepoints:
                await self._run_sync(_roll_back_savepoints, savepoints)
        if savepoints:
            raise SetupError("The handler returned while one of its tasks was inside tx.savepoint(). Await that task.")
        return result

    def get_tx(self) -> Tx:
        if self._has_ended:
            raise SetupError("This tx belongs to a handler call that has ended. Use it only inside the handler.")
        return self._tx

    def get_state(self) -> Any:
        return self._tx.state

    def get_orm_session(self) -> Any:
        self.get_tx()
        return self._get_orm_session(is_async=True)

    async def run_sync[T](self, function: Callable[..., T], /, *args: Any) -> T:
        self.get_tx()
        self._pending_count += 1
        result = await self._run_sync(function, *args)
        self._pending_count -= 1  # not after an exception, since a cancelled wait leaves the function running
        return result


def _roll_back_savepoints(savepoints: Sequence[ExitStack]) -> None:
    for savepoint in reversed(savepoints):
        savepoint.__exit__(psycopg.Rollback, psycopg.Rollback(), None)


class AsyncTx:
    """Like Tx. What only queues is not awaited, and nothing blocks the event loop."""

    __slots__ = ("_call",)

    def __init__(self, call: AsyncCall) -> None:
        self._call = call

    async def execute(self, query: Any, parameters: Parameters = None) -> AsyncResult:
        """Run a statement now, after everything that is queued."""
        return AsyncResult(await self._call.run_sync(self._call.get_tx().execute, query, parameters))

    def insert(self, table: str, /, **values: Any) -> None:
        """Queue an INSERT of one row. Dicts, dataclasses, structs and models are stored as JSON."""
        self._call.get_tx().insert(table, **values)

    def defer(self, query: Any, parameters: Parameters = None) -> None:
        """Queue a single DML statement whose result is not needed."""
        self._call.get_tx().defer(query, parameters)

    def effect(self, event: Event, name: str, payload: Any = None) -> str:
        """Record a call to the effect `name`, to be made after the commit. Returns its idempotency key."""
        return self._call.get_tx().effect(event, name, payload)

    def on_commit(self, hook: Callable[[], object]) -> None:
        """Call `hook` if this run commits. A crash can lose it; use an effect for what must happen."""
        self._call.get_tx().on_commit(hook)

    async def run_sync[T](self, function: Callable[[Tx], T]) -> T:
        """Call `function(tx)` off the event loop, for code that needs a Tx or `tx.connection`."""
        return await self._call.run_sync(function, self._call.get_tx())

    @asynccontextmanager
    async def savepoint(self) -> AsyncIterator[None]:
        """An error inside the block undoes only the block, so that the handler can catch it."""
        # After a cancellation it is unknown whether the block was entered or exited. An ExitStack takes either case.
        call, stack = self._call, ExitStack()
        block = call.get_tx().savepoint()
        call.savepoints += (stack,)
        try:
            await call.run_sync(stack.enter_context, block)
            yield
            await call.run_sync(stack.close)
        except BaseException:
            is_suppressed = await call.run_sync(stack.__exit__, *sys.exc_info())
            if not is_suppressed:
                self._forget_savepoint(stack)
                raise
        self._forget_savepoint(stack)

    def _forget_savepoint(self, stack: ExitStack) -> None:
        self._call.savepoints = tuple(other for other in self._call.savepoints if other is not stack)

    @property
    def session(self) -> sqlalchemy.ext.asyncio.AsyncSession:
        """A SQLAlchemy session in this transaction."""
        session: sqlalchemy.ext.asyncio.AsyncSession = self._call.get_orm_session()
        return session

    @property
    def state(self) -> Any:
        """What the consumer's `lifespan` yielded."""
        return self._call.get_state()

    @property
    def current_event(self) -> Event | None:
        return self._call.get_tx().current_event

    def queue_events(self, rows: Sequence[EventRow]) -> None:
        """Queue the rows that `emit` has built. Call `emit(tx, ...)` instead of this."""
        self._call.get_tx().queue_events(rows)
