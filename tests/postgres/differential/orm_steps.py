"""Steps that use Django's or SQLAlchemy's ORM."""

from contextlib import suppress

import sqlalchemy
import sqlalchemy.orm
lazy from django.db import IntegrityError, connections, models, transaction

from postgres.differential.state_steps import STAMPED_TABLES
from postgres.differential.step import HandlerError, register_step
lazy from postgres.differential import django_models

TABLES = """
    CREATE TABLE accounts (aggregate text PRIMARY KEY, history text NOT NULL);
    CREATE TABLE entries (id bigserial PRIMARY KEY, aggregate text, n int NOT NULL);
    CREATE TABLE wallets (aggregate text PRIMARY KEY, balance int)
"""
APPEND = "UPDATE accounts SET history = history || %s WHERE aggregate = %s"


@register_step(TABLES, orm="django")
def django_create(context):
    entries = django_models.Entry.objects
    entry = entries.create(aggregate=context.aggregate, n=None if context.choose(0.04) else context.n)
    context.tx.insert("entries", aggregate=context.aggregate, n=-context.n)
    entries.bulk_create([django_models.Entry(aggregate=context.aggregate, n=index) for index in range(2)])
    context.record("later entries", entries.filter(aggregate=context.aggregate, id__gt=entry.id).count())


@register_step(TABLES, orm="django")
def django_get_or_create(context):
    account, is_new = django_models.Account.objects.select_for_update().get_or_create(aggregate=context.aggregate)
    account.history += f"{context.n}:{is_new},"
    account.save()
    context.tx.defer(APPEND, ("queued,", context.aggregate))


@register_step(TABLES, orm="django")
def django_update_or_create(context):
    history = models.functions.Concat("history", models.Value(f"{context.n},"), output_field=models.TextField())
    django_models.Account.objects.update_or_create(
        aggregate=context.aggregate, defaults={"history": history}, create_defaults={"history": "new,"}
    )


@register_step(TABLES, orm="django")
def django_hooks_in_savepoints(context):
    transaction.on_commit(context.build_hook("outer"))
    context.tx.on_commit(context.build_hook("between"))
    open_savepoint = context.rng.choice([transaction.atomic, context.tx.savepoint])
    with suppress(HandlerError, IntegrityError), open_savepoint():
        transaction.on_commit(context.build_hook("inner"))
        django_models.Entry.objects.create(aggregate=context.aggregate, n=context.n)
        if context.choose(0.3):
            raise HandlerError
    if context.choose(0.04):
        raise HandlerError


@register_step(TABLES, orm="django")
def django_savepoint_marked_for_rollback(context):
    with transaction.atomic():
        context.record("in atomic")
        django_models.Entry.objects.create(aggregate=context.aggregate, n=context.n)
        context.record("at the end of atomic")
        transaction.set_rollback(context.choose(0.3))


@register_step(TABLES, orm="django", is_stateless=False)
def django_read_from_replica(context):
    wallets = django_models.Wallet.objects
    wallet = wallets.filter(aggregate=context.aggregate).first() or django_models.Wallet(aggregate=context.aggregate)
    with connections["replica"].cursor() as cursor:
        cursor.execute("WITH one AS (SELECT 1) TABLE one")
        wallet.balance += cursor.fetchone()[0]
    wallet.save()


class Base(sqlalchemy.orm.DeclarativeBase):
    pass


class Account(Base):
    __tablename__ = "accounts"
    aggregate = sqlalchemy.Column(sqlalchemy.Text, primary_key=True)
    history = sqlalchemy.Column(sqlalchemy.Text)


class Entry(Base):
    __tablename__ = "entries"
    id = sqlalchemy.Column(sqlalchemy.BigInteger, primary_key=True)
    aggregate = sqlalchemy.Column(sqlalchemy.Text)
    n = sqlalchemy.Column(sqlalchemy.Integer)


