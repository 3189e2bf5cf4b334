"""omni-box's inbox, in its exactly-once mode, on uvloop."""

import logging
from contextlib import asynccontextmanager

import structlog
import uvloop
from aiokafka import AIOKafkaConsumer
from omni_box import AckStrategy, InboxConsumerRunner
from omni_box.infra.brokers.kafka.consumer import KafkaEventConsumer
from omni_box.infra.storage.postgres import InboxEventDBBase, PostgresInboxRepository
from sqlalchemy.ext.asyncio import async_sessionmaker, create_async_engine
from sqlalchemy.orm import DeclarativeBase

from benchmarks.contenders.common import BROKERS, GROUP, INSERT, READ, RECORD_COUNT, TOPIC, UPSERT, URL, WORK, WRITE

structlog.configure(wrapper_class=structlog.make_filtering_bound_logger(logging.WARNING))
engine = create_async_engine(URL.replace("postgresql:", "postgresql+asyncpg:"))
sessions = async_sessionmaker(engine, expire_on_commit=False)


class Base(DeclarativeBase):
    pass


class Inbox(Base, InboxEventDBBase):
    __tablename__ = "inbox_events"


class Transactions:
    @asynccontextmanager
    async def transaction(self):
        async with sessions() as session, session.begin():
            yield PostgresInboxRepository(session, model_class=Inbox)


async def handle(event, repository):
    connection, key, amount = await repository.session.connection(), event.source, event.payload["amount"]

    async def run(statement, *values):
        return await connection.exec_driver_sql(statement % ("$1", "$2", "$3")[: len(values)], values)

    if WORK == "insert":
        await run(INSERT, event.payload["n"], key, amount)
    elif WORK == "upsert":
        await run(UPSERT, key, amount)
    else:
        await run(WRITE, key, amount + ((await run(READ, key)).scalar() or 0))


async def main():
    async with engine.begin() as connection:
        await connection.run_sync(Base.metadata.create_all)
    consumer = KafkaEventConsumer(
        AIOKafkaConsumer(
            TOPIC, bootstrap_servers=BROKERS, group_id=GROUP, auto_offset_reset="earliest", enable_auto_commit=False
        ),
        message_id_getter=lambda record, headers: headers["id"],
        source_getter=lambda record, headers: record.key.decode(),
    )
    runner = InboxConsumerRunner(
        consumer,
        Transactions(),
        handle,
        worker_id="w",
        consumer_group=GROUP,
        ack_strategy=AckStrategy.EXACTLY_ONCE_INBOX,
    )
    await runner.start()
    for _ in range(RECORD_COUNT):
        await runner.process_one()
    await runner.stop()


uvloop.run(main())
