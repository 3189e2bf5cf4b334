"""Event: what a handler receives."""

from collections.abc import Mapping
from datetime import datetime
from typing import Any
from uuid import UUID

import msgspec


class Event[P = Any](msgspec.Struct, frozen=True, gc=False):
    """An event as a handler sees it."""

    id: UUID
    aggregate_type: str
    aggregate_id: str
    type: str
    payload: P
    version: int | None
    schema_version: int
    created_at: datetime
    traceparent: str | None = None
    metadata: Mapping[str, str] = frozendict()
    is_replay: bool = False
