"""The same ORM code under tailbox, in a transaction per batch, and in a transaction per event."""

import sys

from psycopg.conninfo import conninfo_to_dict

import tailbox
from benchmarks.contenders.common import GROUP, TOPIC, URL, WORK, Order, claim_records, decode_order, read_batches

orm, driver = sys.argv[1:]
BATCH_SIZE = 1 if driver == "per_event" else 2000

if orm == "django":
    import django
    from django.conf import settings
    from django.db import connection, models, transaction

    parameters = conninfo_to_dict(URL)
    database = {"ENGINE": "django.db.backends.postgresql", "NAME": parameters.pop("dbname"), "OPTIONS": parameters}
    settings.configure(DATABASES={"default": database})
    django.setup()

    class Row(models.Model):
        n = models.BigIntegerField(primary_key=True)
        aggregate = models.TextField()
        amount = models.BigIntegerField()

        class Meta:
            app_label, db_table = "bench", "orders"

    class Balance(models.Model):
        aggregate = models.TextField(primary_key=True)
        amount = models.BigIntegerField()

        class Meta:
            app_label, db_table = "bench", "balances"

    def write_order(_, key, order):
        if WORK == "insert":
            Row.objects.create(n=order.n, aggregate=key, amount=order.amount)
        else:
            increment = {"amount": models.F("amount") + order.amount}
            Balance.objects.update_or_create(
                aggregate=key, defaults=increment, create_defaults={"amount": order.amount}
            )

    def apply_records(records):
        with transaction.atomic(), connection.cursor() as cursor:
            for _, key, value in claim_records(cursor, records):
                write_order(None, key, decode_order(value))

else:
    import sqlalchemy
    from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column

    class Base(DeclarativeBase):
        pass

    class Row(Base):
        __tablename__ = "orders"
        n: Mapped[int] = mapped_column(primary_key=True)
        aggregate: Mapped[str]
        amount: Mapped[int]

    engine = sqlalchemy.create_engine(URL.replace("postgresql:", "postgresql+psycopg:"))

    def write_order(tx, key, order):
        tx.session.add(Row(n=order.n, aggregate=key, amount=order.amount))

    def apply_records(records):
        with Session(engine) as session, session.begin():
            records = claim_records(session.connection().connection.cursor(), records)
            orders = [(key, decode_order(value)) for _, key, value in records]
            session.add_all(Row(n=order.n, aggregate=key, amount=order.amount) for key, order in orders)


if driver == "tailbox":
    consumer = tailbox.Consumer(GROUP, topics=[TOPIC], orm=orm)

    @consumer.on("Ordered")
    def handle(event: tailbox.Event[Order], tx: tailbox.Tx) -> None:
        write_order(tx, event.aggregate_id, event.payload)

    consumer.run(until_idle=True)
else:
    for records in read_batches(BATCH_SIZE):
        apply_records(records)
