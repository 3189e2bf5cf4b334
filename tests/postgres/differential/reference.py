"""The plain way: one transaction per event on a clean session, every write at once. It uses no part of the engine."""

import dataclasses
from contextlib import ExitStack, contextmanager

import msgspec
import psycopg
import sqlalchemy
import sqlalchemy.orm
from psycopg import sql
lazy import django.db
lazy import django.db.transaction


def _adapt_value(value):
    is_document = isinstance(value, dict) or dataclasses.is_dataclass(value)
    return msgspec.json.encode(value).decode() if is_document else value


class PlainTx:
    """The documented interface of `tailbox.Tx`.

    A hook or an effect is a row in a table of this transaction, so PostgreSQL decides which survive a savepoint.
    """

    def __init__(self, connection, session=None):
        self._connection, self.session = connection, session
        self.callbacks = []
        self.effect_calls = []

    @property
    def connection(self):
        if self.session:
            self.session.flush()
            self.session.expire_all()
        return self._connection

    def execute(self, query, parameters=None):
        return psycopg.Cursor(self.connection).execute(query, parameters)

    def defer(self, query, parameters=None):
        psycopg.Cursor(self._connection).execute(query, parameters)

    def insert(self, table, /, **values):
        statement = sql.SQL("INSERT INTO {} ({}) VALUES ({})").format(
            sql.Identifier(*table.split(".")),
            sql.SQL(", ").join(map(sql.Identifier, values)),
            sql.SQL(", ").join([sql.Placeholder()] * len(values)),
        )
        self.defer(statement, [_adapt_value(value) for value in values.values()])

    @contextmanager
    def savepoint(self):
        with self.connection.transaction():
            yield
            self.execute("SELECT")

    def on_commit(self, callback):
        self.defer("INSERT INTO private.callbacks VALUES (%s)", (len(self.callbacks),))
        self.callbacks.append(callback)

    def effect(self, event, name, payload):
        self.on_commit(lambda: self.effect_calls.append((event.aggregate_id, payload)))


class DjangoPlainTx(PlainTx):
    def savepoint(self):
        return django.db.transaction.atomic()

    def on_commit(self, callback):
        # Through Django, so that it keeps its order among Django's own hooks.
        index = len(self.callbacks)
        super().on_commit(lambda: None)
        is_kept = t"SELECT FROM private.callbacks WHERE index = {index}"
        django.db.transaction.on_commit(lambda: self.execute(is_kept).rowcount and callback())


class Reference:
    def __init__(self, url, orm):
        self._orm, self._resources = orm, ExitStack()
        self.effect_calls = []
        self.errors = {}  # by event id
        self.parked_events = []
        if orm == "django":
            django.db.connection.ensure_connection()
            self._connection = django.db.connection.connection
            self._resources.callback(django.db.connections.close_all)
        else:
            self._connection = self._resources.enter_context(psycopg.connect(url, prepare_threshold=None))
        if orm == "sqlalchemy":
            self._engine = sqlalchemy.create_engine(
                "postgresql+psycopg://", creator=lambda: self._connection, poolclass=sqlalchemy.StaticPool
            )

    def close(self):
        self._resources.close()

    @contextmanager
    def _open_transaction(self):
        if self._orm == "django":
            with django.db.transaction.atomic():
                yield DjangoPlainTx(self._connection)
        elif self._orm == "sqlalchemy":
            with self._engine.begin() as connection:
                session = sqlalchemy.orm.Session(connection, join_transaction_mode="rollback_only")
                yield PlainTx(self._connection, session)
                session.flush()
        else:
            with self._connection.transaction():
                yield PlainTx(self._connection)

    def _apply_event(self, handle, event):
        try:
            with self._open_transaction() as tx:
                tx.effect_calls = self.effect_calls
                handle(event, tx)
                tx.execute("SELECT")  # fails if the handler swallowed an SQL error
        finally:
            was_autocommit, self._connection.autocommit = self._connection.autocommit, True
            self._connection.execute("DISCARD ALL")
            indexes = self._connection.execute("DELETE FROM private.callbacks RETURNING index").fetchall()
            self._connection.autocommit = was_autocommit
        for (index,) in sorted(indexes):
            tx.callbacks[index]()

    def deliver(self, handle, events):
        """Apply `events` in order. A failed event is parked, and so is every later event of its aggregate."""
        for event in events:
            if all(parked.aggregate_id != event.aggregate_id for parked in self.parked_events):
                try:
                    self._apply_event(handle, event)
                    continue
                except (Exception, SystemExit) as error:
                    self.errors[event.id] = error
            self.parked_events.append(event)

    def retry(self, handle):
        events, self.parked_events = self.parked_events, []
        self.deliver(handle, events)
