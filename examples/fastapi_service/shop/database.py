"""The service's one database, which holds its tables, its outbox and its consumer's state."""

import os
from decimal import Decimal

import sqlalchemy
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column


def get_database_url() -> str:
    return os.environ["TAILBOX_DATABASE_URL"]


def get_sqlalchemy_url() -> sqlalchemy.URL:
    return sqlalchemy.make_url(get_database_url()).set(drivername="postgresql+psycopg")


class Base(DeclarativeBase):
    pass


class Order(Base):
    __tablename__ = "shop_orders"
    id: Mapped[int] = mapped_column(primary_key=True)
    weight_kg: Mapped[Decimal]


class Shipment(Base):
    __tablename__ = "shop_shipments"
    order_id: Mapped[int] = mapped_column(primary_key=True)
    price: Mapped[Decimal]
