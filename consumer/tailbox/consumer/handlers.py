"""A registered handler, a registered effect, and the Call that an effect receives."""

import inspect
from collections.abc import Callable
from typing import Any
from uuid import UUID

import msgspec

from tailbox.codec.payload_types import Decoder


class Call[P = Any](msgspec.Struct):
    """A recorded call to the outside world, as an effect's function sees it."""

    key: str  # the idempotency key: the same on every attempt
    payload: P
    event_id: UUID
    aggregate_type: str
    aggregate_id: str
    attempt: int


class Handler(msgspec.Struct, eq=False):
    function: Callable[[Any, Any], Any]
    decode: Decoder
    takes_batch: bool
    payload_type: Any
    is_async: bool = False
    is_traced: bool = True
    origin: Callable[..., object] | None = None  # the user's function, if `function` wraps it
    has_several_payloads: bool = False  # `decode` returns a list, with one payload for each combined handler

    def get_first_payload(self, decoded: Any) -> Any:
        return decoded[0] if self.has_several_payloads and decoded else decoded

    @property
    def name(self) -> str:
        return get_function_name(self.origin or self.function)

    @property
    def location(self) -> str | None:
        code = getattr(inspect.unwrap(self.origin or self.function), "__code__", None)
        return code and f"{code.co_filename}:{code.co_firstlineno}"


class Effect(msgspec.Struct):
    function: Callable[[Call], object]
    decode: Decoder
    idempotent: bool
    reconcile: Callable[[Call], object] | None
    timeout_seconds: float


def get_function_name(function: Callable[..., object]) -> str:
    return getattr(function, "__qualname__", repr(function))
