"""Validating the arguments of `emit` and `once`. Each error names the parameter and the value."""

from datetime import UTC, datetime
from uuid import UUID

from tailbox.codec import payloads
from tailbox.codec.records import AGGREGATE_TYPE
from tailbox.errors import InvalidEvent

MAX_NAME_LENGTH = 255


def validate_name(parameter: str, value: object) -> str:
    if type(value) is str and value.isprintable() and 1 <= len(value) <= MAX_NAME_LENGTH:
        return value
    if not isinstance(value, str):
        raise InvalidEvent(f"{parameter} must be a string, got the {type(value).__name__} {value!r:.60}.")
    if not 1 <= len(value) <= MAX_NAME_LENGTH:
        raise InvalidEvent(f"{parameter} must have 1 to {MAX_NAME_LENGTH} characters, got {len(value)}: {value!r:.60}.")
    if problem := payloads.find_text_problem(value):
        raise InvalidEvent(f"{parameter} {value!r:.60} {problem}.")
    return str.__str__(value)  # a str enum's value, where str() would give its name


def validate_aggregate_type(value: object) -> str:
    if not isinstance(value, str) or not AGGREGATE_TYPE.fullmatch(value):
        raise InvalidEvent(
            f"aggregate_type names a topic, so it must be 1 to 200 letters, digits, _ or -, got {value!r:.60}."
        )
    return str.__str__(value)


def validate_aggregate_id(value: object) -> str:
    if isinstance(value, int | UUID) and not isinstance(value, bool):
        value = str(value)
    return validate_name("aggregate_id", value)


def validate_integer(parameter: str, value: object, bit_count: int) -> int:
    if not isinstance(value, int) or isinstance(value, bool) or not 0 <= value < 2**bit_count:
        raise InvalidEvent(f"{parameter} must be an integer from 0 to {2**bit_count - 1}, got {value!r:.60}.")
    return int(value)


def validate_deliver_at(value: object) -> str:
    """Return the time as ISO 8601 text, which PostgreSQL reads the same under any DateStyle."""
    if not isinstance(value, datetime) or value.utcoffset() is None:
        raise InvalidEvent(
            f"deliver_at must be a datetime with a time zone, such as datetime.now(UTC) + delay, got {value!r:.80}."
        )
    try:
        return value.astimezone(UTC).isoformat()
    except OverflowError:
        raise InvalidEvent(f"deliver_at must be within the years 1 to 9999 in UTC, got {value!r:.80}.") from None
