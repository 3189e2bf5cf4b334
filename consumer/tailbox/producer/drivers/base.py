"""What the driver adapters share."""

import functools
import re
from collections.abc import Mapping
from typing import Any

from tailbox.errors import SetupError

type Parameters = Mapping[str, Any]
type Rows = list[tuple[Any, ...]]

PLACEHOLDER = re.compile(r"%\((\w+)\)s")


def build_autocommit_error(transaction_syntax: str) -> SetupError:
    return SetupError(
        "This connection would commit the event on its own, apart from your rows. "
        f"Call tailbox inside {transaction_syntax}."
    )


@functools.cache
def convert_to_numbered(statement: str) -> tuple[str, tuple[str, ...]]:
    """Return `statement` with placeholders $1, $2 and so on, and the parameter names in that order."""
    names = tuple(dict.fromkeys(PLACEHOLDER.findall(statement)))
    return PLACEHOLDER.sub(lambda match: f"${names.index(match[1]) + 1}", statement), names
