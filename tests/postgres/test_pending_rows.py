"""The row of `tx.session.add` is queued only where nothing could tell that from a flush."""

import pytest
import sqlalchemy
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column

from support import build_consumer, fetch_column, make_event

EVENT_COUNT = 20


class Base(DeclarativeBase):
    pass


class Item(Base):
    __tablename__ = "items"
    id: Mapped[int] = mapped_column(primary_key=True)
    n: Mapped[int]


@pytest.fixture
def deliver(pipeline):
    pipeline.sink.execute("CREATE TABLE items (id serial PRIMARY KEY, n int CHECK (n <> 13))")
    return lambda consumer, count=EVENT_COUNT: pipeline.deliver(consumer, *(make_event(n, n) for n in range(count)))


def add_item(event, tx):
    tx.session.add(Item(n=event.payload["n"]))


def test_only_the_first_call_of_a_transaction_uses_a_connection(pipeline, deliver, monkeypatch):
    connections, connect = [], sqlalchemy.Engine.connect
    monkeypatch.setattr(sqlalchemy.Engine, "connect", lambda engine: connections.append(1) or connect(engine))
    deliver(build_consumer(add_item, orm="sqlalchemy"), 13)
    assert fetch_column(pipeline.sink, "SELECT n FROM items ORDER BY id") == list(range(13))
    assert len(connections) < 5


def test_a_refused_row_fails_with_sqlalchemys_exception(deliver):
    consumer, errors = build_consumer(add_item, orm="sqlalchemy"), []
    consumer.on_error(lambda event, error: errors.append((event.payload["n"], type(error))))
    assert deliver(consumer).applied == EVENT_COUNT - 1
    assert errors == [(13, sqlalchemy.exc.IntegrityError)]


def test_an_object_that_the_handler_keeps_gets_its_primary_key(deliver):
    ids = []

    def add_and_keep_item(event, tx):
        tx.session.add(item := Item(n=event.payload["n"]))
        tx.on_commit(lambda: ids.append(item.id))

    deliver(build_consumer(add_and_keep_item, orm="sqlalchemy"), 13)
    assert ids == list(range(1, 14))


@pytest.mark.parametrize(
    ("target", "event_name"), [(sqlalchemy.Engine, "before_cursor_execute"), (Session, "after_flush")]
)
def test_a_global_listener_sees_every_row(deliver, target, event_name):
    calls = []

    def record_call(*arguments):
        if event_name == "after_flush" or "INSERT INTO items" in arguments[2]:
            calls.append(1)

    sqlalchemy.event.listen(target, event_name, record_call)
    try:
        deliver(build_consumer(add_item, orm="sqlalchemy"), 13)
    finally:
        sqlalchemy.event.remove(target, event_name, record_call)
    assert len(calls) == 13
