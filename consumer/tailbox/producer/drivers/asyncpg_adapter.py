"""asyncpg: a connection, or one acquired from a pool."""

from typing import Any

from tailbox.producer.drivers.base import Parameters, Rows, build_autocommit_error, convert_to_numbered


async def aexecute(connection: Any, statement: str, parameters: Parameters, fetch: bool, writes: bool) -> Rows:
    if writes and not connection.is_in_transaction():
        raise build_autocommit_error("`async with conn.transaction():`")
    query, names = convert_to_numbered(statement)
    records = await connection.fetch(query, *map(parameters.__getitem__, names))
    return list(map(tuple, records))
