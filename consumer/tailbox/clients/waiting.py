"""Waiting on a condition, with a deadline."""

from collections.abc import Callable

import tenacity


def poll_until[T](condition: Callable[[], T], seconds: float, every: float = 0.1) -> T | None:
    """The condition's first true value, or None once time is up. Its exceptions pass through."""
    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_result(lambda value: not value),
        stop=tenacity.stop_after_delay(seconds),
        wait=tenacity.wait_fixed(every),
        retry_error_callback=lambda _: None,
    )
    return retrying(condition)
