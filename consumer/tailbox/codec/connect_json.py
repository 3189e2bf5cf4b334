"""Recognizing and undoing what Kafka Connect's JsonConverter does to a key, a value or a header."""

import msgspec

# Members stay raw, so that numbers keep their precision.
_OBJECT = msgspec.json.Decoder(dict[str, msgspec.Raw])
_STRING = msgspec.json.Decoder(str)
_ANY_JSON = msgspec.json.Decoder(msgspec.Raw)


def is_json(data: bytes) -> bool:
    try:
        _ANY_JSON.decode(data)
    except ValueError, RecursionError:
        return False
    return True


def parse_object(data: bytes) -> dict[str, bytes] | None:
    """Return the members of a JSON object as JSON text, or None if `data` is anything else."""
    if not data.lstrip().startswith(b"{"):
        return None
    try:
        return {name: bytes(member) for name, member in _OBJECT.decode(data).items()}
    except ValueError, RecursionError:
        return None


def unquote(data: bytes) -> bytes | None:
    """Return the content of a JSON string, or None if `data` is anything else."""
    if not data.startswith(b'"'):
        return None
    try:
        return _STRING.decode(data).encode()
    except ValueError:
        return None


def strip_schema(data: bytes) -> bytes | None:
    """Return the payload of the wrapper that `schemas.enable=true` adds, or None if `data` has no such wrapper."""
    members = parse_object(data) if b'"schema"' in data else None
    if members is None or members.keys() != {"schema", "payload"}:
        return None
    is_connect_schema = members["schema"] == b"null" or {"type", "optional"} <= set(
        parse_object(members["schema"]) or ()
    )
    return members["payload"] if is_connect_schema else None


def is_document(data: bytes) -> bool:
    """Whether `data` is a JSON object or array."""
    return data.lstrip().startswith((b"{", b"[")) and is_json(data)


def is_converted_key(key: bytes) -> bool:
    return unquote(key) is not None or strip_schema(key) is not None


def is_converted_value(value: bytes) -> bool:
    return is_document(unquote(value) or b"") or strip_schema(value) is not None
