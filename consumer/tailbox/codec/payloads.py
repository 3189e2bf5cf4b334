"""Encoding payloads as JSON. A value that JSON would change is refused."""

import copy
import dataclasses
import math
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from typing import Any
from uuid import UUID

import msgspec
lazy import pydantic_core

from tailbox.codec.payload_types import is_pydantic
from tailbox.codec.records import MAX_PAYLOAD_BYTES
from tailbox.errors import InvalidEvent

MAX_DEPTH = 100


class _InvalidValueError(Exception):
    """Collects `path` while the stack unwinds, so that valid payloads do not pay for it."""

    path = ""


class _UnsupportedValueError(_InvalidValueError):
    """A type or key that only a Pydantic model's own serializer can write."""


def find_text_problem(text: str) -> str | None:
    """Return why PostgreSQL cannot store `text`, or None."""
    if "\x00" in text:
        return "contains a NUL character, which PostgreSQL cannot store"
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError:
            return "contains a lone surrogate, which is not valid Unicode"
    return None


def _get_fields(value: Any) -> dict[str, Any] | None:
    """Return the fields of a struct, dataclass or Pydantic model, or None for any other value."""
    if isinstance(value, msgspec.Struct):
        return msgspec.structs.asdict(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return dict(value) if is_pydantic(type(value)) else None


def _get_members(value: Any) -> Iterable[tuple[Any, Any]] | None:
    """Return a container's (name, member) pairs, or None for a scalar that JSON can hold."""
    match value:
        case dict() | frozendict():
            try:
                keys = "".join(value)
            except TypeError:
                key = next(key for key in value if not isinstance(key, str))
                raise _UnsupportedValueError(f"has the key {key!r}, but JSON keys are strings") from None
            if problem := find_text_problem(keys):
                raise _InvalidValueError(f"has a key that {problem}")
            return value.items()
        case list() | tuple():
            return enumerate(value)
        case Enum():
            return _get_members(value.value)
        case str():
            if problem := find_text_problem(value):
                raise _InvalidValueError(problem)
        case float() | Decimal():
            if not (value.is_finite() if isinstance(value, Decimal) else math.isfinite(value)):
                raise _InvalidValueError(f"is {value}, which JSON cannot hold")
        case None | int() | UUID() | date() | time() | timedelta() | msgspec.UnsetType():
            pass
        case _:
            if (fields := _get_fields(value)) is None:
                type_name = type(value).__name__
                raise _UnsupportedValueError(f"is of type {type_name}, which JSON cannot hold; convert it first")
            return fields.items()
    return None


class _Validator:
    """One traversal of a payload. `remaining_members` ends it early on a payload that is far too large."""

    remaining_members = MAX_PAYLOAD_BYTES
    allows_masked_secrets = False
    has_pydantic_dataclass = False
    has_set = False

    def validate(self, value: Any, depth: int = 0, model: Any = None) -> None:
        """`model` is the outermost Pydantic object that contains `value`."""
        try:
            members = _get_members(value)
        except _UnsupportedValueError:
            if model is None:
                raise
            members = self._get_model_field_members(value, model)
        if members is None:
            return
        if depth >= MAX_DEPTH:
            raise InvalidEvent(f"The payload is nested more than {MAX_DEPTH} deep, or contains itself.")
        if model is None and type(value) not in (dict, list) and is_pydantic(type(value)):
            model = value
            self.has_pydantic_dataclass |= dataclasses.is_dataclass(value)
        for name, member in members:
            self.remaining_members -= 1
            if self.remaining_members < 0:
                raise _build_size_error()
            member_type = type(member)
            if member_type is int or (member_type is str and member.isascii() and "\x00" not in member):
                continue
            try:
                self.validate(member, depth + 1, model)
            except _InvalidValueError as error:
                error.path = (f"[{name}]" if isinstance(name, int) else f".{name}") + error.path
                raise

    def _get_model_field_members(self, value: Any, model: Any) -> Iterable[tuple[Any, Any]] | None:
        """A model serializes its own field types, such as URLs, sets and integer keys."""
        if isinstance(value, dict):
            return value.items()
        if isinstance(value, set | frozenset | deque):
            self.has_set = True
            return enumerate(value)
        # A field that is excluded, or whose serializer reveals the secret, leaves no mask in the JSON.
        is_secret = hasattr(value, "get_secret_value") and not self.allows_masked_secrets
        if is_secret and value.get_secret_value() and pydantic_core.to_json(value) in _dump_model(model):
            raise _InvalidValueError(
                f"is a {type(value).__name__}, which would be written as its mask; "
                "exclude the field, or send get_secret_value()"
            )
        return None


def _build_size_error() -> InvalidEvent:
    return InvalidEvent(
        f"The payload is over the limit of {MAX_PAYLOAD_BYTES:,} bytes as JSON text. "
        "Store it elsewhere and send a reference."
    )


def _dump_model(model: Any, *, warnings: bool = True) -> bytes:
    if dataclasses.is_dataclass(model):
        return bytes(type(model).__pydantic_serializer__.to_json(model, by_alias=True, warnings=warnings))  # type: ignore[union-attr]
    return bytes(model.model_dump_json(by_alias=True, warnings=warnings).encode())


def _map_members(value: Any, function: Callable[[Any], Any]) -> Any:
    """Return a shallow copy of a container with `function` applied to its members. Other values are returned."""
    if isinstance(value, dict | frozendict):
        return {key: function(member) for key, member in value.items()}
    if isinstance(value, list | tuple):
        members = list(map(function, value))
        return members if isinstance(value, list) else tuple(members)
    if (fields := _get_fields(value)) is None:
        return value
    fields = {name: function(member) for name, member in fields.items()}
    if hasattr(value, "model_copy"):
        return value.model_copy(update=fields)
    duplicate = copy.copy(value)
    set_field = msgspec.structs.force_setattr if isinstance(value, msgspec.Struct) else object.__setattr__
    for name, member in fields.items():
        set_field(duplicate, name, member)
    return duplicate


def _serialize_models(value: Any, *, warnings: bool = True) -> Any:
    """msgspec would write a Pydantic dataclass as a plain one, without its aliases and serializers."""
    if is_pydantic(type(value)):
        return msgspec.Raw(_dump_model(value, warnings=warnings))
    return _map_members(value, lambda member: _serialize_models(member, warnings=warnings))


def _sort_sets(value: Any) -> Any:
    if isinstance(value, set | frozenset):
        return sorted(map(_sort_sets, value), key=lambda member: pydantic_core.to_json(member, fallback=repr))
    return _map_members(value, _sort_sets)


def _encode_other(value: Any) -> Any:
    if is_pydantic(type(value)):
        return msgspec.Raw(_dump_model(value))
    # The rest are subclasses of JSON's own types, such as Django's SafeString.
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, int):
        return int(value)
    return float(value) if isinstance(value, float) else dict(value)


