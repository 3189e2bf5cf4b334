"""A business transaction with `emit`, against one with a bare insert into Debezium's five columns."""

import asyncio
import random
import statistics
import time
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager

import asyncpg
import django
import msgspec
import psycopg
import sqlalchemy
import sqlalchemy.orm
from django.conf import settings as django_settings
from django.db import connection as django_connection
from django.db import transaction as django_transaction
from psycopg.conninfo import conninfo_to_dict

import tailbox
from benchmarks.harness import Bench

NOTE = random.Random(1).randbytes(129).hex()
_TABLES = """
    CREATE TABLE sales (id uuid PRIMARY KEY, amount bigint);
    CREATE TABLE bare (id uuid PRIMARY KEY, aggregatetype varchar(255) NOT NULL, aggregateid varchar(255) NOT NULL,
                       type varchar(255) NOT NULL, payload jsonb)
"""
_SALE, _BARE = "INSERT INTO sales VALUES (%s, %s)", "INSERT INTO bare VALUES (%s, %s, %s, %s, %s)"

# Commits one sale with `emit` if its last argument is true, and else with a bare insert. Every driver's is a
# coroutine function, so that one loop times them all.
type WriteSale = Callable[[uuid.UUID, dict, bool], Awaitable[None]]


def _build_bare_row(sale_id: uuid.UUID, payload: dict) -> tuple:
    return uuid.uuid7(), "order", str(sale_id), "Ordered", msgspec.json.encode(payload).decode()


def _build_sync_writer(target: object, begin: Callable, execute: Callable) -> WriteSale:
    async def write_sale(sale_id: uuid.UUID, payload: dict, uses_emit: bool) -> None:
        with begin():
            execute(_SALE, (sale_id, payload["amount"]))
            if uses_emit:
                tailbox.emit(target, "order", str(sale_id), "Ordered", payload)
            else:
                execute(_BARE, _build_bare_row(sale_id, payload))

    return write_sale


def _build_async_writer(connection: object, execute: Callable) -> WriteSale:
    async def write_sale(sale_id: uuid.UUID, payload: dict, uses_emit: bool) -> None:
        async with connection.transaction():
            await execute(_SALE, (sale_id, payload["amount"]))
            if uses_emit:
                await tailbox.aemit(connection, "order", str(sale_id), "Ordered", payload)
            else:
                await execute(_BARE, _build_bare_row(sale_id, payload))

    return write_sale


@asynccontextmanager
async def _open_psycopg(url: str) -> AsyncIterator[WriteSale]:
    with psycopg.connect(url, autocommit=True) as connection:
        yield _build_sync_writer(connection, connection.transaction, connection.execute)


@asynccontextmanager
async def _open_sqlalchemy(url: str) -> AsyncIterator[WriteSale]:
    engine = sqlalchemy.create_engine(url.replace("postgresql:", "postgresql+psycopg:"))
    with sqlalchemy.orm.Session(engine) as session:
        yield _build_sync_writer(session, session.begin, lambda *call: session.connection().exec_driver_sql(*call))
    engine.dispose()


@asynccontextmanager
async def _open_django(url: str) -> AsyncIterator[WriteSale]:
    parameters = conninfo_to_dict(url)
    database = {"ENGINE": "django.db.backends.postgresql", "NAME": parameters.pop("dbname"), "OPTIONS": parameters}
    django_settings.configure(DATABASES={"default": database})
    django.setup()

    def execute(statement: str, values: tuple) -> None:
        with django_connection.cursor() as cursor:
            cursor.execute(statement, values)

    yield _build_sync_writer(django_connection, django_transaction.atomic, execute)
    django_connection.close()


@asynccontextmanager
async def _open_async_psycopg(url: str) -> AsyncIterator[WriteSale]:
    async with await psycopg.AsyncConnection.connect(url, autocommit=True) as connection:
        yield _build_async_writer(connection, connection.execute)


@asynccontextmanager
async def _open_asyncpg(url: str) -> AsyncIterator[WriteSale]:
    connection = await asyncpg.connect(url)
    numbered = {_SALE: _SALE % ("$1", "$2"), _BARE: _BARE % ("$1", "$2", "$3", "$4", "$5")}
    yield _build_async_writer(connection, lambda statement, values: connection.execute(numbered[statement], *values))
    await connection.close()


async def _time_transactions(bench: Bench, writer: AbstractAsyncContextManager[WriteSale]) -> dict[str, list[float]]:
    samples: dict[str, list[float]] = {"tailbox": [], "with a bare insert": []}
    async with writer as write_sale:
        for _ in range(bench.report.round_count * 2):
            microseconds: dict[str, list[float]] = {name: [] for name in samples}
            for n in range(bench.scale_count(1500)):
                name, payload = list(samples)[n // 10 % 2], {"n": n, "amount": n, "note": NOTE}
                started_at = time.perf_counter()
                await write_sale(uuid.uuid7(), payload, name == "tailbox")
                microseconds[name].append(1e6 * (time.perf_counter() - started_at))
            for name in samples:
                samples[name].append(statistics.median(microseconds[name]))
    return samples


def _run_without_loop(coroutine: Awaitable[dict]) -> dict:
    """For the synchronous drivers, which never suspend. Django refuses to run inside an event loop."""
    try:
        coroutine.send(None)
    except StopIteration as stop:
        return stop.value
    raise RuntimeError("a synchronous driver suspended")


def measure_emit(bench: Bench) -> None:
    bench.pipeline.outbox.execute(_TABLES)
    for driver, open_writer, run in [
        ("psycopg", _open_psycopg, _run_without_loop),
        ("SQLAlchemy", _open_sqlalchemy, _run_without_loop),
        ("Django", _open_django, _run_without_loop),
        ("async psycopg", _open_async_psycopg, asyncio.run),
        ("asyncpg", _open_asyncpg, asyncio.run),
    ]:
        samples = run(_time_transactions(bench, open_writer(bench.pipeline.url)))
        bench.report.record(f"a business transaction through {driver}", "µs", samples)
        bench.report.compare("tailbox", "with a bare insert", at_most=1.15)
