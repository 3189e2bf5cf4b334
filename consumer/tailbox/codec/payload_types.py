"""Decoding JSON as a payload type: with Pydantic for its own types, and with msgspec for all others."""

import dataclasses
import functools
import typing
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import msgspec
lazy import pydantic

from tailbox.errors import SetupError

type Decoder = Callable[[bytes], Any]


def is_pydantic(type_or_value: Any) -> bool:
    """Whether this is a Pydantic model or a Pydantic dataclass, or an instance of one."""
    return hasattr(type_or_value, "__pydantic_validator__") or hasattr(type_or_value, "model_dump_json")


def _iter_types(payload_type: Any) -> Iterator[Any]:
    """Yield `payload_type` and every type that it refers to, without entering Pydantic's own types."""
    pending, visited = [payload_type], {}
    while pending:
        current = pending.pop()
        if id(current) in visited:
            continue
        visited[id(current)] = current  # keeps the object alive, so that its id is not reused
        yield current
        pending += [*typing.get_args(current), typing.get_origin(current)]
        with suppress(NameError):  # the decoder reports an unresolved annotation
            if isinstance(current, typing.TypeAliasType):
                pending.append(current.__value__)
            elif isinstance(current, type) and not is_pydantic(current) and _has_typed_fields(current):
                pending += typing.get_type_hints(current, include_extras=True).values()


def _has_typed_fields(cls: type) -> bool:
    return dataclasses.is_dataclass(cls) or typing.is_typeddict(cls) or issubclass(cls, msgspec.Struct | tuple)


def needs_pydantic(payload_type: Any) -> bool:
    """Whether `payload_type` contains a Pydantic type, whose validation msgspec would skip."""
    types = list(_iter_types(payload_type))
    pydantic_type = next(filter(is_pydantic, types), None)
    if pydantic_type and any(isinstance(member, type) and issubclass(member, msgspec.Struct) for member in types):
        raise SetupError(
            f"{payload_type!r} mixes a msgspec struct with the Pydantic type {pydantic_type!r}, "
            "and neither library can validate the other's types. Use one of them."
        )
    return pydantic_type is not None


def decoder_for(payload_type: Any) -> Decoder:
    """Return a function that decodes and validates JSON as `payload_type`."""
    try:
        hash(payload_type)
    except TypeError:
        return _build_decoder(payload_type)
    # The repr tells apart unions that compare equal but try their members in another order.
    return _get_cached_decoder(payload_type, repr(payload_type))


@functools.lru_cache(maxsize=256)
def _get_cached_decoder(payload_type: Any, _: str) -> Decoder:
    return _build_decoder(payload_type)


def _build_decoder(payload_type: Any) -> Decoder:
    try:
        if needs_pydantic(payload_type):
            return pydantic.TypeAdapter(payload_type).validate_json
        return msgspec.json.Decoder(payload_type).decode
    except (TypeError, NameError) as error:
        raise SetupError(f"JSON cannot be decoded as {payload_type!r}: {error}") from None
