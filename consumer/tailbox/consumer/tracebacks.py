"""Turning an exception into text that PostgreSQL can store. No I/O but reading source lines."""

import functools
import linecache
import sysconfig
import traceback
from collections.abc import Iterator
from types import CodeType

from tailbox.errors import escape_control_characters
from tailbox.storage.parked_events import ErrorDetails

type Frame = tuple[CodeType, int]

_MAX_MESSAGE_LENGTH = 2000
_MAX_FRAME_COUNT = 100
_MAX_CHAIN_LENGTH = 10
_LIBRARY_DIRECTORIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


def get_class_name(error: BaseException) -> str:
    error_class = type(error)
    is_builtin = error_class.__module__ in ("builtins", "__main__")
    return error_class.__qualname__ if is_builtin else f"{error_class.__module__}.{error_class.__qualname__}"


def _format_message(error: BaseException) -> str:
    try:
        message = str(error)
    except Exception:
        message = "<str() failed>"
    text = f"{get_class_name(error)}: {message}" if message else get_class_name(error)
    notes = [str(note)[:_MAX_MESSAGE_LENGTH] for note in getattr(error, "__notes__", ())]
    text = "\n".join([text[:_MAX_MESSAGE_LENGTH].rstrip(), *notes])
    return text if text.isprintable() else escape_control_characters(text)


def _get_frames(error: BaseException) -> tuple[Frame, ...]:
    """Return the frames that are not tailbox's own, outermost first."""
    return tuple(
        (frame.f_code, line_number)
        for frame, line_number in traceback.walk_tb(error.__traceback__)
        if not frame.f_globals.get("__name__", "").startswith("tailbox.")
    )[-_MAX_FRAME_COUNT:]


@functools.lru_cache(maxsize=256)
def _format_frames(frames: tuple[Frame, ...]) -> str:
    """Cached, because a burst of failures has one stack, and `traceback` takes a millisecond to format it."""
    lines = ["Traceback (most recent call last):"] if frames else []
    for code, line_number in frames:
        lines.append(f'  File "{code.co_filename}", line {line_number}, in {code.co_qualname}')
        if source := linecache.getline(code.co_filename, line_number).strip():
            lines.append(f"    {source[:200]}")
    return escape_control_characters("\n".join(lines))


def _iter_related(error: BaseException) -> Iterator[tuple[str, BaseException]]:
    """Yield the causes, the contexts and the members of exception groups, each with a label."""
    pending, seen = [error], {id(error)}
    while pending and len(seen) <= _MAX_CHAIN_LENGTH:
        current = pending.pop()
        related: list[tuple[str, BaseException]] = []
        if isinstance(current, BaseExceptionGroup):
            related += [("Group member", member) for member in current.exceptions[:_MAX_CHAIN_LENGTH]]
        if current.__cause__ is not None:
            related.append(("Caused by", current.__cause__))
        elif current.__context__ is not None and not current.__suppress_context__:
            related.append(("While handling", current.__context__))
        for label, other in related:
            if id(other) not in seen:
                seen.add(id(other))
                pending.append(other)
                yield label, other


def describe_error(error: BaseException, default_location: str | None = None) -> ErrorDetails:
    """The text has the error on its first line, then its traceback, then each cause with its own."""
    frames = _get_frames(error)
    parts = [_format_message(error), _format_frames(frames)]
    for label, other in _iter_related(error):
        parts += [f"{label}: {_format_message(other)}", _format_frames(_get_frames(other))]
    own_frames = [frame for frame in frames if not frame[0].co_filename.startswith(_LIBRARY_DIRECTORIES)]
    location = default_location
    if own_frames or (frames and location is None):
        code, line_number = own_frames[-1] if own_frames else frames[0]
        location = f"{code.co_filename}:{line_number}"
    if location is not None and not location.isprintable():
        location = escape_control_characters(location)
    return ErrorDetails("\n".join(filter(None, parts)), get_class_name(error), location)
