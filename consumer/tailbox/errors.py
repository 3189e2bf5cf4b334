"""The errors that tailbox raises, and the two that handlers raise to control retries."""

from collections.abc import Iterator

_MAX_DELAY_SECONDS = 365 * 86400


class TailboxError(Exception):
    """The message names the cause and the next step."""


class SetupError(TailboxError):
    """A setting, the schema or the way tailbox is called is wrong. Trying again will not help."""


class Unreachable(TailboxError):
    """A server did not answer."""


class InvalidEvent(TailboxError, ValueError):
    """JSON or the outbox table cannot hold this event unchanged."""


class RequestConflict(TailboxError):
    """A request key was used before, and its reply does not answer this request."""


class GapError(TailboxError):
    """Events may be missing from the stream. `tailbox recover` repairs it."""


class Reject(Exception):
    """Raise in a handler or effect: never retry this; keep it for an operator."""


class Later(Exception):
    """Raise in a handler or effect: nothing happened; try after `seconds` and do not count this attempt."""

    def __init__(self, seconds: float = 5.0, reason: str = "postponed") -> None:
        if not 0 <= seconds <= _MAX_DELAY_SECONDS:
            raise ValueError(f"seconds must be between 0 and {_MAX_DELAY_SECONDS} (one year), got {seconds!r}")
        super().__init__(reason)
        self.seconds = seconds


def iter_causes(error: BaseException | None) -> Iterator[BaseException]:
    """Yield `error` and its chain of `__cause__`. ORMs wrap the driver's errors."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__


def format_one_line(error: object) -> str:
    return " ".join(str(error).split())


def escape_control_characters(text: str) -> str:
    """Escape control characters, which a terminal would interpret and PostgreSQL may reject."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)
