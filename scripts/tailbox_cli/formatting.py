"""Counts, sizes and durations as text, for findings, the terminal and the console."""

import difflib
from collections.abc import Collection, Iterable

lazy import humanize

lazy from tailbox.clients.postgres import COUNT_LIMIT

_MAX_LISTED_NAMES = 50


def format_bytes(byte_count: float) -> str:
    return humanize.naturalsize(byte_count)


def format_duration(seconds: float) -> str:
    return f"{seconds:.0f} s" if seconds < 120 else humanize.naturaldelta(seconds)


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_capped_count(count: int, noun: str) -> str:
    """For a count that stops at COUNT_LIMIT."""
    return ("at least " if count >= COUNT_LIMIT else "") + format_count(count, noun)


def find_closest_name(name: str, known_names: Iterable[str], cutoff: float = 0.6) -> str | None:
    """The known name that is most similar to `name`, ignoring case, if its similarity is at least `cutoff`."""
    by_folded_name = {known.casefold(): known for known in known_names}
    matches = difflib.get_close_matches(name.casefold(), by_folded_name, n=1, cutoff=cutoff)
    return by_folded_name[matches[0]] if matches else None


def format_unknown_name(noun: str, name: str, known_names: Collection[str]) -> str:
    closest = find_closest_name(name, known_names)
    suggestion = f" Did you mean {closest}?" if closest else ""
    listed = sorted(known_names)[:_MAX_LISTED_NAMES] + ["..."] * (len(known_names) > _MAX_LISTED_NAMES)
    return f"There is no {noun} {name!r}.{suggestion} Known: {', '.join(listed) or 'none'}."


def get_first_line(text: str | None, max_length: int = 300) -> str:
    line = (text or "").partition("\n")[0]
    return line if len(line) <= max_length else line[:max_length].rpartition(" ")[0] + " ..."
