"""The ORM examples' consumers, with a further handler that misbehaves."""

import contextlib
import copy
import os
from pathlib import Path

from apps.steps import die, first_time

if os.environ.get("DJANGO_SETTINGS_MODULE"):
    from django.db import IntegrityError, transaction

    from examples.django_shop.events import consumer, count_sale
    from examples.django_shop.models import Sales

    def on_commit(tx, hook):
        transaction.on_commit(hook)

    def insert_twice(tx, guarded):
        with contextlib.suppress(IntegrityError), transaction.atomic() if guarded else contextlib.nullcontext():
            Sales.objects.create(sku="book")

    def sees_queued(tx):
        tx.insert("django_shop_sales", sku="queued", sold=0)
        return Sales.objects.filter(sku="queued").delete()[0]

    def commit(tx):
        transaction.commit()

    def roll_back(tx):
        transaction.set_rollback(True)

else:
    import sqlalchemy

    from examples.sqlalchemy_shop import Sales, consumer, count_sale

    def on_commit(tx, hook):
        tx.on_commit(hook)

    def insert_twice(tx, guarded):
        savepoint = tx.session.begin_nested if guarded else contextlib.nullcontext
        with contextlib.suppress(sqlalchemy.exc.IntegrityError), savepoint():
            tx.session.execute(sqlalchemy.insert(Sales).values(sku="book", sold=0))

    def sees_queued(tx):
        tx.insert("sales", sku="queued", sold=0)
        return tx.session.execute(sqlalchemy.delete(Sales).where(Sales.sku == "queued")).rowcount

    def commit(tx):
        tx.session.connection().commit()

    def roll_back(tx):
        tx.session.rollback()
        with contextlib.suppress(Exception):
            tx.session.add(Sales(sku="stray", sold=1))
            tx.session.commit()


if os.environ.get("FORGET"):
    consumer.config = copy.replace(consumer.config, orm=None)


def note(text):
    with Path("hooks").open("a") as hooks:
        hooks.write(text + "\n")


@consumer.on("Odd")
def odd(event, tx):
    count_sale(event, tx)
    on_commit(tx, lambda: note(event.aggregate_id))
    match event.aggregate_id:
        case "die_before" if first_time("died"):
            die()
        case "die_after":
            on_commit(tx, die)
        case "fails":
            raise ValueError
        case "swallows" | "guarded":
            insert_twice(tx, guarded=event.aggregate_id == "guarded")
        case "queues":
            assert sees_queued(tx) == 1
        case "commits":
            commit(tx)
        case "rolls_back":
            roll_back(tx)
