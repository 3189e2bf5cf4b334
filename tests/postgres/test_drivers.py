"""The same producer calls through every driver."""

import asyncio
import inspect
import json
from contextlib import asynccontextmanager, closing
from datetime import UTC, datetime

import asyncpg
import psycopg
import psycopg2
import psycopg2.extras
import pytest
import sqlalchemy
from sqlalchemy import orm
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine

import tailbox
from support import fetch_column
from tailbox import testing

PAYLOAD = {"text": "100% 'é' :name $1 %(id)s", "n": 1}
FUTURE = datetime(2100, 1, 1, tzinfo=UTC)


# Each opener yields a connection, and commits at the end. With `autocommit` no transaction is open.
@asynccontextmanager
async def open_psycopg(url, autocommit):
    with psycopg.connect(url, autocommit=autocommit) as connection:
        yield connection.cursor()


@asynccontextmanager
async def open_psycopg2(url, autocommit):
    with closing(psycopg2.connect(url, cursor_factory=psycopg2.extras.RealDictCursor)) as connection:
        connection.autocommit = autocommit
        yield connection
        connection.commit()


@asynccontextmanager
async def open_async_psycopg(url, autocommit):
    async with await psycopg.AsyncConnection.connect(url, autocommit=autocommit) as connection:
        yield connection


@asynccontextmanager
async def open_asyncpg(url, autocommit):
    async def register_json_codecs(connection):
        for type_name in ("json", "jsonb"):
            await connection.set_type_codec(type_name, encoder=json.dumps, decoder=json.loads, schema="pg_catalog")

    async with (
        asyncpg.create_pool(url, min_size=1, max_size=1, init=register_json_codecs) as pool,
        pool.acquire() as connection,
    ):
        if autocommit:
            yield connection
        else:
            async with connection.transaction():
                yield connection


def create_engine(url, driver="psycopg", autocommit=False, factory=sqlalchemy.create_engine):
    options = {"isolation_level": "AUTOCOMMIT"} if autocommit else {}
    return factory(url.replace("postgresql:", f"postgresql+{driver}:"), poolclass=sqlalchemy.NullPool, **options)


@asynccontextmanager
async def open_scoped_session_on_psycopg2(url, autocommit):
    with closing(orm.scoped_session(orm.sessionmaker(create_engine(url, "psycopg2", autocommit)))) as session:
        yield session
        session.commit()


@asynccontextmanager
async def open_async_session_on_asyncpg(url, autocommit):
    async with AsyncSession(create_engine(url, "asyncpg", autocommit, create_async_engine)) as session:
        yield session
        await session.commit()


SYNC_OPENERS = [open_psycopg, open_psycopg2, open_scoped_session_on_psycopg2]
ASYNC_OPENERS = [open_async_psycopg, open_asyncpg, open_async_session_on_asyncpg]
every_driver = pytest.mark.parametrize("opener", SYNC_OPENERS + ASYNC_OPENERS)


def run_with_driver(opener, url, scenario, autocommit=False):
    """Run `scenario(call)`, where `call("emit", ...)` awaits `aemit` or calls `emit`, as the driver needs."""

    async def main():
        async with opener(url, autocommit) as connection:

            async def call(name, *arguments, **options):
                function = getattr(tailbox, f"a{name}" if opener in ASYNC_OPENERS else name)
                result = function(connection, *arguments, **options)
                return await result if inspect.isawaitable(result) else result

            return await scenario(call)

    return asyncio.run(main())


