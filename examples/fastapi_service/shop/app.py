"""uvicorn shop.app:app"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from decimal import Decimal
from functools import cache
from typing import Annotated
from uuid import uuid4

from fastapi import Depends, FastAPI, Header, HTTPException
from sqlalchemy.ext.asyncio import AsyncEngine, AsyncSession, create_async_engine

import tailbox
from shop.database import Order, Shipment, get_database_url, get_sqlalchemy_url
from shop.events import OrderPlaced, consumer


@cache
def get_engine() -> AsyncEngine:
    return create_async_engine(get_sqlalchemy_url())


async def open_session() -> AsyncIterator[AsyncSession]:
    async with AsyncSession(get_engine(), expire_on_commit=False) as session:
        yield session


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    async with tailbox.Relay().run_in_background(), consumer.run_in_background(database_url=get_database_url()):
        yield
    await get_engine().dispose()


app = FastAPI(lifespan=lifespan)
Session = Annotated[AsyncSession, Depends(open_session)]


@app.post("/orders", status_code=201)
async def place_order(
    body: OrderPlaced, session: Session, x_request_id: Annotated[str | None, Header(max_length=200)] = None
) -> dict[str, int]:
    async with session.begin():
        session.add(order := Order(weight_kg=body.weight_kg))
        await session.flush()
        metadata = {"correlation_id": x_request_id or uuid4().hex}
        await tailbox.aemit(session, "order", order.id, "OrderPlaced", body, metadata=metadata)
    return {"id": order.id}


@app.get("/orders/{order_id}/shipment")
async def get_shipment(order_id: int, session: Session) -> dict[str, Decimal]:
    if (shipment := await session.get(Shipment, order_id)) is None:
        raise HTTPException(404, "No shipment has been booked for this order.")
    return {"price": shipment.price}
