"""What a type checker infers for the producer's API. `make lint` checks this file; it is never run."""

from typing import Any, assert_type
from uuid import UUID

import tailbox


async def create_reply() -> dict[str, str]:
    return {}


async def use_producer_api(connection: object) -> None:
    assert_type(tailbox.emit(connection, "order", 1, "Placed", {}, metadata={"tenant": "acme"}), UUID)
    assert_type(tailbox.once(connection, "key", {}, dict), Any)
    assert_type(tailbox.once(connection, "key", {}, list, reply_type=list[UUID]), list[UUID])
    assert_type(tailbox.once(connection, "key", {}, int, reply_type=int | None), int | None)
    assert_type(await tailbox.aonce(connection, "key", {}, create_reply, reply_type=dict[str, str]), dict[str, str])
    tailbox.emit(connection, "order", 1, "Placed", {}, metadata={"tenant": 7})  # type: ignore[dict-item]