_ENCODER = msgspec.json.Encoder(enc_hook=_encode_other)


def _validate_and_encode(value: Any, name: str, validator: _Validator) -> bytes:
    try:
        validator.validate(value)
        return _ENCODER.encode(_serialize_models(value) if validator.has_pydantic_dataclass else value)
    except _InvalidValueError as error:
        raise InvalidEvent(f"{name}{error.path} {error}.") from None
    except InvalidEvent:
        raise
    except (TypeError, ValueError, OverflowError) as error:
        raise InvalidEvent(f"The {name} cannot be written as JSON: {error}.") from None


def to_json(value: Any, name: str = "payload") -> bytes:
    """Encode `value`, or raise InvalidEvent with the path of the field, starting at `name`."""
    return _validate_and_encode(value, name, _Validator())


def encode(payload: Any) -> str:
    """Return the payload as JSON text that the outbox can hold."""
    text = _validate_and_encode(payload, "payload", _Validator())
    # The limit applies to jsonb's text form, which has a space after each comma and colon.
    if len(text) > MAX_PAYLOAD_BYTES / 2 and len(msgspec.json.format(text, indent=0)) > MAX_PAYLOAD_BYTES:
        raise _build_size_error()
    return text.decode()


def encode_canonical_forms(request: Any) -> list[bytes]:
    """Encode `request` with sorted keys, for fingerprints. The first form is the same in every process.

    Further forms are those that version 0.1 stored: sets in iteration order, and Pydantic dataclasses as plain ones.
    Secrets stay masked, so that a fingerprint cannot be used to guess one.
    """
    validator = _Validator()
    validator.allows_masked_secrets = True
    forms = [_validate_and_encode(request, "request", validator)]
    if validator.has_set:
        forms.insert(0, _ENCODER.encode(_serialize_models(_sort_sets(request), warnings=False)))
    if validator.has_pydantic_dataclass:
        with suppress(TypeError, ValueError):
            forms.append(_ENCODER.encode(request))
    return [msgspec.json.encode(msgspec.json.decode(form), order="sorted") for form in forms]
