"""Runs the synchronous steps as an async handler: each call on `tx` is awaited on the handler's event loop."""

import asyncio
import inspect
from contextlib import AbstractContextManager

from sqlalchemy.util import await_, greenlet_spawn


class _AwaitingProxy:
    """Calls an async object's methods, and enters it as an async context manager."""

    def __init__(self, target):
        self.target = target

    def __getattr__(self, name):
        attribute = getattr(self.target, name)
        if inspect.iscoroutinefunction(attribute):
            return lambda *arguments: await_(attribute(*arguments))
        return attribute

    def __enter__(self):
        return await_(self.target.__aenter__())

    def __exit__(self, *exception_info):
        return await_(self.target.__aexit__(*exception_info))


class _RunSyncProxy:
    """Calls the methods of a psycopg connection, cursor or transaction through `AsyncTx.run_sync`."""

    def __init__(self, tx, target):
        self._tx, self._target = tx, target

    def _call(self, name, *arguments):
        result = await_(self._tx.run_sync(lambda _: getattr(self._target, name)(*arguments)))
        is_psycopg_object = isinstance(result, AbstractContextManager)
        return _RunSyncProxy(self._tx, result) if is_psycopg_object else result

    def __getattr__(self, name):
        return lambda *arguments: self._call(name, *arguments)

    def __enter__(self):
        return self._call("__enter__")

    def __exit__(self, *exception_info):
        return self._call("__exit__", *exception_info)


class AsyncTxAdapter(_AwaitingProxy):
    def execute(self, *arguments):
        return _AwaitingProxy(await_(self.target.execute(*arguments)))

    def savepoint(self):
        return _AwaitingProxy(self.target.savepoint())

    @property
    def connection(self):
        return _RunSyncProxy(self.target, await_(self.target.run_sync(lambda tx: tx.connection)))

    @property
    def session(self):
        return self.target.session.sync_session  # as AsyncSession's own methods use it, inside a greenlet


def convert_to_async(handler, orm):
    async def handle(event, tx):
        if orm == "django":  # its ORM cannot run on an event loop
            await tx.run_sync(lambda sync_tx: handler(event, sync_tx))
        else:
            await greenlet_spawn(handler, event, AsyncTxAdapter(tx))

    return handle


def sleep_on_event_loop(seconds):
    await_(asyncio.sleep(seconds))
