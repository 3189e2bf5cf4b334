"""The metadata of an emitted event: inherited from its cause, bound by the caller, or passed to `emit`."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import msgspec

from tailbox.codec import payloads
from tailbox.codec.records import CAUSATION_KEY, MAX_METADATA_BYTES
from tailbox.errors import InvalidEvent
from tailbox.event import Event

# The consumer sets this while handlers run. Its value has `current_event`, an Event or None.
active_tx: ContextVar[Any] = ContextVar("tailbox.active_tx", default=None)
# The consumer sets this for a batch with replayed events. It tells whether the running handler's emits are dropped.
is_emit_muted: ContextVar[Callable[[], object] | None] = ContextVar("tailbox.is_emit_muted", default=None)
_bound_metadata: ContextVar[Mapping[str, str]] = ContextVar("tailbox.metadata", default=frozendict())


def _validate_metadata(metadata: object) -> dict[str, str]:
    if not isinstance(metadata, Mapping):
        raise InvalidEvent(f"metadata must be a mapping of strings, got a {type(metadata).__name__}.")
    for key, value in metadata.items():
        if not isinstance(key, str):
            raise InvalidEvent(f"metadata keys must be strings, got {key!r:.60}.")
        if not isinstance(value, str):
            raise InvalidEvent(f"metadata[{key!r:.60}] must be a string, got the {type(value).__name__} {value!r:.60}.")
        if problem := payloads.find_text_problem(key + value):
            raise InvalidEvent(f"metadata[{key!r:.60}] {problem}.")
    return {str.__str__(key): str.__str__(value) for key, value in metadata.items()}


@contextmanager
def bind_metadata(metadata: Mapping[str, str] = frozendict(), /, **pairs: str) -> Iterator[None]:
    """Add these pairs to every event that is emitted inside the block, in this thread or task. Blocks nest."""
    with _bound_metadata.set({**_bound_metadata.get(), **_validate_metadata(metadata), **_validate_metadata(pairs)}):
        yield


def encode_metadata(metadata: Mapping[str, str] | None, cause: Event | None) -> str | None:
    """Return the event's metadata as JSON text, or None if it has none. Later sources override earlier ones."""
    bound = _bound_metadata.get()
    if metadata is None and cause is None and not bound:
        return None
    inherited = {} if cause is None else {**cause.metadata, CAUSATION_KEY: str(cause.id)}
    merged = {**inherited, **bound, **({} if metadata is None else _validate_metadata(metadata))}
    if not merged:
        return None
    text = msgspec.json.encode(merged)
    # The limit applies to jsonb's text form, which has a space after each comma and colon.
    if (byte_count := len(text) + 2 * len(merged) - 1) > MAX_METADATA_BYTES:
        raise InvalidEvent(
            f"metadata must be at most {MAX_METADATA_BYTES:,} bytes as JSON text, got {byte_count:,} "
            "with what is bound and inherited. Move large values to the payload."
        )
    return text.decode()
