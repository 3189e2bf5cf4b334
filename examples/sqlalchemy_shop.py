"""SQLAlchemy on both sides: emit joins the session's transaction, and the handler gets a session."""

from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column

import tailbox


class Base(DeclarativeBase):
    pass


class Order(Base):
    __tablename__ = "orders"
    id: Mapped[int] = mapped_column(primary_key=True)
    sku: Mapped[str]


class Sales(Base):
    __tablename__ = "sales"
    sku: Mapped[str] = mapped_column(primary_key=True)
    sold: Mapped[int]


def place_order(session: Session, order_id: int, sku: str) -> None:
    session.add(Order(id=order_id, sku=sku))
    tailbox.emit(session, "order", order_id, "OrderPlaced", {"sku": sku})


async def place_order_async(session: AsyncSession, order_id: int, sku: str) -> None:
    session.add(Order(id=order_id, sku=sku))
    await tailbox.aemit(session, "order", order_id, "OrderPlaced", {"sku": sku})


consumer = tailbox.Consumer("sales", aggregates=["order"], orm="sqlalchemy")


@consumer.on("OrderPlaced")
def count_sale(event: tailbox.Event, tx: tailbox.Tx) -> None:
    sku = event.payload["sku"]
    sales = tx.session.get(Sales, sku, with_for_update=True) or Sales(sku=sku, sold=0)
    sales.sold += 1
    tx.session.add(sales)
