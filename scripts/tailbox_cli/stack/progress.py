"""The callback through which the stack reports what it is doing."""

from collections.abc import Callable

type ProgressCallback = Callable[[str], None]


def ignore_progress(message: str) -> None:
    """The default callback."""
