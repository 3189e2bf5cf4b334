"""Parsing retention periods and other durations."""

import math
import re

lazy import pytimeparse2

from tailbox.errors import SetupError
from tailbox.settings import Settings

_UNLIMITED_SPELLINGS = ("unlimited", "forever", "infinite", "infinity")


def parse_duration(text: str, source: str) -> float:
    """Seconds. `source` is the flag or setting that `text` came from."""
    # A bare 14 could be days or seconds, and the wrong guess deletes data.
    has_unit = re.search(r"[a-zA-Z]", text) or text.strip() == "0"
    seconds = pytimeparse2.parse(text.strip()) if has_unit else None
    if not isinstance(seconds, int | float) or not 0 <= seconds < 1e10:
        raise SetupError(f"{source} is {text!r}, but must be a duration with its unit, such as 14d, 36h or 90s.")
    return float(seconds)


def parse_retention(text: str, source: str) -> float:
    """Seconds, or infinity for `unlimited`."""
    if text.strip().lower() in _UNLIMITED_SPELLINGS:
        return math.inf
    try:
        return parse_duration(text, source)
    except SetupError as error:
        raise SetupError(f"{error} To keep everything, write unlimited.") from None


def get_retention_seconds(settings: Settings) -> float:
    """How long outbox rows are kept."""
    return parse_retention(settings.values.get("TAILBOX_RETENTION", "14d"), "TAILBOX_RETENTION")
