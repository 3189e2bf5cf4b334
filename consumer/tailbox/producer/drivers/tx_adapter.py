"""A handler's Tx or AsyncTx, which is always inside a transaction."""

from typing import Any

from tailbox.producer.drivers.base import Parameters, Rows


def execute(tx: Any, statement: str, parameters: Parameters, fetch: bool, writes: bool) -> Rows:
    cursor = tx.execute(statement, parameters)
    return list(cursor.fetchall()) if fetch else []


async def aexecute(tx: Any, statement: str, parameters: Parameters, fetch: bool, writes: bool) -> Rows:
    cursor = await tx.execute(statement, parameters)
    return list(await cursor.fetchall()) if fetch else []