@every_driver
def test_every_call_stores_the_same_rows(pipeline, opener):
    async def scenario(call):
        await call("emit", "order", 1, "T", PAYLOAD, version=2, schema_version=3, metadata={"tenant": "é"})
        await call("emit_many", [tailbox.NewEvent("order", 1, "T", 0), tailbox.NewEvent("order", 1, "T", 1, 5, 4)])
        scheduled_ids = [await call("emit", "order", 1, "T", {}, deliver_at=FUTURE) for _ in range(2)]
        assert [await call("cancel_event", scheduled_ids[0]) for _ in range(2)] == [True, False]
        for reply in (1, 2):
            command = (lambda reply=reply: asyncio.sleep(0, reply)) if opener in ASYNC_OPENERS else lambda r=reply: r
            assert await call("once", "key", PAYLOAD, command) == 1
        assert not testing.emitted(pipeline.outbox)
        return scheduled_ids[1]

    scheduled_id = run_with_driver(opener, pipeline.url, scenario)
    assert [(e.payload, e.version, e.schema_version, e.metadata) for e in testing.emitted(pipeline.outbox)] == [
        (PAYLOAD, 2, 3, {"tenant": "é"}),
        (0, None, 1, {}),
        (1, 5, 4, {}),
    ]
    assert fetch_column(pipeline.outbox, "SELECT id FROM tailbox.scheduled_events") == [scheduled_id]


@every_driver
def test_autocommit_is_refused(pipeline, opener):
    with pytest.raises(tailbox.SetupError, match="on its own"):
        run_with_driver(opener, pipeline.url, lambda call: call("emit", "order", 1, "T", {}), autocommit=True)
    assert not testing.emitted(pipeline.outbox)


@every_driver
def test_server_errors_are_translated(pipeline, opener):
    with pytest.raises(tailbox.SetupError, match="tailbox migrate"):
        run_with_driver(opener, pipeline.consumer_url, lambda call: call("emit", "order", 1, "T", {}))
    with pytest.raises(tailbox.InvalidEvent, match="1,000,000"):
        run_with_driver(opener, pipeline.url, lambda call: call("emit", "order", 1, "T", [1e300] * 4000))


def test_the_wrong_form_for_a_connection_names_the_right_one(pipeline):
    async def main():
        async with open_asyncpg(pipeline.url, False) as connection:
            with pytest.raises(tailbox.SetupError, match="Await aemit"):
                tailbox.emit(connection, "order", 1, "T", {})
        with pytest.raises(tailbox.SetupError, match="Call emit"):
            await tailbox.aemit(pipeline.outbox, "order", 1, "T", {})

    asyncio.run(main())


class Base(orm.DeclarativeBase):
    pass


class Order(Base):
    __tablename__ = "orders"
    id: orm.Mapped[int] = orm.mapped_column(primary_key=True)


class RoutingSession(orm.Session):
    def get_bind(self, mapper=None, **_):
        return self.info["rows"] if mapper else self.bind


@pytest.mark.parametrize(
    "create_session",
    [
        lambda default, rows: orm.Session(default, binds={Base: rows}),
        lambda default, rows: RoutingSession(default, info={"rows": rows}),
    ],
    ids=["binds", "get_bind"],
)
def test_a_session_with_several_binds_is_refused_and_its_advice_works(pipeline, create_session):
    pipeline.outbox.execute("CREATE TABLE orders (id int PRIMARY KEY DEFERRABLE INITIALLY DEFERRED)")
    pipeline.outbox.execute("INSERT INTO orders VALUES (1)")
    with create_session(create_engine(pipeline.url), create_engine(pipeline.url)) as session:
        session.add(Order(id=1))
        with pytest.raises(tailbox.SetupError, match=r'session\.connection\(bind_arguments={"mapper": YourModel}\)'):
            tailbox.emit(session, "order", 1, "T", {})
        tailbox.emit(session.connection(bind_arguments={"mapper": Order}), "order", 1, "T", {})
        with pytest.raises(sqlalchemy.exc.IntegrityError):
            session.commit()
    assert not testing.emitted(pipeline.outbox)


def test_a_session_whose_binds_share_one_engine_is_accepted(pipeline):
    with orm.Session(binds={Base: create_engine(pipeline.url)}) as session, session.begin():
        event_id = tailbox.emit(session, "order", 1, "T", {})
    assert testing.assert_emitted(pipeline.outbox, "T").id == event_id