class Stamped(Base):
    __tablename__ = "stamped"
    id = sqlalchemy.Column(sqlalchemy.BigInteger, primary_key=True)
    aggregate = sqlalchemy.Column(sqlalchemy.Text)
    n = sqlalchemy.Column(sqlalchemy.Integer)


def _count_entries(context):
    query = sqlalchemy.select(sqlalchemy.func.count()).where(Entry.aggregate == context.aggregate)
    return context.tx.session.scalar(query)


@register_step(TABLES, orm="sqlalchemy")
def sqlalchemy_add(context):
    context.tx.session.add(Entry(aggregate=context.aggregate, n=None if context.choose(0.04) else context.n))
    if context.choose(0.04):
        raise HandlerError


@register_step(TABLES, orm="sqlalchemy")
def sqlalchemy_add_or_count(context):
    if context.choose(0.7):
        context.tx.session.add(Entry(aggregate=context.aggregate, n=context.n))
    elif context.choose(0.5):
        context.record("entries", _count_entries(context))
    else:
        context.record(
            "rows", context.fetch_value("SELECT count(*) FROM entries WHERE aggregate = %s", context.aggregate)
        )


@register_step(TABLES, orm="sqlalchemy", is_composable=False, is_stateless=False)
def sqlalchemy_add_or_queue(context):
    if context.choose(0.6):
        context.tx.session.add(Entry(aggregate=context.aggregate, n=context.n))
    else:
        context.tx.insert("entries", aggregate=context.aggregate, n=context.n)


@register_step(TABLES, orm="sqlalchemy", is_stateless=False)
def sqlalchemy_identity_map(context):
    session = context.tx.session
    if context.choose(0.3):
        context.tx.defer(APPEND, (f"queued {context.n},", context.aggregate))
    elif (account := session.get(Account, context.aggregate)) is None:
        session.add(Account(aggregate=context.aggregate, history=f"new {context.n},"))
    elif context.choose(0.1):
        session.delete(account)
    else:
        account.history += f"{context.n},"


@register_step(TABLES, orm="sqlalchemy")
def sqlalchemy_commit_and_nested_rollback(context):
    session = context.tx.session
    with suppress(sqlalchemy.exc.IntegrityError), session.begin_nested():
        session.add(Entry(aggregate=context.aggregate, n=None if context.choose(0.3) else context.n))
    session.add(entry := Entry(aggregate=context.aggregate, n=-context.n))
    session.commit()
    context.record("has id", entry.id is not None)


@register_step(TABLES, orm="sqlalchemy", is_composable=False, is_stateless=False)
def sqlalchemy_session_state(context):
    session = context.tx.session
    context.record("session", (dict(session.info), session.autoflush, len(session.new)))
    if context.choose(0.2):
        session.info["tenant"], session.autoflush = context.aggregate, False

    def negate_new_entries(session, *_):
        for entry in session.new:
            entry.n = -entry.n

    if context.choose(0.2):
        sqlalchemy.event.listen(session, "before_flush", negate_new_entries)
    session.add(Entry(aggregate=context.aggregate, n=context.n))


@register_step(*STAMPED_TABLES, orm="sqlalchemy", is_composable=False, is_stateless=False)
def sqlalchemy_schema_translation(context):
    if schema := context.rng.choice(["tenant_a", "tenant_b", None]):
        context.tx.session.connection(execution_options={"schema_translate_map": {None: schema}})
    context.tx.session.add(Stamped(aggregate=context.aggregate, n=context.n))


@register_step(*STAMPED_TABLES, orm="sqlalchemy", is_composable=False, is_stateless=False)
def sqlalchemy_add_under_setting(context):
    if context.choose(0.3):
        context.tx.session.execute(sqlalchemy.select(sqlalchemy.func.use_tenant(context.aggregate)))
    context.tx.session.add(Stamped(aggregate=context.aggregate, n=context.n))
